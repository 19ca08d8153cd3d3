"""Windows of `M` points. Unless `sym`, one is a period of a repeating signal, as a spectrum wants it."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..core.tensor import Tensor
from ..ir.errors import ArgumentError, ProgramError
from ..ir.types import Array, DType, float32, float64
from ..ops.arguments import integer
from ..ops.creation import tensor
from ..ops.promotion import as_dtype, default, working
from ..ops.registry import function

__all__ = [
    "bartlett",
    "blackman",
    "cosine",
    "exponential",
    "gaussian",
    "general_cosine",
    "general_hamming",
    "hamming",
    "hann",
    "kaiser",
    "nuttall",
]


def _window(
    shape: Callable[[Array, float], Array],
    M: int,
    sym: bool = True,
    dtype: DType | None = None,
    **options: Any,
) -> Tensor:
    """`shape` gets each point's distance from the middle, and that of the ends."""
    M, dtype = int(integer(M)), as_dtype(dtype) or default.dtype
    _require(M >= 0 and dtype in (float32, float64), "a length of 0 or more, and float32 or float64")
    reach = (M - sym) / 2
    return tensor(shape(np.arange(M) - reach, reach) if M > 1 else np.ones(M), dtype, **options)


def _require(holds: bool, what: str) -> None:
    if not holds:
        raise ArgumentError(f"this window needs {what}")


def general_cosine(M: int, *, a: Sequence[float], sym: bool = True, **options: Any) -> Tensor:
    """A sum of cosines with the weights `a`."""
    _require(len(a) > 0, "at least one weight")
    return _window(lambda x, reach: np.cos(np.outer(np.pi * x / reach, range(len(a)))) @ a, M, sym, **options)


def general_hamming(M: int, *, alpha: float = 0.54, sym: bool = True, **options: Any) -> Tensor:
    """A cosine, raised by `alpha`."""
    return general_cosine(M, a=[alpha, 1 - alpha], sym=sym, **options)


def hamming(M: int, *, sym: bool = True, **options: Any) -> Tensor:
    """Hamming's window."""
    return general_hamming(M, sym=sym, **options)


def hann(M: int, *, sym: bool = True, **options: Any) -> Tensor:
    """Von Hann's window."""
    return general_hamming(M, alpha=0.5, sym=sym, **options)


def blackman(M: int, *, sym: bool = True, **options: Any) -> Tensor:
    """Blackman's window."""
    return general_cosine(M, a=[0.42, 0.5, 0.08], sym=sym, **options)


def nuttall(M: int, *, sym: bool = True, **options: Any) -> Tensor:
    """Nuttall's window of four terms."""
    return general_cosine(M, a=[0.3635819, 0.4891775, 0.1365995, 0.0106411], sym=sym, **options)


def bartlett(M: int, *, sym: bool = True, **options: Any) -> Tensor:
    """A triangle."""
    return _window(lambda x, reach: 1 - abs(x) / reach, M, sym, **options)


def cosine(M: int, *, sym: bool = True, **options: Any) -> Tensor:
    """Half a period of a cosine."""
    return _window(lambda x, reach: np.cos(np.pi * x / (2 * reach + 1)), M, sym, **options)


def gaussian(M: int, *, std: float = 1.0, sym: bool = True, **options: Any) -> Tensor:
    """A bell curve."""
    _require(std > 0, "a positive std")
    return _window(lambda x, reach: np.exp(-0.5 * (x / std) ** 2), M, sym, **options)


def exponential(
    M: int, *, center: float | None = None, tau: float = 1.0, sym: bool = True, **options: Any
) -> Tensor:
    """It decays on both sides of `center`."""
    _require(tau > 0 and not (sym and center is not None), "a positive tau, and no center if it is symmetric")
    if center is None:
        return _window(lambda x, reach: np.exp(-abs(x) / tau), M, sym, **options)
    return _window(lambda x, reach: np.exp(-abs(x + reach - center) / tau), M, sym, **options)


def kaiser(M: int, *, beta: float = 12.0, sym: bool = True, **options: Any) -> Tensor:
    """Kaiser's window."""
    _require(beta >= 0, "a beta of 0 or more")
    return _window(
        lambda x, reach: np.i0(beta * np.sqrt(1 - (x / reach) ** 2)) / np.i0(beta), M, sym, **options
    )


def _older(
    window: Callable[..., Tensor], length: int, periodic: bool, dtype: DType | None = None, **options: Any
) -> Tensor:
    """The functions of the package itself also make half types."""
    if length < 0:
        raise ProgramError(f"a window's length cannot be negative, and is {length}")
    dtype, requires_grad = dtype or default.dtype, options.pop("requires_grad", False)
    return (
        window(length, sym=not periodic, dtype=working(dtype), **options)
        .to(dtype)
        .requires_grad_(requires_grad)
    )


@function()
def hann_window(window_length: int, periodic: bool = True, **options: Any) -> Tensor:
    """Von Hann's window."""
    return _older(hann, window_length, periodic, **options)


@function()
def hamming_window(
    window_length: int, periodic: bool = True, alpha: float = 0.54, beta: float = 0.46, **options: Any
) -> Tensor:
    """Hamming's window."""
    return _older(general_cosine, window_length, periodic, a=[alpha, beta], **options)


@function()
def blackman_window(window_length: int, periodic: bool = True, **options: Any) -> Tensor:
    """Blackman's window."""
    return _older(blackman, window_length, periodic, **options)


@function()
def bartlett_window(window_length: int, periodic: bool = True, **options: Any) -> Tensor:
    """A triangular window."""
    return _older(bartlett, window_length, periodic, **options)


@function()
def kaiser_window(window_length: int, periodic: bool = True, beta: float = 12.0, **options: Any) -> Tensor:
    """Kaiser's window."""
    return _older(kaiser, window_length, periodic, beta=abs(beta), **options)
