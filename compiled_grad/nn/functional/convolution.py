"""Convolutions, as one contraction of a view of the input's windows with the weight."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from ...core.autocast import HALF, autocasting
from ...core.tensor import Tensor, read, wrap
from ...ir.eager.value import Value, full, with_derivative
from ...ir.eager.variable import Variable
from ...ir.errors import ProgramError
from ...ir.primitives.memory import copy, iota
from ...ir.primitives.reductions import contract
from ...ir.sizes import at_most, estimate, floor_divide, product
from ...ir.types import Type
from ...ops.arguments import integers, repeated
from ...ops.formats import image_order
from ...ops.products import same_dtype
from ...ops.promotion import working
from ...passes.autodiff.cotangent import SMALL_WINDOW, Cotangent, Piece
from .windows import Window, channels_first, for_each_rank, is_batch, sliding, window_layout, windows_of

_WORTH_PATCHES = 40  # multiplications that take as long as storing an element and adding it up
_MOST_PIECES = 64  # each is a kernel


def _patches(x: Value, windows: Sequence[Window], groups: int) -> Value:
    """As [batch, *positions, group, 1, channel, *window]."""
    patches, split = windows_of(x, windows), len(windows) + 1
    return patches.reshape(
        (*patches.shape[:split], groups, 1, floor_divide(x.shape[1], groups), *patches.shape[split + 1 :])
    )


def _by_group(weight: Value, groups: int) -> Value:
    return weight.reshape((groups, floor_divide(weight.shape[0], groups), *weight.shape[1:]))


def _by_position(y: Value, groups: Any, ones: int) -> Value:
    """A convolution's result, as [batch, *positions, group, channel, *ones]."""
    y = y.permute([0, *range(2, len(y.shape)), 1])
    return y.reshape((*y.shape[:-1], groups, floor_divide(y.shape[-1], groups)) + (1,) * ones)


def _correlate(x: Value, filters: Value, windows: Sequence[Window]) -> Value:
    """`filters` is [group, output channel, input channel, *window]."""
    rank, (groups, outputs) = len(windows), filters.shape[:2]
    patches, filters = _patches(x, windows, int(groups)), filters.reshape((1,) * (rank + 1) + filters.shape)
    result = contract(patches, filters, axes=tuple(range(rank + 3, 2 * rank + 4)))
    return channels_first(result.reshape((*result.shape[: rank + 1], groups * outputs)), rank)


class _Phase(NamedTuple):
    """The places on one axis of a convolution's input that lie whole strides apart."""

    first: int
    places: Any
    taps: range  # those that read them, last first
    window: Window  # over the convolution's result


