"""Python loops become loops in the graph, and give PyTorch's numbers."""

import math

import numpy as np
import pytest
import torch
from workloads import chain, wave

import compiled_grad as cg
from compiled_grad.ir import interpret
from compiled_grad.passes.pipeline import lower
from compiled_grad.passes.target import AVX2


def cell(T, x, w, iterations):
    h, outputs = T.zeros(3, dtype=x.dtype), []
    for row in x[:iterations].unbind():
        h = (h @ w + row).tanh()
        outputs.append(h)
    return T.stack(outputs).pow(2).sum()


def leapfrog(T, x, w, iterations):
    """Reads two iterations back, and takes another Python number in each iteration."""
    before, now = x[0], x[1]
    for t in range(iterations):
        before, now = now, (now @ w).sin() - before * math.cos(t) + T.tensor([t, 0, 1.0], dtype=x.dtype) / 999
    return (now * before).sum()


def ring(T, x, w, iterations):
    y = x[:3] * 1
    for t in range(iterations):
        y[t % 3] = (y[(t + 1) % 3].clone() @ w + x[t]).tanh()
    return y.pow(2).sum()


def lookups(T, x, w, iterations):
    h, tokens = x[0], (T.arange(len(x)) * 7) % 5
    for t in range(iterations):
        h = (h @ w + x[tokens[t : t + 1]][0]).tanh()
    return h.sum()


def nested(T, x, w, iterations):
    h, total = x[0], 0
    for i in range(iterations // 8):
        for j in range(8):
            h = (h @ w + x[8 * i + j]).tanh()
        total = total + h.exp().sum() * i
    return total


@pytest.mark.slow("cell|leapfrog")
@pytest.mark.parametrize("program", [cell, leapfrog, ring, lookups, nested])
def test_a_long_loop_has_few_kernels_and_the_same_gradients(program):
    rng = np.random.default_rng(0)
    arrays = rng.standard_normal((480, 3)), rng.standard_normal((3, 3)) / 3

    def gradients(T, x, w):
        return T.autograd.grad(program(T, x, w, 480), (x, w))

    ours, theirs = ([T.tensor(x, requires_grad=True) for x in arrays] for T in (cg, torch))
    graph = lower(cg.trace(lambda x, w: gradients(cg, x, w), *ours), AVX2)
    assert sum(node.op == "kernel" for node in graph.nodes) < 200
    for got, expected in zip(interpret(graph, *arrays), gradients(torch, *theirs)):
        np.testing.assert_allclose(got, expected, 1e-7, 1e-12)


@pytest.mark.slow("cuda|vulkan-chain")
@pytest.mark.parametrize("work", [chain(203, 8), wave(150, 9)], ids=["chain", "wave"])
def test_rolled_workloads(work, target):
    def gradient(T, *batch):
        params = [T.tensor(p, requires_grad=True) for p in work.params]
        return T.autograd.grad(work.loss(T, params, *batch), params)[0]

    got = cg.compile(lambda *batch: gradient(cg, *batch), target=target)(*map(cg.tensor, work.batch))
    expected = gradient(torch, *map(torch.tensor, work.batch))
    np.testing.assert_allclose(got.numpy(), expected, 0, 1e-4 * expected.abs().max().item())


def test_a_bad_index_in_a_rolled_loop_is_found():
    @cg.compile
    def total(x, places):
        return sum(x[places[t]] for t in range(300))

    places = cg.zeros(300, dtype=cg.int64)
    assert total(cg.tensor([2.0]), places).item() == 600
    places[150], places[200] = 5, 6
    with pytest.raises(IndexError, match="index 5 is out of bounds"):
        total(cg.tensor([2.0]), places)


@pytest.mark.parametrize("every", [1, 7])
def test_a_loop_keeps_only_the_slices_that_are_stacked_later(every):
    def sensors(T, u):
        rows, corners = [], []
        for t in range(280):
            u = u.T * 0.99 + 0.01
            if t % every == 0:
                rows.append(u[4]), corners.append(u[0, 1])
        return T.stack(rows), T.stack(corners)

    start = np.random.default_rng(0).standard_normal((64, 64))
    graph = lower(cg.trace(lambda u: sensors(cg, u), cg.tensor(start)), AVX2)
    assert sum(node.op == "kernel" for node in graph.all_nodes()) < 100
    assert max(node.type.size for node in graph.nodes) <= 280 * 64
    for got, expected in zip(interpret(graph, start), sensors(torch, torch.tensor(start))):
        np.testing.assert_allclose(got, expected, 1e-12)
