"""Sizes, strides and offsets: integers, or polynomials in named symbols and in quotients of those."""

from __future__ import annotations

import itertools
import math
import re
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, NoReturn, TypeAlias

from .errors import ProgramError

Monomial = tuple[str, ...]  # sorted names; () is the constant term
WORDS = ("true", "false", "nan", "inf", "None")  # no symbol has these names
# A proof gives up after so many ways to use the facts, cases for each, and remainders to try one by one.
_MOST_USES, _MOST_CASES, _MOST_REMAINDERS = 32, 512, 64


class Bounded(str):
    """The name of a symbol whose range is known. It equals only itself, and its range may only narrow."""

    least = 1
    most: int | None = None
    facts: tuple[Size, ...] = ()  # sizes with this symbol that are 0 or more, though no range shows it
    example: int  # a value at which the facts hold
    __eq__, __ne__, __hash__ = object.__eq__, object.__ne__, object.__hash__


class LoopIndex(Bounded):
    """The name of a symbol that counts a loop's iterations, from 0 to `times - 1`."""

    least = 0
    times: Size


class _Case(Bounded):
    """A symbol of a proof. Its range stays as it is."""


class Quotient(str):
    """`dividend // divisor`, as a factor of a monomial. Neither is negative: see `floor_divide`."""

    dividend: Size
    divisor: Size
    _key: tuple[Any, ...]

    def __new__(cls, dividend: Size, divisor: Size) -> Quotient:
        texts = (text if text.isalnum() else f"({text})" for text in map(repr, (dividend, divisor)))
        self = super().__new__(cls, "//".join(texts))
        self.dividend, self.divisor, self._key = dividend, divisor, (terms(dividend), terms(divisor))
        return self

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Quotient) and self._key == other._key

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self._key)

    def __reduce__(self) -> tuple[Any, ...]:
        return Quotient, (self.dividend, self.divisor)

    @property
    def facts(self) -> tuple[Size, Size]:
        remainder = self.dividend - self.divisor * symbol(self)
        return remainder, self.divisor - 1 - remainder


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
        return " + ".join(_term_text(*term) for term in reversed(self.terms))


def _term_text(names: Monomial, factor: int) -> str:
    parts = [str(factor)] * (factor != 1 or not names) + list(names)
    return "*".join(f"({x})" if isinstance(x, Quotient) and len(parts) > 1 else x for x in parts)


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


def given_an_iteration(size: Size) -> dict[str, Size]:
    """What follows from a size's being in use: if it has an index below `n - 1`, then `n` is 2 or more."""
    found: dict[str, Size] = {}
    for index in loop_indices([size]):
        for name in symbols([index.times]):
            if isinstance(skipped := symbol(name) - index.times, int) and skipped >= _limits(name)[0]:
                found[name] = symbol(f"iterations of {index}") + skipped
    return found


def slope(size: Size, name: str) -> Size | None:
    """How much the size grows with each step of a symbol, if that is always the same."""
    is_divided = name in symbols(map(symbol, quotients([size])))
    if is_divided or any(names.count(name) > 1 for names, _ in terms(size)):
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


def _factors(sizes: Iterable[Size]) -> set[str]:
    """The symbols and quotients that the sizes are made of, also those inside quotients."""
    names = {name for size in sizes for monomial, _ in terms(size) for name in monomial}
    return names.union(*(_factors([x.dividend, x.divisor]) for x in names if isinstance(x, Quotient)))


def symbols(sizes: Iterable[Size]) -> list[str]:
    return sorted(name for name in _factors(sizes) if not isinstance(name, Quotient))


def quotients(sizes: Iterable[Size]) -> list[Quotient]:
    return sorted(name for name in _factors(sizes) if isinstance(name, Quotient))


product: Callable[[Iterable[Size]], Size] = math.prod


def substitute(size: Size, values: Mapping[str, Size]) -> Size:
    if isinstance(size, int):
        return size

    def value(name: str) -> Size:
        if name in values or not isinstance(name, Quotient):
            return values[name] if name in values else symbol(name)
        return floor_divide(substitute(name.dividend, values), substitute(name.divisor, values))

    return sum(factor * product(map(value, monomial)) for monomial, factor in size.terms)


def _limits(name: str) -> tuple[int, int | None]:
    if not isinstance(name, Quotient):
        return (name.least, name.most) if isinstance(name, Bounded) else (1, None)
    least = sum(factor * math.prod(_limits(x)[0] for x in names) for names, factor in terms(name.dividend))
    return least // name.divisor if isinstance(name.divisor, int) else 0, None


