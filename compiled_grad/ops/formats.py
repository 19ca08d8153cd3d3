"""The orders in which a tensor's dimensions can lie in memory."""

import enum

from ..ir.errors import ArgumentTypeError, ProgramError
from ..ir.layout import Layout


class _Constant(enum.Enum):
    def __repr__(self) -> str:
        return f"compiled_grad.{self.name}"

    __str__ = __repr__


class memory_format(_Constant):
    contiguous_format = enum.auto()
    preserve_format = enum.auto()
    channels_last = enum.auto()
    channels_last_3d = enum.auto()


class layout(_Constant):
    """There are no sparse tensors."""

    strided = enum.auto()


CONTIGUOUS, PRESERVE = memory_format.contiguous_format, memory_format.preserve_format
CHANNELS_LAST_RANKS = {memory_format.channels_last: 4, memory_format.channels_last_3d: 5}


def order_for(format: memory_format | None, source: Layout) -> tuple[int, ...]:
    """The axes of a copy of `source`, from outermost to innermost in memory."""
    rank = len(source.shape)
    if format is None or format is PRESERVE:
        return source.order
    if format is CONTIGUOUS:
        return tuple(range(rank))
    if format not in CHANNELS_LAST_RANKS:
        raise ArgumentTypeError(f"expected a memory format, and got {format!r}")
    if rank != CHANNELS_LAST_RANKS[format]:
        raise ProgramError(
            f"{format.name} needs {CHANNELS_LAST_RANKS[format]} dimensions, and the shape is {source.shape}"
        )
    return (0, *range(2, rank), 1)
