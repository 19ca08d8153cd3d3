"""Sizes that are known only at the call, and the questions that may be asked about them.

A comparison that holds for all sizes, or for none, has its answer. Any other depends on who asks:

- The user's code is refused, unless it asserts something.
- An op or an assertion gets an answer, and the trace is then valid only for sizes that give the same.
- The IR and the passes use `==` to mean "equal for all sizes", and are written to be right either way.
"""

from __future__ import annotations

import bisect
import itertools
import numbers
import operator
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NoReturn

from ..ir.context import Location
from ..ir.eager.value import full
from ..ir.errors import ProgramError
from ..ir.graph import Graph
from ..ir.sizes import (
    Bounded,
    Size,
    Symbolic,
    at_most,
    between,
    floor_divide,
    loop_indices,
    product,
    quotients,
    substitute,
    symbols,
)
from ..ir.types import float64, int64
from .branches import is_asserted, is_raising
from .equations import solve
from .number import Number
from .tensor import wrap

Sizes = Mapping[str, int]
NO_SIZES: Sizes = MappingProxyType({})
_PACKAGE = __name__.partition(".")[0]
_STRUCTURAL: tuple[str, ...] = ("ir.", "passes.", "runtime.", "guards.", "compiling.", "exporting.")
_STRUCTURAL += ("core.state.", "core.contents.", "core.dimensions.", "core.equations.", "core.visibility.")
_LARGEST = 2**62


class Dimension(Bounded):
    """A symbol of one trace."""

    owner: Dimensions

    @property
    def size(self) -> Size:
        return DynamicSize((((self,), 1),))


class Dimensions:
    """The symbols of one trace, and what that trace assumed of them."""

    def __init__(self, examples: Sizes) -> None:
        self.all = list(map(Dimension, examples))
        self.symbols: dict[str, Size] = {}  # by name: its symbol, or what an equation has shown it to be
        for dimension, (name, example) in zip(self.all, examples.items()):
            dimension.owner, dimension.example = self, example
            self.symbols[name] = dimension.size
        self.facts: list[Size] = []  # those of all symbols, in the order in which they were assumed
        self.nonzero: dict[Size, None] = {}
        self.exceptions: list[Callable[[Sizes], bool]] = []  # other tests for sizes that need their own trace
        self.copies: list[Any] = []  # see `visibility`
        self.last_unequal: tuple[Size, Size] = (0, 0)  # the likely cause, if the trace fails now
        self.is_settled = False  # once the forward may have run, its backward can assume nothing more

    def bind(self, sizes: Sizes) -> dict[str, int] | None:
        """Each symbol's value, unless the trace assumed otherwise."""
        values: dict[str, int] = {name: sizes[str(name)] for name in self.all}
        holds = (
            all(x.least <= values[x] <= (x.most or _LARGEST) for x in self.all)
            and all(int(substitute(fact, values)) >= 0 for fact in self.facts)
            and all(substitute(self.symbols[str(x)], values) == values[x] for x in self.all)
        )
        return values if holds else None

    @property
    def given(self) -> dict[str, Size]:
        """Like `symbols`, but each that is left stands alone, so that it can be read off a shape."""
        left = symbols(self.symbols.values())
        return {str(x): x.size if x in left else self.symbols[str(x)] for x in self.all}

    def example(self, size: Size) -> int:
        """Its value in the call that was traced first."""
        return int(substitute(size, {name: name.example for name in self.all}))

    def equated(self) -> tuple[Dimensions, dict[str, Size]] | None:
        """If the trace failed over two sizes that are equal in this call, symbols with which they are one.

        Also what each of the old symbols has become.
        """
        gap = self.last_unequal[0] - self.last_unequal[1]
        if self.is_settled or loop_indices([gap]) or not (solution := solve(gap, self.example)):
            return None
        new = Dimensions({str(name): name.example for name in self.all})
        renaming: dict[str, Size] = {old: name.size for old, name in zip(self.all, new.all)}
        values: dict[str, Size] = {old: substitute(solution.get(old, old.size), renaming) for old in self.all}
        new.symbols = {name: substitute(size, values) for name, size in self.symbols.items()}
        for size in new.symbols.values():
            new.decide(size - 1)
        return new, values

    def is_exceptional(self, values: Sizes) -> bool:
        vanishes = any(substitute(size, values) == 0 for size in self.nonzero)
        return vanishes or any(test(values) for test in self.exceptions)

    def assume_nonzero(self, size: Size) -> None:
        if self.is_settled and size not in self.nonzero:
            refuse(f"whether {size} is 0")
        self.nonzero[size] = None

    def assume_never(self, test: Callable[[Sizes], bool], question: str) -> None:
        if self.is_settled:
            refuse(question)
        self.exceptions.append(test)

    def may_hold(self, test: Callable[[Sizes], bool], sizes: Sequence[Size]) -> bool:
        """For a test of layouts. If their sizes only grow with the symbols, it can hold only at a bound."""
        choices = ([x.size, x.least, *filter(None, [x.most])] for x in self.all)
        extremes: Iterator[Any] = (dict(zip(self.all, values)) for values in itertools.product(*choices))
        has_facts = any(name.facts for name in symbols(sizes) if isinstance(name, Bounded))
        return has_facts or bool(quotients(sizes)) or any(map(test, extremes))

    def decide(self, size: Size) -> bool:
        """Whether the size is 0 or more in this call. From now on that is certain."""
        if (holds := at_most(0, size)) or at_most(size, -1):
            return holds
        names = [name for name in symbols([size]) if isinstance(name, Dimension)]
        if self.is_settled or names != symbols([size]):
            refuse(f"whether {size} is negative")
        holds = self.example(size) >= 0
        fact = size if holds else -size - 1
        if len(names) > 1 or not _narrow(names[0], fact):
            self.facts.append(fact)
            for name in names:
                name.facts += (fact,)
        return holds


