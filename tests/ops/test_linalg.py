"""The matrices that the operator database leaves out, and second derivatives."""

import numpy as np
import pytest
import torch
from interpreted import interpreted
from mirror import assert_same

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
        lambda t, a: (
            a.cholesky_solve(a.tril() + 3 * t.eye(4)) + (a.triu() + 3 * t.eye(4)).cholesky_inverse(True)
        ),
        lambda t, a: t.linalg.qr(a).Q,
        lambda t, a: t.cat(t.linalg.qr(a[:, :2])),
        lambda t, a: t.cat(t.linalg.qr(a[:2]), 1),
        lambda t, a: t.linalg.eigh(a + a.T).eigenvectors.square(),
        lambda t, a: t.linalg.svd(a[:, :3], False).U.square(),
        lambda t, a: t.linalg.svdvals(a[:3]),
        lambda t, a: t.linalg.pinv(a[:2]),
        lambda t, a: t.linalg.lu_factor(a[:3]).LU,
        lambda t, a: t.linalg.matrix_exp(a).sin(),
        lambda t, a: t.linalg.qr(a - a.detach().tril(-1)).Q,
    ],
)
def test_second_derivatives(compute):
    def curvature(library):
        a = library.tensor(MATRIX, requires_grad=True)
        (slope,) = library.autograd.grad(compute(library, a).exp().sum(), a, create_graph=True)
        return library.autograd.grad(slope.square().sum(), a)[0].numpy()

    np.testing.assert_allclose(curvature(cg), curvature(torch), rtol=1e-7, atol=1e-9)


def test_qr_has_a_gradient_if_only_the_last_column_depends_on_the_others():
    assert cg.autograd.gradcheck(cg.linalg.qr, cg.tensor(MATRIX * [1, 1, 1, 0], requires_grad=True))


@pytest.mark.parametrize("unit", [1, 1 + 2j])
@pytest.mark.parametrize("shape", [(2, 70, 67), (64, 130), (0, 3, 3), (2, 0)])
def test_uncompiled_lu_in_blocks(shape, unit):
    x, y = np.random.default_rng(0).normal(size=(2, *shape))
    assert_same(*(T.linalg.lu(T.tensor(x + unit * y)) for T in (cg, torch)), 1e-11)


def test_solve_pivots():
    a = cg.tensor([[1e-20, 1.0], [1.0, 1.0]])
    assert cg.linalg.solve(a, cg.tensor([1.0, 2.0])).tolist() == [1, 1]


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("name, says", [("inv", "singular"), ("cholesky", "positive-definite")])
def test_a_matrix_without_an_answer_raises(name, says, compiled):
    function = getattr(cg.linalg, name)
    with pytest.raises(cg.linalg.LinAlgError, match=says):
        (cg.compile(function) if compiled else function)(cg.ones(2, 2))


def factorizations(T, a):
    L, positive = T.linalg, a @ a.mT + T.eye(a.shape[-2])
    lower = L.cholesky(positive)
    return (
        lower,
        L.solve_triangular(lower, a, upper=False),
        *L.lu(a),
        *L.lu_factor(a.mT),
        L.det(lower),
        *L.qr(a),
    )


@interpreted(passes=False)
def test_factorizations_in_blocks():
    a = np.random.default_rng(0).normal(size=(2, 35, 33))
    assert_same(cg.compile(factorizations)(cg, cg.tensor(a)), factorizations(torch, torch.tensor(a)))


def test_the_code_does_not_grow_with_the_matrix():
    def nodes(size):
        def everything(a):
            return factorizations(cg, a), cg.linalg.eigh(a), cg.linalg.svd(a), a.matrix_exp()

        return len(list(cg.trace(everything, cg.ones(size, size)).all_nodes()))

    assert nodes(64) == nodes(512)


def spectra(a):
    symmetric = a.mT @ a
    return *cg.linalg.eigh(symmetric), *cg.linalg.svd(a, False), cg.linalg.solve(symmetric, a.mT)


def test_machine_code_agrees_with_lapack_in_signs_too():
    a = cg.tensor(np.random.default_rng(0).normal(size=(2, 12, 9)))
    assert_same(cg.compile(spectra)(a), spectra(a), 1e-11)


