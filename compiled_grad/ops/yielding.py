"""Weak operands in the ops that move, join, reduce or multiply elements. `pointwise` sees to its own."""

import functools
from collections.abc import Callable, Collection
from functools import reduce
from typing import Any, TypeVar, cast

from ..core import tree
from ..core.state import State
from ..core.tensor import Tensor, read, state_of, wrap
from ..core.weak import Weak, exact_value, is_weak, is_weak_float, ordinary, shadow_of, weak_of
from ..ir.eager.value import Value
from ..ir.types import DType, float64
from .masked import Masked
from .promotion import default, promote_types, value_of

F = TypeVar("F", bound=Callable[..., Any])
_SUSPECTS = frozenset({Weak, list, tuple})


def weak(value: Value) -> Tensor:
    """A new weak tensor."""
    return weakened(wrap(value))


def weakened(tensor: Tensor) -> Tensor:
    """The weak tensor whose digits this one has."""
    if not tensor.dtype.is_floating_point or tensor.dtype is default.dtype:
        return weak_of(state_of(tensor))
    return weak_of(State.holding(read(tensor).cast(default.dtype)), tensor)


def digits(operand: Any) -> Any:
    """The other way: an ordinary tensor with all the digits of a weak one."""
    if type(operand) is not Weak:
        return operand
    if (shadow := shadow_of(operand)) is None:
        return ordinary(operand)
    value = exact_value(operand)
    return shadow if value.storage is state_of(shadow).variable.storage else wrap(value)


def _has_weak(items: Collection[Any]) -> bool:
    if _SUSPECTS.isdisjoint(map(type, items)):
        return False
    return any(type(x) is Weak or (type(x) in (list, tuple) and Weak in map(type, x)) for x in items)


def yielding(compute: F) -> F:
    """Weak floats take the dtype of the other floating operands. Without any, the result is weak."""

    @functools.wraps(compute)
    def call(*args: Any, **keywords: Any) -> Any:
        if not (_has_weak(args) or (keywords and _has_weak(keywords.values()))):
            return compute(*args, **keywords)
        leaves, structure = tree.flatten((args, keywords))

        def run(convert: Callable[[Tensor], Tensor]) -> Any:
            args, keywords = tree.unflatten(structure, (convert(x) if is_weak(x) else x for x in leaves))
            return compute(*args, **keywords)

        tensors = [x for x in leaves if isinstance(x, Tensor)]
        if not is_weak(tensors[0]) and not any(map(is_weak_float, tensors)):  # such as an index
            return compute(*args, **keywords)
        if dtypes := [x.dtype for x in tensors if x.dtype.is_floating_point and not is_weak(x)]:
            return run(functools.partial(_as, reduce(promote_types, dtypes)))
        if any(isinstance(x, DType) for x in leaves):  # the caller chose
            return run(digits if keywords.get("dtype") else ordinary)
        return _weak_results(run)

    return cast(F, call)


def _as(dtype: DType, tensor: Tensor) -> Tensor:
    return (
        wrap(value_of(tensor, dtype))
        if is_weak_float(tensor) and tensor.dtype is not dtype
        else ordinary(tensor)
    )


def _weak_results(run: Callable[[Callable[[Tensor], Tensor]], Any]) -> Any:
    given: list[Tensor] = []

    def noted(tensor: Tensor) -> Tensor:
        given.append(digits(tensor))
        return given[-1]

    results, structure = tree.flatten(run(noted))
    if any(type(x) is Masked for x in results):
        return run(ordinary)
    memory = {state_of(x).variable.storage for x in given if x.dtype is float64}
    if any(isinstance(x, Tensor) and state_of(x).variable.storage in memory for x in results):
        views = tree.flatten(run(ordinary))[0]  # which a write must pass through, as ever
        return tree.unflatten(structure, (weak_of(state_of(x), shadow) for x, shadow in zip(views, results)))
    return tree.unflatten(structure, (weakened(x) if isinstance(x, Tensor) else x for x in results))