def _narrow(name: Dimension, fact: Size) -> bool:
    """Move one of the symbol's bounds, if that says just what the fact does."""

    def holds(size: Size, least: int, most: int | None) -> bool:
        return all(at_most(0, substitute(size, {name: x})) for x in between(least, most))

    low = bisect.bisect(range(name.example + 1), False, name.least, key=lambda x: holds(fact, x, name.most))
    if low <= name.example and holds(-fact - 1, name.least, low - 1):
        name.least = low
        return True
    sizes = range(name.most or _LARGEST)
    beyond = bisect.bisect(sizes, False, name.example, key=lambda x: not holds(fact, name.least, x))
    if beyond > name.example and holds(-fact - 1, beyond, name.most):
        name.most = beyond - 1
        return True
    return False


def dimensions_of(sizes: Iterable[Size]) -> Dimensions | None:
    return next((name.owner for name in symbols(sizes) if isinstance(name, Dimension)), None)


class _Unhashable(ProgramError, TypeError):
    """Code that caches by shape, as einops does, catches Python's error for this and does without."""


def refuse(needed: str, kind: type[ProgramError] = ProgramError) -> NoReturn:
    raise kind(
        f"a dynamic size is known only at run time, and this line needs to know {needed}",
        help="use the size in shapes, slices, arithmetic and fori_loop, or leave that axis out of `dynamic`",
    )


def _asker(skipped: int = 0) -> str:
    """Whose code called the operator that calls this: "core", "op" or "user"."""
    package, _, module = sys._getframe(2 + skipped).f_globals.get("__name__", "").partition(".")
    return "user" if package != _PACKAGE else "core" if f"{module}.".startswith(_STRUCTURAL) else "op"


def _as_size(other: Any) -> Size | None:
    if isinstance(other, int | Symbolic):
        return other
    if not isinstance(other, numbers.Real):
        return None
    number = float(other)
    return int(number) if number.is_integer() else refuse(f"how it compares with {number}")


def _equals(size: DynamicSize, other: Size, asker: str) -> bool:
    if isinstance(other, Symbolic) and other.terms == size.terms:
        return True
    owner = size.owner
    if (
        asker != "core"
        and not loop_indices([gap := size - other])
        and not (at_most(1, gap) or at_most(gap, -1))
    ):
        if asker == "user" and at_most(0, gap) and at_most(gap, 0):
            return True
        if asker == "user" and not is_asserted(sys._getframe(2)):
            refuse(f"whether {size} == {other}")
        if asker == "user" and owner.example(gap) == 0:
            return owner.decide(gap) and owner.decide(-gap)
        owner.assume_nonzero(gap)
    if owner:
        owner.last_unequal = size, other
    return False


def _ordering(sign: str, margin: Callable[[Size, Size], Size]) -> Callable[[DynamicSize, Any], Any]:
    """`margin` is 0 or more exactly when the comparison holds."""

    def compare(self: DynamicSize, other: Any) -> Any:
        if (size := _as_size(other)) is None:
            return NotImplemented
        gap = margin(self, size)
        if (holds := at_most(0, gap)) or at_most(gap, -1):
            return holds
        if (asker := _asker()) != "op" and not (asker == "user" and is_asserted(sys._getframe(1))):
            refuse(f"whether {self} {sign} {other}")
        if asker == "user" and self.owner.is_settled:  # too late for a bound, so the run will check it
            return wrap(full(gap, int64) >= 0)
        return self.owner.decide(gap)

    return compare


