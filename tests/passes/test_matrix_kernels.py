"""The CPU's kernels for factorizations and solves, against LAPACK."""

import numpy as np
import pytest
import scipy.linalg

import compiled_grad as cg
from compiled_grad.passes import target as machines
from compiled_grad.passes.emit.cpu import with_kernels
from compiled_grad.passes.emit.custom import call_in
from compiled_grad.passes.pipeline import lower
from compiled_grad.runtime import executable
from compiled_grad.runtime.targets import backend

LA = cg.linalg


def kernels_of(function, *args):
    lowered = lower(cg.trace(function, *args), with_kernels(machines.AVX2))
    calls = (call_in(node.attrs["body"]) for node in lowered.nodes if node.op == "kernel")
    return [call.attrs["name"] for call in calls if call]


def system(batch, size, columns, dtype):
    rng = np.random.default_rng(size)
    a, b = rng.normal(size=(*batch, size, size)), rng.normal(size=(*batch, size, columns))
    return [x.astype(dtype) for x in (a, a @ a.mT / size + np.eye(size), b)]


def everything(a, positive, b):
    """The triangle that is not to be read holds NaN."""
    spoilt = positive + cg.full_like(positive, np.nan).triu(1)
    return (
        a @ LA.solve(a, b),
        LA.cholesky(spoilt),
        LA.solve_triangular(spoilt, b.mT.contiguous().mT, upper=False),
        LA.solve_triangular(spoilt.mT, b, upper=True),
        *LA.lu_factor(a[..., 1:] if a.shape[-1] < 20 else a),
        LA.lu_factor_ex(a.mT).pivots,
    )


def expected(a, positive, b):
    factors, pivots = scipy.linalg.lu_factor((a[..., 1:] if a.shape[-1] < 20 else a).astype(float))
    triangles = (np.linalg.solve(part(positive), b) for part in (np.tril, np.triu))
    return (
        b,
        np.linalg.cholesky(positive),
        *triangles,
        factors,
        pivots + 1,
        scipy.linalg.lu_factor(a.mT)[1] + 1,
    )


CASES = [
    ((3, 7), 5, 1, "float32"),
    ((9,), 12, 3, "float64"),
    ((), 37, 21, "float32"),
    pytest.param(((2,), 70, 1, "float64"), marks=pytest.mark.slow),
]


@pytest.fixture(params=[None, *(pytest.param(x, marks=pytest.mark.slow) for x in ("AVX512", "NEON", "SSE"))])
def machine(request, monkeypatch):
    if request.param:
        config = backend("cpu")._replace(machine=with_kernels(getattr(machines, request.param)))
        monkeypatch.setattr(executable, "backend", lambda name: config)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_against_lapack(case, machine):
    arrays = system(*case)
    operands, tolerance = list(map(cg.tensor, arrays)), 3000 * np.finfo(case[-1]).eps
    assert {"cholesky", "solve_lower", "lu"} <= set(kernels_of(everything, *operands))
    for actual, wanted in zip(cg.compile(everything)(*operands), expected(*arrays), strict=True):
        np.testing.assert_allclose(actual.numpy(), wanted, tolerance, tolerance)


def test_failures_are_reported_for_each_matrix_of_a_dynamic_batch():
    def infos(a):
        large = cg.block_diag(cg.eye(20), a[1])
        return (
            LA.inv_ex(a).info,
            LA.cholesky_ex(a).info,
            cg.stack([LA.cholesky_ex(large)[1], LA.inv_ex(large)[1]]),
        )

    compiled = cg.compile(infos, dynamic={"a": {0: "n"}})
    for count in (3, 19):
        a = cg.eye(4).repeat(count, 1, 1)
        a[1, 2, 2], a[-1, 1, 1] = 0, -1
        singular, indefinite, large = (x.tolist() for x in compiled(a))
        assert (singular, indefinite, large) == (
            [0, 3] + [0] * (count - 2),
            [0, 3] + [0] * (count - 3) + [2],
            [23, 23],
        )


def test_vmap_keeps_the_kernel_unless_the_matrix_is_shared():
    a, _, b = system((20,), 10, 2, "float64")
    own, shared = cg.vmap(LA.solve), cg.vmap(LA.solve, in_dims=(None, 0))
    assert kernels_of(own, cg.tensor(a), cg.tensor(b)) == ["solve"]
    assert kernels_of(shared, cg.tensor(a[0]), cg.tensor(b)) == ["lu"]
    for function, matrices in ((own, a), (shared, a[0])):
        for way in (function, cg.compile(function)):
            np.testing.assert_allclose(
                way(cg.tensor(matrices), cg.tensor(b)).numpy(), np.linalg.solve(matrices, b)
            )