def nearest(name: str, value: int) -> int:
    """The value closest to this one that the symbol is known to be able to take."""
    if isinstance(name, Quotient):
        return estimate(name.dividend) // max(estimate(name.divisor), 1)
    if isinstance(name, Bounded) and name.facts:
        return name.example
    least, most = _limits(name)
    return max(least, value if most is None else min(most, value))


def estimate(size: Size) -> int:
    """A typical value, for choices that affect speed alone."""
    if isinstance(size, int):
        return size
    return sum(factor * math.prod(nearest(name, 64) for name in names) for names, factor in size.terms)


def is_always_one(size: Size) -> bool:
    """Use this to choose between equivalent ways: in an op, `size == 1` would tie the trace to the answer."""
    return isinstance(size, int) and size == 1


def at_most(small: Size, large: Size) -> bool:
    """Whether `small <= large` is certain. A symbol counts as 1 or more: at 0 there are no elements.

    The gap between them must not be negative. A loop's index is tried at the ends of its range. Then known
    facts are subtracted from the gap, and what is left is split into cases until each one is evident.
    """
    gap = large - small
    if isinstance(gap, int):
        return gap >= 0
    for index in loop_indices([gap]):
        if (step := slope(gap, index)) is None:
            return False
        ends = [0] * (not at_most(step, 0)) + [index.times - 1] * (not at_most(0, step))
        return all(at_most(0, substitute(gap, {index: end})) for end in ends)
    stated = (x for x in sorted(_factors([gap])) if not (isinstance(x, Quotient) and _can_split(x)))
    facts = list(dict.fromkeys(fact for x in stated for fact in getattr(x, "facts", ())))
    rests = itertools.islice(_using(gap, facts), _MOST_USES)
    return estimate(gap) >= 0 and any(map(_holds_in_each_case, rests))


def _using(gap: Size, facts: Sequence[Size]) -> Iterator[Size]:
    """The gap, and what is left of it once some of the facts have been used. If any is 0 or more, it is."""
    pending = deque([(gap, facts)])
    while pending:
        gap, facts = pending.popleft()
        yield gap
        kept = {x: symbol(x) for x in quotients([gap, *facts])}
        for later, fact in enumerate(facts, 1):
            for names, factor in terms(fact):
                times = divide(gap, _from_terms([(names, factor)]))[0] if names else 0
                if times != 0 and len(names) == 1 and abs(factor) == 1:
                    # A new symbol for the fact's value takes the place of this one.
                    solved = kept | {names[0]: symbol(names[0]) + (between(0, None)[0] - fact) * factor}
                    pending.append((substitute(gap, solved), [substitute(x, solved) for x in facts[later:]]))
                elif times != 0 and _is_evident(times):
                    pending.append((gap - times * fact, facts[later:]))


def _holds_in_each_case(gap: Size) -> bool:
    pending = [gap]
    for _ in range(_MOST_CASES):
        if not _is_evident(gap := pending.pop()):
            if estimate(gap) < 0 or not (cases := _cases(gap)):
                return False
            pending += (substitute(gap, case) for case in cases)
        if not pending:
            return True
    return False


def _is_evident(gap: Size) -> bool:
    """Whether the range of each factor alone shows that the gap is 0 or more."""
    limits = {name: _limits(name) for names, _ in terms(gap) for name in names}
    shifted = substitute(gap, {name: symbol(name) + least for name, (least, _) in limits.items()})
    if room := {name: most - least for name, (least, most) in limits.items() if most is not None}:
        # Each symbol now starts at 0, so a negative term is lowest where its symbols are highest.
        shifted = sum(
            factor * product(room[name] if factor < 0 and name in room else symbol(name) for name in names)
            for names, factor in terms(shifted)
        )
    return all(factor >= 0 for _, factor in terms(shifted))


def _offset(quotient: Quotient) -> int | None:
    """The `c` of `(n + c) // d`, if it has that form."""
    rest = quotient.dividend - sum(map(symbol, symbols([quotient.dividend])[:1]))
    return rest if isinstance(rest, int) else None


def _can_split(quotient: Quotient) -> bool:
    if not isinstance(quotient.divisor, int):
        return False
    return quotient.divisor <= _MOST_REMAINDERS or _offset(quotient) is not None


def _cases(gap: Size) -> list[dict[str, Size]]:
    """Values that between them cover one symbol, and leave a simpler gap."""
    if innermost := [x for x in quotients([gap]) if _can_split(x) and not quotients([x.dividend])]:
        quotient = max(innermost, key=lambda x: int(x.divisor))
        name, divisor, offset = symbols([quotient.dividend])[0], int(quotient.divisor), _offset(quotient)
        remainders = [(r, r) for r in range(divisor)] if offset is None else [(0, divisor - 1)]
        return [{name: x} for span in remainders for x in _blocks(name, offset or 0, divisor, *span)]
    for name in symbols([gap]):
        least, most = _limits(name)
        if most is not None and slope(gap, name) is not None:  # a line is lowest at one of its ends
            return [{name: least}, {name: most}]
        if most is not None:
            middle = (least + most) // 2
            return [{name: half} for half in between(least, middle) + between(middle + 1, most)]
    return []


