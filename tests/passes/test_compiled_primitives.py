from dataclasses import replace

import numpy as np
import pytest
from building import build_pure
from primitive_table import ALL, TABLE, assert_matches, describe, graph_of, samples, special, to_torch

from compiled_grad.ir import interpret
from compiled_grad.ir.context import here
from compiled_grad.ir.eager.value import apply
from compiled_grad.ir.graph import PRIMITIVES, Graph, Monoid
from compiled_grad.ir.layout import Layout
from compiled_grad.ir.types import Type, bool_, float16, float32, float64, int8, int64
from compiled_grad.passes.vmap import vmap
from compiled_grad.runtime.executable import Executable


def assert_compiled_matches_interpreter(cases, target):
    graph, arguments = graph_of(cases)
    expected = interpret(graph, *(x.copy() for x in arguments))
    failures = []
    for (op, sample), actual, wanted in zip(
        cases, Executable(graph, target)(*arguments), expected, strict=True
    ):
        try:
            assert_matches(op, to_torch(actual), to_torch(wanted), describe(op, sample))
        except AssertionError as failure:
            failures.append(str(failure))
    assert not failures, "\n\n".join(failures)


@pytest.mark.parametrize("dtype", ALL, ids=lambda dtype: dtype.name)
def test_compiled_primitives_match_the_interpreter(dtype, target):
    # Shapes are handled alike for every dtype, and each kernel costs Vulkan a tenth of a second.
    thorough = dtype is float32 or (target == "cpu" and dtype in (float64, float16, int8, bool_))
    cases = []
    for op in TABLE:
        found = samples(op, [dtype])
        if op == "cast" or (thorough and (target == "cpu" or PRIMITIVES[op].kind != "elementwise")):
            cases += [(op, sample) for sample in found]
        elif target == "cpu" or PRIMITIVES[op].kind == "elementwise" or op in ("amax", "gather", "update"):
            cases += [(op, sample) for sample in found[-1:]]
    assert_compiled_matches_interpreter(cases, target)


def test_no_compiler_simplifies_floats_as_if_they_were_real_numbers(target):
    def tempting(x):
        folds = [x * 0, x / 0, 0 / x, x - x, x + -x, x / x, x + 1e8 - 1e8, x + x * 1e8 - x * 1e8]
        return [
            *folds,
            x.cast(float16).cast(float32) * 3,
            apply("ne", x, x),
            apply("pow", x * 0 - np.inf, 0.5),
        ]

    x = special(float32)
    graph = build_pure(tempting, x)
    np.testing.assert_array_equal(Executable(graph, target)(x), interpret(graph, x))


def test_a_new_reduction_is_one_record(monkeypatch):
    def parity(x, *, axes):
        return np.bitwise_xor.reduce(x, axes, keepdims=True)

    record = replace(PRIMITIVES["sum"], evaluate=parity, monoid=Monoid("xor", lambda dtype: 0))
    monkeypatch.setitem(PRIMITIVES, "parity", record)
    graph, x = Graph(), np.random.default_rng(0).integers(0, 1000, (3, 5, 37))
    rows = graph.view(graph.input(Type((5, 37), int64)), Layout((2, 5, 37), (0, 37, 1)), here())
    graph.outputs = [graph.add("parity", [rows], {"axes": axes}, here()) for axes in [(2,), (0, 1)]]
    of_rows, of_pairs = Executable(vmap(graph, {0}, 3), "cpu")(x)
    assert (of_rows == np.bitwise_xor.reduce(x, 2)[:, None, :, None]).all() and not of_pairs.any()
