import tracemalloc
from functools import partial

import numpy as np
import pytest
from modes import assert_close, every_mode, leaf, run

import compiled_grad as cg
from compiled_grad.passes.functionalize import functionalize
from compiled_grad.passes.pipeline import lower
from compiled_grad.passes.simplify import simplify
from compiled_grad.runtime.targets import backend
from compiled_grad.utils.checkpoint import checkpoint, checkpoint_sequential


def directly(function, *args):
    return function(*args)


@every_mode
def test_backward_sees_the_same_random_numbers_and_repeats_no_write(mode):
    def train(mode, call):
        cg.manual_seed(0)
        x, model = leaf(6, 4), cg.nn.Sequential(cg.nn.Linear(4, 4), cg.nn.Dropout(), cg.nn.BatchNorm1d(4))
        run(mode, lambda x: (call(model, x) * x).sum(), x)
        return x.grad, model[0].weight.grad, model[2].running_mean, cg.rand(2)

    for actual, expected in zip(train(mode, checkpoint), train("uncompiled", directly)):
        assert_close(actual, expected, 1e-4)


def test_backward_sees_what_the_forward_saw():
    x, w, power = cg.tensor(2.0, requires_grad=True), cg.tensor(5.0), 3
    y = checkpoint(lambda x: w * x**power, x, use_reentrant=False)
    w.zero_()
    power = 1
    y.backward()
    assert x.grad.item() == 5 * 3 * 2**2


def test_hooks_inside_run_once_and_count():
    def doubled_gradient(x):
        y = x[:2]
        y.register_hook(lambda g: calls.append(1) or g * 2)
        return y

    calls, x = [], leaf(3)
    checkpoint(doubled_gradient, x).sum().backward()
    assert (x.grad.tolist(), calls) == ([2, 2, 0], [1])


def test_a_write_reaches_a_captured_array():
    counts = np.zeros(2)
    checkpoint(lambda: cg.from_numpy(counts).add_(1))
    assert counts.tolist() == [1, 1]


def thousand_steps(call, x):
    def segment(x):
        for _ in range(25):
            x = x.sin()
        return x

    for _ in range(40):
        x = call(segment, x)
    x.sum().backward()


@pytest.mark.parametrize(("transform", "count"), [(cg.vmap, 1), (lambda f: partial(checkpoint, f), 2)])
def test_only_a_checkpoint_computes_twice_when_compiled(transform, count):
    graph = cg.trace(lambda x: run("uncompiled", lambda x: transform(cg.tanh)(x).sum(), x), leaf(2, 3))
    assert [node.op for node in simplify(functionalize(graph)).nodes].count("tanh") == count


def uncompiled_peak(function, x):
    tracemalloc.start()
    try:
        function(x)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def compiled_peak(function, x):
    """The most bytes that are in use between two kernels."""
    graph = lower(cg.trace(function, x), backend("cpu").machine)
    last_use = {arg: node for node in graph.nodes for arg in node.args}
    live = peak = 0
    for node in graph.nodes:
        live += node.type.nbytes
        peak = max(peak, live)
        live -= sum(arg.type.nbytes for arg in node.args if last_use[arg] is node and arg.op == "empty")
    return peak


@pytest.mark.parametrize("peak", [uncompiled_peak, compiled_peak])
def test_a_thousand_steps_take_under_a_tenth_of_the_memory(peak):
    plain = peak(lambda x: thousand_steps(directly, x), leaf(1 << 16))
    assert peak(lambda x: thousand_steps(checkpoint, x), leaf(1 << 16)) < plain / 10


@pytest.mark.parametrize("segments", [1, 2, 5])
def test_checkpoint_sequential(segments):
    model = cg.nn.Sequential(
        cg.nn.Linear(2, 2), cg.nn.Tanh(), cg.nn.Linear(2, 2), cg.nn.GELU(), cg.nn.Softmax(0)
    )
    x = leaf(2)
    outputs = checkpoint_sequential(model, segments, x, use_reentrant=False), model(x)
    for actual, expected in zip(*((y, *cg.autograd.grad(y[0], [x, model[0].weight])) for y in outputs)):
        assert_close(actual, expected)
