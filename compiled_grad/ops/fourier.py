"""The discrete Fourier transform of values. Uncompiled it is NumPy's, and in a graph it is a `call`.

A value's first axis holds the parts of its numbers: two, or one if they are real. A transform may take fewer
numbers than its length, as if zeros followed, and may give only its first results, or only their real parts.
Its derivative is then the same kind of transform, the other way round.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from ..ir.context import context
from ..ir.eager.composite import composite
from ..ir.eager.storage import Storage
from ..ir.eager.value import Value, with_derivative
from ..ir.layout import contiguous, inverse_order
from ..ir.primitives.memory import constant
from ..ir.primitives.reductions import contract
from ..ir.roots import primes_of, roots_of_unity
from ..ir.types import Array, Type, complex_of, pairs_of
from .joining import concatenate, padded

_LONGEST_DIRECT = 64  # up to this length, a transform is one matrix product
_LARGEST_PRIME = 127  # that is one too. With a larger factor, the transform becomes a convolution


class Transform(NamedTuple):
    """`scale * sum(x[j] * exp(sign * 2πi * j * k / length))` along `axis`, for each `k` below `count`."""

    axis: int
    length: int
    count: int  # type: ignore[assignment]
    parts: int  # of the result
    sign: int
    scale: float = 1.0
    is_mirrored: bool = False  # one side is real, and the other's frequencies count for their negatives too

    def __call__(self, x: Value) -> Value:
        result = _call(x.with_step(None), **self._asdict()) if context.graph else _by_numpy(x, self)
        back = self._replace(count=int(x.shape[self.axis]), parts=int(x.shape[0]), sign=-self.sign)
        return with_derivative("fft", result, [x], lambda g, back: back(g), back=back)


def _multiplicities(count: int, how: Transform) -> Array:
    """How often each of the first frequencies occurs among all, if mirror images count."""
    return np.where(2 * np.arange(count) % how.length == 0, 1.0, 2.0)


def _along(vector: Array, axis: int, rank: int) -> Array:
    return vector.reshape(-1, *[1] * (rank - axis - 1))


@np.errstate(all="ignore")
def _by_numpy(x: Value, how: Transform) -> Value:
    given, axis, half = int(x.shape[how.axis]), how.axis - 1, how.length // 2 + 1
    numbers = complex_of(np.moveaxis(x.data, 0, -1)) if x.shape[0] == 2 else x.data[0]
    weights = _along(
        _multiplicities(given if how.parts == 1 else how.count, how).astype(x.dtype.numpy), axis, numbers.ndim
    )
    if x.shape[0] == 1 and how.count <= half:
        result: Array = np.fft.rfft(numbers, how.length, axis)
        result = result if how.sign < 0 else result.conj()
    elif how.parts == 1 and given <= half:
        numbers = numbers if how.is_mirrored else numbers / weights
        result = np.fft.irfft(numbers if how.sign > 0 else numbers.conj(), how.length, axis, "forward")
    elif how.sign < 0:
        result = np.fft.fft(numbers, how.length, axis)
    else:
        result = np.fft.ifft(numbers, how.length, axis, "forward")
    result = result[(*[slice(None)] * axis, slice(how.count))]
    result = result * weights if how.is_mirrored and how.parts == 2 else result
    result = result if how.scale == 1 else result * how.scale
    array = np.asarray(pairs_of(result) if how.parts == 2 else result.real[..., None], x.dtype.numpy, "C")
    storage = Storage(array, Type(array.shape, x.dtype), None, x.storage.device)
    return Value(storage, contiguous(array.shape).permute([array.ndim - 1, *range(array.ndim - 1)]))


@composite("fft")
def _call(x: Value, **attrs: Any) -> Value:
    """For a target without a kernel that fits. The steps work along the last axis."""
    how, last = Transform(**attrs), len(x.shape) - 1
    order = [*(a for a in range(last + 1) if a != how.axis), how.axis]
    x, how, primes = x.permute(order), how._replace(axis=last), primes_of(how.length)
    first = max(n for n in range(1, math.isqrt(how.length) + 1) if how.length % n == 0)
    if how.is_mirrored:
        result = _mirrored(x, how)
    elif how.length <= _LONGEST_DIRECT or (how.length <= _LARGEST_PRIME and first < 4):
        result = _by_matrix(x, how)
    else:
        result = _in_two_steps(x, how, first) if primes[-1] <= _LARGEST_PRIME else _by_convolution(x, how)
    return result.permute(inverse_order(order))


def _constant(table: Array, like: Value) -> Value:
    return constant(value=np.array(table, like.dtype.numpy, order="C"))


def _mirrored(x: Value, how: Transform) -> Value:
    plain = how._replace(is_mirrored=False)
    if how.parts == 1:
        return plain(x * _constant(_multiplicities(int(x.shape[-1]), how), x))
    return plain(x) * _constant(_multiplicities(how.count, how), x)


def _by_matrix(x: Value, how: Transform) -> Value:
    parts, *batch, given = x.shape
    table = roots_of_unity(how.sign * np.outer(range(int(given)), range(how.count)), how.length) * how.scale
    blocks = np.array([[table.real, -table.imag], [table.imag, table.real]])[: how.parts, : int(parts)]
    matrix = _constant(blocks, x).reshape((how.parts, parts, *[1] * len(batch), given, how.count))
    result = contract(x.reshape((1, *x.shape, 1)), matrix, axes=(1, len(x.shape)))
    return result.reshape((how.parts, *batch, how.count))


def _times(x: Value, table: Array, parts: int = 2) -> Value:
    real, imag = _constant(table.real, x), _constant(table.imag, x)
    a = x.slice(0, 0, 1)
    if x.shape[0] == 1:
        return concatenate([a * real, a * imag][:parts], 0)
    b = x.slice(0, 1, 1)
    return concatenate([a * real - b * imag, a * imag + b * real][:parts], 0)


def _in_two_steps(x: Value, how: Transform, first: int) -> Value:
    """Cooley and Tukey's: as a matrix, down its columns, turned, and then along its rows."""
    last, second = how.axis, how.length // first
    rows, wanted = -(-int(x.shape[last]) // second), -(-how.count // first)
    x = padded(x, [*[(0, 0)] * last, (0, rows * second - x.shape[last])])
    x = Transform(last, first, first, 2, how.sign)(x.reshape((*x.shape[:last], rows, second)))
    x = _times(x, roots_of_unity(how.sign * np.outer(range(first), range(second)), how.length))
    x = how._replace(length=second, count=wanted)(x.permute([*range(last), last + 1, last]))
    return x.reshape((*x.shape[:last], wanted * first)).slice(last, 0, how.count)


def _by_convolution(x: Value, how: Transform) -> Value:
    """Bluestein's: 2jk = j² + k² - (k - j)², so it is a convolution with a chirp, at any ample length."""
    given, count = int(x.shape[-1]), how.count
    size = min(odd << (-(-(given + count - 1) // odd) - 1).bit_length() for odd in (1, 3, 5))
    chirp = roots_of_unity(how.sign * np.arange(how.length) ** 2, 2 * how.length)
    kernel = np.zeros(size, complex)
    kernel[:count], kernel[size - given + 1 :] = chirp[:count].conj(), chirp[1:given][::-1].conj()
    spectrum = Transform(how.axis, size, size, 2, -1)(_times(x, chirp[:given]))
    convolved = Transform(how.axis, size, count, 2, 1)(_times(spectrum, np.fft.fft(kernel)))
    return _times(convolved, chirp[:count] * (how.scale / size), how.parts)
