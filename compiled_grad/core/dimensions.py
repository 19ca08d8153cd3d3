"""Sizes that are known only at the call, and the questions that may be asked about them.

A comparison that holds for all sizes, or for none, has its answer. Any other depends on who asks:

- The user's code is refused.
- An op gets an answer, and the trace is then valid only for the sizes that would give the same.
- The IR and the passes use `==` to mean "equal for all sizes", and are written to be right either way.
"""

from __future__ import annotations

import itertools
import numbers
import operator
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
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
    divide,
    loop_indices,
    nearest,
    product,
    substitute,
    symbols,
    terms,
)
from ..ir.types import float64
from .number import Number
from .tensor import wrap

Sizes = Mapping[str, int]
NO_SIZES: Sizes = MappingProxyType({})
_PACKAGE = __name__.partition(".")[0]
_STRUCTURAL: tuple[str, ...] = ("ir.", "passes.", "runtime.", "guards.", "compiling.", "exporting.")
_STRUCTURAL += ("core.state.", "core.contents.", "core.dimensions.", "core.visibility.")


class Dimension(Bounded):
    """A symbol of one trace."""

    owner: Dimensions
    example: int  # its value in the call being traced


class Dimensions:
    """The symbols of one trace, and what that trace assumed of them."""

    def __init__(self, examples: Sizes) -> None:
        self.symbols: dict[str, Size] = {}
        self.all = list(map(Dimension, examples))
        for dimension, (name, example) in zip(self.all, examples.items()):
            dimension.owner, dimension.example = self, example
            self.symbols[name] = DynamicSize((((dimension,), 1),))
        self.nonzero: dict[Size, None] = {}
        self.exceptions: list[Callable[[Sizes], bool]] = []  # other tests for sizes that need their own trace
        self.copies: list[Any] = []  # see `visibility`
        self.is_settled = False  # once the forward may have run, its backward can assume nothing more

    def bind(self, sizes: Sizes) -> dict[str, int] | None:
        """Each symbol's value, unless one is outside its bounds."""
        values: dict[str, int] = {name: sizes[str(name)] for name in self.all}
        return values if all(nearest(name, value) == value for name, value in values.items()) else None

    def is_exceptional(self, values: Sizes) -> bool:
        vanishes = any(substitute(size, values) == 0 for size in self.nonzero)
        return vanishes or any(test(values) for test in self.exceptions)

    def assume_nonzero(self, size: Size) -> None:
        if self.is_settled and size not in self.nonzero:
            refuse(f"whether {size} is 0")
        self.nonzero[size] = None

    def assume_never(self, test: Callable[[Sizes], bool], question: str) -> None:
        """For a test of a layout, which can hold only where some size is at its extreme."""
        if any(map(test, self.extremes())):
            if self.is_settled:
                refuse(question)
            self.exceptions.append(test)

    def extremes(self) -> Iterator[Any]:
        """Each way to put some symbols at their bounds, and leave the others as they are."""
        choices = ([self.symbols[str(x)], x.least, *filter(None, [x.most])] for x in self.all)
        return (dict(zip(self.all, values)) for values in itertools.product(*choices))

    def assume_sign(self, size: Size) -> bool:
        """Whether the size is 0 or more in this call. Its symbol's bounds narrow to make that certain."""
        name, factors = symbols([size])[0], dict(terms(size))
        constant, slope = factors.pop((), 0), factors.pop((name,), 0)
        if self.is_settled or factors or not isinstance(name, Dimension):
            refuse(f"whether {size} is negative")
        holds = slope * name.example + constant >= 0
        slope, constant = (slope, constant) if holds else (-slope, -constant - 1)
        if slope > 0:
            name.least = -(constant // slope)
        else:
            name.most = constant // -slope
        return holds


def dimensions_of(sizes: Iterable[Size]) -> Dimensions | None:
    return next((name.owner for name in symbols(sizes) if isinstance(name, Dimension)), None)


def refuse(needed: str) -> NoReturn:
    raise ProgramError(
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
    if (
        asker != "core"
        and not loop_indices([size, other])
        and not (at_most(1, gap := size - other) or at_most(gap, -1))
    ):
        if asker == "user":
            refuse(f"whether {size} == {other}")
        size.owner.assume_nonzero(gap)
    return False


def _ordering(sign: str, margin: Callable[[Size, Size], Size]) -> Callable[[DynamicSize, Any], Any]:
    """`margin` is 0 or more exactly when the comparison holds."""

    def compare(self: DynamicSize, other: Any) -> Any:
        if (size := _as_size(other)) is None:
            return NotImplemented
        gap = margin(self, size)
        if (holds := at_most(0, gap)) or at_most(gap, -1):
            return holds
        return self.owner.assume_sign(gap) if _asker() == "op" else refuse(f"whether {self} {sign} {other}")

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
    quotient, remainder = divide(size, divisor)
    if not (at_most(0, remainder) and at_most(remainder + 1, divisor)):
        refuse(f"the remainder of {size} divided by {divisor}")
    return quotient, remainder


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
    __pow__, __rpow__ = _arithmetic(operator.pow, _power)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv)

    def __eq__(self, other: Any) -> bool:
        return NotImplemented if (size := _as_size(other)) is None else _equals(self, size, _asker())

    def __ne__(self, other: Any) -> bool:
        return NotImplemented if (size := _as_size(other)) is None else not _equals(self, size, _asker())

    def __hash__(self) -> int:
        """A lookup in a set or a dict is a comparison that would never reach `__eq__`."""
        return hash(self.terms) if _asker() != "user" else refuse(f"{self} as a key")

    def __bool__(self) -> bool:
        return not _equals(self, 0, _asker())

    def __index__(self, *_: Any, **__: Any) -> NoReturn:
        refuse(f"{self} as a Python number")

    __array__ = __round__ = __index__


def require_elements(graph: Graph) -> None:
    """The type rules take a symbolic size to be 1 or more."""
    first_uses: dict[Size, Location] = {}
    for node in graph.all_nodes():
        for size in node.type.shape:
            first_uses.setdefault(size, node.location)
    for size, location in first_uses.items():
        if isinstance(size, Symbolic) and not at_most(1, size):
            raise ProgramError(
                f"the size {size} may be 0 or negative",
                (location, "computed here"),
                help="leave that axis out of `dynamic`",
            )
