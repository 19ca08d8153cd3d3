"""Changing an image's resolution."""

import math
from fractions import Fraction
from typing import Any

from ...core.autocast import widened_on_gpu
from ...core.dimensions import dimensions_of
from ...core.options import refuse, require_one_of
from ...core.tensor import Tensor, read, wrap
from ...ir.eager.value import Value, full
from ...ir.errors import ArgumentError, ProgramError
from ...ir.primitives.elementwise import absolute, eq, floor, maximum, minimum, where
from ...ir.primitives.memory import copy, iota
from ...ir.sizes import at_most, substitute
from ...ir.types import float32, float64, int64
from ...ops.arguments import integers, repeated
from ...ops.formats import image_order
from ...ops.gathering import slices_at
from ...ops.promotion import working
from .pooling import adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d
from .windows import table

_RANKS = {"linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}


def interpolate(
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """Resample the dimensions after the channels to `size`, or by `scale_factor`."""
    refuse(antialias=antialias)
    require_one_of("mode", mode, ("nearest", "nearest-exact", "area", *_RANKS))
    input = input if mode == "area" else widened_on_gpu(input)
    x, rank, lengths = read(input), input.ndim - 2, input.shape[2:]
    if (size is None) == (scale_factor is None):
        raise ArgumentError("interpolate needs either size or scale_factor")
    if align_corners is not None and mode not in _RANKS:
        raise ArgumentError(f"align_corners has no meaning for mode {mode!r}")
    if not 1 <= rank <= 3 or rank != _RANKS.get(mode, rank):
        raise ArgumentError(f"mode {mode!r} cannot resize an input of shape {x.shape}")
    if not mode.startswith("nearest") and not input.dtype.is_floating_point:
        raise ProgramError(f"mode {mode!r} needs floating-point numbers, not {x.type}", help="use .float()")
    if size is None:
        factors = [float(factor) for factor in repeated(scale_factor, rank)]
        size = list(map(_scaled, lengths, factors))
    sizes = integers(repeated(size, rank))
    if any(n < 1 for n in (*sizes, *lengths)):
        raise ProgramError(f"an input of shape {x.shape} cannot be resized to {sizes}")
    if mode == "area":
        return (adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d)[rank - 1](input, sizes)
    is_exact = scale_factor is None or recompute_scale_factor
    for axis, (count, factor) in enumerate(zip(sizes, [None] * rank if is_exact else factors), 2):
        if mode in _RANKS:
            x = _blend(x.cast(working(x.dtype)), axis, count, factor, mode == "bicubic", bool(align_corners))
        else:
            x = _nearest(x, axis, count, factor, 0.5 if mode == "nearest-exact" else 0)
    return wrap(copy(x).cast(input.dtype), image_order(input))


def _scaled(length: Any, factor: float) -> Any:
    """`floor(length * factor)`. A fraction stands for the factor, except where the two round apart."""
    if not (dimensions := dimensions_of([length])):
        return math.floor(length * factor)
    fraction = Fraction(factor).limit_denominator(1 << 10)
    size = length * fraction.numerator // fraction.denominator
    if fraction != factor:
        dimensions.assume_never(
            lambda at: substitute(size, at) != math.floor(int(substitute(length, at)) * factor),
            f"how {length} times {factor} rounds",
        )
    return size


def _take(x: Value, axis: int, positions: Value) -> Value:
    return slices_at(x, table(minimum(maximum(positions.cast(int64), 0), x.shape[axis] - 1)), axis)


def _nearest(x: Value, axis: int, count: Any, factor: float | None, offset: float) -> Value:
    before, length, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    times = count // length
    if isinstance(times, int) and at_most(count, times * length) and factor in (None, times):
        # A broadcast, whose gradient needs no scatter.
        copies = x.reshape((*before, length, 1, *after)).expand((*before, length, times, *after))
        return copies.reshape((*before, count, *after))
    # In float32 for every dtype, so that a position on a boundary falls on the side that it does in PyTorch.
    return _take(
        x, axis, (iota(size=count).cast(float32) + offset) * _step(length, count, factor).cast(float32)
    )


def _step(length: Any, count: Any, factor: float | None) -> Value:
    """How far apart in the input two neighbours in the result lie."""
    return full(length, float64) / count if factor is None else full(1 / factor, float64)


def _cubic(distance: Value) -> Value:
    """Keys' kernel, with a = -0.75."""
    near = (1.25 * distance - 2.25) * (distance * distance) + 1
    far = -0.75 * (((distance - 5) * distance + 8) * distance - 4)
    return where(distance <= 1, near, far)


def _blend(x: Value, axis: int, count: Any, factor: float | None, cubic: bool, align_corners: bool) -> Value:
    length, index = x.shape[axis], iota(size=count).cast(float64)
    if at_most(count, length) and at_most(length, count) and not cubic:
        return x
    if align_corners:
        centres = index * (length - 1) / maximum(full(count - 1, float64), 1)
    else:
        centres = (index + 0.5) * _step(length, count, factor) - 0.5
    if not (cubic or isinstance(count - length, int)):  # the sizes may yet be equal
        centres = where(eq(full(count, int64), length), index, centres)
    terms = []
    for offset in (-1, 0, 1, 2) if cubic else (0, 1):
        positions = floor(centres) + offset
        distance = absolute(positions - centres).reshape((count,) + (1,) * (len(x.shape) - axis - 1))
        weights = _cubic(distance) if cubic else 1 - distance
        terms.append(_take(x, axis, positions) * table(weights.cast(x.dtype)))
    return sum(terms[1:], terms[0])


def pixel_shuffle(input: Tensor, upscale_factor: int) -> Tensor:
    """Spread each r * r channels over an r by r block of pixels."""
    r = upscale_factor
    if input.ndim < 3 or r < 1 or input.shape[-3] % (r * r):
        raise ProgramError(f"the channels of shape {tuple(input.shape)} do not divide into {r} x {r} blocks")
    *batch, channels, height, width = input.shape
    blocks = input.unflatten(-3, (channels // (r * r), r, r)).movedim((-4, -3), (-3, -1))
    return wrap(
        copy(read(blocks)).reshape((*batch, channels // (r * r), height * r, width * r)), image_order(input)
    )


def pixel_unshuffle(input: Tensor, downscale_factor: int) -> Tensor:
    """Gather each r by r block of pixels into r * r channels."""
    r = downscale_factor
    if input.ndim < 3 or r < 1 or input.shape[-2] % r or input.shape[-1] % r:
        raise ProgramError(f"an image of shape {tuple(input.shape)} does not divide into {r} x {r} blocks")
    *batch, channels, height, width = input.shape
    blocks = input.reshape((*batch, channels, height // r, r, width // r, r)).movedim((-3, -1), (-4, -3))
    return wrap(
        copy(read(blocks)).reshape((*batch, channels * r * r, height // r, width // r)), image_order(input)
    )


def channel_shuffle(input: Tensor, groups: int) -> Tensor:
    """Interleave the groups of channels."""
    if input.ndim < 3 or groups < 1 or input.shape[1] % groups:
        raise ProgramError(f"the channels of shape {tuple(input.shape)} do not divide into {groups} groups")
    blocks = input.unflatten(1, (groups, input.shape[1] // groups)).transpose(1, 2)
    return wrap(copy(read(blocks)).reshape(input.shape), image_order(input))


native_channel_shuffle = channel_shuffle


def upsample(
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
) -> Tensor:
    """An older name of `interpolate`."""
    return interpolate(input, size, scale_factor, mode, align_corners)


def upsample_nearest(input: Tensor, size: Any = None, scale_factor: Any = None) -> Tensor:
    """`interpolate` in the mode "nearest"."""
    return interpolate(input, size, scale_factor)


def upsample_bilinear(input: Tensor, size: Any = None, scale_factor: Any = None) -> Tensor:
    """`interpolate` in the mode "bilinear", with aligned corners."""
    return interpolate(input, size, scale_factor, "bilinear", True)
