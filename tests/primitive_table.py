"""Sample inputs for every primitive, with PyTorch's spelling of it. Each kind of test reads this table."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from compiled_grad.ir.context import here
from compiled_grad.ir.graph import Graph
from compiled_grad.ir.layout import Layout
from compiled_grad.ir.types import (
    DTYPES,
    Type,
    bool_,
    dtype_of,
    float32,
    float64,
    int64,
    limits_of,
)

ALL = list(DTYPES.values())
FLOATS = [dtype for dtype in ALL if dtype.is_floating_point]
BITS = [dtype for dtype in ALL if not dtype.is_floating_point]
NUMBERS = [dtype for dtype in ALL if dtype is not bool_]
INTEGERS = [dtype for dtype in BITS if dtype is not bool_]


class Sample(NamedTuple):
    operands: list
    attrs: dict = {}  # noqa: RUF012
    smooth: bool = False  # whether finite differences apply


class Entry(NamedTuple):
    reference: (
        Callable  # from PyTorch tensors and the attributes; for an effect, its first operand afterwards
    )
    dtypes: list
    samples: Callable  # from a dtype
    rounds: bool = False  # whether two correct implementations may differ in the last bits


def ordinary(dtype, *shape, low=-3, high=3, seed=0):
    data = np.random.default_rng([seed, *shape]).uniform(low, high, shape)
    if not dtype.is_floating_point:
        data = np.rint(data).astype(np.int64) % 2 if dtype is bool_ else np.rint(data * 3).astype(np.int64)
    return np.asarray(data).astype(dtype.numpy)


def special(dtype):
    if dtype.is_floating_point:
        values = [0.0, -0.0, 1, -1, 0.5, -0.5, 1.5, 2, -2.5, 3, -3, 1e-3, 300, -6e4, np.inf, -np.inf, np.nan]
    else:
        values = [0, 1, -1, 2, -7, 7, 8, 31, 64, 100, *limits_of(dtype)]
    return np.array(values).astype(dtype.numpy)


def indices(*values):
    return np.array(values, np.int64)


def unary(reference, dtypes=FLOATS, rounds=False, low=-3):
    def samples(dtype):
        return [Sample([ordinary(dtype, 17, low=low)], smooth=True), Sample([special(dtype)])]

    return Entry(reference, dtypes, samples, rounds)


def binary(reference, dtypes, rounds=False, low=-3):
    def samples(dtype):
        pairs = np.array(list(itertools.product(special(dtype), repeat=2)), dtype.numpy).T
        broadcast = [ordinary(dtype, 2, 3, low=low), ordinary(dtype, 3, low=low)]
        return [Sample(broadcast, smooth=True), Sample(list(pairs.copy()))]

    return Entry(reference, dtypes, samples, rounds)


def reduction(reference, dtypes, rounds=False):
    def samples(dtype):
        rows = np.stack([special(dtype), np.roll(special(dtype), 1), np.roll(special(dtype), 5)], 1)
        with_zeros = ordinary(dtype, 3, 3, low=0) * np.array([[1, 1, 1], [1, 0, 1], [0, 1, 0]], dtype.numpy)
        return [
            Sample([ordinary(dtype, 2, 3, 2, low=0)], {"axes": (0, 2)}, smooth=True),
            Sample([with_zeros], {"axes": (1,)}, smooth=True),
            Sample([rows], {"axes": (1,)}),
        ]

    return Entry(reference, dtypes, samples, rounds)


def _guarded(reference):
    """PyTorch raises on an integer zero divisor, and traps on the lowest number over -1. We do not."""

    def divide(x, y):
        if x.is_floating_point():
            return reference(x, y)
        negates = (y == -1) & y.is_signed()
        return reference(
            torch.where(y == 0, 0, torch.where(negates, -x, x)), torch.where((y == 0) | negates, 1, y)
        )

    return divide


def _prod(x, axes):
    result = x.float() if x.is_floating_point() and x.element_size() == 2 else x
    for axis in axes:
        result = result.prod(axis, keepdim=True)
    return result.to(x.dtype)


def _contract(x, y, axes):
    wide = torch.float64 if x.is_floating_point() else torch.int64
    return (x.to(wide) * y.to(wide)).sum(axes, keepdim=True).to(x.dtype)


def _cast_samples(source):
    """From a float to an integer only what fits: PyTorch leaves the rest undefined."""
    for dtype in ALL:
        fits = source.is_floating_point and dtype in INTEGERS
        x = ordinary(source, 17, low=-100 * dtype.is_signed, high=100) if fits else special(source)
        yield Sample([x], {"dtype": dtype})
    yield Sample([ordinary(source, 3)], {"dtype": source}, smooth=True)


def _write(target, value, *index, accumulate=False):
    if not index:
        return target.copy_(value)
    for *position, row in zip(*torch.broadcast_tensors(*index), value):  # in order, so that the last wins
        target[tuple(position)] = target[tuple(position)] + row if accumulate else row
    return target


def _update(base, value, *index, layout, accumulate=False):
    _write(base.as_strided(*layout), value, *index, accumulate=accumulate)
    return base


def _write_samples(dtype, shape=(3, 2), **attrs):
    target, rows = ordinary(dtype, *shape), indices(2, 0, 2, 2)
    yield Sample([target, ordinary(dtype, 2)], attrs, smooth=True)
    yield Sample([target, ordinary(dtype, 4, 2), rows], attrs, smooth=True)
    if dtype is not bool_:
        operands = [target, ordinary(dtype, 4, low=0), rows, indices(1, 1, 0, 1)]
        yield Sample([abs(target), *operands[1:]], attrs | {"accumulate": True}, smooth=True)


def _doubling(type):
    body = Graph()
    x = body.input(type)
    whole = body.add("view", [x], {"layout": Layout(type.shape, (1,))}, here())
    body.add("write", [whole, body.add("add", [whole, whole], {}, here())], {}, here())
    return body


def _region(reference, **attrs):
    def samples(dtype):
        return [Sample([ordinary(dtype, 5)], {"body": _doubling(Type((5,), dtype))} | attrs)]

    return Entry(reference, [float32, int64], samples)


def _call_samples(dtype):
    body = Graph()
    x = body.input(Type((5,), dtype))
    body.outputs = [body.add("mul", [x, x], {}, here())]
    return [Sample([ordinary(dtype, 5)], {"name": "square", "body": body}, smooth=True)]


def torch_dtype(dtype):
    return getattr(torch, dtype.name)


TABLE = {
    "add": binary(torch.add, NUMBERS),
    "sub": binary(torch.sub, NUMBERS),
    "mul": binary(torch.mul, NUMBERS),
    "scale": binary(lambda g, factor: torch.where(g == 0, 0, g * factor), FLOATS),
    "div": binary(
        _guarded(lambda x, y: torch.div(x, y, rounding_mode=None if x.is_floating_point() else "trunc")),
        NUMBERS,
    ),
    "rem": binary(_guarded(torch.fmod), NUMBERS),
    "maximum": binary(torch.maximum, ALL),
    "minimum": binary(torch.minimum, ALL),
    "pow": binary(torch.pow, FLOATS, rounds=True, low=0.2),
    "neg": unary(torch.neg, NUMBERS),
    "abs": unary(torch.abs, NUMBERS),
    "floor": unary(torch.floor),
    "trunc": unary(torch.trunc),
    "round": unary(torch.round),
    "sqrt": unary(torch.sqrt, rounds=True, low=0.2),
    "exp": unary(torch.exp, rounds=True),
    "expm1": unary(torch.expm1, rounds=True),
    "log": unary(torch.log, rounds=True, low=0.2),
    "log1p": unary(torch.log1p, rounds=True, low=-0.8),
    "sin": unary(torch.sin, rounds=True),
    "cos": unary(torch.cos, rounds=True),
    "atan": unary(torch.atan, rounds=True),
    "tanh": unary(torch.tanh, rounds=True),
    "erf": unary(torch.erf, rounds=True),
    "eq": binary(torch.eq, ALL),
    "ne": binary(torch.ne, ALL),
    "lt": binary(torch.lt, ALL),
    "le": binary(torch.le, ALL),
    "and": binary(torch.bitwise_and, BITS),
    "or": binary(torch.bitwise_or, BITS),
    "xor": binary(torch.bitwise_xor, BITS),
    "shl": binary(torch.bitwise_left_shift, INTEGERS),
    "shr": binary(torch.bitwise_right_shift, INTEGERS),
    "where": Entry(
        torch.where,
        ALL,
        lambda dtype: [
            Sample([ordinary(bool_, 2, 3), ordinary(dtype, 3), ordinary(dtype, 2, 1)], smooth=True),
            Sample([ordinary(bool_, len(special(dtype))), special(dtype), special(dtype)[::-1].copy()]),
        ],
    ),
    "cast": Entry(lambda x, dtype: x.to(torch_dtype(dtype)), ALL, _cast_samples),
    "sum": reduction(lambda x, axes: x.sum(axes, keepdim=True, dtype=x.dtype), NUMBERS, rounds=True),
    "prod": reduction(_prod, NUMBERS, rounds=True),
    "amax": reduction(lambda x, axes: x.amax(axes, keepdim=True), ALL),
    "amin": reduction(lambda x, axes: x.amin(axes, keepdim=True), ALL),
    "contract": Entry(
        _contract,
        NUMBERS,
        lambda dtype: [
            Sample([ordinary(dtype, 3, 5, 1, low=0), ordinary(dtype, 1, 5, 4, low=0)], {"axes": (1,)}, True),
            Sample(
                [ordinary(dtype, 2, 3, 1, low=0), ordinary(dtype, 2, 3, 2, low=0)], {"axes": (1, 2)}, True
            ),
            Sample([special(dtype).reshape(-1, 1, 1), ordinary(dtype, 1, 2, 3, low=1)], {"axes": (1,)}),
            Sample([ordinary(dtype, 2, 0, 1), ordinary(dtype, 1, 0, 3)], {"axes": (1,)}, True),
        ],
        rounds=True,
    ),
    "cumsum": Entry(
        lambda x, axis: (x.double() if x.is_floating_point() else x).cumsum(axis).to(x.dtype),
        NUMBERS,
        lambda dtype: [
            Sample([ordinary(dtype, 5, 2, low=0)], {"axis": 0}, smooth=True),
            Sample([special(dtype)[-4:].copy()], {"axis": 0}),
        ],
        rounds=True,
    ),
    "argsort": Entry(
        lambda x, axis: x.argsort(dim=axis, stable=True),
        NUMBERS,
        lambda dtype: [
            Sample([np.tile(special(dtype), (2, copies)).T.copy()], {"axis": 0})
            for copies in ((2, 5) if dtype is float32 else (2,))  # a long axis takes another algorithm
        ],
    ),
    "full": Entry(
        lambda value, type: torch.full(type.shape, value, dtype=torch_dtype(type.dtype)),
        ALL,
        lambda dtype: [
            Sample([], {"value": value, "type": Type((2, 3), dtype)}) for value in limits_of(dtype)
        ],
    ),
    "empty": Entry(
        lambda type: torch.empty(type.shape),
        [float32],
        lambda dtype: [Sample([], {"type": Type((0, 3), dtype)})],
    ),
    "constant": Entry(
        lambda value: to_torch(value), ALL, lambda dtype: [Sample([], {"value": special(dtype)})]
    ),
    "iota": Entry(
        lambda size: torch.arange(size), [int64], lambda _: [Sample([], {"size": n}) for n in (0, 1, 37)]
    ),
    "copy": unary(torch.clone, ALL),
    "view": Entry(
        lambda x, layout: x.as_strided(*layout),
        ALL,
        lambda dtype: [
            Sample([ordinary(dtype, 4, 5)], {"layout": layout}, smooth=True)
            for layout in (Layout((2, 4), (2, 5), 1), Layout((3, 2, 9), (1, 0, 2)))
        ],
    ),
    "gather": Entry(
        lambda x, *index: x[index],
        ALL,
        lambda dtype: [
            Sample([ordinary(dtype, 3, 4), indices(2, 0, 2)], smooth=True),
            Sample([ordinary(dtype, 3, 4), indices([1], [1]), indices(3, 0, 3)], smooth=True),
        ],
    ),
    "write": Entry(_write, ALL, _write_samples, rounds=True),
    "update": Entry(
        _update,
        ALL,
        lambda dtype: _write_samples(dtype, (4, 4), layout=Layout((3, 2), (1, 8), 1)),
        rounds=True,
    ),
    "check": Entry(
        lambda holds, detail, **_: holds,
        [bool_],
        lambda _: [Sample([np.array(True), np.array(7)], {"kind": "index", "message": "not shown"})],
    ),
    "loop": _region(lambda x, body, times: x * 2**times, times=3),
    "kernel": _region(lambda x, body: x * 2),
    "call": Entry(lambda x, name, body: x * x, FLOATS, _call_samples, rounds=True),
}

# Only passes make these, out of the entry named. Its samples reach them on the way to compiled code.
MADE_FROM = {"halt": "check", "iterate": "loop", "result": "loop"}


def samples(op, dtypes=ALL):
    return [sample for dtype in TABLE[op].dtypes if dtype in dtypes for sample in TABLE[op].samples(dtype)]


def graph_of(cases):
    """One graph for many (op, sample) pairs, and its arguments. An effect yields its first operand."""
    graph, arguments = Graph(), []
    for op, sample in cases:
        inputs = [graph.input(Type(x.shape, dtype_of(x.dtype))) for x in sample.operands]
        node = graph.add(op, inputs, sample.attrs, here())
        node = graph.add("result", [node], {"position": 0}, here()) if node.type.results else node
        graph.outputs.append(inputs[0] if node.is_effect else node)
        arguments += [x.copy() for x in sample.operands]
    return graph, arguments


def to_torch(x):
    dtype = dtype_of(x.dtype)
    return torch.tensor(x.astype(np.float32) if dtype.is_half else x).to(torch_dtype(dtype))


def assert_matches(op, actual, expected, label):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), label
    rounds = TABLE[op].rounds and expected.is_floating_point()
    tolerance = 4 * torch.finfo(expected.dtype).eps if rounds else 0
    floor = torch.finfo(expected.dtype).tiny if rounds else 0  # denormals may flush to zero
    torch.testing.assert_close(
        actual, expected, rtol=tolerance, atol=floor, equal_nan=True, msg=lambda text: f"{label}\n{text}"
    )


def describe(op, sample):
    return f"{op}({', '.join(f'{x.dtype}{list(x.shape)}' for x in sample.operands)}) {sample.attrs}"


def differentiable(op):
    return [sample for sample in samples(op, [float64]) if sample.smooth]