def _blocks(name: str, offset: int, divisor: int, low: int, high: int) -> Iterator[Size]:
    """The symbol as `divisor * k + r - offset`, for each `r` from `low` to `high`, and whatever `k` fits."""
    least, most = _limits(name)
    first, start = divmod(least + offset, divisor)
    last, stop = (None, high) if most is None else divmod(most + offset, divisor)
    partial = dict.fromkeys([first] * (start > low) + [last] * (stop < high))
    for edge in (edge for edge in partial if edge is not None):
        ends = max(low, start if edge == first else low), min(high, stop if edge == last else high)
        yield from (divisor * edge + r - offset for r in between(*ends))
    for k in between(first + (first in partial), None if last is None else last - (last in partial)):
        yield from (divisor * k + r - offset for r in between(low, high))


_case_numbers = itertools.count()


def between(least: int, most: int | None) -> list[Size]:
    """A new symbol with this range, or the only number in it, or nothing."""
    if most is not None and most <= least:
        return [least] * (most == least)
    name = _Case(f"k{next(_case_numbers)}")
    name.least, name.most = least, most
    return [symbol(name)]


def floor_divide(size: Size, divisor: Size) -> Size:
    """`size // divisor`, for a divisor of 1 or more. If that has symbols, the size must not be negative."""
    if isinstance(size, int) and isinstance(divisor, int):
        return size // divisor
    whole, rest = divide(size, divisor)
    if isinstance(divisor, Symbolic):
        for quotient in (whole, whole - 1):
            if _is_evident(size - quotient * divisor) and _is_evident((quotient + 1) * divisor - size - 1):
                return quotient
        shared = reduce(Counter.__and__, (Counter(names) for names, _ in terms(size) + divisor.terms))
        if common := tuple(shared.elements()):
            return floor_divide(*(divide(x, Symbolic(((common, 1),)))[0] for x in (size, divisor)))
        return type(divisor)((((Quotient(size, divisor),), 1),))
    if isinstance(rest, int):
        return whole
    if all(isinstance(name, _Case) and name.most is not None for name in symbols([rest])):
        ends = ({name: _limits(name)[end] or 0 for name in symbols([rest])} for end in (0, 1))
        if len(values := {int(substitute(rest, end)) // divisor for end in ends}) == 1:
            return whole + values.pop()
    if all(factor < 0 for names, factor in terms(size) if names):
        return -floor_divide(divisor - 1 - size, divisor)
    # One spelling for each quotient, so that equal sizes compare equal however they were reached.
    if (common_factor := math.gcd(divisor, *(factor for names, factor in rest.terms if names))) > 1:
        return whole + floor_divide(divide(rest, common_factor)[0], divisor // common_factor)
    for inner in quotients([rest]):
        if isinstance(inner.divisor, int) and isinstance(added := rest - symbol(inner), int):
            return whole + floor_divide(inner.dividend + added * inner.divisor, inner.divisor * divisor)
    return whole + type(rest)((((Quotient(rest, divisor),), 1),))


def divide(size: Size, divisor: Size) -> tuple[Size, Size]:
    """A quotient and a remainder. With symbols, the remainder may exceed the divisor."""
    if isinstance(size, int) and isinstance(divisor, int):
        return divmod(size, divisor)
    names, factor = max(terms(divisor), key=_degree)
    kind, lead, done = type(size) if isinstance(size, Symbolic) else Symbolic, Counter(names), set()
    quotient: Size = 0
    while left := [term for term in terms(size) if term[0] not in done and lead <= Counter(term[0])]:
        monomial, count = max(left, key=_degree)
        times = -(-count // factor) if count < 0 and _moves(monomial) else count // factor
        part = _from_terms([(tuple((Counter(monomial) - lead).elements()), times)], kind)
        quotient, size = quotient + part, size - part * divisor
        done.add(monomial)
    return quotient, size


def _degree(term: tuple[Monomial, int]) -> tuple[int, Monomial]:
    return len(term[0]), term[0]


def _moves(monomial: Monomial) -> bool:
    """Whether it has a loop's index. One that counts down takes from the remainder, not from the quotient."""
    return any(isinstance(name, LoopIndex) for name in monomial)
