"""On the CPU, a loop of small kernels is one kernel."""

import numpy as np
import pytest
import torch
from small import LOOPS, kalman, pendulums, runge_kutta

import compiled_grad as cg
from compiled_grad.passes.emit import emit
from compiled_grad.passes.pipeline import lower
from compiled_grad.passes.target import AVX2


def mlir(function, *args):
    return emit(lower(cg.trace(function, *args), AVX2), AVX2, "").text


def host_loops(function, *args):
    main = mlir(function, *args).partition("@main")[2]
    return main.count("scf.for") + main.count("scf.while")


def python_scan(body, carry, xs):
    ys = []
    for x in xs:
        carry, y = body(carry, x)
        ys.append(y)
    return carry, y if y is None else torch.stack(ys)


def many_tapes(T, scan, p, xs):
    """Backward reads more buffers than a kernel can bind."""

    def step(y, x):
        for _ in range(17):
            y = (y * p).tanh() + x
        return y, None

    return scan(step, xs[0], xs)[0].sum()


def ragged(T, scan, w, xs):
    """Whole vectors, masked ones and scalars pass values to each other."""

    def step(h, x):
        h = (h @ w + x).softmax(-1)
        return h + h[:, :16].sum(1, keepdim=True) * h.T[:5].amax(), h[1, ::2]

    return scan(step, w[:5], xs)[1].square().sum()


RNG = np.random.default_rng(0)
ARGUMENTS = {loss: (p, xs[:40]) for loss, (p, xs) in LOOPS.items()}
ARGUMENTS[many_tapes] = np.float32([0.9, 1.1]), RNG.standard_normal((40, 2), np.float32) / 4
ARGUMENTS[ragged] = RNG.standard_normal((21, 21), np.float32), RNG.standard_normal((6, 21), np.float32)


@pytest.mark.parametrize("loss", [runge_kutta, pendulums, kalman, many_tapes, ragged])
def test_value_and_gradient(loss):
    ours, theirs = (list(map(T.tensor, ARGUMENTS[loss])) for T in (cg, torch))
    function = cg.func.grad_and_value(lambda *args: loss(cg, cg.scan, *args))
    assert host_loops(function, *ours) == 0
    expected = torch.func.grad_and_value(lambda *args: loss(torch, python_scan, *args))(*theirs)
    for got, wanted in zip(cg.compile(function)(*ours), expected):
        np.testing.assert_allclose(got.numpy(), wanted, 0, 1e-4 * wanted.abs().max().item())


def test_branches_within_a_loop_of_unknown_length():
    def collatz(n, limit):
        def step(n, count):
            return cg.cond(n % 2 == 0, lambda n: n // 2, lambda n: 3 * n + 1, (n,)), count + 1

        assert limit > 0
        return cg.while_loop(lambda n, count: (n != 1) & (count < limit), step, (n, cg.tensor(0)))[1]

    compiled = cg.compile(collatz)
    assert host_loops(collatz, cg.tensor(1), cg.tensor(1)) == 0
    cases = [(27, 999), (1, 999), (27, 5)]
    assert [compiled(*map(cg.tensor, case)).item() for case in cases] == [111, 0, 5]
    with pytest.raises(AssertionError):
        compiled(cg.tensor(0), cg.tensor(0))


def test_a_refused_call_runs_no_loop():
    @cg.compile
    def doubled(x, table, index):
        chosen = table[index]
        cg.fori_loop(0, 3, lambda t: x.mul_(2))
        return chosen

    x = cg.ones(3)
    doubled(x, cg.ones(2), cg.tensor([1]))
    with pytest.raises(IndexError):
        doubled(x, cg.ones(2), cg.tensor([2]))
    assert x.tolist() == [8] * 3


def test_a_small_loop_sees_the_index_of_a_large_one():
    def rows(large, small):
        def outer(i):
            large.add_(1)
            cg.fori_loop(0, i + 1, lambda j: small[i, j].add_(10 * i + j))

        cg.fori_loop(0, 3, outer)

    large, small = cg.zeros(5000), cg.zeros(3, 3)
    assert host_loops(rows, large, small) == 1
    cg.compile(rows)(large, small)
    assert small.tolist() == [[0, 0, 0], [10, 11, 0], [20, 21, 22]] and large.sum().item() == 15000


def test_like_loops_share_their_code():
    def repeated(x, count):
        for _ in range(count):
            x = cg.fori_loop(0, 5, lambda t, x: x.sin() + t, x)
        return x

    assert len({mlir(repeated, cg.ones(3), count).count("func.func") for count in (2, 6)}) == 1
