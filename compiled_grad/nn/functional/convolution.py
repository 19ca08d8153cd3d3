"""Convolutions, as one contraction of a view of the input's windows with the weight."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ...ir.errors import ProgramError
from ...ir.layout import Layout, contiguous
from ...ir.primitives.reductions import contract, flip
from ...ir.value import Value, full, with_derivative
from ...ops.arguments import repeated
from ...ops.joining import padded
from ...ops.products import same_dtype
from ...passes.autodiff.variable import Variable
from ...tensors import Tensor, read, wrap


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

    def count(self, length: Any) -> int:
        return (int(length) + self.before + self.after - self.reach) // self.stride + 1


def windows_of(x: Value, windows: Sequence[Window], fill: Any = 0) -> Value:
    """[batch, channels, *space] as [batch, *positions, channels, *window]."""
    counts = [window.count(length) for window, length in zip(windows, x.shape[2:])]
    if min(counts) < 1:
        sizes = tuple(window.reach for window in windows)
        raise ProgramError(
            f"a window of size {sizes} does not fit an input of shape {x.shape} with its padding"
        )
    x = padded(x, [(0, 0), (0, 0), *((window.before, window.after) for window in windows)], fill)
    batch, channel, *space = contiguous(x.shape).strides
    shape = (x.shape[0], *counts, x.shape[1], *(window.size for window in windows))
    moves = [stride * window.stride for stride, window in zip(space, windows)]
    taps = [stride * window.dilation for stride, window in zip(space, windows)]
    return x.view(Layout(shape, (batch, *moves, channel, *taps)))


def channels_first(x: Value, rank: int) -> Value:
    return x.permute([0, rank + 1, *range(1, rank + 1)])


def _patches(x: Value, windows: Sequence[Window], groups: int) -> Value:
    """As [batch, *positions, group, 1, channel, *window]."""
    patches, split = windows_of(x, windows), len(windows) + 1
    return patches.reshape(
        (*patches.shape[:split], groups, 1, int(x.shape[1]) // groups, *patches.shape[split + 1 :])
    )


def _by_group(weight: Value, groups: int) -> Value:
    return weight.reshape((groups, int(weight.shape[0]) // groups, *weight.shape[1:]))


def _correlate(x: Value, filters: Value, windows: Sequence[Window]) -> Value:
    """`filters` is [group, output channel, input channel, *window]."""
    rank, (groups, outputs) = len(windows), filters.shape[:2]
    patches, filters = _patches(x, windows, int(groups)), filters.reshape((1,) * (rank + 1) + filters.shape)
    result = contract(patches, filters, axes=tuple(range(rank + 3, 2 * rank + 4)))
    return channels_first(result.reshape((*result.shape[: rank + 1], groups * outputs)), rank)


def transposed(
    x: Value, weight: Value, windows: Sequence[Window], groups: int, lengths: Sequence[Any]
) -> Value:
    """The convolution's adjoint: spread x out by the stride, and correlate it with the mirrored weight."""
    rank = len(windows)
    if any(window.stride > 1 for window in windows):
        spaced = (*x.shape[:2], *((n - 1) * window.stride + 1 for n, window in zip(x.shape[2:], windows)))
        spread = Variable.holding(full(0, x.dtype, spaced))
        region = spread.whole
        for axis, window in enumerate(windows, 2):
            region = region.slice(axis, 0, x.shape[axis], window.stride)
        spread.write(region, x)
        x = spread.finish()
    filters = _by_group(weight, groups).permute([0, 2, 1, *range(3, rank + 3)])
    for axis in range(3, rank + 3):
        filters = flip(filters, axis)
    back = [
        Window(w.size, 1, w.dilation, w.reach - 1 - w.before, int(length - n) + w.before)
        for w, length, n in zip(windows, lengths, x.shape[2:])
    ]
    return _correlate(x, filters, back)


def _input_rule(g: Value, y: Value, windows: Sequence[Window], groups: int, types: Any) -> Value:
    return transposed(g, y, windows, groups, types[0].shape[2:])


def _weight_rule(g: Value, x: Value, windows: Sequence[Window], groups: int, types: Any) -> Value:
    rank = len(windows)
    g = g.permute([0, *range(2, rank + 2), 1])
    g = g.reshape((*g.shape[:-1], groups, int(g.shape[-1]) // groups) + (1,) * (rank + 1))
    return contract(g, _patches(x, windows, groups), axes=tuple(range(rank + 1))).reshape(types[1].shape)


def _windows(sizes: Sequence[int], stride: Any, padding: Any, dilation: Any) -> list[Window]:
    rank = len(sizes)
    strides, dilations = repeated(stride, rank), repeated(dilation, rank)
    if padding == "same" and set(strides) == {1}:
        totals = [(size - 1) * gap for size, gap in zip(sizes, dilations)]
        widths = [(total // 2, total - total // 2) for total in totals]
    elif isinstance(padding, str) and padding != "valid":
        raise ProgramError(f'padding must be numbers, "valid", or "same" with stride 1, not {padding!r}')
    else:
        widths = [(width, width) for width in repeated(0 if padding == "valid" else padding, rank)]
    if min(*strides, *dilations) < 1 or min(widths)[0] < 0:
        raise ProgramError(
            f"stride {stride} and dilation {dilation} must be positive, and padding {padding} not negative"
        )
    return [Window(*parts, *width) for *parts, width in zip(sizes, strides, dilations, widths)]


def _convolution(rank: int) -> Callable[..., Tensor]:
    def conv(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Tensor:
        if input.ndim == rank + 1:
            return conv(input[None], weight, bias, stride, padding, dilation, groups)[0]
        same_dtype(conv.__name__, input, weight, bias)
        x, w = read(input), read(weight)
        fits = input.ndim == weight.ndim == rank + 2 and groups > 0 and x.shape[1] == w.shape[1] * groups
        if not fits or weight.shape[0] % groups or (bias is not None and bias.shape != w.shape[:1]):
            given = f"a weight of shape {w.shape}" + (
                "" if bias is None else f" and a bias of shape {tuple(bias.shape)}"
            )
            raise ProgramError(
                f"{conv.__name__} with groups={groups} cannot apply {given} to an input of shape {x.shape}"
            )
        windows = _windows(weight.shape[2:], stride, padding, dilation)
        result = _correlate(x.with_step(None), _by_group(w.with_step(None), groups), windows)
        result = with_derivative(
            "conv", result, [x, w], _input_rule, _weight_rule, windows=windows, groups=groups
        )
        return wrap(result if bias is None else result + read(bias).reshape(w.shape[:1] + (1,) * rank))

    conv.__name__ = f"conv{rank}d"
    return conv


conv1d, conv2d, conv3d = map(_convolution, (1, 2, 3))
