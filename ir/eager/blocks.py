"""Evaluate an elementwise formula a block at a time, so that its steps stay in the cache and make no values.

A formula is written with arithmetic operators and elementwise primitives, which take NumPy arrays too.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, wraps
from typing import Any

import numpy as np

from ..context import context
from ..graph import type_of
from ..placement import HOST
from ..types import Array, Type, broadcast_shapes, float32, float64
from .storage import QUIET, Storage, out_of_memory
from .value import Value, trail_of

BLOCK = 1 << 15  # elements


def runs_on_arrays(storage: Storage) -> bool:
    """Only for these dtypes do NumPy's operators mean what the primitives do."""
    return context.graph is None and storage.device == HOST and storage.type.dtype in (float32, float64)


def blockwise(formula: Callable[..., Value]) -> Callable[..., Value]:
    """For a formula of values of one dtype. It goes step by step if it is traced or must leave history."""

    @wraps(formula)
    def apply(*operands: Value) -> Value:
        for x in operands:
            if not (isinstance(x, Value) and runs_on_arrays(x.storage)) or (x.step and context.recording):
                return formula(*operands)
        type = _result_type(*map(type_of, operands))
        try:
            storage = Storage(QUIET.copy().run(_result, formula, [x.data for x in operands], type), type)
        except MemoryError:
            raise out_of_memory(type) from None
        return Value(storage, storage.whole, None, trail_of(formula.__name__, operands, None))

    return apply


@lru_cache(maxsize=1 << 10)
def _result_type(*operands: Type) -> Type:
    return Type(broadcast_shapes(*(x.shape for x in operands)), operands[0].dtype)


def _result(formula: Callable[..., Any], operands: Sequence[Array], type: Type) -> Array:
    if int(type.size) <= 2 * BLOCK:
        return np.asarray(formula(*operands), order="C")
    result = np.empty(type.shape, type.dtype.numpy)
    evaluate_into([result], lambda *blocks: [formula(*blocks)], operands)
    return result


@np.errstate(all="ignore")
def evaluate_into(targets: Sequence[Array], formula: Callable[..., Any], operands: Sequence[Any]) -> None:
    """The formula has a result for each target. An operand may be a target, but not overlap one otherwise."""
    shape, dtype = targets[0].shape, targets[0].dtype
    arrays = [np.asarray(x, dtype) for x in operands]
    arrays = [x if x.shape in (shape, ()) else np.broadcast_to(x, shape) for x in arrays]
    for block in _blocks(shape):
        for target, result in zip(targets, formula(*[x[block] if x.ndim else x for x in arrays])):
            target[block] = result


def _blocks(shape: tuple[int, ...]) -> Iterator[tuple[Any, ...]]:
    if math.prod(shape) <= BLOCK:
        yield (...,)
    elif (row := math.prod(shape[1:])) <= BLOCK:
        yield from ((slice(start, start + BLOCK // row),) for start in range(0, shape[0], BLOCK // row))
    else:
        yield from ((index, *block) for index in range(shape[0]) for block in _blocks(shape[1:]))
