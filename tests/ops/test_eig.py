"""`linalg.eig`, whose compiled form is its own iteration, against PyTorch's in double precision."""

from unittest import mock

import numpy as np
import pytest
import torch
from scipy.optimize import linear_sum_assignment

import compiled_grad as cg
from compiled_grad.passes.emit import spectra

SIZE = 6


def hard_matrices(is_complex):
    """By name, each with whether its eigenvalues are distinct and well conditioned."""
    rng, eye = np.random.default_rng(0), np.eye(SIZE)
    real, imag = rng.standard_normal((2, SIZE, SIZE))
    a = real + 1j * imag if is_complex else real
    unitary, grades = np.linalg.qr(a)[0], 1e3 ** rng.permutation(SIZE)
    distinct = {
        "random": a,
        "huge": a * 1e30,
        "tiny": a * 1e-30,
        "badly scaled": a * grades / grades[:, None],
        "skew": a - a.conj().T,
        "unitary": unitary,
        "cycle": np.roll(eye, 1, 0),
        "lower": np.tril(a),
        "two blocks": a * np.kron(np.ones((3, 3)), np.eye(2)),
        "companion": np.vstack([a[:1], eye[:-1]]),
    }
    others = {
        "zero": 0 * eye,
        "identity": eye,
        "ones": np.ones_like(eye),
        "rank 2": a[:, :2] @ a[:2],
        "repeated": unitary * [1, 1, 1, 2, 2, -2] @ unitary.conj().T,
        "Jordan": 2 * eye + np.eye(SIZE, k=-1),
        "nilpotent": np.eye(SIZE, k=1),
        "swaps": eye[::-1],
        "graded": a / grades / grades[:, None],
    }
    return {name: (x, name in distinct) for name, x in (distinct | others).items()}


def assert_decomposes(a, values, vectors):
    tolerance, a = 20 * len(a) ** 0.5 * np.finfo(a.dtype).eps, a.astype(complex)
    wanted = torch.linalg.eigvals(torch.tensor(a)).numpy()
    distances = abs(values[:, None] - wanted)
    assert distances[linear_sum_assignment(distances)].max() <= tolerance * abs(wanted).max()
    assert abs(a @ vectors - vectors * values.astype(complex)).max() <= tolerance * np.linalg.norm(a, 2)
    np.testing.assert_allclose(np.linalg.norm(vectors, axis=0), 1, tolerance)


def check_hard_matrices(dtype, target):
    cases = hard_matrices(np.dtype(dtype).kind == "c")
    batch = np.stack([x for x, _ in cases.values()]).astype(dtype)
    compiled = cg.compile(lambda a: cg.linalg.eig(a), target=target)
    results = [[x.numpy(force=True) for x in f(cg.tensor(batch))] for f in (cg.linalg.eig, compiled)]
    for i, (name, (_, is_distinct)) in enumerate(cases.items()):
        (values, vectors), ours = ([x[i] for x in result] for result in results)
        try:
            assert_decomposes(batch[i], values, vectors)
            assert_decomposes(batch[i], *ours)
            if is_distinct:  # the order and the phases are the same too
                np.testing.assert_allclose(ours[0], values, atol=1e-4 * abs(values).max())
                np.testing.assert_allclose(ours[1], vectors, atol=1e-4)
            if is_distinct and batch.dtype.kind == "f":
                assert set(ours[0]) == set(ours[0].conj())
        except AssertionError as error:
            error.add_note(name)
            raise


@pytest.mark.parametrize(
    "dtype",
    ["float32", *(pytest.param(x, marks=pytest.mark.slow) for x in ("float64", "complex64", "complex128"))],
)
def test_hard_matrices(dtype):
    check_hard_matrices(dtype, "cpu")


@pytest.mark.slow
def test_on_each_target(target):
    check_hard_matrices("complex64", target)


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 2, 3, 60])
def test_other_sizes(size):
    a = np.random.default_rng(size).standard_normal((size, size), np.float32)
    assert_decomposes(a, *(x.numpy() for x in cg.compile(lambda a: cg.linalg.eig(a))(cg.tensor(a))))


@pytest.mark.slow
def test_the_vectors_of_a_defective_matrix_fit_its_values():
    turns = np.linalg.qr(np.random.default_rng(0).standard_normal((4, 3, 3)))[0]
    a = turns @ np.eye(3, k=1) @ turns.mT
    with mock.patch("numpy.linalg.eig", side_effect=np.linalg.LinAlgError):  # so the iteration runs
        values, vectors = (x.numpy() for x in cg.linalg.eig(cg.tensor(a)))
    np.testing.assert_allclose(a @ vectors, vectors * values[:, None], atol=1e-13)


def test_making_eigenvalues_real_or_conjugate_keeps_the_residual_small():
    a = np.random.default_rng(0).integers(-1, 2, (1000, 3, 3)).astype(np.float32)
    with mock.patch("numpy.linalg.eig", side_effect=np.linalg.LinAlgError):
        values, vectors = (x.numpy() for x in cg.linalg.eig(cg.tensor(a)))
    np.testing.assert_allclose(a @ vectors, vectors * values[:, None], 0, 20 * np.finfo(a.dtype).eps)


def test_the_graph_does_not_grow_with_the_matrix():
    small, large = (str(cg.trace(cg.linalg.eigvals, cg.ones(n, n))).count("\n") for n in (20, 200))
    assert large <= small


@pytest.mark.slow
def test_two_derivatives_under_vmap_in_an_exported_module(tmp_path):
    def derivatives(T, a):
        def loss(a):
            values, vectors = T.linalg.eig(a)
            return (values.exp().real * vectors[0].abs().square()).sum()

        a = a.detach().requires_grad_()
        (first,) = T.autograd.grad(T.vmap(loss)(a).sum(), a, create_graph=True)
        return first.detach(), T.autograd.grad(first.square().sum(), a)[0]

    a = np.random.default_rng(0).standard_normal((2, 3, 3))
    cg.export(tmp_path / "m.vmfb", {"run": (lambda a: derivatives(cg, a), (cg.tensor(a),))}, targets=["cpu"])
    for ours, theirs in zip(cg.load_module(tmp_path / "m.vmfb").run(a), derivatives(torch, torch.tensor(a))):
        np.testing.assert_allclose(ours, theirs, 1e-8, 1e-10)


@pytest.mark.slow
def test_failures_are_errors_at_run_time(monkeypatch):
    monkeypatch.setattr(spectra, "_SWEEPS", 0)
    eigvals = cg.compile(lambda a: cg.linalg.eigvals(a))
    with pytest.raises(RuntimeError, match="did not converge"):
        eigvals(cg.eye(4).roll(1, 0))
    with pytest.raises(RuntimeError, match="finite"):
        eigvals(cg.eye(4) / 0)
    assert eigvals(cg.eye(4)).tolist() == [1] * 4
