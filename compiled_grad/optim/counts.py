"""How often each parameter has been updated: a 0-d tensor each, which belongs to the caller.

For speed a group's counts are moved into one vector, where one op advances them all. Counts that cannot
move, or that a trace has just made, advance one by one.
"""

from collections.abc import Sequence
from typing import Any

from ..core.tensor import Tensor
from ..ir.types import Type, float32
from ..ops.creation import tensor, zeros
from ..ops.joining import stack

Counts = Sequence[Any]  # by position in the group; None for a parameter that has none


def new_count(value: Any = 0) -> Tensor:
    return tensor(value, float32, device="cpu")


def lies_in(count: Tensor, vector: Tensor) -> bool:
    """Looks past a trace's proxies, since each would be one more input."""
    return count._state.variable.storage is vector._state.variable.storage


def _is_packed(counts: Counts, vector: Tensor) -> bool:
    return vector._state.layout.shape == (len(counts),) and all(
        count is None or (lies_in(count, vector) and count._state.layout == ((), (), position))
        for position, count in enumerate(counts)
    )


def pack(counts: Counts, vector: Tensor | None) -> Tensor | None:
    """The vector that holds them. A new one leaves the old to counts that the caller took out."""
    if vector is not None and _is_packed(counts, vector):
        return vector
    present = {count: position for position, count in enumerate(counts) if count is not None}
    is_shared = len(present) < sum(count is not None for count in counts)
    if is_shared or any(count._state.type != Type((), float32) for count in present):
        return None
    vector = zeros(len(counts), dtype=float32)
    for count, position in present.items():
        vector[position] = count.item()
        count.data = vector[position]
    return vector


def advance(counts: Counts, vector: Tensor | None) -> Tensor:
    """Add one to each count that is given, and return them by position."""
    if vector is not None and _is_packed(counts, vector):
        given = [count is not None for count in counts]
        vector += 1 if all(given) else tensor(given)
        return vector
    return stack([new_count(0 if count is None else count.add_(1).reshape(())) for count in counts])
