"""Read an image or a volume at any points: `grid_sample`, and `affine_grid` to make those."""

import itertools
import math
from collections.abc import Sequence

from ...core.autocast import SINGLE_ON_CPU, autocasting
from ...core.tensor import Tensor, read, wrap
from ...ir.eager.value import Value, full
from ...ir.errors import ArgumentError, ProgramError
from ...ir.primitives.elementwise import absolute, floor, maximum, ne, round_even, where
from ...ir.primitives.memory import gather, iota
from ...ir.sizes import Size
from ...ir.types import int64
from ...ops.creation import linspace
from ...ops.products import same_dtype
from ...ops.promotion import working

_CUBIC = -0.75  # the slope of Keys's kernel at 1


@autocasting(SINGLE_ON_CPU)
def grid_sample(
    input: Tensor,
    grid: Tensor,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> Tensor:
    """Interpolate at the points of `grid`: coordinates from -1 to 1, for the last dimension first."""
    if mode not in ("bilinear", "nearest", "bicubic") or padding_mode not in (
        "zeros",
        "border",
        "reflection",
    ):
        raise ArgumentError(f"grid_sample has no mode {mode!r} with padding_mode {padding_mode!r}")
    same_dtype("grid_sample", input, grid)
    rank, sizes = input.ndim - 2, input.shape[2:]
    fits = grid.ndim == input.ndim and rank in ((2,) if mode == "bicubic" else (2, 3)) and 0 not in sizes
    if not (
        fits and grid.shape[-1] == rank and grid.shape[0] == input.shape[0] and input.is_floating_point()
    ):
        raise ProgramError(
            f"grid_sample cannot read a {read(input).type} at a grid of shape {tuple(grid.shape)}"
        )
    x, dtype = read(input.movedim(1, -1)), working(input.dtype)
    points = (read(grid[..., rank - 1 - axis, None]).cast(dtype) for axis in range(rank))
    taps = [_taps(*pair, mode, padding_mode, bool(align_corners)) for pair in zip(points, sizes)]
    examples = iota(size=x.shape[0]).reshape((x.shape[0], *(1,) * rank))
    total = full(0, dtype)
    for corner in itertools.product(*taps):
        places, weights, are_inside = zip(*corner)
        read_there = gather(x, examples, *(place.reshape(place.shape[:-1]) for place in places)).cast(dtype)
        is_inside = math.prod(are_inside[1:], start=are_inside[0]) > 0
        total += where(is_inside, read_there, 0) * math.prod(weights[1:], start=weights[0])
    return wrap(total.cast(input.dtype).permute([0, rank + 1, *range(1, rank + 1)]))


def _taps(x: Value, size: Size, mode: str, padding: str, aligned: bool) -> list[tuple[Value, Value, Value]]:
    """Along one axis, the elements that a point reads: each one's place, its weight, and 1 if it exists."""
    length = full(size, int64).cast(x.dtype)
    x = (x + 1) / 2 * (length - 1) if aligned else ((x + 1) * length - 1) / 2
    x = x if mode == "bicubic" else _folded(x, length, padding, aligned)
    start = floor(x.with_step(None))
    after = x - start
    if mode == "nearest":
        start, weights = round_even(x.with_step(None)), [where(ne(x, x), x, 1)]
    elif mode == "bilinear":
        weights = [1 - after, after]
    else:
        start, weights = start - 1, [_far(after + 1), _near(after), _near(1 - after), _far(2 - after)]
    places = [start + k for k in range(len(weights))]
    places = [_folded(place, length, padding, aligned) for place in places] if mode == "bicubic" else places
    return [(x.cast(int64), w, ((x >= 0) & (x < length)).cast(int64)) for x, w in zip(places, weights)]


def _near(x: Value) -> Value:
    return ((_CUBIC + 2) * x - (_CUBIC + 3)) * x * x + 1


def _far(x: Value) -> Value:
    return (((x - 5) * x + 8) * x - 4) * _CUBIC


def _folded(x: Value, length: Value, padding: str, aligned: bool) -> Value:
    """Brought within the image, unless the padding is zeros. At its very edge a point has no gradient."""
    if padding == "zeros":
        return x
    if padding == "reflection":
        low, span = (0, maximum(length - 1, 1)) if aligned else (-0.5, length)
        x = absolute(x - low)
        x = x - floor(x.with_step(None) / (2 * span)) * (2 * span)
        x = where(x < span, x, 2 * span - x) + low
    return where(x <= 0, 0, where(x >= length - 1, length - 1, x))


def affine_grid(theta: Tensor, size: Sequence[int], align_corners: bool | None = None) -> Tensor:
    """The grid of an output of this size, for a batch of affine maps from its coordinates to the input's."""
    rank = len(size) - 2
    if rank not in (2, 3) or theta.shape != (size[0], rank, rank + 1) or min(size) < 1:
        raise ArgumentError(f"maps of shape {tuple(theta.shape)} do not make a grid of size {tuple(size)}")
    if not theta.is_floating_point():
        raise ArgumentError(f"affine_grid needs floating-point maps, and got {theta.dtype.name}")
    maps = theta.reshape(size[0], *(1,) * rank, rank, rank + 1)
    grid = maps[..., rank]
    for column, length in enumerate(reversed(size[2:])):
        end = 1 - 1 / length if length == 1 or not align_corners else 1
        steps = linspace(-end, end, length, dtype=theta.dtype, device=theta.device)
        grid = grid + maps[..., column] * steps.reshape(length, *(1,) * (column + 1))
    return grid
