"""Work and memory grow in proportion to the program. Both are counted here, not timed."""

import gc
import sys
import tracemalloc

import pytest
from modes import leaf

import compiled_grad as cg
from compiled_grad.ir import interpret
from compiled_grad.passes.pipeline import lower
from compiled_grad.runtime.targets import backend


def recurrence(w, steps):
    y = cg.ones(4, steps, 64)
    for t in range(1, steps):
        y[:, t] = (y[:, t - 1] * w).tanh()
    (y * y).sum().backward()


def python_calls(function):
    calls = 0

    def count(*event):
        nonlocal calls
        calls += 1

    sys.setprofile(count)
    try:
        function()
    finally:
        sys.setprofile(None)
    return calls


def peak_bytes(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def kernels(steps):
    return lower(cg.trace(recurrence, leaf(64), steps), backend("cpu").machine)


@pytest.mark.parametrize("measure", [python_calls, peak_bytes])
@pytest.mark.parametrize(
    "work", [kernels, lambda steps: recurrence(leaf(64), steps)], ids=["passes", "uncompiled"]
)
def test_ten_times_the_writes_cost_ten_times_as_much(measure, work):
    work(5)
    small, large = (measure(lambda steps=steps: work(steps)) for steps in (20, 200))
    assert large < 12.5 * small


def test_the_compiled_code_touches_ten_times_the_elements():
    def elements(graph):
        inner = (
            node for kernel in graph.nodes if "body" in kernel.attrs for node in kernel.attrs["body"].nodes
        )
        return sum(node.type.size for node in inner) + sum(
            node.type.size for node in graph.nodes if node.op == "empty"
        )

    assert elements(kernels(200)) < 12 * elements(kernels(20))


def test_ten_thousand_steps_leave_memory_flat():
    w, counts = leaf(2), []
    for step in range(10_000):
        w.grad = None
        (w * w).sum().backward()
        w.data.mul_(0.5)
        if step in (500, 9_999):
            gc.collect()
            counts.append(sys.getallocatedblocks())
    assert counts[1] - counts[0] < 1000


@pytest.mark.slow("100000")
@pytest.mark.parametrize("length", [10_000, 100_000])
def test_a_long_chain_of_ops_needs_no_recursion(length):
    y = x = cg.zeros((), dtype=cg.float64, requires_grad=True)
    for _ in range(length):
        y = -y
    y.backward()
    assert x.grad.item() == 1
    del y  # freeing the chain must not recurse either


def test_a_long_traced_chain_needs_no_recursion_in_the_passes():
    def chain(x):
        for _ in range(5 * sys.getrecursionlimit()):
            x = x + 1
        return x

    graph = lower(cg.trace(chain, cg.zeros(2)), backend("cpu").machine)
    assert interpret(graph, cg.zeros(2).numpy())[0].tolist() == [5 * sys.getrecursionlimit()] * 2
