"""Totals that a loop only adds to are computed after it."""

import numpy as np
import pytest
import torch
from modes import assert_close

import compiled_grad as cg
from compiled_grad.passes.pipeline import stages
from compiled_grad.passes.target import AVX2
from compiled_grad.utils.checkpoint import checkpoint

ITERATIONS, BATCH, WIDTH = 7, 3, 20


def scan(T, step, carry, xs, reverse=False):
    if T is cg:
        return cg.scan(step, carry, xs, reverse=reverse)[0]
    for x in xs.flip(0) if reverse else xs:
        carry = step(carry, x)[0]
    return carry


def recurrence(T, xs, w, reverse=False):
    bias = w[0] * 2
    h = scan(T, lambda h, x: ((x + h @ w + bias).tanh(), None), xs[0], xs, reverse)
    return T.autograd.grad(h.square().sum(), (xs, w))


def reversed_recurrence(T, xs, w):
    return recurrence(T, xs, w, reverse=True)


def rows_of_a_strided_input(T, xs, w):
    return [scan(T, lambda total, x: (total + (x[1:].T @ x[:2]).T, None), w, xs[1::2])]


def operands_that_are_carried(T, xs, w):
    def step(carry, x):
        total, h = carry
        return (h.T @ x + total, h.sin() + x), None

    return scan(T, step, (w, xs[0]), xs)


def nested(T, xs, w):
    def outer(total, x):
        return scan(T, lambda total, y: (total + y.T @ x, None), total * 0.5, xs), None

    return [scan(T, outer, w, xs)]


def total_that_is_read(T, xs, w):
    def step(carry, x):
        total, h = carry
        return (total + x.T @ x, h + x @ total), None

    return scan(T, step, (w, xs[0]), xs)


def product_that_is_used_again(T, xs, w):
    def step(carry, x):
        return (carry[0] + (product := x.T @ x), carry[1] * 0.5 + product), None

    return scan(T, step, (w, w * 2), xs)


def rows_added_to_a_fill(T, xs, w):
    rows, total = T.full((ITERATIONS, BATCH, WIDTH), 2.0, dtype=xs.dtype), w.clone()

    def step(t):
        y = xs[t].exp()
        rows[t] += y
        total.add_(y.T @ y)

    cg.fori_loop(0, ITERATIONS, step) if T is cg else list(map(step, range(ITERATIONS)))
    return rows, total


def products_in_loops(function, *arguments):
    graph = dict(stages(cg.trace(function, *arguments), AVX2))["trim-loops"]
    return sum(node.op == "contract" for node in {*graph.all_nodes()} - {*graph.nodes})


def arguments(T):
    draw = np.random.default_rng(0).standard_normal
    arrays = draw((ITERATIONS, BATCH, WIDTH)), draw((WIDTH, WIDTH)) / WIDTH
    return [T.tensor(array, requires_grad=True) for array in arrays]


@pytest.mark.parametrize(
    "program, left",
    [
        (recurrence, 2),
        (reversed_recurrence, 2),
        (rows_of_a_strided_input, 0),
        (operands_that_are_carried, 0),
        (nested, 1),
        (total_that_is_read, 2),
        (product_that_is_used_again, 1),
        (rows_added_to_a_fill, 0),
    ],
)
def test_a_product_leaves_the_loop_only_if_it_is_just_added_up(program, left):
    def compute(xs, w):
        return [result.detach() for result in program(cg, xs, w)]

    found, expected = cg.compile(compute)(*arguments(cg)), program(torch, *arguments(torch))
    for ours, theirs in zip(found, expected, strict=True):
        assert_close(ours, theirs, 1e-10)
    assert products_in_loops(compute, *arguments(cg)) == left


def test_what_a_checkpoint_recomputes_is_not_kept_for_it():
    def gradient(xs, wide, narrow):
        def step(h, x):
            return checkpoint(lambda h: ((h + x) @ wide).tanh() @ narrow, h), None

        return cg.autograd.grad(cg.scan(step, xs[0], xs)[0].sum(), (wide, narrow))

    xs, wide, narrow = (cg.ones(shape, requires_grad=True) for shape in [(50, 2, 8), (8, 400), (400, 8)])
    graph = dict(stages(cg.trace(gradient, xs, wide, narrow), AVX2))["trim-loops"]
    assert max(node.type.size for node in graph.all_nodes() if node.op == "empty") < 50 * 400