@pytest.mark.parametrize("dtype", [cg.float32, cg.float64])
@interpreted(passes=False)
def test_rotations_on_equal_missing_and_extreme_values(dtype):
    hard = [np.zeros((4, 4)), np.eye(4), np.ones((4, 4)), np.outer(MATRIX[0], MATRIX[0])]
    a = cg.tensor(np.stack([*hard, (MATRIX + MATRIX.T) * 1e30, (MATRIX + MATRIX.T) * 1e-30]), dtype=dtype)
    (w, v), (u, s, vh) = cg.compile(lambda a: (cg.linalg.eigh(a), cg.linalg.svd(a)))(a)
    unit, tolerance = a.abs().amax((1, 2), keepdim=True).clamp(min=1e-30), 20 * cg.finfo(dtype).eps
    for left, values, right in ((v, w, v.mT), (u, s, vh)):
        assert_same(left * values[:, None] @ right / unit, a / unit, tolerance)
        assert_same([left.mT @ left, right @ right.mT], [cg.eye(4, dtype=dtype).expand_as(a)] * 2, tolerance)


@pytest.mark.parametrize("unit", [0.5, 0.5j])
def test_rotations_converge_on_a_matrix_of_low_rank(unit):
    a = cg.tensor(np.random.default_rng(0).normal(size=(20, 3)).astype(np.float32))
    a = (factor := a + a.flip(0) * unit) @ factor.mH
    with interpreted(passes=False):
        assert cg.allclose(cg.compile(lambda a: cg.linalg.eigvalsh(a))(a), cg.linalg.eigvalsh(a), atol=1e-4)


def test_gradients_where_values_are_equal():
    a, L = cg.eye(3, dtype=cg.float64, requires_grad=True), cg.linalg
    for total, slope in ((L.eigvalsh(a).sum(), 1), (L.svdvals(a).sum(), 1), (L.pinv(a).trace(), -1)):
        assert_same(cg.autograd.grad(total, a)[0], slope * a.detach())


def function_of(name, f, a):
    """`f` applied to the values of a factorization."""
    if name == "svd":
        u, s, vh = cg.linalg.svd(a, False)
        return u * f(s) @ vh
    w, v = getattr(cg.linalg, name)(a)
    return v * f(w) @ v.mH


def total(x):
    return (x.real * cg.tensor(MATRIX + MATRIX.T)[: len(x), : x.shape[1]]).sum()


@pytest.mark.parametrize("compile", [lambda f: f, pytest.param(cg.compile, marks=pytest.mark.slow)])
@pytest.mark.parametrize("dtype", [cg.float64, cg.complex128])
@pytest.mark.parametrize("name", ["eigh", "svd", "eig"])
def test_vectors_of_equal_values_give_nan_unless_they_are_discarded(name, dtype, compile):
    def slopes(a):
        def slope(loss):
            return cg.func.grad(lambda a: total(loss(a)))(a)

        def curvature(a):
            return slope(lambda a: cg.func.grad(lambda a: (values(a) - 1).square().real.sum())(a))

        _, tangent = cg.func.jvp(lambda a: function_of(name, cg.exp, a), (a,), (cg.ones_like(a),))
        undefined = [slope(lambda a, f=f: function_of(name, f, a)) for f in (cg.exp, cg.log)]
        return [*undefined, tangent, curvature(a)], slope(largest)

    def values(a):
        return getattr(cg.linalg, name)(a)[name == "svd"]

    def largest(a):
        return function_of(name, lambda w: w.where(w.real > 2, 0), a) + values(a).exp().sum()

    a = cg.diag(cg.tensor([1, 1, 3], dtype=dtype))
    with interpreted(passes=False):
        undefined, slope = compile(slopes)(a)
    assert [bool(x.isfinite().all()) for x in undefined] == [False] * 4
    step = cg.tensor(MATRIX + MATRIX.T, dtype=dtype)[1:, 1:] * 1e-6
    difference = (total(largest(a + step)) - total(largest(a - step))) / 2
    assert (slope * step).real.sum().item() == pytest.approx(difference.item(), 1e-6)


def test_one_of_several_equal_values_has_pytorchs_gradient():
    def slope(T):
        a = T.eye(3, dtype=T.float64, requires_grad=True)
        return T.autograd.grad(T.linalg.eigh(a)[0][0] + T.linalg.svd(a)[1][0], a)

    assert_same(slope(cg), slope(torch))


@pytest.mark.parametrize("dtype, rows", [(cg.float64, 3), (cg.complex128, 2)])
def test_the_vector_of_a_singular_value_of_zero_gives_nan(dtype, rows):
    a = cg.eye(rows, 2, dtype=dtype) * cg.tensor([1, 0])
    assert cg.func.grad(lambda a: total(function_of("svd", cg.sinh, a)))(a).isnan().all()


