"""Arithmetic that a Vulkan device may lack, or do roughly, against NumPy's."""

import os
from unittest import mock

import numpy as np
import pytest
from building import build_pure
from primitive_table import TABLE, assert_matches, describe, graph_of, samples, to_torch

import compiled_grad as cg
from compiled_grad.ir import interpret
from compiled_grad.ir.eager.value import apply
from compiled_grad.ir.graph import PRIMITIVES
from compiled_grad.ir.types import bool_, float16, float32, float64, int8, int32, int64
from compiled_grad.passes.emit import mlir
from compiled_grad.passes.emit.mlir import Register
from compiled_grad.runtime import executable, targets
from compiled_grad.runtime.executable import Executable

FULL = os.environ.get("COMPILED_GRAD_FULL") == "1"
on_vulkan = pytest.mark.parametrize("target", ["vulkan"], indirect=True)


@pytest.fixture
def only_32_bits(monkeypatch):
    """Whatever is float64 goes to the host. An executable that still has a 64-bit type is refused."""
    monkeypatch.setattr(executable, "has_feature", lambda driver, category, key: not key.endswith("64"))
    monkeypatch.setattr(targets, "has_double_tensors", lambda graph: False)


def random_bits(dtype, seed, count=4000):
    size = np.dtype(dtype).itemsize
    return np.frombuffer(np.random.default_rng(seed).bytes(count * size), dtype).copy()


def results(function, target, *arguments):
    graph = build_pure(function, *arguments)
    with np.errstate(all="ignore"):
        return zip(Executable(graph, target)(*arguments), interpret(graph, *arguments), strict=True)


@on_vulkan
def test_int64_as_pairs(target, only_32_bits):
    counts = random_bits(np.int64, 0) % 66 - 1
    x, y = random_bits(np.int64, 1) >> counts, random_bits(np.int64, 2) >> counts[::-1]
    edges = np.array([-(2**63), -(2**32), -(2**31), -1, 0, 1, 2**31, 2**32 - 1, 2**63 - 1, 2**40 + 2**16 + 1])
    x[:100], y[:100] = np.repeat(edges, 10), np.tile(edges, 10)

    def ops(x, y, counts, floats):
        found = [apply(op, x, y) for op in "add sub mul div rem maximum eq ne lt le and or xor".split()]  # noqa: SIM905
        found += [x << counts, x >> counts, -x, apply("abs", x), floats.cast(int64), x.sum([0])]
        return found + [x.cast(dtype).cast(int64) for dtype in (bool_, int8, int32)] + [x.cast(float32)]

    for actual, expected in results(ops, target, x, y, counts, random_bits(np.float32, 3)):
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.slow
@on_vulkan
def test_the_host_has_each_float64_primitive(target, only_32_bits):
    ops = [op for op in TABLE if PRIMITIVES[op].kind in ("elementwise", "reduction") or op == "gather"]
    ops = [op for op in ops if FULL or op not in ("sin", "cos")]  # IREE takes long to compile those
    cases = [(op, x) for op in ops for x in samples(op, [float64])[None if op == "cast" else -1 :]]
    graph, arguments = graph_of(cases)
    expected = interpret(graph, *arguments)
    for (op, sample), actual, wanted in zip(cases, Executable(graph, target)(*arguments), expected):
        assert_matches(op, to_torch(actual), to_torch(wanted), describe(op, sample))


@on_vulkan
def test_the_hosts_casts_are_exact(target, only_32_bits):
    singles, integers = random_bits(np.float32, 0), random_bits(np.int64, 1) >> np.arange(4000) % 64
    with np.errstate(all="ignore"):  # halfway between two float32, and either side of that
        near = singles.astype(np.float64) + np.spacing(singles).astype(np.float64) / 2
        near *= 1 + (np.arange(4000) % 3 - 1) * 2.0**-52

    def casts(singles, integers, near, any):
        narrowed = [x.cast(dtype) for x in (near, any) for dtype in (float32, int64, bool_)]
        return [singles.cast(float64), integers.cast(float64), near.cast(float16), *narrowed]

    for actual, expected in results(casts, target, singles, integers, near, random_bits(np.float64, 2)):
        np.testing.assert_array_equal(actual, expected)


@on_vulkan
def test_the_host_copies_each_calls_own_buffers(target, only_32_bits):
    triple = Executable(build_pure(lambda x: [x * 3], np.zeros(())), target)
    found = [triple(np.array(float(n))) for n in range(6)]
    assert [x.item() for (x,) in found] == [0, 3, 6, 9, 12, 15]


@on_vulkan
def test_a_loops_floats_and_random_draws_need_no_64_bit_type(target, only_32_bits):
    def program(x):
        return cg.fori_loop(0, 3, lambda i, y: y * (i * 0.1 + 1) + cg.randn(5), x)

    expected = program(cg.ones(5))
    cg.manual_seed(0)
    np.testing.assert_allclose(cg.compile(program, target=target)(cg.ones(5)), expected, 1e-5)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_division_and_roots_are_exact_where_the_machines_are_rough(dtype, monkeypatch, tmp_path):
    """The CPU stands for a GPU that multiplies by a reciprocal, and whose root is two ulps off."""
    divide, call, config = mlir._binary("divf", "divsi"), Register.call, targets.backend("cpu")

    def roughly(x, op, *others):
        exact = call(x, op, *others)
        return exact * (1 + 2 * float(np.finfo(dtype).eps)) if op == "math.sqrt" else exact

    monkeypatch.setenv("COMPILED_GRAD_CACHE", str(tmp_path))  # which cannot know of these patches
    monkeypatch.setattr(Register, "__truediv__", lambda x, y: x * divide(x.like(1), y))
    monkeypatch.setattr(Register, "call", roughly)
    x, y = np.random.default_rng(0).integers(1, 100, (2, 4000)).astype(dtype)
    x[:2000], y[:2000] = (np.nan_to_num(random_bits(dtype, seed, 2000)) for seed in (0, 1))
    huge = np.finfo(dtype).max / 1.5
    x[:4], y[:4] = [0, 1, np.inf, huge], [0, 0, 2, huge]
    tiny, small = np.finfo(dtype).tiny, np.finfo(dtype).tiny / np.finfo(dtype).eps ** 2
    x[abs(x) < tiny], y[abs(y) < tiny] = 0, 0

    def ops(x, y):
        return [x / y, apply("rem", x, y), apply("sqrt", x)]

    with mock.patch.object(
        executable,
        "backend",
        lambda _: config._replace(machine=config.machine._replace(fast_math=True, vector_bytes=4)),
    ):
        for actual, expected in results(ops, "cpu", x, y):
            is_small = abs(expected) < small
            np.testing.assert_array_equal(actual[~is_small], expected[~is_small])
            np.testing.assert_allclose(actual[is_small], expected[is_small], 1e-6, tiny)
