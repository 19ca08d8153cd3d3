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


@pytest.mark.parametrize(
    "machine", [None, *(pytest.param(x, marks=pytest.mark.slow) for x in ("AVX512", "NEON", "SSE"))]
)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_against_lapack(case, machine, monkeypatch):
    if machine:
        config = backend("cpu")._replace(machine=with_kernels(getattr(machines, machine)))
        monkeypatch.setattr(executable, "backend", lambda name: config)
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