def hard_matrices(size, count, dtype):
    """So many of each kind: of low rank, with equal or graded values, with zeros on a band, and extreme."""
    rng, digits = np.random.default_rng(size), -np.log10(np.finfo(dtype).tiny) - 8

    def kinds():
        a, grades = rng.normal(size=(size, size)), np.logspace(0, -rng.uniform(0, digits / 2), size)
        q, rank, small = np.linalg.qr(a)[0], rng.integers(size), rng.integers(0, 3, (2, size))
        yield from (a, a[:, :rank] @ a[:rank], a**0, q * small[0] @ q.T, a * grades, a * grades[::-1])
        yield from (np.diag(small[0]) + np.diag(small[1, 1:], 1), np.roll(np.eye(size), 1, 0))
        yield from (a * 10**digits, a / 10**digits, 0 * a)

    return np.array([x for _ in range(count) for x in kinds()], dtype)


def assert_factors(a, left, middle, right, *bases):
    """Within LAPACK's bounds on the errors. The product is that of the three factors."""
    tolerance, wide = 8 * a.shape[-1] * np.finfo(a.dtype).eps, np.result_type(a, float)
    unit = abs(a).max((-2, -1), keepdims=True).astype(float).clip(1e-300)
    np.testing.assert_allclose(left @ (middle.astype(wide) / unit) @ right, a / unit, 0, tolerance)
    for basis in bases:
        np.testing.assert_allclose(basis.mT.astype(wide) @ basis - np.eye(basis.shape[-1]), 0, 0, tolerance)


SPECTRAL_CASES = [(19, 30, "float64"), pytest.param(70, 1, "float32", marks=pytest.mark.slow)]


@pytest.mark.parametrize("size, count, dtype", SPECTRAL_CASES)
def test_qr_eigh_and_svd_of_hard_matrices(size, count, dtype, machine):
    def factors(a):
        return *LA.qr(a), *LA.eigh(a), *LA.svd(a), LA.svdvals(a[:, 1:]), LA.qr(a[:, 1:], "r").R

    a = hard_matrices(size, count, dtype)
    assert set(kernels_of(cg.vmap(factors), cg.tensor(a[None]))) == {"qr", "eigh", "svd"}
    q, r, w, v, u, s, vh, alone, wide = (x.numpy() for x in cg.compile(factors)(cg.tensor(a)))
    eye, tolerance = np.eye(size, dtype=dtype), 100 * size * np.finfo(dtype).eps
    assert_factors(a, q, r, eye, q)
    assert_factors(np.tril(a) + np.tril(a, -1).mT, v, eye * w[:, None], v.mT, v)
    assert_factors(a, u, eye * s[:, None], vh, u, vh)
    assert (np.diff(w) >= 0).all() and (np.diff(s, append=0) <= 0).all()
    assert (abs(alone - np.linalg.svdvals(a[:, 1:])) <= tolerance * s[:, :1]).all()
    np.testing.assert_allclose(wide[0], np.linalg.qr(a[0, 1:], "r"), 0, tolerance)


@pytest.mark.parametrize("size, count, dtype", SPECTRAL_CASES)
def test_complex_lu_and_eig_of_hard_matrices(size, count, dtype, machine):
    def factors(z):
        return *LA.lu(z), *LA.eig(z), LA.lu_factor_ex(z[0, 1:]).pivots

    z = (a := hard_matrices(size, count, dtype)) + 1j * a.mT
    assert set(kernels_of(factors, cg.tensor(z))) == {"complex_lu", "schur"}
    p, lower, upper, w, v, pivots = (x.numpy() for x in cg.compile(factors)(cg.tensor(z)))
    assert_factors(z, p @ lower, upper, np.eye(size))
    assert (30 * size * np.finfo(dtype).eps * abs(z).max((1, 2)) >= abs(z @ v - v * w[:, None]).T).all()
    assert (pivots == scipy.linalg.lu_factor(z[0, 1:])[1] + 1).all()


def test_a_nan_stays_in_its_own_matrix():
    a = cg.eye(9).repeat(3, 1, 1)
    a[0, 4, 2], a[2, 4, 2] = np.nan, np.inf
    for x in cg.compile(lambda a: (LA.eigvalsh(a), LA.qr(a).R))(a):
        assert x.flatten(1).isfinite().all(1).tolist() == [False, True, False]


@pytest.mark.slow
def test_qr_of_a_million_rows():
    a = np.random.default_rng(0).uniform(1, 2, (1_000_000, 3)).astype(np.float32)
    q, r = (x.numpy() for x in cg.compile(LA.qr)(cg.tensor(a)))
    np.testing.assert_allclose(r, np.linalg.qr(a.astype(float), "r"), 1e-5)
    np.testing.assert_allclose(q.T.astype(float) @ q, np.eye(3), 0, 1e-5)
