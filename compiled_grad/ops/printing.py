"""Tensors as text, laid out as PyTorch lays them out."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from ..core.tensor import Tensor
from ..ir.errors import ArgumentError
from ..ir.types import Array
from .exchange import array_of, only_element
from .promotion import default
from .registry import function, method

_INSTEAD = "compiled_grad.print(...) prints on every call"
_PREFIX = "tensor("


@dataclass
class _Options:
    """Those that `set_printoptions` sets."""

    precision: int = 4
    threshold: float = 1000
    edgeitems: int = 3
    linewidth: int = 80
    sci_mode: bool | None = None


_PROFILES = {"default": _Options(), "short": _Options(2, edgeitems=2), "full": _Options(threshold=math.inf)}
_options = replace(_PROFILES["default"])


@function()
def set_printoptions(
    precision: int | None = None,
    threshold: float | None = None,
    edgeitems: int | None = None,
    linewidth: int | None = None,
    profile: str | None = None,
    sci_mode: bool | None = None,
) -> None:
    """Choose how tensors print: their digits, and when they are abridged."""
    if profile not in (None, *_PROFILES):
        raise ArgumentError(f"the profile must be one of {', '.join(_PROFILES)}, not {profile!r}")
    given = {"precision": precision, "threshold": threshold, "edgeitems": edgeitems, "linewidth": linewidth}
    vars(_options).update(asdict(_PROFILES[profile]) if profile else {})
    vars(_options).update({name: x for name, x in given.items() if x is not None}, sci_mode=sci_mode)


def _notation(shown: Array) -> tuple[Callable[[Any], str], int]:
    """One way to write all the elements, and the width of a column."""
    if shown.dtype.kind == "c":
        (real, left), (imag, right) = _notation(shown.real), _notation(shown.imag)
        return lambda x: f"{real(x.real).rjust(left)}+{imag(x.imag)}j".replace("+-", "-"), left + right + 1
    if shown.dtype.kind != "f":
        return str, max(len(str(x)) for x in shown.flat)
    ordinary = shown[np.isfinite(shown) & (shown != 0)]
    whole, scientific = (ordinary == np.ceil(ordinary)).all(), _options.sci_mode
    if scientific is None and ordinary.size:
        small, large = float(abs(ordinary).min()), float(abs(ordinary).max())
        scientific = large / small > 1000 or large > 1e8 or small < 1e-4
    spec = f".{_options.precision}e" if scientific else "#.0f" if whole else f".{_options.precision}f"
    return lambda x: format(x, spec), max((len(format(x, spec)) for x in ordinary), default=1)


def _edges(count: int, abridged: bool) -> list[int | None]:
    """The positions to show, with None for those left out."""
    edge = _options.edgeitems
    if abridged and count > 2 * edge:
        return [*range(edge), None, *range(count - edge, count)]
    return [*range(count)]


def _elements(array: Array) -> str:
    abridged = array.size > _options.threshold
    shown = array[np.ix_(*([i for i in _edges(n, abridged) if i is not None] for n in array.shape))]
    write, width = _notation(np.asarray(shown if shown.size else array.flat[0]))
    least = 0 if array.dtype.kind == "c" else width

    def nested(part: Array, indent: int) -> str:
        positions, margin = _edges(len(part), abridged), " " * (indent + 1)
        if part.ndim > 1:
            blocks = ["..." if i is None else nested(part[i], indent + 1) for i in positions]
            return "[" + ("," + "\n" * (part.ndim - 1) + margin).join(blocks) + "]"
        cells = [" ..." if i is None else write(part[i]).rjust(least) for i in positions]
        count = max((_options.linewidth - indent) // (width + 2), 1)
        lines = [", ".join(cells[start : start + count]) for start in range(0, len(cells), count)]
        return "[" + (",\n" + margin).join(lines) + "]"

    return nested(array, len(_PREFIX)) if array.ndim else write(array[()])


def _notes(tensor: Tensor) -> list[str]:
    """What the elements do not show."""
    notes, empty = [], tensor.numel() == 0
    if not tensor.is_cpu:
        notes.append(f"device='{tensor.device}'")
    if empty and tensor.ndim != 1:
        notes.append(f"size={tuple(tensor.shape)}")
    is_implied = tensor.dtype.part is default.dtype or tensor.dtype.name in ("int64", "bool")
    if tensor.dtype is not default.dtype and (empty or not is_implied):
        notes.append(f"dtype={tensor.dtype}")
    if tensor.requires_grad:
        notes.append("requires_grad=True" if tensor.grad_fn is None else f"grad_fn=<{tensor.grad_fn.name}>")
    return notes


@method()
def __repr__(self: Tensor) -> str:
    array = array_of(self, "printing", _INSTEAD)
    array = array.astype(np.float32) if self.dtype.is_half else array
    text = _PREFIX + (_elements(array) if array.size else "[]")
    column = len(text.rpartition("\n")[2]) + 2
    for note in _notes(self):
        fits = column + len(note) + 2 <= _options.linewidth
        text += (", " if fits else ",\n" + " " * len(_PREFIX)) + note
        column = (column + 2 if fits else len(_PREFIX)) + len(note)
    return text + ")"


@method()
def __format__(self: Tensor, spec: str) -> str:
    if self.ndim == 0:
        return format(only_element(self, "formatting", _INSTEAD), spec)
    return object.__format__(self, spec)
