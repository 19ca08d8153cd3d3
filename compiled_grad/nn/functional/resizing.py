"""Changing an image's resolution."""

import math
from typing import Any

import numpy as np

from ...core.autocast import widened_on_gpu
from ...core.options import refuse, require_one_of
from ...core.tensor import Tensor, read, wrap
from ...ir.eager.value import Value
from ...ir.errors import ArgumentError, ProgramError
from ...ir.primitives.memory import constant, copy
from ...ir.types import Array
from ...ops.arguments import integers, repeated
from ...ops.formats import image_order
from ...ops.gathering import slices_at
from ...ops.promotion import working
from .pooling import adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d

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
        size = [math.floor(length * factor) for length, factor in zip(lengths, factors)]
    sizes = integers(repeated(size, rank))
    if min(*sizes, *lengths) < 1:
        raise ProgramError(f"an input of shape {x.shape} cannot be resized to {sizes}")
    if mode == "area":
        return (adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d)[rank - 1](input, sizes)
    exact = scale_factor is None or recompute_scale_factor
    steps = [n / count for n, count in zip(lengths, sizes)] if exact else [1 / factor for factor in factors]
    for axis, (count, step) in enumerate(zip(sizes, steps), 2):
        if mode in _RANKS:
            x = _blend(x.cast(working(x.dtype)), axis, count, step, mode == "bicubic", bool(align_corners))
        else:
            x = _nearest(x, axis, count, step, 0.5 if mode == "nearest-exact" else 0)
    return wrap(copy(x).cast(input.dtype), image_order(input))


def _take(x: Value, axis: int, positions: Array) -> Value:
    return slices_at(x, constant(value=positions.astype(np.int64).clip(0, int(x.shape[axis]) - 1)), axis)


def _nearest(x: Value, axis: int, count: int, step: float, offset: float) -> Value:
    before, length, after = x.shape[:axis], int(x.shape[axis]), x.shape[axis + 1 :]
    if count % length == 0 and math.isclose(step * count, length):
        # A broadcast, whose gradient needs no scatter.
        copies = x.reshape((*before, length, 1, *after)).expand((*before, length, count // length, *after))
        return copies.reshape((*before, count, *after))
    # In float32 for every dtype, so that a position on a boundary falls on the side that it does in PyTorch.
    return _take(x, axis, (np.arange(count, dtype=np.float32) + offset) * np.float32(step))


def _cubic(distance: Array) -> Array:
    """Keys' kernel, with a = -0.75."""
    near = (1.25 * distance - 2.25) * distance**2 + 1
    far = -0.75 * (((distance - 5) * distance + 8) * distance - 4)
    return np.asarray(np.where(distance <= 1, near, far))


def _blend(x: Value, axis: int, count: int, step: float, cubic: bool, align_corners: bool) -> Value:
    length = int(x.shape[axis])
    if count == length and not cubic:
        return x
    centres = np.linspace(0, length - 1, count) if align_corners else (np.arange(count) + 0.5) * step - 0.5
    terms = []
    for offset in (-1, 0, 1, 2) if cubic else (0, 1):
        positions = np.floor(centres) + offset
        distance = abs(positions - centres).reshape((count,) + (1,) * (len(x.shape) - axis - 1))
        weights = _cubic(distance) if cubic else 1 - distance
        terms.append(_take(x, axis, positions) * constant(value=weights.astype(x.dtype.numpy)))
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