def _phases(window: Window, length: Any, count: Any) -> Iterator[_Phase]:
    size, stride, dilation, before, _ = window
    for first in range(stride):
        places = (length - first + stride - 1) // stride
        taps = [tap for tap in range(size) if (first + before - tap * dilation) % stride == 0]
        if taps and (not isinstance(places, int) or places > 0):
            shared, lead = math.gcd(stride, dilation), (taps[-1] * dilation - first - before) // stride
            back = Window(len(taps), 1, dilation // shared, lead, 0)
            back = back._replace(after=int(places - count) + back.reach - 1 - lead)
            yield _Phase(first, places, range(taps[-1], -1, -stride // shared), back)


def _whole_strides(window: Window, length: Any, count: Any) -> Any:
    """A dynamic length is rounded up, so that each phase has a fixed number of places more than `count`."""
    if isinstance(length, int):
        return length
    spare = 0 if at_most(length, window.span(count)) else window.stride - 1
    return -(-(window.span(count) + spare) // window.stride) * window.stride


def _suits_patches(windows: Sequence[Window], lengths: Sequence[Any], x: Value, depth: Any) -> bool:
    """Whether correlating would take a host of phases, or mostly multiply the padding around a small x."""
    if all(window.reach <= window.stride for window in windows):
        return math.prod(window.size for window in windows) >= _MOST_PIECES
    waste, shifts = 1.0, [window.size for window in windows]
    for axis, (window, length, count) in enumerate(zip(windows, lengths, x.shape[2:])):
        if isinstance(length, int) and isinstance(count, int) and count > 0:
            waste, shifts[axis] = waste * length / (count * window.stride), min(window.size, count)
    has_few_pieces = max(shifts) <= SMALL_WINDOW and math.prod(shifts) <= _MOST_PIECES
    return has_few_pieces and waste >= 1.5 and (waste - 1) * estimate(depth) >= _WORTH_PATCHES


def _added_up(x: Value, filters: Value, windows: Sequence[Window], lengths: Sequence[Any]) -> Value:
    """The adjoint by its definition: each element of x gives a patch, and those are added where they lie."""
    rank, (groups, depth, channels, *sizes) = len(windows), filters.shape
    # A copy with its channels last, so that a whole patch is one row of the product.
    rows = copy(filters.permute([0, 1, *range(3, rank + 3), 2])).cast(working(x.dtype))
    rows = rows.reshape((1,) * (rank + 1) + (groups, depth, product(sizes) * channels))
    patches = contract(_by_position(x.cast(rows.dtype), groups, 1), rows, axes=(rank + 2,))
    outer = patches.shape[: rank + 1]
    patches = patches.reshape((*outer, groups, product(sizes), channels))
    patches = patches.permute([*range(rank + 2), rank + 3, rank + 2]).reshape(
        (*outer, groups * channels, *sizes)
    )
    room = (window.before + length + max(window.after, 0) for window, length in zip(windows, lengths))
    total = Cotangent(Type((x.shape[0], groups * channels, *room), rows.dtype))
    total.add_piece(Piece(patches, window_layout(total.type.shape, windows, x.shape[2:])))
    result = total.total()
    for axis, (window, length) in enumerate(zip(windows, lengths), 2):
        result = result.slice(axis, window.before, length)
    return copy(result).cast(x.dtype)


def transposed(
    x: Value, weight: Value, windows: Sequence[Window], groups: int, lengths: Sequence[Any]
) -> Value:
    """The convolution's adjoint: for each phase of the strides, correlate x with its taps, mirrored."""
    if _suits_patches(windows, lengths, x, floor_divide(weight.shape[0], groups)):
        return _added_up(x, _by_group(weight, groups), windows, lengths)
    filters = _by_group(weight, groups).permute([0, 2, 1, *range(3, len(windows) + 3)])
    room = list(map(_whole_strides, windows, lengths, x.shape[2:]))
    result = Variable.holding(full(0, x.dtype, (x.shape[0], groups * filters.shape[1], *room)))
    for phases in itertools.product(*map(_phases, windows, room, x.shape[2:])):
        region, taps = result.whole, filters
        for axis, (phase, window) in enumerate(zip(phases, windows), 2):
            region = region.slice(axis, phase.first, phase.places, window.stride)
            taps = taps.slice(axis + 1, phase.taps.start, len(phase.taps), phase.taps.step)
        part = _correlate(x, taps, [phase.window for phase in phases])
        if all(window.stride == 1 for window in windows):
            return part
        result.write(region, part)
    return result.finish().view(result.whole._replace(shape=(*result.whole.shape[:2], *lengths)))


def _input_rule(g: Value, y: Value, windows: Sequence[Window], groups: int, types: Any) -> Value:
    return transposed(g, y, windows, groups, types[0].shape[2:])


def _weight_rule(g: Value, x: Value, windows: Sequence[Window], groups: int, types: Any) -> Value:
    axes = tuple(range(len(windows) + 1))
    g = _by_position(g, groups, len(axes))
    return contract(g, _patches(x, windows, groups), axes=axes).reshape(types[1].shape)


def _check_shapes(
    name: str, fits: bool, input: Tensor, weight: Tensor, bias: Tensor | None, groups: int
) -> None:
    same_dtype(name, input, weight, bias)
    if not fits:
        with_bias = "" if bias is None else f" and a bias of shape {tuple(bias.shape)}"
        raise ProgramError(
            f"{name} with groups={groups} cannot apply a weight of shape {tuple(weight.shape)}{with_bias} "
            f"to an input of shape {tuple(input.shape)}"
        )


def _divides_into_groups(input: Tensor, weight: Tensor, rank: int, groups: int) -> bool:
    return input.ndim == weight.ndim == rank + 2 and groups > 0 and weight.shape[0] % groups == 0


def _biased(result: Value, bias: Tensor | None) -> Value:
    return (
        result if bias is None else result + read(bias).reshape(bias.shape + (1,) * (len(result.shape) - 2))
    )


def _convolution(rank: int) -> Callable[..., Tensor]:
    @autocasting(HALF)
    def conv(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Tensor:
        """Slide `weight`, of shape (out, in / groups, *kernel), over each (channels, *space) input."""
        if not is_batch(input, rank, conv.__name__):
            return conv(input[None], weight, bias, stride, padding, dilation, groups)[0]
        fits = (
            _divides_into_groups(input, weight, rank, groups)
            and input.shape[1] == weight.shape[1] * groups
            and (bias is None or bias.shape == weight.shape[:1])
        )
        _check_shapes(conv.__name__, fits, input, weight, bias, groups)
        x, w, windows = read(input), read(weight), sliding(weight.shape[2:], stride, padding, dilation)
        result = _correlate(x.with_step(None), _by_group(w.with_step(None), groups), windows)
        rules = _input_rule, _weight_rule
        result = with_derivative("conv", result, [x, w], *rules, windows=windows, groups=groups)
        return wrap(_biased(result, bias), image_order(input, weight))

    return conv


def _transposed_input_rule(g: Value, y: Value, windows: Sequence[Window], groups: int) -> Value:
    return _correlate(g, _by_group(y, groups), windows)


def _transposed_weight_rule(g: Value, x: Value, windows: Sequence[Window], groups: int, types: Any) -> Value:
    return _weight_rule(x, g, windows, groups, types)


def _transposed_convolution(rank: int) -> Callable[..., Tensor]:
    @autocasting(HALF)
    def conv_transpose(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        output_padding: Any = 0,
        groups: int = 1,
        dilation: Any = 1,
    ) -> Tensor:
        """The adjoint of a convolution. `weight` has the shape (in, out / groups, *kernel)."""
        if not is_batch(input, rank, conv_transpose.__name__):
            return conv_transpose(
                input[None], weight, bias, stride, padding, output_padding, groups, dilation
            )[0]
        fits = (
            _divides_into_groups(input, weight, rank, groups)
            and input.shape[1] == weight.shape[0]
            and (bias is None or bias.shape == (weight.shape[1] * groups,))
        )
        _check_shapes(conv_transpose.__name__, fits, input, weight, bias, groups)
        windows = sliding(weight.shape[2:], stride, integers(repeated(padding, rank)), dilation)
        extras = repeated(output_padding, rank)
        if not all(0 <= extra < max(w.stride, w.dilation) for w, extra in zip(windows, extras)):
            raise ProgramError(
                f"output_padding {output_padding} must be less than the stride or the dilation"
            )
        windows = [w._replace(after=w.after - extra) for w, extra in zip(windows, extras)]
        lengths = [w.span(count) for w, count in zip(windows, input.shape[2:])]
        if any(length < 1 for length in lengths):
            raise ProgramError(
                f"padding {padding} leaves no output for an input of shape {tuple(input.shape)}"
            )
        x, w = read(input), read(weight)
        result = transposed(x.with_step(None), w.with_step(None), windows, groups, lengths)
        rules = _transposed_input_rule, _transposed_weight_rule
        result = with_derivative("conv_transpose", result, [x, w], *rules, windows=windows, groups=groups)
        return wrap(_biased(result, bias), image_order(input, weight))

    return conv_transpose


conv1d, conv2d, conv3d = for_each_rank(_convolution)
conv_transpose1d, conv_transpose2d, conv_transpose3d = for_each_rank(_transposed_convolution)


def unfold(input: Tensor, kernel_size: Any, dilation: Any = 1, padding: Any = 0, stride: Any = 1) -> Tensor:
    """Each window of an image as a column."""
    if not is_batch(input, 2, "unfold"):
        return unfold(input[None], kernel_size, dilation, padding, stride)[0]
    patches = windows_of(read(input), sliding(repeated(kernel_size, 2), stride, padding, dilation))
    shape = (patches.shape[0], product(patches.shape[3:]), product(patches.shape[1:3]))
    return wrap(patches.permute([0, 3, 4, 5, 1, 2]).reshape(shape))


def fold(
    input: Tensor, output_size: Any, kernel_size: Any, dilation: Any = 1, padding: Any = 0, stride: Any = 1
) -> Tensor:
    """The adjoint of `unfold`: each column is added to its window of an image."""
    sizes, windows = repeated(output_size, 2), sliding(repeated(kernel_size, 2), stride, padding, dilation)
    area = product(sizes)  # also the place of the padding
    places = wrap(windows_of(iota(size=area).reshape((1, 1, *sizes)), windows, area)).flatten(3).flatten(0, 2)
    if input.ndim not in (2, 3) or input.shape[-1] != len(places) or input.shape[-2] % places.shape[1]:
        raise ProgramError(
            f"an input of shape {tuple(input.shape)} is not {len(places)} windows of size {kernel_size}"
        )
    columns = input.unflatten(-2, (input.shape[-2] // places.shape[1], places.shape[1])).flatten(-2)
    total = columns.new_zeros((*columns.shape[:-1], area + 1)).index_add(-1, places.T.flatten(), columns)
    image: Tensor = total[..., :area].unflatten(-1, sizes).contiguous()
    return image


def conv_tbc(input: Tensor, weight: Tensor, bias: Tensor, pad: int = 0) -> Tensor:
    """`conv1d` of (time, batch, channels), with a weight of shape (kernel, in, out)."""
    result: Tensor = (
        conv1d(input.permute(1, 2, 0), weight.permute(2, 1, 0), bias, 1, pad).permute(2, 0, 1).contiguous()
    )
    return result
