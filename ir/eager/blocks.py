"""Evaluate an elementwise formula a block at a time, so that its steps stay in the cache and make no values.

A formula is written with arithmetic operators and elementwise primitives, which take NumPy arrays too.
"""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import lru_cache, partial, wraps
from typing import Any

import numpy as np

from ..context import QUIET, context
from ..graph import type_of
from ..placement import HOST
from ..types import Array, DType, Type, broadcast_shapes, float32, float64
from .storage import Storage, compute
from .value import Value, trail_of

BLOCK = 1 << 15  # elements


_FLOATS = (float32, float64)  # only for these do all of NumPy's operators mean what the primitives do


def runs_on_arrays(storage: Storage, dtypes: Collection[DType] = _FLOATS) -> bool:
    return context.graph is None and storage.device == HOST and storage.type.dtype in dtypes


def evaluated(type: Type, function: Callable[..., Any], *arrays: Any) -> Value:
    """A value without history, from a function of NumPy's that returns new memory."""
    return Value.over(Storage(compute(type, function, arrays, {}), type))


def blockwise(formula: Callable[..., Value], dtypes: Collection[DType] = _FLOATS) -> Callable[..., Value]:
    """For a formula of values of one dtype. It goes step by step if it is traced or must leave history.

    The result has that dtype too, unless the formula takes another as the keyword `dtype`.
    """

    @wraps(formula)
    def apply(*operands: Value, **attrs: Any) -> Value:
        arrays = []
        for x in operands:
            fits = isinstance(x, Value) and runs_on_arrays(x.storage, dtypes)
            if not fits or (x.step and context.recording):
                return formula(*operands, **attrs)
            arrays.append(x.storage.view(x.layout))
        type, is_short = _result_type(attrs.get("dtype"), *map(type_of, operands))
        bound = partial(formula, **attrs) if attrs else formula
        result = evaluated(type, bound if is_short else partial(_in_blocks, bound, type), *arrays)
        result.trail = trail_of(formula.__name__, operands, None)
        return result

    return apply


@lru_cache(maxsize=1 << 10)
def _result_type(dtype: DType | None, *operands: Type) -> tuple[Type, bool]:
    """And whether it is too short for blocks."""
    type = Type(broadcast_shapes(*(x.shape for x in operands)), dtype or operands[0].dtype)
    return type, int(type.size) <= 2 * BLOCK


def _in_blocks(formula: Callable[..., Any], type: Type, *operands: Array) -> Array:
    result = np.empty(type.shape, type.dtype.numpy)
    arrays = [x if x.shape in (result.shape, ()) else np.broadcast_to(x, result.shape) for x in operands]
    evaluate_into([result], lambda *blocks: [formula(*blocks)], arrays)
    return result


def evaluate_into(targets: Sequence[Array], formula: Callable[..., Any], operands: Sequence[Any]) -> None:
    """The formula has a result for each target.

    An operand is a number or has their shape. It may be a target, but not overlap one otherwise.
    """
    quietly, parts = QUIET.copy().run, operands
    for block in _blocks(targets[0].shape):
        if block is not ...:
            parts = [x[block] if isinstance(x, np.ndarray) and x.ndim else x for x in operands]
        for target, result in zip(targets, quietly(formula, *parts)):
            if result is not target:
                target[block] = result


def _blocks(shape: tuple[int, ...]) -> Iterator[Any]:
    if math.prod(shape) <= BLOCK:
        yield ...
    elif (row := math.prod(shape[1:])) <= BLOCK:
        yield from ((slice(start, start + BLOCK // row),) for start in range(0, shape[0], BLOCK // row))
    else:
        yield from ((index, *block) for index in range(shape[0]) for block in _blocks(shape[1:]))
