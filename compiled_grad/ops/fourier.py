"""The discrete Fourier transform of values. Uncompiled it is NumPy's, and in a graph it is matrix products.

A value's last axis holds the parts of its numbers: two, or one if they are real. A transform may take fewer
numbers than its length, as if zeros followed, and may give only its first results, or only their real parts.
Its derivative is then the same kind of transform, the other way round.
"""

import math
from typing import Any

import numpy as np

from ..ir.context import context
from ..ir.eager.composite import composite
from ..ir.eager.value import Value, with_derivative
from ..ir.layout import inverse_order
from ..ir.primitives.memory import constant
from ..ir.primitives.reductions import contract
from ..ir.types import Array, complex_of, pairs_of
from .factorizations import with_lapack
from .joining import padded

_LONGEST_DIRECT = 64  # up to this length, a transform is one product
_RADIX = 16  # and a longer one goes in stages of about this
_LARGEST_PRIME = 127  # that is a stage. With a larger one, the transform becomes a convolution
_LARGEST_TABLE = 1 << 12  # complex numbers. A stage with more turns its operand first, and shares one matrix


def dft(x: Value, axis: int, length: int, count: int, parts: int, sign: int, scale: float = 1.0) -> Value:
    """`scale * sum(x[j] * exp(sign * 2πi * j * k / length))` along `axis`, for each `k` below `count`."""
    how: dict[str, Any] = {"axis": axis, "length": length, "count": count, "parts": parts}
    how |= {"sign": sign, "scale": scale}
    if context.graph:
        result = _in_stages(x.with_step(None), **how)
    else:
        result = with_lapack(lambda array: _by_numpy(array, **how))(lambda x: x)(x)
    back = how | {"count": x.shape[axis], "parts": x.shape[-1], "sign": -sign}
    return with_derivative("fft", result, [x], lambda g, back: dft(g, **back), back=back)


def _by_numpy(x: Array, axis: int, length: int, count: int, parts: int, sign: int, scale: float) -> Array:
    numbers, half = complex_of(x) if x.shape[-1] == 2 else x[..., 0], length // 2 + 1
    if x.shape[-1] == 1 and count <= half:
        result: Array = np.fft.rfft(numbers, length, axis)
        result = result if sign < 0 else result.conj()
    elif parts == 1 and x.shape[axis] <= half:
        weights = (scale / multiplicities(x.shape[axis], length)).astype(x.dtype)
        numbers = numbers * weights.reshape(-1, *[1] * (numbers.ndim - axis - 1))
        result, scale = np.fft.irfft(numbers if sign > 0 else numbers.conj(), length, axis, "forward"), 1
    elif sign < 0:
        result = np.fft.fft(numbers, length, axis)
    else:
        result = np.fft.ifft(numbers, length, axis, "forward")
    result = result[(*[slice(None)] * axis, slice(count))]
    result = pairs_of(result) if parts == 2 else result.real[..., None]
    return np.asarray(result if scale == 1 else result * scale, x.dtype)


def multiplicities(count: int, length: int) -> Array:
    """How often each of the first frequencies of a real signal occurs among all, if mirror images count."""
    return np.where(2 * np.arange(count) % length == 0, 1.0, 2.0)


@composite("fft")
def _in_stages(x: Value, *, axis: int, length: int, count: int, parts: int, sign: int, scale: float) -> Value:
    last = len(x.shape) - 1
    order = [*(a for a in range(last) if a != axis), axis, last]
    method = _stockham if max(_primes(length), default=1) <= _LARGEST_PRIME else _bluestein
    return method(x.permute(order), length, count, parts, sign, scale).permute(inverse_order(order))


def _primes(number: int) -> list[int]:
    found, prime = [], 2
    while prime * prime <= number:
        if number % prime:
            prime += 1
        else:
            found.append(prime)
            number //= prime
    return found + [number] * (number > 1)


def _radices(length: int) -> list[int]:
    """Factors of about one size."""
    if length <= _LONGEST_DIRECT:
        return [length]
    radices = [1] * math.ceil(math.log(length, _RADIX) - 0.01)
    for prime in reversed(_primes(length)):
        radices[radices.index(min(radices))] *= prime
    return sorted(radix for radix in radices if radix > 1)


def _roots(turns: Any, length: int) -> Array:
    """`exp(2πi * turns / length)`, exact at right angles."""
    quarters, rest = np.divmod(4 * (turns % length), length)
    return np.asarray(np.array([1, 1j, -1, -1j])[quarters] * np.exp(0.5j * np.pi * rest / length))


def _product(x: Value, table: Array, parts: int, summed: int | None = None) -> Value:
    """`x` times a constant, which broadcasts against its numbers, and perhaps summed over one axis."""
    matrices = np.stack([pairs_of(table), pairs_of(1j * table)], -2)[..., : int(x.shape[-1]), :parts]
    factor = constant(value=np.ascontiguousarray(matrices, x.dtype.numpy))
    factor = factor.reshape((1,) * (len(x.shape) + 1 - matrices.ndim) + matrices.shape)
    x, inner = x.reshape((*x.shape, 1)), len(x.shape) - 1
    result = contract(x, factor, axes=(inner,) if summed is None else (inner + summed, inner))
    return result.reshape((*result.shape[:-2], parts))


def _stockham(x: Value, length: int, count: int, parts: int, sign: int, scale: float) -> Value:
    """After each stage there are transforms of length `done`, of the `left` sequences that interleave."""
    batch, done, left = x.shape[:-2], 1, length
    for radix in _radices(length):
        left //= radix
        given = int(x.shape[-2])
        rows = -(-given // (done * left))
        x = padded(x, [*[(0, 0)] * len(batch), (0, done * rows * left - given), (0, 0)])
        x = x.reshape((*batch, 1, done, rows, left, x.shape[-1]))
        wanted, own_parts = (radix, 2) if left > 1 else (-(-count // done), parts)
        high, low, row, _ = np.ogrid[:wanted, :done, :rows, :1]
        if done > 1 and wanted * done * rows > _LARGEST_TABLE:
            x, low = _product(x, _roots(sign * row * low, done * radix), 2), low[:, :1]
        table = _roots(sign * row * (low + done * high), done * radix) * (1 if left > 1 else scale)
        x = _product(x, table, own_parts, summed=-2).reshape((*batch, wanted * done * left, own_parts))
        done *= radix
    return x.slice(len(batch), 0, count)


def _bluestein(x: Value, length: int, count: int, parts: int, sign: int, scale: float) -> Value:
    """Since 2jk = j² + k² - (k - j)², it is a convolution with a chirp, of any length that is enough."""
    given = int(x.shape[-2])
    size = min(odd << (-(-(given + count - 1) // odd) - 1).bit_length() for odd in (1, 3, 5))
    chirp = _roots(sign * np.arange(length) ** 2, 2 * length)
    kernel = np.zeros(size, complex)
    kernel[:count], kernel[size - given + 1 :] = chirp[:count].conj(), chirp[1:given][::-1].conj()
    spectrum = _stockham(_product(x, chirp[:given], 2), size, size, 2, -1, 1)
    convolved = _stockham(_product(spectrum, np.fft.fft(kernel), 2), size, count, 2, 1, 1)
    return _product(convolved, chirp[:count] * (scale / size), parts)