def test_a_null_space_has_a_gradient():
    def projector(a):
        null = cg.linalg.svd(a).Vh[2:]
        return null.T @ null

    a = cg.tensor(MATRIX[:2], requires_grad=True)
    assert cg.autograd.gradcheck(projector, a) and cg.autograd.gradgradcheck(projector, a)


@pytest.mark.parametrize("name", ["inv_ex", "cholesky_ex", "lu_factor_ex"])
@interpreted(passes=False)
def test_failures_are_reported_for_each_matrix(name):
    a = np.stack([np.eye(3), np.ones((3, 3)), np.diag([1.0, 1, 0])])
    function, theirs = getattr(cg.linalg, name), getattr(torch.linalg, name)(torch.tensor(a))
    for ours in (function(cg.tensor(a)), cg.compile(function)(cg.tensor(a))):
        assert_same((ours[0][0], ours[-1]), (theirs[0][0], theirs[-1]))


def test_under_vmap_and_forward_mode():
    def results(T):
        def one(a):
            return (
                T.linalg.eigvalsh(a @ a.T),
                T.linalg.svdvals(a),
                T.linalg.matrix_exp(a),
                T.linalg.solve(a, a.T),
            )

        a = T.tensor(np.stack([MATRIX[:3, :3], 4 * MATRIX[1:, 1:]]))
        return T.func.jvp(T.vmap(one), (a,), (a.cos(),))

    assert_same(results(cg), results(torch))


@pytest.mark.parametrize("compile", [lambda f: f, cg.compile])
def test_ldl_of_indefinite_matrices(compile):
    """PyTorch's samples are definite, and so have no blocks of two."""
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(20, 7, 7)), rng.normal(size=(7, 2))
    a = (a + a.mT) * (1 - np.eye(7) * rng.integers(0, 2, (20, 7, 1)))

    def solved(T, a, b):
        factors = T.linalg.ldl_factor(a.tril())
        return *factors, T.linalg.ldl_solve(*factors, b)

    expected = solved(torch, torch.tensor(a), torch.tensor(b))
    assert (expected[1] < 0).any() and (expected[1] > torch.arange(1, 8)).any()
    assert_same(compile(lambda *args: solved(cg, *args))(cg.tensor(a), cg.tensor(b)), expected)
    assert cg.linalg.ldl_factor_ex(cg.diag(cg.tensor([1.0, 0, 2]))).info.item() == 2


def test_ldl_of_a_large_hermitian_matrix_is_stable():
    x, y = np.random.default_rng(0).normal(size=(2, 200, 200))
    a, b = cg.tensor(x + x.T + 1j * (y - y.T)), cg.ones(200, 1, dtype=cg.complex128)
    solution = cg.linalg.ldl_solve(*cg.linalg.ldl_factor(a, hermitian=True), b, hermitian=True)
    assert (a @ solution - b).abs().max() < 1e-12 * solution.abs().max()


def minors(a):
    """The cofactors, by their definition."""
    size = a.shape[-1]
    rest = [[np.delete(np.delete(a, i, -2), j, -1) for j in range(size)] for i in range(size)]
    signs = (-1) ** np.add.outer(range(size), range(size))
    return np.moveaxis(np.linalg.det(np.array(rest)), -1, 0) * signs


