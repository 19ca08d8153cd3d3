"""A Fourier transform of a few numbers, unrolled in registers."""

from __future__ import annotations

import cmath
import math
from collections.abc import Sequence
from dataclasses import dataclass

from .mlir import Operand, Register


@dataclass(frozen=True)
class Pair:
    """Vectors of complex numbers."""

    real: Register
    imag: Register

    def __add__(self, other: Pair) -> Pair:
        return Pair(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other: Pair) -> Pair:
        return Pair(self.real - other.real, self.imag - other.imag)

    def conj(self) -> Pair:
        return Pair(self.real, -self.imag)

    def quarter_turn(self, sign: int) -> Pair:
        return Pair(-self.imag, self.real) if sign > 0 else Pair(self.imag, -self.real)

    def times(self, real: Operand, imag: Operand) -> Pair:
        return Pair(
            self.real.multiply_add(real, -(self.imag * imag)), self.real.multiply_add(imag, self.imag * real)
        )

    def scaled(self, factor: float) -> Pair:
        return Pair(self.real * factor, self.imag * factor)

    def plus_scaled(self, other: Pair, factor: float) -> Pair:
        return Pair(other.real.multiply_add(factor, self.real), other.imag.multiply_add(factor, self.imag))


def butterfly(x: Sequence[Pair], sign: int) -> list[Pair]:
    """The sums of `x[j] * exp(sign * 2πi * j * k / len(x))`, for each `k`."""
    size = len(x)
    if size % 2:
        return _odd(x, sign)
    even, odd = butterfly(x[::2], sign), butterfly(x[1::2], sign)
    odd = [_rotated(y, k, size, sign) for k, y in enumerate(odd)]
    return [*map(Pair.__add__, even, odd), *map(Pair.__sub__, even, odd)]


def _rotated(x: Pair, k: int, size: int, sign: int) -> Pair:
    if 4 * k % size == 0:
        return x.quarter_turn(sign) if k else x
    root = cmath.exp(sign * 2j * math.pi * k / size)
    return x.times(root.real, root.imag)


def _odd(x: Sequence[Pair], sign: int) -> list[Pair]:
    """Results k and -k share their terms, as do operands j and -j."""
    size, results = len(x), list(x)
    halves = [(j, x[j] + x[-j], x[j] - x[-j]) for j in range(1, size // 2 + 1)]
    results[0] = sum((total for _, total, _ in halves), x[0])
    for k in range(1, size // 2 + 1):
        cosines, sines = x[0], None
        for j, total, difference in halves:
            root = cmath.exp(2j * math.pi * (j * k % size) / size)
            cosines = cosines.plus_scaled(total, root.real)
            sines = sines.plus_scaled(difference, root.imag) if sines else difference.scaled(root.imag)
        assert sines
        results[k], results[-k] = cosines + sines.quarter_turn(sign), cosines - sines.quarter_turn(sign)
    return results
