"""The windows that convolutions and pooling slide over an input."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from ...core.tensor import Tensor, current_trace
from ...core.trace import NoValue, Sources
from ...ir.context import context
from ...ir.eager.value import Value
from ...ir.errors import ProgramError
from ...ir.layout import Layout, contiguous
from ...ir.primitives.memory import constant
from ...ir.sizes import Shape
from ...ops.arguments import integers, repeated
from ...ops.joining import padded

F = TypeVar("F", bound=Callable[..., Any])


class Window(NamedTuple):
    """How a window moves along one spatial axis."""

    size: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def reach(self) -> int:
        return (self.size - 1) * self.dilation + 1

    def positions(self, length: Any) -> Any:
        return (length + self.before + self.after - self.reach) // self.stride + 1

    def span(self, count: int) -> int:
        """The least length that has room for `count` positions."""
        return (count - 1) * self.stride + self.reach - self.before - self.after


def windows_of(x: Value, windows: Sequence[Window], fill: Any = 0) -> Value:
    """[batch, channels, *space] as [batch, *positions, channels, *window]."""
    counts = [window.positions(length) for window, length in zip(windows, x.shape[2:])]
    if any(count < 1 for count in counts):
        sizes = tuple(window.reach for window in windows)
        raise ProgramError(
            f"a window of size {sizes} does not fit an input of shape {x.shape} with its padding"
        )
    x = padded(x, [(0, 0), (0, 0), *((window.before, window.after) for window in windows)], fill)
    return x.view(window_layout(x.shape, windows, counts))


def window_layout(base: Shape, windows: Sequence[Window], counts: Sequence[Any]) -> Layout:
    batch, channel, *space = contiguous(base).strides
    shape = (base[0], *counts, base[1], *(window.size for window in windows))
    moves = [stride * window.stride for stride, window in zip(space, windows)]
    taps = [stride * window.dilation for stride, window in zip(space, windows)]
    return Layout(shape, (batch, *moves, channel, *taps))


def table(x: Value) -> Value:
    """Positions or weights. Unless a size is dynamic, they are worked out once, while tracing."""
    with suppress(NoValue):
        return constant(value=current_trace().evaluate(x, Sources.CONSTANTS)) if context.graph else x
    return x


def channels_first(x: Value, rank: int) -> Value:
    return x.permute([0, rank + 1, *range(1, rank + 1)])


def sliding(sizes: Sequence[int], stride: Any, padding: Any, dilation: Any) -> list[Window]:
    rank = len(sizes)
    sizes, strides, dilations = (integers(repeated(x, rank)) for x in (sizes, stride, dilation))
    if padding == "same" and set(strides) == {1}:
        totals = [(size - 1) * gap for size, gap in zip(sizes, dilations)]
        widths = [(total // 2, total - total // 2) for total in totals]
    elif isinstance(padding, str) and padding != "valid":
        raise ProgramError(f'padding must be numbers, "valid", or "same" with stride 1, not {padding!r}')
    else:
        widths = [(width, width) for width in integers(repeated(0 if padding == "valid" else padding, rank))]
    if any(x < 1 for x in (*sizes, *strides, *dilations)) or any(before < 0 for before, _ in widths):
        raise ProgramError(
            f"size {tuple(sizes)}, stride {stride} and dilation {dilation} must be positive, "
            f"and padding {padding} not negative"
        )
    return list(map(Window, sizes, strides, dilations, *zip(*widths)))


def for_each_rank(make: Callable[[int], F]) -> list[F]:
    """The function for 1, 2 and 3 spatial axes, named as PyTorch's are."""
    functions = [make(rank) for rank in (1, 2, 3)]
    for rank, function in enumerate(functions, 1):
        function.__name__ = function.__qualname__ = f"{function.__name__}{rank}d"
    return functions


def is_batch(input: Tensor, rank: int, name: str) -> bool:
    """Whether an input with `rank` spatial axes has a batch axis before its channels."""
    if input.ndim - rank not in (1, 2):
        raise ProgramError(
            f"{name} needs {rank + 1} or {rank + 2} dimensions, and the shape is {tuple(input.shape)}"
        )
    return input.ndim == rank + 2
