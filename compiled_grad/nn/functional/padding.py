"""Padding."""

from collections.abc import Sequence
from typing import Any

from ...core.autocast import widened_on_cpu
from ...core.options import require_one_of
from ...core.tensor import Tensor, read, wrap
from ...ir.eager.value import Value
from ...ir.errors import ProgramError
from ...ir.primitives.memory import copy
from ...ir.primitives.reductions import flip
from ...ops.arguments import integers
from ...ops.formats import image_order
from ...ops.joining import Widths, concatenate, padded, split_widths


def pad(input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Tensor:
    """`pad` holds what to add before and after on each axis, the last axis first. A negative width cuts."""
    require_one_of("mode", mode, ("constant", "reflect", "replicate", "circular"))
    flat = integers([pad])
    widens = mode == "replicate" or (mode == "reflect" and len(flat) < 6)  # as PyTorch's autocast has it
    x = read(widened_on_cpu(input) if widens else input)
    widths = [(0, 0)] * (input.ndim - len(flat) // 2) + list(zip(flat[::2], flat[1::2]))[::-1]
    if len(flat) % 2 or len(widths) > input.ndim or any(n + sum(w) < 0 for n, w in zip(input.shape, widths)):
        raise ProgramError(f"the widths {flat} do not fit a tensor of shape {x.shape}")
    if value and mode != "constant":
        raise ProgramError(f"padding of mode {mode!r} takes no value")
    added, removed = split_widths(widths)
    if mode == "circular":  # it wraps around what is left, while the others extend what was there
        return wrap(copy(_extended(padded(x, removed), added, mode)))
    fill = float(value) if isinstance(value, float) else value or 0
    x = padded(x, added, fill) if mode == "constant" else _extended(x, added, mode)
    return wrap(copy(padded(x, removed)), image_order(input))


def _extended(x: Value, widths: Widths, mode: str) -> Value:
    for axis, (before, after) in enumerate(widths):
        if before or after:
            x = concatenate(
                [_margin(x, axis, before, mode), x, flip(_margin(flip(x, axis), axis, after, mode), axis)],
                axis,
            )
    return x


def _margin(x: Value, axis: int, width: int, mode: str) -> Value:
    """What goes before the first element."""
    size: Any = x.shape[axis]
    if size < {"reflect": width + 1, "replicate": 1, "circular": width}[mode]:
        raise ProgramError(f"{mode} padding of {width} is too wide for dimension {axis} of shape {x.shape}")
    if mode == "replicate":
        return x.slice(axis, 0, 1).expand((*x.shape[:axis], width, *x.shape[axis + 1 :]))
    return flip(x.slice(axis, 1, width), axis) if mode == "reflect" else x.slice(axis, size - width, width)
