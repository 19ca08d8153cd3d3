"""How many iterations a `fori_loop` has. More than its index can count are refused, and never cut short."""

import math
from typing import Any

from ..core.tensor import Tensor, current_trace, read, wrap
from ..ir.context import context
from ..ir.eager.value import Value, full
from ..ir.errors import ArgumentError
from ..ir.primitives.control import UNBOUNDED, check
from ..ir.sizes import Size, at_most, symbol, symbols, terms
from ..ir.types import int64
from ..ops.arguments import integer
from .positions import highest

_TOO_MANY = f"a loop has at most {UNBOUNDED:,} iterations, and this one has "


def end_of(given: Any) -> Any:
    """A number, or else a tensor that the body cannot change."""
    if not isinstance(given, Tensor) or given.is_floating_point() or not context.graph:
        return integer(given)
    return given.reshape(()).to(int64, copy=True)


def count_iterations(first: Any, stop: Any) -> tuple[Size, Tensor | None]:
    """A bound on the iterations and, if only the run will tell, their number."""
    count = stop - first
    if not isinstance(count, Tensor):
        return count, _checked_size(count)
    known = current_trace().position(read(count))  # if it follows from the indices of the loops around
    if known is not None and (most := highest(known)) is not None:
        _checked_size(most)
        return most, count
    runs = stop > first  # the difference itself may wrap round
    _check(read(~runs | ((count > 0) & (count <= UNBOUNDED))))
    return UNBOUNDED, count * runs


def require_few(times: Any) -> None:
    """Of a dynamic size, the trace then holds only for the values that give the same answer."""
    is_tensor_size = any(at_most(times, symbol(name)) for name in symbols([times]))
    if _is_linear(times) and not is_tensor_size and times > UNBOUNDED:
        raise ArgumentError(_TOO_MANY + (f"{times:,}" if isinstance(times, int) else str(times)))


def _is_linear(size: Size) -> bool:
    return sum(len(names) for names, _ in terms(size)) <= 1


def _checked_size(size: Size) -> Tensor | None:
    """One that `require_few` cannot decide is checked in the run, where only a limit can stop a loop."""
    if _is_linear(size):
        return None
    count = full(0, int64)
    for names, factor in terms(size):
        count += math.prod((full(symbol(name), int64) for name in names), start=full(factor, int64))
    _check(count <= UNBOUNDED)
    return wrap(count)


def _check(holds: Value) -> None:
    check(holds, full(0, int64), kind="value", message=_TOO_MANY + "more")
