"""The arithmetic that plans a Fourier transform."""

from typing import Any

import numpy as np

from .types import Array


def primes_of(number: int) -> list[int]:
    """Its prime factors, from the least."""
    found, prime = [], 2
    while prime * prime <= number:
        if number % prime:
            prime += 1
        else:
            found.append(prime)
            number //= prime
    return found + [number] * (number > 1)


def roots_of_unity(turns: Any, length: int) -> Array:
    """`exp(2πi * turns / length)`, exact at right angles."""
    quarters, rest = np.divmod(4 * (turns % length), length)
    return np.asarray(np.array([1, 1j, -1, -1j])[quarters] * np.exp(0.5j * np.pi * rest / length))
