"""Gathers and scatters whose index is the same along a row, and scattered maxima."""

import itertools

import numpy as np
import torch
from modes import assert_close

import compiled_grad as cg
from compiled_grad.passes.pipeline import lower
from compiled_grad.passes.target import AVX2
from compiled_grad.runtime.targets import backend

DATA = np.random.default_rng(0)


def assert_compiled_like_pytorch(program, *arrays, **options):
    def tensors(T):
        return [T.tensor(a, requires_grad=a.dtype.kind == "f") for a in arrays]

    expected = program(torch, *tensors(torch))
    found = cg.compile(lambda x, source, index: program(cg, x, source, index), **options)(*tensors(cg))
    for ours, theirs in zip(found, expected, strict=True):
        assert_close(ours, theirs, 1e-5)


def test_an_expanded_index_moves_whole_rows(target):
    def program(T, x, source, index):
        spread = index[:, :, None, None].expand(source.shape)
        ys = [x.gather(1, spread), x.scatter_add(1, spread, source), x.gather(1, spread[..., :7])]
        gradients = T.autograd.grad(sum(y.square().sum() for y in ys), (x, source))
        return *ys, *gradients, x.scatter(1, spread, source)

    arrays = DATA.standard_normal((2, 9, 3, 19), np.float32), DATA.standard_normal((2, 40, 3, 19), np.float32)
    index = DATA.integers(0, 9, (2, 40))
    assert_compiled_like_pytorch(program, *arrays, index, target=target)
    graph = cg.trace(lambda x, i: x.gather(1, i[:, :, None, None].expand(2, 40, 3, 19)), arrays[0], index)
    assert [len(node.args) for node in lower(graph, AVX2).all_nodes() if node.op == "gather"] == [3]


def test_scattered_extremes_with_ties_and_nan():
    def program(T, x, source, index):
        results = []
        for reduce, include in itertools.product(["amax", "amin"], [True, False]):
            rows = x.scatter_reduce(0, index[:, :1].expand(-1, 19), source, reduce, include_self=include)
            results += [rows, *T.autograd.grad(rows.square().sum(), (x, source))]
        spoiled = T.where(source == 3, np.nan, source).detach()
        results.append(x.detach().scatter_reduce(0, index[:, :7], spoiled, "amin", include_self=False))
        return *results, x.detach().long().scatter_reduce(1, index[:8], source.detach().long(), "amin")

    x, source = DATA.integers(-3, 4, (11, 21)) + 0.5, DATA.integers(-3, 4, (30, 19)).astype(float)
    assert_compiled_like_pytorch(program, x, source, DATA.integers(0, 10, (30, 19)))


def test_a_scattered_nan_gets_the_gradient_and_an_excluded_tie_gets_none():
    x, source = cg.tensor([0.0, 2], requires_grad=True), cg.tensor([np.nan, 1, 2], requires_grad=True)
    x.scatter_reduce(0, cg.tensor([0, 0, 1]), source, "amax", include_self=False).sum().backward()
    assert (x.grad.tolist(), source.grad.tolist()) == ([0, 0], [1, 0, 1])


def test_a_cpu_scatters_maxima_without_sorting_at_any_length():
    def program(T, x, source, index):
        return [x.scatter_reduce(0, index[:, None].expand(-1, 10), source, "amax")]

    for length in 1, 700:
        arrays = (
            DATA.standard_normal((5, 10)),
            DATA.standard_normal((length, 10)),
            DATA.integers(0, 5, length),
        )
        assert_compiled_like_pytorch(program, *arrays, dynamic={"source": {0: "n"}, "index": {0: "n"}})
    kernels = lower(cg.trace(program, cg, *map(cg.tensor, arrays)), backend("cpu").machine)
    assert sum(node.op == "kernel" for node in kernels.nodes) < 12
