"""Sizes, strides and offsets: integers, or polynomials in named symbols."""

from __future__ import annotations

import itertools
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import NoReturn, TypeAlias

from .errors import ProgramError

Monomial = tuple[str, ...]  # sorted names; () is the constant term
WORDS = ("true", "false", "nan", "inf", "None")  # no symbol has these names


class Bounded(str):
    """The name of a symbol whose range is known. It equals only itself, and its range may only narrow."""

    least = 1
    most: int | None = None
    __eq__, __ne__, __hash__ = object.__eq__, object.__ne__, object.__hash__


class LoopIndex(Bounded):
    """The name of a symbol that counts a loop's turns, from 0 to `times - 1`."""

    least = 0
    times: Size


@dataclass(frozen=True, slots=True)
class Symbolic:
    """A polynomial that is not a constant. Two are equal only if they are equal for all values."""

    terms: tuple[tuple[Monomial, int], ...]

    def __add__(self, other: Size) -> Size:
        return _from_terms(self.terms + terms(other), type(self))

    def __mul__(self, other: Size) -> Size:
        parts = ((tuple(sorted(m + n)), c * d) for m, c in self.terms for n, d in terms(other))
        return _from_terms(parts, type(self))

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


def is_symbol_name(name: str) -> bool:
    """Whether the text form can hold it."""
    return bool(re.fullmatch(r"[^\W\d]\w*", name)) and name not in WORDS


def symbol(name: str) -> Size:
    return Symbolic((((name,), 1),))


_loop_numbers = itertools.count()


def loop_index(times: Size, name: str = "") -> Size:
    index = LoopIndex(name or f"t{next(_loop_numbers)}")
    index.times, index.most = times, times - 1 if isinstance(times, int) else None
    return symbol(index)


def loop_indices(sizes: Iterable[Size]) -> list[LoopIndex]:
    return [name for name in symbols(sizes) if isinstance(name, LoopIndex)]


def given_a_turn(size: Size) -> dict[str, Size]:
    """What follows from a size's being in use: if it has an index below `n - 1`, then `n` is 2 or more."""
    found: dict[str, Size] = {}
    for index in loop_indices([size]):
        for name in symbols([index.times]):
            if isinstance(skipped := symbol(name) - index.times, int) and skipped >= _limits(name)[0]:
                found[name] = symbol(f"turns of {index}") + skipped
    return found


def slope(size: Size, name: str) -> Size | None:
    """How much the size grows with each step of a symbol, if that is always the same."""
    if any(names.count(name) > 1 for names, _ in terms(size)):
        return None
    return substitute(size, {name: 1}) - substitute(size, {name: 0})


def terms(size: Size) -> tuple[tuple[Monomial, int], ...]:
    return size.terms if isinstance(size, Symbolic) else (((), size),)


def _from_terms(parts: Iterable[tuple[Monomial, int]], kind: type[Symbolic] = Symbolic) -> Size:
    total: dict[Monomial, int] = {}
    for monomial, factor in parts:
        total[monomial] = total.get(monomial, 0) + factor
    kept = tuple(sorted([item for item in total.items() if item[1]]))
    return kind(kept) if kept and kept[-1][0] else total.get((), 0)  # a constant sorts first


def symbols(sizes: Iterable[Size]) -> list[str]:
    return sorted({name for size in sizes for monomial, _ in terms(size) for name in monomial})


product: Callable[[Iterable[Size]], Size] = math.prod


def substitute(size: Size, values: Mapping[str, Size]) -> Size:
    if isinstance(size, int):
        return size
    return sum(
        factor * product(values[name] if name in values else symbol(name) for name in monomial)
        for monomial, factor in size.terms
    )


def _limits(name: str) -> tuple[int, int | None]:
    return (name.least, name.most) if isinstance(name, Bounded) else (1, None)


def nearest(name: str, value: int) -> int:
    """Of the values that the symbol can take."""
    least, most = _limits(name)
    return max(least, value if most is None else min(most, value))


def estimate(size: Size) -> int:
    """A typical value, for choices that affect speed alone."""
    if isinstance(size, int):
        return size
    return sum(factor * math.prod(nearest(name, 64) for name in names) for names, factor in size.terms)


def at_most(small: Size, large: Size) -> bool:
    """Whether `small <= large` is certain. A symbol counts as 1 or more: at 0 there are no elements."""
    gap = large - small
    if isinstance(gap, int):
        return gap >= 0
    for index in loop_indices([gap]):
        if (step := slope(gap, index)) is None:
            return False
        ends = [0] * (not at_most(step, 0)) + [index.times - 1] * (not at_most(0, step))
        return all(at_most(0, substitute(gap, {index: end})) for end in ends)
    limits = {name: _limits(name) for name in symbols([gap])}
    shifted = substitute(gap, {name: symbol(name) + least for name, (least, _) in limits.items()})
    if room := {name: most - least for name, (least, most) in limits.items() if most}:
        # Each symbol now starts at 0, so a negative term is lowest where its symbols are highest.
        shifted = sum(
            factor * product(room[name] if factor < 0 and name in room else symbol(name) for name in names)
            for names, factor in terms(shifted)
        )
    return all(factor >= 0 for _, factor in terms(shifted))


def divide(size: Size, divisor: Size) -> tuple[Size, Size]:
    """A quotient and a remainder. With symbols, the remainder may exceed the divisor."""
    if isinstance(size, int) and isinstance(divisor, int):
        return divmod(size, divisor)
    names, factor = max(terms(divisor), key=lambda term: len(term[0]))
    parts = []
    for monomial, count in terms(size):
        if Counter(names) <= Counter(monomial):
            rest = tuple((Counter(monomial) - Counter(names)).elements())
            parts.append((rest, -(-count // factor) if count < 0 and _moves(monomial) else count // factor))
    quotient = _from_terms(parts, type(size) if isinstance(size, Symbolic) else Symbolic)
    return quotient, size - quotient * divisor


def _moves(monomial: Monomial) -> bool:
    """A loop that counts down takes from the remainder, and borrows nothing from the quotient."""
    return any(isinstance(name, LoopIndex) for name in monomial)