@pytest.mark.parametrize("compile", [lambda f: f, cg.compile])
@pytest.mark.parametrize("unit", [1, 1 + 2j])
@interpreted(passes=False)
def test_the_gradient_of_det_at_singular_matrices(unit, compile):
    thin = MATRIX[:, :3] + unit * MATRIX[::-1, 1:]
    special = np.eye(4, k=1), np.diag([1e10, 1, 0, 2]), np.ones((4, 4)), np.zeros((4, 4)), MATRIX
    a = np.stack([thin @ MATRIX[:3], *special]) * unit
    leaf = cg.tensor(a, requires_grad=True)
    compile(lambda a: a.det().real.sum().backward())(leaf)
    np.testing.assert_allclose(leaf.grad.numpy(), minors(a).conj(), rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize("unit", [1, 1 + 2j])
def test_a_second_derivative_of_det_without_a_correct_digit_is_refused(unit):
    a = cg.tensor(MATRIX[:, :3] @ MATRIX[:3] * unit, requires_grad=True)
    (slope,) = cg.autograd.grad(a.det().real, a, create_graph=True)
    with pytest.raises(cg.Error, match="singular"):
        slope.abs().sum().backward()


@pytest.mark.parametrize("compile", [lambda f: f, cg.compile])
@interpreted(passes=False)
def test_complex_factors_of_degenerate_matrices(compile):
    z = (MATRIX + 1j * MATRIX.T[::-1])[:, :3]
    a = np.stack([z, np.linalg.qr(z)[0], z[:, :1] * z[0], 0 * z, np.eye(4, 3), z * 1e-170])

    def factors(a):
        return cg.linalg.svd(a), cg.linalg.qr(a, "complete"), cg.linalg.lu(a)

    (u, s, vh), (q, r), (p, lower, upper) = ([x.numpy() for x in y] for y in compile(factors)(cg.tensor(a)))
    unit = abs(a).max((1, 2), keepdims=True).clip(1e-300)
    for product in (u[..., :3] * s[:, None] @ vh, q @ r, p @ lower @ upper):
        np.testing.assert_allclose(product / unit, a / unit, atol=1e-14)
    for basis in (u, vh, q):
        np.testing.assert_allclose(basis @ basis.conj().mT - np.eye(basis.shape[-1]), 0, atol=1e-14)


@pytest.mark.parametrize("unit", [1, 1 + 2j])
def test_an_ill_conditioned_fit_has_a_small_residual(unit):
    x = np.linspace(0, 1, 60)
    a, b = cg.tensor(np.vander(x, 17) * unit), cg.tensor(np.exp(x) * unit)
    assert (a @ cg.linalg.lstsq(a, b).solution - b).abs().max() < 1e-12


@pytest.mark.parametrize(
    "compute",
    [
        lambda T, a: T.linalg.pinv(a),
        lambda T, a: T.linalg.pinv(a.T),
        lambda T, a: T.linalg.lstsq(a, a[:, :1].sin()).solution,
        lambda T, a: T.linalg.multi_dot([a[:, 0], a, a.T, a, a.T, a]) + T.linalg.multi_dot([a, a.T, a]),
        lambda T, a: T.ormqr(a / 9, a[0], a.sin(), transpose=True),
    ],
)
def test_nothing_is_quadratic_in_the_longer_side(compute):
    def slope(T, a):
        return T.func.grad(lambda a: compute(T, a).square().sum())(a)

    a = np.random.default_rng(0).normal(size=(50, 3))
    assert_same(slope(cg, cg.tensor(a)), slope(torch, torch.tensor(a)))
    assert "50, 50]" not in str(cg.trace(lambda a: slope(cg, a), cg.tensor(a)))


@pytest.mark.parametrize("unit", [1e-30, 1e30])
def test_gradients_of_extreme_matrices(unit):
    def slope(T, a, unit):
        def loss(a):
            return T.linalg.svd(a, False).U.pow(4).sum() + (T.linalg.pinv(a) * unit).pow(4).sum()

        return T.func.grad(loss)(a * unit) * unit

    a = MATRIX[:, :3].astype(np.float32)
    assert_same(slope(cg, cg.tensor(a), unit), slope(torch, torch.tensor(a), 1), 1e-4)


def of_every_kernel(a):
    z = a + 1j * a.mT
    factors = *cg.linalg.qr(a), *cg.linalg.eigh(a), *cg.linalg.svd(a[:, 1:], False)
    return *factors, cg.view_as_real(cg.linalg.lu_factor(z).LU), cg.view_as_real(cg.linalg.eigvals(a))


@pytest.mark.slow
def test_on_each_target(target):
    a = cg.tensor(np.random.default_rng(0).normal(size=(2, 10, 10)), dtype=cg.float32)
    assert_same(cg.compile(of_every_kernel, target=target)(a), of_every_kernel(a), 1e-4)


@pytest.mark.slow
def test_in_an_exported_module_with_a_dynamic_batch(tmp_path):
    a = cg.tensor(np.random.default_rng(0).normal(size=(5, 10, 10)))
    cg.export(tmp_path / "m.vmfb", {"factors": (of_every_kernel, (a[:3],))}, dynamic={"a": {0: "n"}})
    for ours, expected in zip(
        cg.load_module(tmp_path / "m.vmfb").factors(a), of_every_kernel(a), strict=True
    ):
        np.testing.assert_allclose(ours, expected.numpy(), 0, 1e-11)
