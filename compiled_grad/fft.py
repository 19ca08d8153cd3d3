"""Fourier transforms, with the names of `torch.fft`."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from .core.names import unknown_name
from .core.tensor import Tensor, paired, wrap
from .ir.errors import ProgramError, RangeError
from .ir.types import DType
from .ops.arguments import axes_of, integer, integers
from .ops.creation import tensor
from .ops.fourier import Transform
from .ops.gate import takes_complex
from .ops.joining import padded
from .ops.pairs import stored_value
from .ops.promotion import default, floating, value_of
from .ops.registry import with_common_keywords

__all__ = [
    "fft",
    "fft2",
    "fftfreq",
    "fftn",
    "fftshift",
    "hfft",
    "hfft2",
    "hfftn",
    "ifft",
    "ifft2",
    "ifftn",
    "ifftshift",
    "ihfft",
    "ihfft2",
    "ihfftn",
    "irfft",
    "irfft2",
    "irfftn",
    "rfft",
    "rfft2",
    "rfftfreq",
    "rfftn",
]

Kind = Literal["complex", "from real", "to real"]
Sizes = Sequence[int] | None
_FORWARD, _INVERSE = -1, 1  # the sign of the exponent


def _lengths(input: Tensor, s: Any, dim: Any, kind: Kind) -> dict[int, int]:
    """The length of the whole signal along each axis."""
    sizes = None if s is None else integers([s])
    if dim is None:
        dim = range(-(input.ndim if sizes is None else len(sizes)), 0)
    if not input.ndim and (kind != "complex" or dim not in ((), [], range(0))):
        raise RangeError("a Fourier transform needs a dimension, and this tensor has none")
    axes = axes_of(dim, input.ndim)
    if sizes is not None and len(sizes) != len(axes):
        raise ProgramError(f"a Fourier transform needs one size for each dimension, and got {s} for {dim}")
    if not axes and kind != "complex":
        raise ProgramError("this Fourier transform needs at least one dimension")
    own = {axis: int(input.shape[axis]) for axis in axes}
    if kind == "to real":
        own[axes[-1]] = 2 * (own[axes[-1]] - 1)
    lengths = own | {axis: int(size) for axis, size in zip(axes, sizes or ()) if size != -1}
    if min(lengths.values(), default=1) < 1:
        raise ProgramError(f"a Fourier transform needs 1 or more points, and got {list(lengths.values())}")
    return lengths


def _transform(input: Tensor, s: Any, dim: Any, norm: str | None, kind: Kind, sign: int) -> Tensor:
    dtype, lengths = floating(input.dtype.part), _lengths(input, s, dim, kind)
    dtype.to_complex()  # refuses a half type
    if kind == "from real" and input.is_complex():
        raise ProgramError(f"this Fourier transform needs real numbers, and got {input.dtype.name}")
    if norm not in (None, "backward", "forward", "ortho"):
        raise ProgramError(f'norm must be "backward", "forward" or "ortho", not {norm!r}')
    if not lengths:
        return input.to(dtype.to_complex(), copy=True)
    power = 0.5 if norm == "ortho" else (norm == "forward") == (sign == _FORWARD)
    if input.is_complex() or kind == "to real":
        x = stored_value(input, dtype.to_complex())
    else:
        x = value_of(input, dtype).reshape((*input.shape, 1))
    x, halved = x.permute([input.ndim, *range(input.ndim)]), list(lengths)[-1]
    for axis in lengths if kind == "to real" else reversed(lengths):
        length, half = lengths[axis], lengths[axis] // 2 + 1
        how = Transform(axis + 1, length, length, 2, sign)
        if axis == halved:
            how = how._replace(scale=1 / math.prod(lengths.values()) ** power)
        if axis == halved and kind != "complex":
            how = how._replace(count=half) if kind == "from real" else how._replace(parts=1, is_mirrored=True)
        if not x.shape[how.axis]:
            x = padded(x, [(0, int(a == how.axis)) for a in range(len(x.shape))])
        x = how(x.slice(how.axis, 0, min(int(x.shape[how.axis]), half if how.is_mirrored else length)))
    return (
        wrap(x.reshape(x.shape[1:]))
        if kind == "to real"
        else paired(wrap(x.permute([*range(1, input.ndim + 1), 0])))
    )


def _family(name: str, kind: Kind, sign: int, doc: str) -> tuple[Callable[..., Tensor], ...]:
    def one(input: Tensor, n: int | None = None, dim: int = -1, norm: str | None = None) -> Tensor:
        if n is not None and integer(n) < 1:
            raise ProgramError(f"a Fourier transform needs 1 or more points, and got {n}")
        return _transform(input, n, [dim], norm, kind, sign)

    def two(input: Tensor, s: Sizes = None, dim: Sizes = (-2, -1), norm: str | None = None) -> Tensor:
        return _transform(input, s, dim, norm, kind, sign)

    def many(input: Tensor, s: Sizes = None, dim: Sizes = None, norm: str | None = None) -> Tensor:
        return _transform(input, s, dim, norm, kind, sign)

    ways: dict[Callable[..., Tensor], tuple[str, str]]
    ways = {one: ("", "one dimension"), two: ("2", "two dimensions"), many: ("n", "any dimensions")}
    for function, (suffix, along) in ways.items():
        function.__name__ = function.__qualname__ = name + suffix
        function.__doc__ = f"{doc}, along {along}."
    return tuple(takes_complex(with_common_keywords(function)) for function in ways)


fft, fft2, fftn = _family("fft", "complex", _FORWARD, "The discrete Fourier transform")
ifft, ifft2, ifftn = _family("ifft", "complex", _INVERSE, "The inverse transform")
rfft, rfft2, rfftn = _family("rfft", "from real", _FORWARD, "Half of the transform of a real signal")
irfft, irfft2, irfftn = _family("irfft", "to real", _INVERSE, "The real signal with this half of a transform")
hfft, hfft2, hfftn = _family("hfft", "to real", _FORWARD, "The real transform of half of a Hermitian signal")
ihfft, ihfft2, ihfftn = _family(
    "ihfft", "from real", _INVERSE, "Half of the inverse transform of real numbers"
)


def _frequencies(cycles: Any, n: int, d: float, dtype: DType | None, **options: Any) -> Tensor:
    dtype = dtype or default.dtype
    if n < 0 or not dtype.part.is_floating_point:
        raise ProgramError(f"frequencies need a count of 0 or more and floats, and got {n} and {dtype.name}")
    return tensor(tensor(cycles, dtype.part) / (n * d), dtype, **options)


@takes_complex
@with_common_keywords
def fftfreq(n: int, d: float = 1.0, *, dtype: DType | None = None, **options: Any) -> Tensor:
    """The frequency of each result of `fft`, for `n` samples that lie `d` apart."""
    n = int(integer(n))
    return _frequencies((np.arange(n) + n // 2) % max(n, 1) - n // 2, n, d, dtype, **options)


@takes_complex
@with_common_keywords
def rfftfreq(n: int, d: float = 1.0, *, dtype: DType | None = None, **options: Any) -> Tensor:
    """The frequency of each result of `rfft`, for `n` samples that lie `d` apart."""
    n = int(integer(n))
    return _frequencies(np.arange(n // 2 + 1), n, d, dtype, **options)


def _shifted(input: Tensor, dim: Any, sign: int) -> Tensor:
    axes = axes_of(range(input.ndim) if dim is None else dim, input.ndim)
    return input.roll([sign * (input.shape[axis] // 2) for axis in axes], axes) if axes else input.clone()


def fftshift(input: Tensor, dim: int | Sizes = None) -> Tensor:
    """The results of a transform in the order of their frequencies, with 0 in the middle."""
    return _shifted(input, dim, 1)


def ifftshift(input: Tensor, dim: int | Sizes = None) -> Tensor:
    """The inverse of `fftshift`."""
    return _shifted(input, dim, -1)


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        raise unknown_name(__name__, name, __all__)
