"""The matrices that the operator database leaves out, and second derivatives."""

import numpy as np
import pytest
import torch

import compiled_grad as cg

MATRIX = np.random.default_rng(0).normal(size=(4, 4))


@pytest.mark.parametrize(
    "matrix", [np.triu(MATRIX), np.eye(3), MATRIX[:, :2] * [0, 1], MATRIX * 1e200, MATRIX * 1e-200]
)
def test_qr_has_lapacks_signs_for_columns_that_are_reduced_zero_or_extreme(matrix):
    for ours, theirs in zip(cg.linalg.qr(cg.tensor(matrix)), np.linalg.qr(matrix)):
        np.testing.assert_allclose(ours.numpy(), theirs, atol=1e-14 * abs(theirs).max())


@pytest.mark.parametrize(
    "compute",
    [
        lambda t, a: t.linalg.inv(a),
        lambda t, a: t.linalg.solve(a, a.T.sin()),
        lambda t, a: t.linalg.det(a),
        lambda t, a: t.linalg.slogdet(a).logabsdet,
        lambda t, a: t.linalg.cholesky(a @ a.T),
        lambda t, a: t.linalg.qr(a).Q,
        lambda t, a: t.linalg.qr(a - a.detach().tril(-1)).Q,
    ],
)
def test_second_derivatives(compute):
    def curvature(library):
        a = library.tensor(MATRIX, requires_grad=True)
        (slope,) = library.autograd.grad(compute(library, a).exp().sum(), a, create_graph=True)
        return library.autograd.grad(slope.square().sum(), a)[0].numpy()

    np.testing.assert_allclose(curvature(cg), curvature(torch), rtol=1e-7, atol=1e-9)


def test_solve_pivots():
    a = cg.tensor([[1e-20, 1.0], [1.0, 1.0]])
    assert cg.linalg.solve(a, cg.tensor([1.0, 2.0])).tolist() == [1, 1]


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("name, says", [("inv", "singular"), ("cholesky", "positive-definite")])
def test_a_matrix_without_an_answer_raises(name, says, compiled):
    function = getattr(cg.linalg, name)
    with pytest.raises(cg.linalg.LinAlgError, match=says):
        (cg.compile(function) if compiled else function)(cg.ones(2, 2))
