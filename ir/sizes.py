"""Sizes, strides and offsets: integers, or polynomials in named symbols."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NoReturn, TypeAlias

from .errors import ProgramError

Monomial = tuple[str, ...]  # sorted names; () is the constant term


@dataclass(frozen=True, slots=True)
class Symbolic:
    """A polynomial that is not a constant. Two are equal only if they are equal for all values."""

    terms: tuple[tuple[Monomial, int], ...]

    def __add__(self, other: Size) -> Size:
        return _from_terms(self.terms + terms(other))

    def __mul__(self, other: Size) -> Size:
        return _from_terms((tuple(sorted(m + n)), c * d) for m, c in self.terms for n, d in terms(other))

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __index__(self) -> NoReturn:
        raise ProgramError(f"the size {self} is known only at run time, and this line needs it as a number")

    def __repr__(self) -> str:
        parts = ("*".join([str(c)] * (c != 1 or not m) + list(m)) for m, c in reversed(self.terms))
        return " + ".join(parts)


Size: TypeAlias = int | Symbolic
Shape: TypeAlias = tuple[Size, ...]


def symbol(name: str) -> Size:
    return Symbolic((((name,), 1),))


def terms(size: Size) -> tuple[tuple[Monomial, int], ...]:
    return size.terms if isinstance(size, Symbolic) else (((), size),)


def _from_terms(parts: Iterable[tuple[Monomial, int]]) -> Size:
    total: Counter[Monomial] = Counter()
    for monomial, factor in parts:
        total[monomial] += factor
    kept = tuple(sorted(item for item in total.items() if item[1]))
    return Symbolic(kept) if any(monomial for monomial, _ in kept) else total[()]


def symbols(sizes: Iterable[Size]) -> list[str]:
    return sorted({name for size in sizes for monomial, _ in terms(size) for name in monomial})


def product(sizes: Iterable[Size]) -> Size:
    return math.prod(sizes)


def substitute(size: Size, values: Mapping[str, Size]) -> Size:
    if isinstance(size, int):
        return size
    return sum(factor * product(values[name] for name in monomial) for monomial, factor in size.terms)


def estimate(size: Size) -> int:
    """A typical value, for choices that affect speed alone."""
    return size if isinstance(size, int) else int(substitute(size, dict.fromkeys(symbols([size]), 64)))


def at_most(small: Size, large: Size) -> bool:
    """Whether `small <= large` is certain. A symbol counts as 1 or more: at 0 there are no elements."""
    gap = large - small
    if isinstance(gap, int):
        return gap >= 0
    shifted = substitute(gap, {name: symbol(name) + 1 for name in symbols([gap])})
    return all(factor >= 0 for _, factor in terms(shifted))


def divide(size: Size, divisor: Size) -> tuple[Size, Size]:
    """A quotient and a remainder. With symbols, the remainder may exceed the divisor."""
    if isinstance(size, int) and isinstance(divisor, int):
        return divmod(size, divisor)
    names, factor = max(terms(divisor), key=lambda term: len(term[0]))
    quotient = _from_terms(
        (tuple((Counter(m) - Counter(names)).elements()), c // factor)
        for m, c in terms(size)
        if Counter(names) <= Counter(m)
    )
    return quotient, size - quotient * divisor
