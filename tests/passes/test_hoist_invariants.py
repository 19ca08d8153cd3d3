"""What a loop computes beforehand, and what would take too much memory there."""

import pytest

import compiled_grad as cg
from compiled_grad.passes.functionalize import functionalize
from compiled_grad.passes.loops.invariants import hoist_invariants
from compiled_grad.passes.pipeline import lower
from compiled_grad.passes.target import AVX2


def hoisted_megabytes(prepare, weights):
    def step(t, x):
        for weight in weights:
            x = x @ prepare(weight)
        return x

    graph = cg.trace(lambda x: cg.fori_loop(0, 4, step, x), cg.ones(1, len(weights[0])))
    (loop,) = (node for node in hoist_invariants(functionalize(graph)).nodes if node.op == "iterate")
    return sum(arg.type.nbytes for arg in loop.args if arg.op != "input") / 2**20


@pytest.mark.parametrize(
    "prepare, dtype, size, count, expected",
    [
        (lambda w: w.float(), cg.bfloat16, 256, 4, 1),
        (lambda w: w.float(), cg.bfloat16, 2048, 2, 0),
        (lambda w: (w.float() * 0.5).T, cg.int8, 2048, 2, 0),
        (lambda w: w * 2, cg.float32, 2048, 6, 64),
        (lambda w: (w[:, :1] - w[0]).exp(), cg.float32, 5120, 1, 100),
    ],
    ids=["small", "half", "quantized", "many", "costly"],
)
def test_hoisting_is_limited_in_size(prepare, dtype, size, count, expected):
    weights = [cg.empty(size, size, dtype=dtype) for _ in range(count)]
    assert round(hoisted_megabytes(prepare, weights)) == expected


@pytest.mark.parametrize("count, copies", [(2, 2), (12, 0)])
def test_a_loop_packs_a_layers_weights_beforehand_and_not_a_models(count, copies):
    weights = [cg.empty(1024, 1024, dtype=cg.int8) for _ in range(count)]

    def step(t, x):
        for weight in weights:
            x = (x @ weight.float().T).tanh()
        return x

    graph = lower(cg.trace(lambda x: cg.fori_loop(0, 4, step, x), cg.ones(1, 1024)), AVX2)
    assert sum(node.op == "empty" and node.type.size >= 1 << 20 for node in graph.all_nodes()) == copies
