"""Pooling, over windows of a given size or over as many as the result needs."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from ...core.autocast import SINGLE_ON_CPU, autocasting
from ...core.tensor import Tensor, read, wrap
from ...ir.eager.value import Value, full, with_derivative
from ...ir.errors import ProgramError
from ...ir.primitives.elementwise import eq, maximum, minimum, ne, where
from ...ir.primitives.memory import gather, iota
from ...ir.primitives.reductions import amax, amin
from ...ir.sizes import at_most, product
from ...ir.types import bool_, int32, limits_of
from ...ops.arguments import integer, repeated
from ...ops.formats import image_order
from ...ops.promotion import working
from ...ops.reductions import Axes
from .windows import Window, channels_first, for_each_rank, is_batch, sliding, table, windows_of

# From an input and a fill, to its windows as `windows_of` lays them out.
Patches = Callable[[Value, Any], Value]


def _batch(input: Tensor, rank: int) -> Value:
    return read(input if is_batch(input, rank, f"{rank}-d pooling") else input[None])


def _require_channels(input: Tensor, rank: int) -> None:
    if input.ndim > rank and input.shape[-rank - 1] == 0:
        raise ProgramError(f"an input of shape {tuple(input.shape)} has no channels to pool")


def _window_axes(rank: int) -> Axes:
    return tuple(range(rank + 2, 2 * rank + 2))


def _result(pooled: Value, input: Tensor, rank: int) -> Tensor:
    pooled = channels_first(pooled.reshape(pooled.shape[: rank + 2]), rank)
    return wrap(pooled.reshape(pooled.shape[-input.ndim :]), image_order(input))


def _first_match(x: Value, largest: Value, labels: Value, limit: Any, axes: Axes) -> Value:
    return amin(where(eq(x, largest) | ne(x, x), labels, limit), axes=axes)


def _first_largest(g: Value, x: Value, out: Value, axes: Axes) -> Value:
    window = x.shape[axes[0] :]
    tap = iota(size=product(window)).reshape(window).cast(int32)
    return where(eq(tap, _first_match(x, out, tap, product(window), axes)), g, 0)


def _largest(input: Tensor, rank: int, patches_of: Patches, return_indices: bool) -> Any:
    x, axes = _batch(input, rank), _window_axes(rank)
    patches = patches_of(x, limits_of(x.dtype)[0])
    largest = amax(patches.with_step(None), axes=axes)
    result = _result(with_derivative("max_pool", largest, [patches], _first_largest, axes=axes), input, rank)
    if not return_indices:
        return result
    area = product(x.shape[2:])
    places = patches_of(iota(size=area).reshape((1, 1, *x.shape[2:])), area)
    return result, _result(_first_match(patches, largest, places, area, axes), input, rank)


def _mean(input: Tensor, rank: int, patches_of: Patches, counts: Sequence[Any]) -> Tensor:
    """`counts` holds, for each axis, how many elements a window counts as: one size, or a value for each."""
    x = _batch(input, rank)
    total = patches_of(x.cast(working(x.dtype)), 0).sum(_window_axes(rank))
    divisor = math.prod(
        _along(count, axis, 2 * rank + 1) if isinstance(count, Value) else count
        for axis, count in enumerate(counts)
    )
    divisor = table(divisor.cast(total.dtype)) if isinstance(divisor, Value) else divisor
    return _result((total / divisor).cast(x.dtype), input, rank)


def _along(vector: Value, axis: int, rank: int) -> Value:
    return vector.reshape(vector.shape[0] if a == axis else 1 for a in range(rank))


def _pooling_windows(
    input: Tensor, rank: int, size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool
) -> list[Window]:
    _require_channels(input, rank)
    windows = sliding(repeated(size, rank), size if stride in (None, (), []) else stride, padding, dilation)
    if any(w.before > w.size // 2 for w in windows):
        raise ProgramError(f"padding {padding} is more than half of the kernel size {size}")
    return list(map(_rounded_up, windows, input.shape[-rank:])) if ceil_mode else windows


def _rounded_up(window: Window, length: int) -> Window:
    """Pad further for a last, partial window, if that starts inside the input."""
    window = window._replace(after=min(window.after + window.stride, window.reach) - 1)
    if not isinstance(length, int):
        return window
    return window._replace(after=window.after + window.span(window.positions(length)) - length)


def _max_pool(rank: int) -> Callable[..., Any]:
    def max_pool(
        input: Tensor,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        dilation: Any = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Tensor | Any:
        """The largest element of each window, and with `return_indices`, its flat position."""
        windows = _pooling_windows(input, rank, kernel_size, stride, padding, dilation, ceil_mode)
        return _largest(input, rank, lambda x, fill: windows_of(x, windows, fill), return_indices)

    return max_pool


def _avg_pool(rank: int) -> Callable[..., Tensor]:
    def avg_pool(
        input: Tensor,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Tensor:
        """The mean of each window. `stride` is by default `kernel_size`."""

        def count(window: Window, length: Any) -> Any:
            margin = window.before if count_include_pad else 0
            if max(window.before, window.after) <= margin:
                return window.size
            starts = iota(size=window.positions(length)) * window.stride - window.before
            return minimum(starts + window.size, length + margin) - maximum(starts, -margin)

        if divisor_override == 0:
            raise ProgramError("divisor_override must not be zero")
        windows = _pooling_windows(input, rank, kernel_size, stride, padding, 1, ceil_mode)
        counts = [divisor_override] if divisor_override else list(map(count, windows, input.shape[-rank:]))
        return _mean(input, rank, lambda x, fill: windows_of(x, windows, fill), counts)

    return avg_pool


def _adaptive_windows(input: Tensor, rank: int, output_size: Any) -> tuple[Patches, list[Any]]:
    """Windows that cover each axis as evenly as they can, and their sizes."""
    lengths: Any = _batch(input, rank).shape[2:]
    counts = [
        n if count is None else integer(count) for n, count in zip(lengths, repeated(output_size, rank))
    ]
    if any(size < 1 for size in (*counts, *lengths)):
        raise ProgramError(f"an input of shape {tuple(input.shape)} cannot be pooled to size {output_size}")
    if all(at_most(n % count, 0) for n, count in zip(lengths, counts)):
        steps = [n // count for n, count in zip(lengths, counts)]
        return lambda x, fill: windows_of(x, sliding(steps, steps, 0, 1)), steps
    starts = [iota(size=count) * n / count for n, count in zip(lengths, counts)]
    stops = [((iota(size=count) + 1) * n + (count - 1)) / count for n, count in zip(lengths, counts)]

    def patches_of(x: Value, fill: Any) -> Value:
        indices, inside = [], full(True, bool_)
        for axis, (n, count) in enumerate(zip(lengths, counts)):
            start, stop = (_along(ends[axis], axis, 2 * rank) for ends in (starts, stops))
            places = start + _along(iota(size=_widest(n, count)), rank + axis, 2 * rank)
            indices.append(table(minimum(places, stop - 1)))
            inside = inside & (places < stop)
        patches = gather(x.permute([*range(2, rank + 2), 0, 1]), *indices)
        patches = where(table(inside).reshape((*inside.shape, 1, 1)), patches, fill)
        return patches.permute([2 * rank, *range(rank), 2 * rank + 1, *range(rank, 2 * rank)])

    return patches_of, [stop - start for start, stop in zip(starts, stops)]


def _widest(length: Any, count: Any) -> Any:
    """Of the adaptive windows. Each starts at a multiple of `common / count`."""
    common = math.gcd(length, count) if isinstance(length, int) and isinstance(count, int) else 0
    return (length - common - 1) // count + 2


def _adaptive_max_pool(rank: int) -> Callable[..., Any]:
    def adaptive_max_pool(input: Tensor, output_size: Any, return_indices: bool = False) -> Tensor | Any:
        """The largest element of each of the windows that give `output_size`."""
        _require_channels(input, rank)
        return _largest(input, rank, _adaptive_windows(input, rank, output_size)[0], return_indices)

    return adaptive_max_pool


def _adaptive_avg_pool(rank: int) -> Callable[..., Tensor]:
    def adaptive_avg_pool(input: Tensor, output_size: Any) -> Tensor:
        """The mean of each of the windows that give `output_size`."""
        return _mean(input, rank, *_adaptive_windows(input, rank, output_size))

    return adaptive_avg_pool


max_pool1d, max_pool2d, max_pool3d = for_each_rank(_max_pool)
avg_pool1d, avg_pool2d, avg_pool3d = for_each_rank(_avg_pool)
adaptive_max_pool1d, adaptive_max_pool2d, adaptive_max_pool3d = for_each_rank(_adaptive_max_pool)
adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d = for_each_rank(_adaptive_avg_pool)
max_pool3d, avg_pool3d, adaptive_max_pool3d, adaptive_avg_pool3d = map(
    autocasting(SINGLE_ON_CPU), (max_pool3d, avg_pool3d, adaptive_max_pool3d, adaptive_avg_pool3d)
)
