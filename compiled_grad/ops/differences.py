"""Derivatives of sampled functions, by finite differences."""

from collections.abc import Sequence
from typing import Any

from ..core.tensor import Tensor
from ..ir.errors import ProgramError
from .arguments import axes_of
from .joining import cat
from .registry import function


@function()
def gradient(
    input: Tensor, *, spacing: Any = 1, dim: int | Sequence[int] | None = None, edge_order: int = 1
) -> tuple[Tensor, ...]:
    """The derivative along each dimension, by central differences. A spacing is a step or the coordinates."""
    axes = range(input.ndim) if dim is None else axes_of(dim, input.ndim)
    spacings = spacing if isinstance(spacing, Sequence) else [1 if spacing is None else spacing] * len(axes)
    if len(spacings) != len(axes) or edge_order not in (1, 2):
        raise ProgramError(f"gradient needs {len(axes)} spacings, and an edge_order of 1 or 2")
    if any(input.shape[axis] <= edge_order for axis in axes) or input.dtype.name == "uint8":
        raise ProgramError(f"gradient needs signed numbers, more than {edge_order} along each dimension")
    slopes = (_along(input.movedim(a, -1), h, edge_order).movedim(-1, a) for a, h in zip(axes, spacings))
    return tuple(x.contiguous() for x in slopes)


def _along(y: Tensor, spacing: Any, edge_order: int) -> Tensor:
    if not isinstance(spacing, Tensor) or not spacing.ndim:
        slopes = y.diff() / spacing
        shares = slopes.new_full((y.shape[-1] - 2,), 0.5)
    elif spacing.shape == y.shape[-1:]:
        steps = spacing.diff()
        slopes, shares = y.diff() / steps, steps[:-1] / (steps[:-1] + steps[1:])
    else:
        raise ProgramError(
            f"{y.shape[-1]} samples do not go with coordinates of shape {tuple(spacing.shape)}"
        )
    # The slope of the parabola through three points follows from those of its two chords.
    bends, first, last = slopes.diff(), slopes[..., :1], slopes[..., -1:]
    if edge_order == 2:
        first, last = first - bends[..., :1] * shares[0], last + bends[..., -1:] * (1 - shares[-1])
    return cat([first, slopes[..., :-1] * (1 - shares) + slopes[..., 1:] * shares, last], -1)
