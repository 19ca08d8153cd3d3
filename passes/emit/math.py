"""Math functions from arithmetic alone, for float32 and float64.

IREE's own are wrong at the edges (`pow` of a negative base, `sin` of a large number), differ between
targets, or need a system linker. These give the same answers everywhere.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from compiled_grad.ir.types import float32, float64, int32, int64

from .mlir import Operand, Register, select

_LN2_HIGH, _LN2_LOW = 0.693145751953125, 1.4286068203094173e-06  # the first has only 15 bits


def _pick(x: Register, single: float, double: float) -> int:
    return int(single if x.dtype is float32 else double)


def _bits(x: Register) -> Register:
    return x.convert("bitcast", int32 if x.dtype is float32 else int64)


def _polynomial(x: Register, coefficients: Sequence[float]) -> Register:
    result = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result.multiply_add(x, coefficient)
    return result


def _fitted(
    x: Register, function: Callable[[float], float], low: float, high: float, degree: int
) -> Register:
    """A Chebyshev interpolant of `function`, for x between `low` and `high`."""
    centred = x.multiply_add(2 / (high - low), -(high + low) / (high - low))
    return _polynomial(centred, _interpolant(function, low, high, degree))


@cache
def _interpolant(function: Callable[[float], float], low: float, high: float, degree: int) -> list[float]:
    series = np.polynomial.Chebyshev.interpolate(np.vectorize(function), degree, (low, high))
    return [float(c) for c in np.polynomial.chebyshev.cheb2poly(series.coef)]


def _clamp(x: Register, low: float, high: float) -> Register:
    """NaN stays NaN."""
    x = select(x < low, low, x)
    return select(x > high, high, x)


def copysign(size: Register, sign: Register) -> Register:
    top = -(1 << 8 * size.dtype.itemsize - 1)
    return (_bits(abs(size)) | (_bits(sign) & top)).convert("bitcast", size.dtype)


def floor(x: Register) -> Register:
    return x.call("math.floor")


def trunc(x: Register) -> Register:
    return copysign(floor(abs(x)), x)


def round_even(x: Register) -> Register:
    nearest = floor(abs(x))
    fraction = abs(x) - nearest
    odd = (floor(nearest * 0.5) * 2).differs(nearest)
    return copysign(select((fraction > 0.5) | (fraction.equals(0.5) & odd), nearest + 1, nearest), x)


def _power_of_two(n: Register, like: Register) -> Register:
    return ((n + _pick(like, 127, 1023)) << _pick(like, 23, 52)).convert("bitcast", like.dtype)


def _exponent(x: Register) -> Register:
    return (_bits(x) >> _pick(x, 23, 52)) - _pick(x, 127, 1023)


def _exp_parts(x: Register) -> tuple[Register, Register]:
    """n and q, such that exp(x) = 2**n * (1 + q)."""
    n = floor(x.multiply_add(1 / math.log(2), 0.5))
    r = n.multiply_add(-_LN2_LOW, n.multiply_add(-_LN2_HIGH, x))
    series = _polynomial(r, [1 / math.factorial(k) for k in range(2, _pick(x, 8, 14))])
    # A NaN must not reach the conversion, whose result would be poison.
    whole = select(n > -2048, n, 0).convert("fptosi", int32)
    return whole if x.dtype is float32 else whole.convert("extsi", int64), (r * r).multiply_add(series, r)


def exp(x: Register) -> Register:
    # Below the bound the result is denormal, and so may be zero. Getting there by underflow is slow.
    vanishes = x < (-87.33654 if x.dtype is float32 else -708.3964185)
    n, q = _exp_parts(select(vanishes, 0, select(x > _pick(x, 89, 710), _pick(x, 89, 710), x)))
    half = n >> 1  # two factors, since 2**n may overflow when the result does not
    return select(vanishes, 0, (q + 1) * _power_of_two(half, x) * _power_of_two(n - half, x))


def _small_expm1(x: Register) -> Register:
    n, q = _exp_parts(x)
    scale = _power_of_two(n, x)
    return scale.multiply_add(q, scale - 1)


def expm1(x: Register) -> Register:
    return select(x > 40, exp(x), select(x.equals(0), x, _small_expm1(_clamp(x, -40, 40))))


def tanh(x: Register) -> Register:
    grown = _small_expm1(select(abs(x) > 20, 20, abs(x)) * 2)
    return copysign(grown / (grown + 2), x)


def _small_log1p(f: Register) -> Register:
    """For 1 + f between sqrt(1/2) and sqrt(2)."""
    s = f / (f + 2)
    series = _polynomial(s * s, [2 / (2 * k + 3) for k in range(_pick(f, 4, 10))])
    return (s * s).multiply_add(series, -f).multiply_add(s, f)


def _log_parts(x: Register) -> tuple[Register, Register]:
    """n and r, such that log(x) = n * log(2) + r, for a positive and finite x."""
    shift = _pick(x, 23, 52)
    n = (_bits(x) - _bits(x.like(math.sqrt(0.5)))) >> shift
    mantissa = (_bits(x) - (n << shift)).convert("bitcast", x.dtype)
    return n.convert("sitofp", x.dtype), _small_log1p(mantissa - 1)


def log(x: Register) -> Register:
    n, rest = _log_parts(x)
    result = n.multiply_add(_LN2_HIGH, n.multiply_add(_LN2_LOW, rest))
    result = select(x < float(np.finfo(x.dtype.numpy).tiny), -math.inf, result)
    return select(x < 0, math.nan, select(x < math.inf, result, x))


def log1p(x: Register) -> Register:
    return select(x.equals(0), x, select((x > -0.29) & (x < 0.41), _small_log1p(x), log(x + 1)))


def power(x: Register, y: Register) -> Register:
    if x.dtype is float32:
        return power(x.convert("extf", float64), y.convert("extf", float64)).convert("truncf", float32)
    size = abs(x)
    n, rest = _log_parts(size)
    # y * n is taken exactly, in two parts, so that the error does not grow with the result's exponent.
    y_high = (_bits(y) & -(1 << 12)).convert("bitcast", float64)
    whole = _clamp(floor(y_high * n), -2000, 2000)
    scaled = exp(((y_high * n - whole) + (y - y_high) * n).multiply_add(math.log(2), y * rest))
    exponent = select(whole > -2048, whole, 0).convert("fptosi", int64)
    precise = scaled * _power_of_two(exponent >> 1, x) * _power_of_two(exponent - (exponent >> 1), x)
    product = y * log(size)
    result = select((abs(product) < 745) & (abs(y * rest) < 700), precise, exp(product))
    integral = floor(y).equals(y)
    odd = integral & (floor(y * 0.5) * 2).differs(y)
    result = select(
        (x < 0) & (x > -math.inf) & (integral ^ True), math.nan, select(odd, copysign(result, x), result)
    )
    return select(y.equals(0) | x.equals(1) | (x.equals(-1) & abs(y).equals(math.inf)), 1, result)


@cache
def _two_over_pi(bits: int) -> int:
    """floor(2**bits * 2 / pi), by Machin's formula."""
    one = 1 << bits + 64

    def arccot(n: int) -> int:
        return sum((-1) ** k * (one // n ** (2 * k + 1) // (2 * k + 1)) for k in range(bits // 4 + 16))

    return (one << bits + 1) // (16 * arccot(5) - 4 * arccot(239))


def _quarter_turns(x: Register) -> tuple[Register, Register]:
    """x * 2 / pi as an integer modulo 4 and a rest within 1/2, in float64, for an x of any size.

    The constant is cut into pieces so short that each product is exact, and so is dropping its whole turns.
    """
    if x.dtype is float32:
        width, count, parts = 29, 7, [x.convert("extf", float64)]
    else:
        high = (_bits(x) & -(1 << 27)).convert("bitcast", float64)
        width, count, parts = 26, 45, [high, x - high]
    turns = rest = error = parts[0].like(0.0)
    for k in range(1, count + 1):
        piece = _two_over_pi(width * count) >> width * (count - k) & (1 << width) - 1
        parts = [part * 2.0**-width for part in parts]
        for part in parts:
            term = part * float(piece)
            term = select(abs(term) < 2.0**55, term - trunc(term * 0.25) * 4, 0)
            total = rest + term
            moved = total - rest
            error = error + ((rest - (total - moved)) + (term - moved))
            whole = floor(total + 0.5)
            turns, rest = turns + whole, total - whole
    return turns.convert("fptosi", int64), rest + error


def _sine(x: Register, quarter_turns: int) -> Register:
    finite = abs(x) < math.inf
    turns, rest = _quarter_turns(select(finite, x, 0))
    turns, angle = turns + quarter_turns, rest * (math.pi / 2)
    count = _pick(x, 6, 9)
    sine = angle * _polynomial(angle * angle, [(-1) ** k / math.factorial(2 * k + 1) for k in range(count)])
    cosine = _polynomial(angle * angle, [(-1) ** k / math.factorial(2 * k) for k in range(count)])
    result = select((turns & 1).equals(0), sine, cosine)
    result = select((turns & 2).equals(0), result, -result)
    return select(finite, result if x.dtype is float64 else result.convert("truncf", float32), math.nan)


def sin(x: Register) -> Register:
    return select(abs(x) < 1e-9, x, _sine(x, 0))


def cos(x: Register) -> Register:
    return _sine(x, 1)


def _atan_ratio(square: float) -> float:
    return math.atan(math.sqrt(square)) / math.sqrt(square)


def atan(x: Register) -> Register:
    large = abs(x) > 1
    t = select(large, 1 / abs(x), abs(x))
    angle = t * _fitted(t * t, _atan_ratio, 0, 1, _pick(x, 9, 20))
    return copysign(select(large, math.pi / 2 - angle, angle), x)


def _erf_ratio(square: float) -> float:
    return math.erf(math.sqrt(square)) / math.sqrt(square)


def _scaled_erfc(inverse: float) -> float:
    return math.erfc(1 / inverse) * math.exp(inverse**-2)


def erf(x: Register) -> Register:
    near = x * _fitted(x * x, _erf_ratio, 0, 1, _pick(x, 6, 12))
    size = _clamp(abs(x), 1, 6)
    far = 1 - exp(-size * size) * _fitted(1 / size, _scaled_erfc, 1 / 6, 1, _pick(x, 8, 22))
    return select(abs(x) < 1, near, copysign(far, x))


def remainder(x: Register, y: Register) -> Register:
    """C's fmod, exactly: long division, as many bits at a time as keep each product exact."""
    bits = _pick(x, 11, 25)
    divisor = abs(y)

    def reduce(_: object, carried: list[Register]) -> list[Register]:
        (rest,) = carried
        gap = _exponent(rest) - _exponent(divisor) - (bits - 1)
        scaled = (_bits(divisor) + (select(gap > 0, gap, 0) << _pick(x, 23, 52))).convert("bitcast", x.dtype)
        high = (_bits(scaled) & -(1 << bits + 1)).convert("bitcast", x.dtype)
        quotient = floor(rest / scaled)
        left = (rest - quotient * high) - quotient * (scaled - high)
        return [select(rest < divisor, rest, select(left < 0, left + scaled, left))]

    (rest,) = x.writer.loop(0, _pick(x, 256, 2048) // (bits - 2) + 2, 1, [abs(x)], reduce)
    return select((abs(x) < math.inf) & (divisor > 0), copysign(rest, x), math.nan)


def maximum(x: Register, y: Operand) -> Register:
    """NaN wins."""
    return select((x > y) | x.differs(x), x, y) if x.dtype.is_floating_point else select(x > y, x, y)


def minimum(x: Register, y: Operand) -> Register:
    return select((x < y) | x.differs(x), x, y) if x.dtype.is_floating_point else select(x < y, x, y)
