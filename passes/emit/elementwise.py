"""The code for each elementwise primitive."""

import operator
from collections.abc import Callable

from compiled_grad.ir.types import DType, bfloat16, bool_, float16, float32, int16, int32, int64

from . import math
from .mlir import Register, select, vector_of


def _integer_division(x: Register, y: Register, remainder: bool) -> Register:
    """The machine traps on a zero divisor, and on the lowest number divided by -1."""
    negates = y.equals(-1) & x.dtype.is_signed
    safe = select(y.equals(0) | negates, 1, y)
    if remainder:  # on Vulkan, `remsi` gets the sign wrong for the lowest number
        return x - x / safe * safe
    return select(y.equals(0), 0, select(negates, -x, x / safe))


def _shift(x: Register, y: Register, left: bool) -> Register:
    inside = (y >= 0) & (y < 8 * x.dtype.itemsize)
    amount = select(inside, y, 0)
    return (
        select(inside, x << amount, 0) if left else select(inside, x >> amount, select(x < 0, -1, x.like(0)))
    )


def _from_half(x: Register) -> Register:
    if x.dtype is bfloat16:
        return (x.convert("extui", int32) << 16).convert("bitcast", float32)
    if not x.writer.target.converts_halves:
        return _widen_by_bits(x)
    half, single = vector_of("f16", x.lanes), vector_of("f32", x.lanes)
    name = x.writer.pure(f"arith.bitcast {x.name} : {x.type} to {half}")
    return Register(x.writer, x.writer.pure(f"arith.extf {name} : {half} to {single}"), float32, x.lanes)


def _widen_by_bits(x: Register) -> Register:
    """A float16, without the instruction. IREE's routines lose denormals, and do not link in WebAssembly."""
    bits = x.convert("extui", int32)
    size = bits & 0x7FFF
    normal = (size << 13) + select(size < 0x7C00, bits.like(127 - 15 << 23), 255 - 31 << 23)
    denormal = (size.convert("sitofp", float32) * 2.0**-24).convert("bitcast", int32)
    return (select(size < 0x400, denormal, normal) | bits >> 15 << 31).convert("bitcast", float32)


def _narrow_by_bits(x: Register) -> Register:
    """The other way. The last place of 0.5 is the least float16, so adding it rounds a denormal."""
    size, sign = abs(x).convert("bitcast", int32), x.convert("bitcast", int32) >> 16 & 0x8000
    normal = math.minimum(size - (127 - 15 << 23) + 0xFFF + (size >> 13 & 1) >> 13, 0x7C00)
    rounded = select(abs(x) < 2.0**-14, (abs(x) + 0.5).convert("bitcast", int32), normal)
    return (select(x.differs(x), 0x7E00, rounded) | sign).convert("trunci", int16)


def _to_half(x: Register, dtype: DType) -> Register:
    if dtype is float16 and not x.writer.target.converts_halves:
        name = _narrow_by_bits(x).name
    elif dtype is float16:
        half = vector_of("f16", x.lanes)
        name = x.writer.pure(f"arith.truncf {x.name} : {x.type} to {half}")
        name = x.writer.pure(f"arith.bitcast {name} : {half} to {vector_of('i16', x.lanes)}")
    else:
        bits = x.convert("bitcast", int32)
        name = (
            select(x.differs(x), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
            .convert("trunci", int16)
            .name
        )
    return Register(x.writer, name, dtype, x.lanes)


def cast(x: Register, *, dtype: DType) -> Register:
    if x.dtype is dtype:
        return x
    if x.dtype.is_half:
        return cast(_from_half(x), dtype=dtype)
    if dtype.is_half:
        return _to_half(cast(x, dtype=float32), dtype)
    if dtype is bool_:
        return x.differs(0)
    if x.dtype is bool_:
        return select(x, x.writer.constant(1, dtype, x.lanes), 0)
    wider = dtype.itemsize > x.dtype.itemsize
    if x.dtype.is_floating_point and dtype.is_floating_point:
        return x.convert("extf" if wider else "truncf", dtype)
    if x.dtype.is_floating_point:
        whole = select(abs(x) < 2.0**63, x, 0).convert("fptosi", int64)
        return cast(select(x >= 2.0**63, 2**63 - 1, select(x <= -(2.0**63), -(2**63), whole)), dtype=dtype)
    if dtype.is_floating_point:
        return x.convert("sitofp" if x.dtype.is_signed else "uitofp", dtype)
    if dtype.itemsize == x.dtype.itemsize:
        return Register(x.writer, x.name, dtype, x.lanes)
    return x.convert(("extsi" if x.dtype.is_signed else "extui") if wider else "trunci", dtype)


ELEMENTWISE: dict[str, Callable[..., Register]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "scale": lambda g, factor: select(g.differs(0), g * factor, 0),
    "div": lambda x, y: math.divide(x, y) if x.dtype.is_floating_point else _integer_division(x, y, False),
    "rem": lambda x, y: math.remainder(x, y) if x.dtype.is_floating_point else _integer_division(x, y, True),
    "maximum": math.maximum,
    "minimum": math.minimum,
    "pow": math.power,
    "neg": operator.neg,
    "abs": operator.abs,
    "floor": math.floor,
    "trunc": math.trunc,
    "round": math.round_even,
    "sqrt": math.square_root,
    "exp": math.exp,
    "expm1": math.expm1,
    "log": math.log,
    "log1p": math.log1p,
    "sin": math.sin,
    "cos": math.cos,
    "atan": math.atan,
    "tanh": math.tanh,
    "erf": math.erf,
    "eq": Register.equals,
    "ne": Register.differs,
    "lt": operator.lt,
    "le": operator.le,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "shl": lambda x, y: _shift(x, y, True),
    "shr": lambda x, y: _shift(x, y, False),
    "where": select,
    "cast": cast,
    "copy": lambda x: x,
}
