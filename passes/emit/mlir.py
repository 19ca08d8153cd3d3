"""Write the body of an MLIR function as Python expressions."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeAlias

import numpy as np

from compiled_grad.ir.context import Location
from compiled_grad.ir.sizes import Quotient, Size, symbol, terms
from compiled_grad.ir.types import DType, Scalar, bool_, int64, uint8

from ..target import SSE, Target

Operand: TypeAlias = "Register | Scalar"


@lru_cache(maxsize=1 << 8)
def quoted(text: str) -> str:
    """An MLIR string literal. Users' text must stay text."""
    data = text.encode(errors="backslashreplace")
    return '"' + "".join(chr(b) if 32 <= b < 127 and b not in b'"\\' else f"\\{b:02X}" for b in data) + '"'


def located(location: Location) -> str:
    return f"loc({quoted(location.file)}:{location.line}:0)"


def vector_of(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"vector<{lanes}x{element}>"


class Writer:
    """A writer of one function. Index arithmetic is on `Size` polynomials, whose symbols are SSA values."""

    def __init__(self, target: Target = SSE) -> None:
        self.target = target
        self.lines: list[str] = []
        self.symbols: dict[str, str] = {}  # the graph's own symbols
        self.workgroup_bytes = 0  # that it has allocated
        self.first_workgroup = 0  # of the part of a launch that it is writing
        self._numbers = itertools.count()
        self._scopes: list[dict[str, str]] = [{}]

    def fresh(self) -> str:
        return f"%v{next(self._numbers)}"

    def line(self, text: str) -> None:
        self.lines.append("  " * len(self._scopes) + text)

    def effect(self, text: str) -> str:
        name = self.fresh()
        self.line(f"{name} = {text}")
        return name

    def pure(self, text: str) -> str:
        for scope in self._scopes:
            if text in scope:
                return scope[text]
        self._scopes[-1][text] = self.effect(text)
        return self._scopes[-1][text]

    @contextlib.contextmanager
    def block(self, header: str, footer: str = "") -> Iterator[None]:
        self.line(header + " {")
        self._scopes.append({})
        yield
        self._scopes.pop()
        self.line("}" + footer)

    def when(self, condition: Register) -> contextlib.AbstractContextManager[None]:
        return self.block(f"scf.if {condition.name}")

    def branch(
        self,
        condition: Register,
        then: Callable[[], Sequence[Register] | None],
        otherwise: Callable[[], Sequence[Register] | None],
        like: Sequence[Register] = (),
    ) -> list[Register]:
        """If its arms give values, `like` has their types."""
        header, result, types = f"scf.if {condition.name}", self.fresh(), ", ".join(x.type for x in like)
        if like:
            header = f"{result}:{len(like)} = {header} -> ({types})"
        for start, arm in (header, then), ("else", otherwise):
            with self.block(start):
                if yielded := arm():
                    self.line(f"scf.yield {', '.join(x.name for x in yielded)} : {types}")
        return [x.named(f"{result}#{i}") for i, x in enumerate(like)]

    def index(self, size: Size) -> str:
        if isinstance(size, int):
            return self.pure(f"arith.constant {size} : index")
        total = None
        for names, factor in sorted(
            terms(size), key=lambda term: not term[0]
        ):  # the constant last, to be folded
            factors = list(map(self._factor, names))
            if factor != 1 or not names:
                factors.append(self.pure(f"arith.constant {factor} : index"))
            term = factors[0]
            for other in factors[1:]:
                term = self.pure(f"arith.muli {term}, {other} : index")
            total = self.pure(f"arith.addi {total}, {term} : index") if total else term
        return str(total)

    def _factor(self, name: str) -> str:
        if not isinstance(name, Quotient):
            return self.symbols.get(name, name)
        divisor = self.index_op("maxsi", name.divisor, 1)  # a module may be called with no elements
        return self.index(self.index_op("divui", name.dividend, divisor))

    def index_op(self, op: str, a: Size, b: Size) -> Size:
        if isinstance(a, int) and isinstance(b, int):
            return {"minsi": min(a, b), "maxsi": max(a, b), "divui": a // (b or 1), "remui": a % (b or 1)}[op]
        if b == 1 and op in ("divui", "remui"):
            return a if op == "divui" else 0
        return symbol(self.pure(f"arith.{op} {self.index(a)}, {self.index(b)} : index"))

    def quotient_and_rest(self, a: Size, b: Size) -> tuple[Size, Size]:
        return self.index_op("divui", a, b), self.index_op("remui", a, b)

    def is_below(self, a: Size, b: Size) -> Register:
        name = self.pure(f"arith.cmpi ult, {self.index(a)}, {self.index(b)} : index")
        return Register(self, name, bool_, 1)

    def ceil_div(self, size: Size, divisor: int) -> Size:
        return size if divisor == 1 else self.index_op("divui", size + divisor - 1, divisor)

    def element_type(self, dtype: DType, in_memory: bool = False) -> str:
        """Half floats are only moved and converted, so they are kept as their bits."""
        if dtype is bool_ and not in_memory:
            return "i1"
        return f"{'f' if dtype.is_floating_point and not dtype.is_half else 'i'}{8 * dtype.itemsize}"

    def integer(self, size: Size) -> Register:
        return Register(self, self.pure(f"arith.index_cast {self.index(size)} : index to i64"), int64, 1)

    def position(self, x: Register) -> Size:
        """The inverse of `integer`."""
        return symbol(self.pure(f"arith.index_cast {x.name} : i64 to index"))

    def binary(self, op: str, x: Register, y: Register) -> Register:
        name = self.pure(f"arith.{op} {x.name}, {y.name} : {x.type}")
        return Register(self, name, bool_ if op.startswith("cmp") else x.dtype, x.lanes)

    def convert(self, op: str, x: Register, dtype: DType) -> Register:
        result = Register(self, "", dtype, x.lanes)
        return result.named(self.pure(f"arith.{op} {x.name} : {x.type} to {result.type}"))

    def select(self, condition: Register, x: Register, y: Register) -> Register:
        types = x.type if x.lanes == 1 else f"{condition.type}, {x.type}"
        return x.named(self.pure(f"arith.select {condition.name}, {x.name}, {y.name} : {types}"))

    def constant(self, value: Scalar, dtype: DType, lanes: int) -> Register:
        if dtype is bool_:
            text = "true" if value else "false"
        else:
            with np.errstate(all="ignore"):
                element = np.asarray(value).astype(dtype.numpy)
            bits = int(element.view(f"u{dtype.itemsize}"))
            text = (
                hex(bits) if self.element_type(dtype)[0] == "f" else str(element.view(f"i{dtype.itemsize}"))
            )
        type = vector_of(self.element_type(dtype), lanes)
        text = f"dense<{text}> : {type}" if lanes > 1 else text + f" : {type}" * (dtype is not bool_)
        return Register(self, self.pure(f"arith.constant {text}"), dtype, lanes)

    def loop(
        self,
        start: Size,
        stop: Size,
        step: Size,
        carried: Sequence[Register],
        body: Callable[[Size, list[Register]], Sequence[Register]],
    ) -> list[Register]:
        if isinstance(trips := stop - start, int) and isinstance(step, int) and 0 < trips <= step:
            return list(body(start, list(carried)))
        counter, result = self.fresh(), self.fresh()
        header = f"scf.for {counter} = {self.index(start)} to {self.index(stop)} step {self.index(step)}"
        inner = [x.named(self.fresh()) for x in carried]
        types = ", ".join(x.type for x in carried)
        if carried:
            starts = ", ".join(f"{x.name} = {first.name}" for x, first in zip(inner, carried))
            header = f"{result}:{len(carried)} = {header} iter_args({starts}) -> ({types})"
        with self.block(header):
            if yielded := body(symbol(counter), inner):
                self.line(f"scf.yield {', '.join(x.name for x in yielded)} : {types}")
        return [x.named(f"{result}#{i}") for i, x in enumerate(carried)]

    def repeat(self, start: Size, stop: Size, step: int, body: Callable[[Size], None]) -> None:
        """A loop that carries nothing."""

        def trip(position: Size, _: list[Register]) -> list[Register]:
            body(position)
            return []

        self.loop(start, stop, step, (), trip)

    def loop_while(self, stop: Callable[[], Size], body: Callable[[Size], None]) -> None:
        """Count from 0, and ask before each iteration where to stop."""
        asked, counter = self.fresh(), self.fresh()
        with self.block(f"{self.fresh()} = scf.while ({asked} = {self.index(0)}) : (index) -> index"):
            goes_on = self.pure(f"arith.cmpi slt, {asked}, {self.index(stop())} : index")
            self.line(f"scf.condition({goes_on}) {asked} : index")
        with self.block("do"):
            self.line(f"^iteration({counter}: index):")
            body(symbol(counter))
            self.line(f"scf.yield {self.index(symbol(counter) + 1)} : index")


def _binary(floating: str, signed: str, reflected: bool = False) -> Callable[[Register, Operand], Register]:
    def emit(x: Register, y: Operand) -> Register:
        a, b = (x.like(y), x) if reflected else (x, x.like(y))
        op = floating if x.dtype.is_floating_point else signed
        if x.dtype in (uint8, bool_):
            op = op.replace("si", "ui").replace(" s", " u")
        return x.writer.binary(op, a, b)

    return emit


@dataclass(frozen=True, eq=False)
class Register:
    """An SSA value: a vector, or with one lane a scalar."""

    writer: Writer
    name: str
    dtype: DType
    lanes: int

    @property
    def type(self) -> str:
        return vector_of(self.writer.element_type(self.dtype), self.lanes)

    def named(self, name: str) -> Register:
        return Register(self.writer, name, self.dtype, self.lanes)

    def like(self, value: Operand) -> Register:
        return value if isinstance(value, Register) else self.writer.constant(value, self.dtype, self.lanes)

    def call(self, op: str, *others: Operand) -> Register:
        operands = ", ".join(self.like(x).name for x in (self, *others))
        return self.named(self.writer.pure(f"{op} {operands} : {self.type}"))

    def convert(self, op: str, dtype: DType) -> Register:
        return self.writer.convert(op, self, dtype)

    def broadcast(self, lanes: int) -> Register:
        if lanes == self.lanes:
            return self
        result = Register(self.writer, "", self.dtype, lanes)
        return result.named(self.writer.pure(f"vector.broadcast {self.name} : {self.type} to {result.type}"))

    def shuffle(self, other: Register, lanes: list[int]) -> Register:
        operands = f"{self.name}, {other.name} {lanes} : {self.type}, {other.type}"
        return Register(self.writer, self.writer.pure(f"vector.shuffle {operands}"), self.dtype, len(lanes))

    def first(self, lanes: int) -> Register:
        if lanes == self.lanes:
            return self
        if lanes > 1:
            return self.shuffle(self, list(range(lanes)))
        text = f"vector.extract {self.name}[0] : {self.writer.element_type(self.dtype)} from {self.type}"
        return Register(self.writer, self.writer.pure(text), self.dtype, 1)

    def reduced(self, kind: str) -> Register:
        """The lanes of integers or booleans as one, by a kind of `vector.reduction`."""
        if self.lanes == 1:
            return self
        result = Register(self.writer, "", self.dtype, 1)
        text = f"vector.reduction <{kind}>, {self.name} : {self.type} into {result.type}"
        return result.named(self.writer.pure(text))

    def across_lanes(self, combine: Callable[[Register, Register], Register]) -> Register:
        """Combine the lanes as a tree, and leave the result in all of them."""
        x = self
        for distance in (x.lanes >> shift for shift in range(1, x.lanes.bit_length())):
            x = combine(x, x.shuffle(x, [lane ^ distance for lane in range(x.lanes)]))
        return x

    def multiply_add(self, factor: Operand, addend: Operand) -> Register:
        """Rounded once where the machine has such an instruction. Nothing else is ever fused."""
        if self.dtype.is_floating_point and self.writer.target.has_fma:
            return self.call("math.fma", factor, addend)
        return self * factor + addend

    __add__ = __radd__ = _binary("addf", "addi")
    __mul__ = __rmul__ = _binary("mulf", "muli")
    __sub__, __rsub__ = _binary("subf", "subi"), _binary("subf", "subi", True)
    __truediv__, __rtruediv__ = _binary("divf", "divsi"), _binary("divf", "divsi", True)
    __and__, __or__, __xor__ = _binary("", "andi"), _binary("", "ori"), _binary("", "xori")
    __lshift__, __rshift__ = _binary("", "shli"), _binary("", "shrsi")
    __lt__, __gt__ = _binary("cmpf olt,", "cmpi slt,"), _binary("cmpf olt,", "cmpi slt,", True)
    __le__, __ge__ = _binary("cmpf ole,", "cmpi sle,"), _binary("cmpf ole,", "cmpi sle,", True)
    equals, differs = _binary("cmpf oeq,", "cmpi eq,"), _binary("cmpf une,", "cmpi ne,")

    def __neg__(self) -> Register:
        return self.call("arith.negf") if self.dtype.is_floating_point else 0 - self

    def __invert__(self) -> Register:
        return self ^ (True if self.dtype is bool_ else -1)

    def __abs__(self) -> Register:
        return self.call("math.absf") if self.dtype.is_floating_point else select(self < 0, -self, self)


def select(condition: Register, x: Operand, y: Operand) -> Register:
    like = x if isinstance(x, Register) else y
    assert isinstance(like, Register)
    return like.writer.select(condition, like.like(x), like.like(y))
