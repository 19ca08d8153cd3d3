"""What the calls `attention` and `attention_backward` share with every kernel for them.

    attention(*operands) -> y, peak, factor
    attention_backward(g, delta, peak, factor, *operands) -> dq, dk, dv, and with `of_scores` the scores' too

Each tensor has the whole batch's shape before its last two axes: what heads share is a view with stride 0.
q, k, v, y and g have one dtype. The other floats have that of the 0-d `scale`: float32 for half types.

A weight is `exp(score - peak) * factor`. One log-sum-exp would not do: beside a mask of -1e30 it would lose
the factor. `peak` is at least the lowest finite number, and a query that sees no key has a `factor` of 0.
`delta` is the sum of `g * y` along each row. These three have a last axis of size 1.
"""

from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, TypeVar

T = TypeVar("T")
DRAWS = 1 << 24
SAVED = 4  # operands of the backward call that come before the forward's


class Operands(NamedTuple, Generic[T]):
    """The operands of `attention`. A call has those that are not None, in this order."""

    q: T
    k: T
    v: T
    scale: T
    mask: T | None = None  # of the scores' shape: True where a key is seen, or else what is added
    seeds: T | None = None  # for dropout, an int32 for each query
    rate: T | None = None


def operands_of(given: Sequence[T]) -> Operands[T]:
    q, k, v, scale, *rest = given
    return Operands(q, k, v, scale, rest.pop(0) if len(rest) % 2 else None, *rest)


def draw(seed: Any, key: Any) -> Any:
    """A hash of a query's seed and a key's number, as values or registers of int32.

    A weight is dropped if this is below `rate * DRAWS`. The multipliers are those of Wellons's `lowbias32`.
    """
    x = seed + key * (0x9E3779B9 - 2**32)
    x = (x ^ (x >> 16 & 0xFFFF)) * 0x7FEB352D
    x = (x ^ (x >> 15 & 0x1FFFF)) * (0x846CA68B - 2**32)
    return x >> 8 & DRAWS - 1
