"""int64 as a pair of int32, for a GPU that has no 64-bit types. It is a vector, low half first."""

from __future__ import annotations

from compiled_grad.ir.sizes import Size, symbol
from compiled_grad.ir.types import DType, Scalar, as_element, float32, int32, int64

from .mlir import Register, Writer, select

_PAIR = "vector<2xi32>"


class PairWriter(Writer):
    """A writer of scalar code that never uses i64."""

    def element_type(self, dtype: DType, in_memory: bool = False) -> str:
        return _PAIR if dtype is int64 else super().element_type(dtype, in_memory)

    def constant(self, value: Scalar, dtype: DType, lanes: int) -> Register:
        if dtype is not int64:
            return super().constant(value, dtype, lanes)
        number = int(as_element(value, int64))
        return _joined(self.constant(number, int32, 1), self.constant(number >> 32, int32, 1))

    def integer(self, size: Size) -> Register:
        low = Register(self, self.pure(f"arith.index_cast {self.index(size)} : index to i32"), int32, 1)
        return _joined(low, low >> 31)

    def position(self, x: Register) -> Size:
        return symbol(self.pure(f"arith.index_cast {_halves(x)[0].name} : i32 to index"))

    def select(self, condition: Register, x: Register, y: Register) -> Register:
        if x.dtype is not int64:
            return super().select(condition, x, y)
        return _joined(*(select(condition, a, b) for a, b in zip(_halves(x), _halves(y))))

    def convert(self, op: str, x: Register, dtype: DType) -> Register:
        if x.dtype is int64:
            low = _halves(x)[0]
            return _to_float(x) if op == "sitofp" else low if dtype is int32 else low.convert(op, dtype)
        if dtype is not int64:
            return super().convert(op, x, dtype)
        if op == "fptosi":
            return _from_float(x)
        low = x if x.dtype is int32 else x.convert(op, int32)
        return _joined(low, low >> 31 if op == "extsi" else low.like(0))

    def binary(self, op: str, x: Register, y: Register) -> Register:
        if x.dtype is not int64:
            return super().binary(op, x, y)
        (a, high_a), (b, high_b) = _halves(x), _halves(y)
        match op:
            case "andi" | "ori" | "xori":
                return _joined(self.binary(op, a, b), self.binary(op, high_a, high_b))
            case "addi":
                return _joined(a + b, select(_below(a + b, a), high_a + high_b + 1, high_a + high_b))
            case "subi":
                return _joined(a - b, select(_below(a, b), high_a - high_b - 1, high_a - high_b))
            case "muli":
                both = self.fresh()
                self.line(f"{both}:2 = arith.mului_extended {a.name}, {b.name} : i32")
                return _joined(a.named(f"{both}#0"), a.named(f"{both}#1") + a * high_b + high_a * b)
            case "divsi":
                return _quotient(x, y)
            case "shli":  # two steps, since a shift by 32 is undefined
                count = b & 31
                moved = high_a << count | a.call("arith.shrui", 1).call("arith.shrui", 31 - count)
                return select(b < 32, _joined(a << count, moved), _joined(a.like(0), a << count))
            case "shrsi":
                count = b & 31
                moved = a.call("arith.shrui", count) | high_a << 1 << 31 - count
                return select(b < 32, _joined(moved, high_a >> count), _joined(high_a >> count, high_a >> 31))
            case "cmpi eq,":
                return a.equals(b) & high_a.equals(high_b)
            case "cmpi ne,":
                return a.differs(b) | high_a.differs(high_b)
            case "cmpi slt," | "cmpi sle," | "cmpi ule,":
                by_low = self.binary(op.replace(" s", " u"), a, b)
                return select(high_a.equals(high_b), by_low, self.binary(op, high_a, high_b))
        raise NotImplementedError(op)


def _halves(x: Register) -> list[Register]:
    names = (x.writer.pure(f"vector.extract {x.name}[{half}] : i32 from {_PAIR}") for half in (0, 1))
    return [Register(x.writer, name, int32, 1) for name in names]


def _joined(low: Register, high: Register) -> Register:
    name = low.writer.pure(f"vector.from_elements {low.name}, {high.name} : {_PAIR}")
    return Register(low.writer, name, int64, 1)


def _below(a: Register, b: Register) -> Register:
    return a.writer.binary("cmpi ult,", a, b)


def _quotient(x: Register, y: Register) -> Register:
    """Long division, which runs only if a size has more than 31 bits."""
    writer, dividend, divisor = x.writer, abs(x), abs(y)
    is_short = ((dividend | divisor) >> 31).equals(0)

    def step(_: Size, carried: list[Register]) -> list[Register]:
        bits, rest = carried  # the dividend's leave at the top, and the quotient's enter below
        rest = rest << 1 | bits >> 63 & 1
        fits = writer.binary("cmpi ule,", divisor, rest)
        return [select(fits, bits << 1 | 1, bits << 1), select(fits, rest - divisor, rest)]

    long, _ = writer.loop(0, writer.position(select(is_short, x.like(0), 64)), 1, [dividend, x.like(0)], step)
    short = _halves(dividend)[0] / select(is_short, _halves(divisor)[0], 1)
    size = select(is_short, short.convert("extsi", int64), long)
    return select((x ^ y) < 0, -size, size)


def _to_float(x: Register) -> Register:
    """Shortened to 30 bits, of which the last says whether any were lost, it rounds as it would whole."""
    scale = x.writer.constant(1, float32, 1)
    for count in (32, 16, 8, 4):
        is_long = (x >= 1 << 26 + count) | (x < -(1 << 26 + count))
        x = select(is_long, select((x & (1 << count) - 1).equals(0), x >> count, x >> count | 1), x)
        scale = select(is_long, scale * 2.0**count, scale)
    return _halves(x)[0].convert("sitofp", float32) * scale


def _from_float(x: Register) -> Register:
    high = (abs(x) * 2.0**-32).call("math.floor")
    size = _joined(*(half.convert("fptoui", int32) for half in (abs(x) - high * 2.0**32, high)))
    return select(x < 0, -size, size)
