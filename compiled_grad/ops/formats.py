"""The orders in which a tensor's dimensions can lie in memory."""

import enum
from collections.abc import Sequence

from ..core.tensor import Tensor, state_of
from ..ir.errors import ArgumentTypeError, ProgramError
from ..ir.layout import Layout
from ..ir.sizes import Shape, estimate


class _Constant(enum.Enum):
    """An enum whose members print as attributes of the package."""

    def __repr__(self) -> str:
        return f"compiled_grad.{self.name}"

    __str__ = __repr__


class memory_format(_Constant):
    """An order of a tensor's dimensions in memory."""

    contiguous_format = enum.auto()
    preserve_format = enum.auto()
    channels_last = enum.auto()
    channels_last_3d = enum.auto()


class layout(_Constant):
    """How a tensor is stored."""

    strided = enum.auto()
    sparse_coo = enum.auto()
    sparse_csr = enum.auto()


CONTIGUOUS, PRESERVE = memory_format.contiguous_format, memory_format.preserve_format
CHANNELS_LAST_RANKS = {memory_format.channels_last: 4, memory_format.channels_last_3d: 5}


def format_of(layout: Layout) -> memory_format:
    """The format that the strides are nearest to."""
    formats = (format for format, rank in CHANNELS_LAST_RANKS.items() if rank == len(layout.shape))
    return next((format for format in formats if layout.order == order_for(format, layout)), CONTIGUOUS)


def image_order(*images: Tensor) -> tuple[int, ...] | None:
    """Layers on images keep their result's channels last if an operand has them so."""
    for layout in (state_of(image).layout for image in images):
        if not layout.is_contiguous and (format := format_of(layout)) is not CONTIGUOUS:
            return order_for(format, layout)
    return None


def order_like(shape: Shape, layouts: Sequence[Layout]) -> tuple[int, ...]:
    """As in PyTorch, two axes of a result lie in memory as in the first operand that has an opinion."""
    strides = [[abs(estimate(s)) for s in layout.expand(shape).canonical().strides] for layout in layouts]

    def outside(a: int, b: int) -> int:
        longer = int(estimate(shape[a]) > estimate(shape[b]))
        return next(filter(None, (s[a] - s[b] or longer for s in strides if s[a] and s[b])), 0)

    order = list(reversed(range(len(shape))))  # innermost first
    for i in range(1, len(order)):
        for j in reversed(range(i)):
            verdict = outside(order[j], order[i])
            if verdict < 0:
                break
            if verdict > 0:
                order[i], order[j], i = order[j], order[i], j
    return tuple(reversed(order))


def order_for(format: memory_format | None, source: Layout) -> tuple[int, ...]:
    """The axes of a copy of `source`, from outermost to innermost in memory."""
    rank = len(source.shape)
    if format is None or format is PRESERVE:
        return source.order if source.is_dense else order_like(source.shape, [source])
    if format is CONTIGUOUS:
        return tuple(range(rank))
    if format not in CHANNELS_LAST_RANKS:
        raise ArgumentTypeError(f"expected a memory format, and got {format!r}")
    if rank != CHANNELS_LAST_RANKS[format]:
        raise ProgramError(
            f"{format.name} needs {CHANNELS_LAST_RANKS[format]} dimensions, and the shape is {source.shape}"
        )
    return (0, *range(2, rank), 1)
