"""Each stage and the compiled code against the interpreter. COMPILED_GRAD_SEEDS=50 runs 50 times as many."""

import os
import random
from functools import partial
from unittest import mock

import numpy as np
import pytest
from random_graphs import KINDS, keeping_calls, random_graph

from compiled_grad.ir import interpret, verify
from compiled_grad.ir.errors import CompilerError, ProgramError, RangeError
from compiled_grad.passes.autodiff import differentiate
from compiled_grad.passes.pipeline import passes, stages
from compiled_grad.passes.target import AVX2, AVX512, GPU, NEON
from compiled_grad.runtime import executable
from compiled_grad.runtime.targets import backend

SCALE = int(os.environ.get("COMPILED_GRAD_SEEDS", 1))


def sample(kind, seed):
    """A smooth graph comes with its backward, which has shapes of its own: windows added back, long sums."""
    graph, arguments = random_graph(kind, seed)
    verify(graph, "the generator")
    if kind != "smooth":
        return graph, arguments
    data = np.random.default_rng(seed)
    cotangents = [data.normal(size=node.type.shape) for node in graph.outputs]
    return differentiate(graph, range(len(arguments))), arguments + cotangents


def outcome(run, arguments):
    """The results and the arguments afterwards; or the failed check."""
    arguments = [argument.copy() for argument in arguments]
    try:
        return run(*arguments), arguments
    except (RangeError, ProgramError) as error:
        if "check" not in error.message:
            raise
        return error, arguments


def assert_same(actual, expected, kind, label):
    for got, want in zip(actual, expected, strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype), label
        if kind == "smooth":
            np.testing.assert_allclose(got, want, 1e-9, 1e-9 * (1 + abs(want).max(initial=0)), err_msg=label)
        else:
            np.testing.assert_array_equal(got.astype(np.float64), want.astype(np.float64), err_msg=label)


def compare_stages(kind, seed, stages=stages):
    graph, arguments = sample(kind, seed)
    expected, written = outcome(partial(interpret, graph), arguments)
    for name, stage in stages(graph, keeping_calls((AVX512, GPU, AVX2, NEON)[seed % 4])):
        label = f"{kind} {seed}, after {name}"
        results, after = outcome(partial(interpret, stage), arguments)
        assert isinstance(results, Exception) == isinstance(expected, Exception), label
        if isinstance(expected, Exception):
            assert_same(after, arguments, kind, label)
        else:
            assert_same(results[: len(expected)] + after, expected + written, kind, label)


def shuffled_stages(seed, graph, target):
    """Passes in any order, but for those that refuse."""
    rng, (*others, last) = random.Random(seed), passes(target)
    for step in [*rng.sample(others, len(others)), *rng.sample(others, 8), last]:
        try:
            graph = step(graph)
        except CompilerError as error:
            assert f"`{step.name}` needs" in error.message
        else:
            verify(graph, step.name, step.leaves)
            yield step.name, graph


def compare_compiled(kind, seed, target):
    graph, arguments = sample(kind, seed)
    expected, written = outcome(partial(interpret, graph), arguments)
    config = backend(target)
    if target == "cpu":  # code for any vector width runs on any machine
        config = config._replace(machine=(config.machine, AVX2, AVX512, NEON)[seed % 4])
    with mock.patch.object(executable, "backend", lambda _: config):
        compiled = executable.Executable(graph, target, fresh=range(seed % 3, len(arguments), 2))
    results, after = outcome(compiled, arguments)
    if isinstance(expected, Exception):
        assert repr(results) == repr(expected), f"{kind} {seed}"
    else:
        assert_same(results + after, expected + written, kind, f"{kind} {seed}")


def compare_gradient(seed):
    """Along a random direction, with a central difference."""
    graph, point = random_graph("smooth", seed)
    both, arguments = sample("smooth", seed)
    cotangents, data = arguments[len(point) :], np.random.default_rng(seed + 1)
    direction = [data.normal(size=x.shape) for x in point]

    def terms(step):
        outputs = interpret(graph, *(np.array(x + step * d) for x, d in zip(point, direction)))
        return np.concatenate([(y * g).ravel() for y, g in zip(outputs, cotangents)])

    gradients = interpret(both, *arguments)[len(cotangents) :]
    slopes = (terms(1e-8) - terms(-1e-8)) / 2e-8
    found = sum((g * d).sum() for g, d in zip(gradients, direction))
    assert found == pytest.approx(slopes.sum(), abs=1e-5 * (1 + np.linalg.norm(slopes))), seed


@pytest.mark.parametrize("kind", KINDS)
def test_each_stage_keeps_the_meaning(kind):
    for seed in range((8 if kind in ("large", "smooth") else 25) * SCALE):
        compare_stages(kind, seed)


@pytest.mark.parametrize("kind", sorted(set(KINDS) - {"large"}))
def test_a_pass_keeps_the_meaning_of_any_graph_that_it_takes(kind):
    for seed in range(5 * SCALE):
        compare_stages(kind, seed, partial(shuffled_stages, seed))


@pytest.mark.parametrize("kind", KINDS)
def test_compiled_code_matches_the_interpreter(kind, target):
    for seed in range((2 if target == "cpu" else 1) * SCALE):
        compare_compiled(kind, seed, target)


def test_gradients_match_finite_differences():
    for seed in range(60 * SCALE):
        compare_gradient(seed)