def _arithmetic(compute: Callable[[Any, Any], Any], exact: Any = None) -> tuple[Any, Any]:
    """`exact` computes with two sizes, if the result is one too. Otherwise it is a run-time float."""

    def combine(x: Any, y: Any) -> Any:
        x, y = (int(z) if isinstance(z, numbers.Integral) else z for z in (x, y))
        if exact and isinstance(x, int | Symbolic) and isinstance(y, int | Symbolic):
            return exact(x, y)
        if not all(isinstance(z, numbers.Real | Symbolic) for z in (x, y)):
            return NotImplemented
        return compute(*(_as_number(z) if isinstance(z, Symbolic) else z for z in (x, y)))

    return combine, lambda y, x: combine(x, y)


def _as_number(size: Size) -> Number:
    return Number(wrap(full(size, float64)), lambda states: refuse(f"a float that is computed from {size}"))


def _commuting(method: Callable[[Symbolic, Size], Size]) -> Callable[[Any, Any], Size]:
    """Takes the dynamic operand first, since the result is of that one's class."""
    return lambda x, y: method(x, y) if isinstance(x, DynamicSize) else method(y, x)


def _divmod(size: Size, divisor: Size) -> tuple[Size, Size]:
    """As Python's, for any signs."""

    def is_negative(x: Size) -> bool:
        return not (owner.decide(x) if (owner := dimensions_of([x])) else at_most(0, x))

    if is_negative(divisor):
        quotient = _divmod(-size, -divisor)[0]
    elif is_negative(divisor - 1):
        raise ZeroDivisionError("integer division or modulo by zero")
    elif isinstance(divisor, Symbolic) and (at_most(size, 0) or is_negative(size)):
        quotient = -floor_divide(divisor - 1 - size, divisor)
    else:
        quotient = floor_divide(size, divisor)
    return quotient, size - quotient * divisor


def _power(base: Size, exponent: Size) -> Any:
    if isinstance(exponent, int) and exponent < 0:
        return _as_number(base) ** exponent
    return product([base] * operator.index(exponent))


class DynamicSize(Symbolic):
    """What `x.shape` holds for a dynamic axis. It passes for an integer wherever that is safe."""

    __slots__ = ()
    __array_ufunc__ = None  # so that `numpy.int64(2) * size` comes to us

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For the user `isinstance(size, int)` holds, or a test of it would silently go the other way."""
        asked_through_abc = sys._getframe(1).f_globals.get("__name__") == "abc"
        return int if _asker(asked_through_abc) == "user" else DynamicSize

    @property
    def owner(self) -> Dimensions:
        return dimensions_of([self])  # type: ignore[return-value]

    __lt__, __le__ = _ordering("<", lambda x, y: y - x - 1), _ordering("<=", lambda x, y: y - x)
    __gt__, __ge__ = _ordering(">", lambda x, y: x - y - 1), _ordering(">=", lambda x, y: x - y)
    __add__, __radd__ = _arithmetic(operator.add, _commuting(Symbolic.__add__))
    __mul__, __rmul__ = _arithmetic(operator.mul, _commuting(Symbolic.__mul__))
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv, lambda x, y: _divmod(x, y)[0])
    __mod__, __rmod__ = _arithmetic(operator.mod, lambda x, y: _divmod(x, y)[1])
    __divmod__, __rdivmod__ = _arithmetic(divmod, _divmod)
    __pow__, __rpow__ = _arithmetic(operator.pow, _power)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv)

    def __eq__(self, other: Any) -> bool:
        return NotImplemented if (size := _as_size(other)) is None else _equals(self, size, _asker())

    def __ne__(self, other: Any) -> bool:
        return NotImplemented if (size := _as_size(other)) is None else not _equals(self, size, _asker())

    def __hash__(self) -> int:
        """A lookup in a set or a dict is a comparison that would never reach `__eq__`."""
        return hash(self.terms) if _asker() != "user" else refuse(f"{self} as a key", _Unhashable)

    def __bool__(self) -> bool:
        return not _equals(self, 0, _asker())

    def __format__(self, spec: str) -> str:
        """The message of an assertion that has failed shows the number."""
        is_message = _asker() == "user" and not self.owner.is_settled and is_raising(sys._getframe(1))
        return format(self.owner.example(self) if is_message else repr(self), spec)

    def __index__(self, *_: Any, **__: Any) -> NoReturn:
        refuse(f"{self} as a Python number")

    __array__ = __round__ = __index__


def require_elements(dimensions: Dimensions, graph: Graph) -> None:
    """The type rules take a symbolic size to be 1 or more."""
    first_uses: dict[Size, Location] = {}
    for node in graph.all_nodes():
        for size in node.type.shape:
            first_uses.setdefault(size, node.location)
    for size, location in first_uses.items():
        if isinstance(size, int) or at_most(1, size):
            continue
        if dimensions.is_settled or not dimensions.decide(size - 1):
            raise ProgramError(
                f"the size {size} may be 0 or negative",
                (location, "computed here"),
                help="leave that axis out of `dynamic`",
            )
