"""Pooling by a norm or over random windows, and the way back from a maximum's position."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

from ...core.tensor import Tensor, wrap
from ...ir.errors import ArgumentError, ProgramError
from ...ir.sizes import product
from ...ops.arguments import integers, repeated
from ...ops.creation import arange
from ...ops.promotion import working
from ...ops.random import uniform
from . import pooling
from .windows import for_each_rank, is_batch, sliding


def _lp_pool(rank: int) -> Callable[..., Tensor]:
    average, largest = (getattr(pooling, f"{kind}_pool{rank}d") for kind in ("avg", "max"))

    def lp_pool(
        input: Tensor, norm_type: float, kernel_size: Any, stride: Any = None, ceil_mode: bool = False
    ) -> Any:
        """The root of the sum of each window's powers."""
        if norm_type == 0:
            raise ArgumentError("norm_type must not be 0")
        if math.isinf(norm_type):
            sign = math.copysign(1, norm_type)
            return sign * largest(sign * input.abs(), kernel_size, stride, 0, 1, ceil_mode)
        mean = average(input**norm_type, kernel_size, stride, 0, ceil_mode)
        return (mean.where(mean != 0, 0) * product(repeated(kernel_size, rank))) ** (1 / norm_type)

    return lp_pool


def _max_unpool(rank: int) -> Callable[..., Tensor]:
    def max_unpool(
        input: Tensor,
        indices: Tensor,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        output_size: Any = None,
    ) -> Any:
        """Zeros, with each maximum put back at the position that pooling gave for it."""
        is_batch(input, rank, max_unpool.__name__)
        if indices.shape != input.shape:
            raise ProgramError(f"the indices have shape {tuple(indices.shape)}, not {tuple(input.shape)}")
        windows = sliding(repeated(kernel_size, rank), stride or kernel_size, padding, 1)
        least = [window.span(count) for window, count in zip(windows, input.shape[-rank:])]
        sizes = least if output_size is None else output_size[-rank:]
        if any(abs(size - span) >= window.stride for size, span, window in zip(sizes, least, windows)):
            raise ArgumentError(f"output_size {tuple(sizes)} is a stride or more away from {tuple(least)}")
        blank = input.new_zeros((*input.shape[:-rank], product(sizes)))
        return blank.scatter(-1, indices.flatten(-rank), input.flatten(-rank)).unflatten(-1, sizes)

    return max_unpool


def _fractional_starts(offsets: Tensor, room: int, count: int) -> Any:
    """Of the windows on one axis, for each channel's random offset. The last one ends with the axis."""
    position, step = arange(count), offsets.new_full((), room) / max(count - 1, 1)
    starts = ((position + offsets) * step).long() - (offsets * step).long()
    return starts.where(position < count - 1, room)


def _fractional_max_pool(rank: int) -> Callable[..., Any]:
    def fractional_max_pool(
        input: Tensor,
        kernel_size: Any,
        output_size: Any = None,
        output_ratio: Any = None,
        return_indices: bool = False,
        _random_samples: Any = None,
    ) -> Any:
        """The largest element of each window, where the steps between windows are drawn at random."""
        x = input if is_batch(input, rank, fractional_max_pool.__name__) else input[None]
        lengths, sizes = x.shape[2:], repeated(kernel_size, rank)
        if (output_size is None) == (output_ratio is None):
            raise ArgumentError("fractional pooling needs either output_size or output_ratio")
        if output_size is None:
            output_size = [int(n * ratio) for n, ratio in zip(lengths, repeated(output_ratio, rank))]
        counts = integers(repeated(output_size, rank))
        if not all(0 < count <= n - size + 1 for n, size, count in zip(lengths, sizes, counts)):
            raise ProgramError(f"{counts} windows of size {sizes} do not fit shape {tuple(input.shape)}")
        if _random_samples is None:
            _random_samples = wrap(uniform((*x.shape[:2], rank), working(x.dtype)))
        offsets = _random_samples[: len(x)].split(1, -1)[:: -1 if rank == 2 else 1]  # PyTorch's order
        places: Any = 0
        for axis, (offset, n, size, count) in enumerate(zip(offsets, lengths, sizes, counts)):
            taps = _fractional_starts(offset, n - size, count)[..., None] + arange(size)
            spread = (slice(None) if other % rank == axis else None for other in range(2 * rank))
            places = places * n + taps[..., *spread]
        places = places.flatten(-rank)
        largest, tap = x.flatten(2).gather(2, places.flatten(2)).view(places.shape).max(-1)
        shape = input.shape[:-rank] + counts
        if not return_indices:
            return largest.view(shape)
        return largest.view(shape), places.gather(-1, tap[..., None]).view(shape)

    return fractional_max_pool


def _with_indices(pool: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(pool)

    @functools.wraps(pool)
    def call(*args: Any, **keywords: Any) -> Any:
        return pool(**signature.bind(*args, **keywords).arguments | {"return_indices": True})

    call.__name__ = call.__qualname__ = f"{pool.__name__}_with_indices"
    call.__doc__ = f"`{pool.__name__}`, and the flat position of each maximum."
    return call


lp_pool1d, lp_pool2d, lp_pool3d = for_each_rank(_lp_pool)
max_unpool1d, max_unpool2d, max_unpool3d = for_each_rank(_max_unpool)
fractional_max_pool2d, fractional_max_pool3d = for_each_rank(_fractional_max_pool)[1:]
max_pool1d_with_indices = _with_indices(pooling.max_pool1d)
max_pool2d_with_indices = _with_indices(pooling.max_pool2d)
max_pool3d_with_indices = _with_indices(pooling.max_pool3d)
adaptive_max_pool1d_with_indices = _with_indices(pooling.adaptive_max_pool1d)
adaptive_max_pool2d_with_indices = _with_indices(pooling.adaptive_max_pool2d)
adaptive_max_pool3d_with_indices = _with_indices(pooling.adaptive_max_pool3d)
fractional_max_pool2d_with_indices = _with_indices(fractional_max_pool2d)
fractional_max_pool3d_with_indices = _with_indices(fractional_max_pool3d)
