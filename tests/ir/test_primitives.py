import numpy as np
import pytest
import scipy.special
from primitive_table import (
    MADE_FROM,
    TABLE,
    assert_matches,
    describe,
    differentiable,
    graph_of,
    samples,
    to_torch,
)

from compiled_grad.ir import interpret
from compiled_grad.ir.graph import PRIMITIVES
from compiled_grad.ir.types import DTYPES
from compiled_grad.passes.autodiff import differentiate
from compiled_grad.passes.pipeline import stages
from compiled_grad.passes.target import GPU


def test_every_primitive_has_an_entry():
    assert {*TABLE, *MADE_FROM, "callback"} == set(PRIMITIVES)
    assert all(differentiable(op) for op, primitive in PRIMITIVES.items() if primitive.derivatives)


@pytest.mark.parametrize("op", MADE_FROM)
def test_samples_reach_the_primitives_that_only_passes_make(op):
    graph, _ = graph_of([(MADE_FROM[op], samples(MADE_FROM[op])[0])])
    assert op in {node.op for _, stage in stages(graph, GPU) for node in stage.nodes}


@pytest.mark.parametrize("op", TABLE)
def test_interpreter_matches_pytorch(op):
    for sample in samples(op):
        graph, arguments = graph_of([(op, sample)])
        (actual,) = interpret(graph, *arguments)
        expected = TABLE[op].reference(*map(to_torch, sample.operands), **sample.attrs)
        assert_matches(op, to_torch(actual), expected, describe(op, sample))


def assert_gradient_matches_finite_differences(graph, arguments, label):
    """Returns the graph with its backward, and that one's arguments."""
    floats = [i for i, x in enumerate(arguments) if x.dtype == np.float64]
    weights = [np.random.default_rng(1).normal(size=node.type.shape) for node in graph.outputs]

    def loss(position, index, step):
        moved = [x.copy() for x in arguments]
        moved[position][index] += step
        return sum((y * weight).sum() for y, weight in zip(interpret(graph, *moved), weights))

    both = differentiate(graph, floats)
    gradients = interpret(both, *(x.copy() for x in arguments), *weights)[len(weights) :]
    for position, gradient in zip(floats, gradients, strict=True):
        slopes = [
            (loss(position, i, 1e-6) - loss(position, i, -1e-6)) / 2e-6 for i in np.ndindex(gradient.shape)
        ]
        np.testing.assert_allclose(gradient.ravel(), slopes, 1e-6, 1e-7, err_msg=label)
    return both, arguments + weights


@pytest.mark.parametrize("op", [op for op in TABLE if differentiable(op)])
def test_first_and_second_derivatives_match_finite_differences(op):
    for sample in differentiable(op):
        graph, arguments = graph_of([(op, sample)])
        if not graph.outputs[0].type.dtype.is_floating_point:
            continue
        both, arguments = assert_gradient_matches_finite_differences(graph, arguments, describe(op, sample))
        if op not in ("amax", "amin"):  # their samples have ties, where the gradient jumps
            assert_gradient_matches_finite_differences(both, arguments, f"second, {describe(op, sample)}")


@pytest.mark.parametrize("dtype", DTYPES.values())
def test_where_keeps_every_bit_under_a_large_mask(dtype):
    data = np.random.default_rng(0)
    mask, x = data.random((100, 100)) < 0.5, data.choice([-0.0, 1, 100], (100, 200)).astype(dtype.numpy)
    other = np.asarray(np.nan if dtype.is_floating_point else 0, dtype.numpy)
    actual = PRIMITIVES["where"].evaluate(mask, x[:, ::2], other)
    assert actual.tobytes() == np.where(mask, x[:, ::2], other).tobytes()


def test_erf_in_float32_is_within_two_units_of_the_last_place():
    x = np.concatenate([np.linspace(-5, 5, 100_001), np.logspace(-37, 0, 10_000)]).astype(np.float32)
    exact = scipy.special.erf(x.astype(np.float64))
    assert (abs(PRIMITIVES["erf"].evaluate(x) - exact) <= 2 * np.spacing(abs(exact).astype(np.float32))).all()
