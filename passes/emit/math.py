"""Math functions from arithmetic alone, for float32 and float64.

IREE's own are wrong at the edges (`pow` of a negative base, `sin` of a large number), differ between
targets, or need a system linker. These are right everywhere, whether or not denormals are flushed.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from compiled_grad.ir.sizes import Size, symbol
from compiled_grad.ir.types import DType, float32, float64, int32, int64

from .mlir import Operand, Register, select

_LN2_HIGH, _LN2_LOW = 0.693145751953125, 1.4286068203094173e-06  # the first has only 15 bits
_HALF_PI = 1.5707963267341256, 6.077100506303966e-11, 2.0222662487959506e-21  # 33 bits each, and the rest
_SINGLE_HALF_PI = 1.5707963705062866, -4.371138828673793e-08, -1.7151245100058819e-15
_NEAR_ANGLE = 1e6  # its quarter turns fit in the other 20 bits
# Of u / x - 1 in `_single_erf`: the fit on [0, 4] with the least relative error in erf, which is 5e-9.
_ERF_EXCESS = (
    *(0.12837917, 0.47746423, -0.06183887, -0.07456991, 0.005091133, 0.0074229795),
    *(-0.00048223787, -0.0007336573, 0.0002104064, -2.2086626e-05, 7.661042e-07),
)


def _pick(x: Register, single: float, double: float) -> int:
    return int(single if x.dtype is float32 else double)


def _bits(x: Register) -> Register:
    return x.convert("bitcast", int32 if x.dtype is float32 else int64)


def _largest(x: Register) -> Size:
    """Of the lanes of an int32, as the count of a loop."""
    return symbol(x.writer.pure(f"arith.index_cast {x.reduced('maxsi').name} : i32 to index"))


def _polynomial(x: Register, coefficients: Sequence[float]) -> Register:
    result = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result.multiply_add(x, coefficient)
    return result


def _split_polynomial(x: Register, coefficients: Sequence[float]) -> Register:
    """The even and the odd powers are two short chains, which run side by side."""
    even, odd = (_polynomial(x * x, coefficients[start::2]) for start in (0, 1))
    return odd.multiply_add(x, even)


def _fitted(
    x: Register, function: Callable[[float], float], low: float, high: float, degree: int
) -> Register:
    """A Chebyshev interpolant of `function`, for x between `low` and `high`."""
    centred = x.multiply_add(2 / (high - low), -(high + low) / (high - low))
    return _split_polynomial(centred, _interpolant(function, low, high, degree))


@cache
def _interpolant(function: Callable[[float], float], low: float, high: float, degree: int) -> list[float]:
    # NumPy's own interpolation leaves several ulps of noise in each coefficient.
    count = degree + 1

    def cosine(k: int, node: int) -> float:
        return math.cos(math.pi * ((k * (2 * node + 1) + 2 * count) % (4 * count) - 2 * count) / (2 * count))

    values = [function((high + low + (high - low) * cosine(1, node)) / 2) for node in range(count)]
    series = [
        math.fsum(value * cosine(k, node) for node, value in enumerate(values)) * (2 if k else 1) / count
        for k in range(count)
    ]
    return [float(c) for c in np.polynomial.chebyshev.cheb2poly(series)]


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


def _times_power_of_two(x: Register, n: Register) -> Register:
    """In two steps, so that the result may overflow or be denormal."""
    return x * _power_of_two(n >> 1, x) * _power_of_two(n - (n >> 1), x)


def _normalized(x: Register) -> tuple[Register, Register]:
    """A positive x times 2**shift, which is no denormal, and the shift. Where they flush, it is then 0."""
    is_small = x < 2.0 ** -_pick(x, 126, 1022)
    return select(is_small, x * 2.0**64, x), select(is_small, _bits(x).like(64), 0)


def _exponent(x: Register) -> Register:
    normal, shift = _normalized(x)
    return (_bits(normal) >> _pick(x, 23, 52)) - _pick(x, 127, 1023) - shift


def _exp_parts(x: Register) -> tuple[Register, Register]:
    """n and q, such that exp(x) = 2**n * (1 + q). Adding a large number leaves n in the low bits."""
    large = 1.5 * 2.0 ** _pick(x, 23, 52)
    shifted = x.multiply_add(1 / math.log(2), large)
    whole, n = _bits(shifted) - _bits(x.like(large)), shifted - large
    if x.writer.target.fast_math:  # which would cancel the large number
        n = (whole if x.dtype is float32 else whole.convert("trunci", int32)).convert("sitofp", x.dtype)
    r = n.multiply_add(-_LN2_LOW, n.multiply_add(-_LN2_HIGH, x))
    series = _split_polynomial(r, [1 / math.factorial(k) for k in range(2, _pick(x, 8, 14))])
    return whole, (r * r).multiply_add(series, r)


def exp(x: Register) -> Register:
    n, q = _exp_parts(_clamp(x, _pick(x, -105, -746), _pick(x, 89, 710)))
    half = _power_of_two(n >> 1, x)  # in two steps, so that the result may overflow or be denormal
    return half.multiply_add(q, half) * _power_of_two(n - (n >> 1), x)


def exp_of_negative(x: Register) -> Register:
    """Faster than `exp`. What would be denormal may be 0."""
    lowest = _pick(x, -88, -709)
    n, q = _exp_parts(select(x < lowest, lowest, x))
    scale = _power_of_two(n, x)
    return scale.multiply_add(q, scale)


def _small_expm1(x: Register) -> Register:
    n, q = _exp_parts(x)
    scale = _power_of_two(n, x)
    return scale.multiply_add(q, scale - 1)


def expm1(x: Register) -> Register:
    return select(x > 40, exp(x), select(x.equals(0), x, _small_expm1(_clamp(x, -40, 40))))


def tanh(x: Register) -> Register:
    grown = _small_expm1(select(abs(x) > 20, 20, abs(x)) * 2)
    return copysign(divide(grown, grown + 2), x)


def _small_log1p(f: Register) -> Register:
    """For 1 + f between sqrt(1/2) and sqrt(2)."""
    s = divide(f, f + 2)
    series = _polynomial(s * s, [2 / (2 * k + 3) for k in range(_pick(f, 4, 10))])
    return (s * s).multiply_add(series, -f).multiply_add(s, f)


def _split(x: Register) -> tuple[Register, Register]:
    """n and m, such that x = 2**n * m with m between sqrt(1/2) and sqrt(2), for a positive and finite x."""
    (normal, shift), digits = _normalized(x), _pick(x, 23, 52)
    n = (_bits(normal) - _bits(x.like(math.sqrt(0.5)))) >> digits
    return (n - shift).convert("sitofp", x.dtype), (_bits(normal) - (n << digits)).convert("bitcast", x.dtype)


def log(x: Register) -> Register:
    n, mantissa = _split(x)
    result = n.multiply_add(_LN2_HIGH, n.multiply_add(_LN2_LOW, _small_log1p(mantissa - 1)))
    result = select(_normalized(x)[0].equals(0), -math.inf, result)
    return select(x < 0, math.nan, select(x < math.inf, result, x))


def log1p(x: Register) -> Register:
    return select(x.equals(0), x, select((x > -0.29) & (x < 0.41), _small_log1p(x), log(x + 1)))


def _head(x: Register, bits: int) -> Register:
    """The leading bits of x, so few that products with them are exact."""
    return (_bits(x) & -(1 << _pick(x, 24, 53) - bits)).convert("bitcast", x.dtype)


def _exact_product(x: Register, y: Register) -> tuple[Register, Register]:
    """The product, and what its rounding lost. Vulkan's `fma` may round twice."""
    a, b = (_head(z, _pick(x, 12, 26)) for z in (x, y))
    return x * y, (a * b - x * y) + a * (y - b) + (x - a) * b + (x - a) * (y - b)


def _exact_sum(x: Register, y: Register) -> tuple[Register, Register]:
    total = x + y
    return total, (x - (total - (total - x))) + (y - (total - x))


def _residual(x: Register, a: Register, b: Register) -> Register:
    """x - a * b, where they nearly cancel."""
    product, lost = _exact_product(a, b)
    return x - product - lost


def _is_tiny(x: Register) -> Register:
    """Whether what a rounding loses of it may flush to zero."""
    return abs(x) < 2.0 ** -_pick(x, 70, 900)


def divide(x: Register, y: Register) -> Register:
    """Vulkan's may be 2.5 ulps off, so that 41 / 41 is not 1, and anything for a huge divisor."""
    if not x.writer.target.fast_math:
        return x / y
    zoom = select(_is_tiny(x) | _is_tiny(y), x.like(2.0 ** _pick(x, 60, 200)), 1)
    zoom = select(abs(y) > 2.0 ** _pick(x, 60, 900), 2.0**-32, zoom)
    x, y = x * zoom, y * zoom
    rough = x / y
    step = _residual(x, rough, y) / y
    return select((abs(step) < math.inf) & (abs(rough) > 2.0 ** -_pick(x, 100, 960)), rough + step, rough)


def square_root(x: Register) -> Register:
    """Vulkan's is the reciprocal of a reciprocal root."""
    if not x.writer.target.fast_math:
        return x.call("math.sqrt")
    zoom = 2.0 ** _pick(x, 32, 100)
    zoomed = x * select(_is_tiny(x), x.like(zoom**2), 0.25)
    rough = zoomed.call("math.sqrt")
    step = _residual(zoomed, rough, rough) / (rough * 2)
    root = select(abs(step) < math.inf, rough + step, rough)
    return select(x < 0, math.nan, root * select(_is_tiny(x), x.like(1 / zoom), 2))


def _long_log1p(f: Register) -> tuple[Register, Register, Register]:
    """As `_small_log1p`, in float64, but as a sum of three terms, of which the first two are short."""
    s = _head(f / (f + 2), 17)
    missing = divide((f - s * 2) - s * _head(f, 26) - s * (f - _head(f, 26)), f + 2)
    d = divide(missing, 1 - s * (s + missing))  # log1p(f) = 2 * atanh(s) + 2 * atanh(d)
    cube = s * s * s
    cubic = _head(cube * (2 / 3), 26)
    series = _polynomial(s * s, [2 / (2 * k + 5) for k in range(11)])
    return s * 2, cubic, (cube * 2 - cubic * 3) / 3 + cube * s * s * series + d * (d * d * (2 / 3) + 2)


def _positive_power(x: Register, y: Register, long: bool) -> Register:
    """exp(y * log(x)). That loses up to 10 bits, unless the product is taken `long`: in exact parts."""
    product = y * log(x)
    if not long:
        return exp(product)
    n, mantissa = _split(x)
    linear, cubic, rest = _long_log1p(mantissa - 1)
    inside = abs(product) < 745
    whole, head = floor(select(inside, product, 0) * (1 / math.log(2))), _head(y, 26)
    twos = head * n - whole
    small = twos * _LN2_LOW + (y - head) * (n * math.log(2) + linear + cubic) + y * rest
    scaled = exp(select(inside, twos * _LN2_HIGH + head * linear + head * cubic + small, product))
    return _times_power_of_two(scaled, whole.convert("fptosi", int64))


def _single_power(x: Register, y: Register) -> Register:
    """For want of float64, the logarithm is a sum of two float32: 2 * atanh(s) for the mantissa."""
    n, mantissa = _split(x)
    f, (below, below_lost) = mantissa - 1, _exact_sum(mantissa, x.like(1))
    s = f / below
    s_lost, (square, square_lost) = (_residual(f, s, below) - s * below_lost) / below, _exact_product(s, s)
    cube, cube_lost = _exact_product(square, s)
    cubic = _head(cube * (2 / 3), 12)
    rest = ((cube - cubic) * 2 - cubic + (cube_lost + square_lost * s) * 2) * (1 / 3)
    rest += cube * square * _polynomial(square, [2 / (2 * k + 5) for k in range(5)])
    rest += s_lost * _polynomial(square, [2, 2, 2])
    ln2_middle = float(np.float16(_LN2_LOW * 2**20)) / 2**20  # short, like the first piece
    total, rest = n * _LN2_HIGH, rest + n * (_LN2_LOW - ln2_middle)
    for term in (s * 2, cubic, n * ln2_middle):
        total, lost = _exact_sum(total, term)
        rest += lost
    total, rest = _exact_sum(total, rest)
    (product, lost), rough = _exact_product(y, total), y * log(x)
    inside = (abs(rough) < 105) & (abs(y) < math.inf)
    return exp(select(inside, product, rough)) * select(inside, lost + y * rest + 1, 1)


def power(x: Register, y: Register) -> Register:
    if not x.writer.target.has_64_bits:
        result = _single_power(abs(x), y)
    elif x.dtype is float32:
        wide = _positive_power(abs(x).convert("extf", float64), y.convert("extf", float64), long=False)
        result = wide.convert("truncf", float32)
    else:
        result = _positive_power(abs(x), y, long=True)
    integral = floor(y).equals(y)
    odd = integral & (floor(y * 0.5) * 2).differs(y)
    undefined = (x < 0) & (x > -math.inf) & (integral ^ True)
    result = select(undefined, math.nan, select(odd, copysign(result, x), result))
    return select(y.equals(0) | x.equals(1) | (x.equals(-1) & abs(y).equals(math.inf)), 1, result)


@cache
def _two_over_pi(bits: int) -> int:
    """floor(2**bits * 2 / pi), by Machin's formula."""
    one = 1 << bits + 64

    def arccot(n: int) -> int:
        return sum((-1) ** k * (one // n ** (2 * k + 1) // (2 * k + 1)) for k in range(bits // 4 + 16))

    return (one << bits + 1) // (16 * arccot(5) - 4 * arccot(239))


def _quarter_turns(x: Register) -> tuple[Register, Register]:
    """x * 2 / pi as an integer modulo 4 and a rest within 1/2, in float64, for a positive x of any size.

    The constant is cut into pieces so short that each product is exact, and so is dropping its whole turns.
    The products are summed in columns of 42 bits, all but the last exactly.
    """
    if x.dtype is float32:
        width, count, parts = 29, 7, [x.convert("extf", float64)]
    else:
        width, count, parts = 26, 45, [_head(x, 26), x - _head(x, 26)]
    pieces = [_two_over_pi(width * count) >> width * k & (1 << width) - 1 for k in reversed(range(count))]

    def add_piece(k: Size, carried: list[Register]) -> list[Register]:
        rests, columns = carried[: len(parts)], carried[len(parts) :]
        number, piece = x.writer.integer(k), x.writer.constant(0.0, float64, 1)
        for position, digits in enumerate(pieces):
            piece = select(number.equals(position), float(digits), piece)
        # A Vulkan driver would fold a chain of constant factors into one, which must not underflow.
        rests = [select(rest < 2.0**-200, 0, rest) * 2.0**-width for rest in rests]
        for rest in rests:
            term = rest * piece.broadcast(x.lanes)
            term = select(term < 2.0**55, term - floor(term * 0.25) * 4, 0)
            for column in range(len(columns) - 1):
                head = floor(term * 2.0 ** (42 * (column + 1))) * 2.0 ** (-42 * (column + 1))
                columns[column], term = columns[column] + head, term - head
            columns[-1] += term
        return rests + columns

    # As straight code this would be thousands of ops, which IREE takes most of a second to compile.
    zeros = [parts[0].like(0.0)] * _pick(x, 2, 3)
    columns = x.writer.loop(0, count, 1, parts + zeros, add_piece)[len(parts) :]
    turns = floor(columns[0] + 0.5)
    return turns.convert("fptosi", int64), sum(columns[1:], columns[0] - turns)


def _reduced_near(x: Register) -> list[Register]:
    """The products with the pieces of pi / 2 are exact: they are fused, or else short and in float64."""
    target, rest, large = x.writer.target, abs(x), 1.5 * 2.0**23
    if x.dtype is float32 and target.has_fma and not target.fast_math:
        shifted = rest.multiply_add(2 / math.pi, large)  # which leaves the turns in the low bits
        turns, whole, pieces = _bits(shifted), shifted - large, list(_SINGLE_HALF_PI)
    else:
        rest = _as(select(rest <= _NEAR_ANGLE, rest, 0), float64)
        whole = floor(rest.multiply_add(2 / math.pi, 0.5))
        turns, pieces = whole.convert("fptosi", int32), list(_HALF_PI[: _pick(x, 2, 3)])
    for piece in pieces:
        rest = whole.multiply_add(-piece, rest)
    return [turns, _as(rest, x.dtype)]


def _as(x: Register, dtype: DType) -> Register:
    return x if x.dtype is dtype else x.convert("extf" if dtype is float64 else "truncf", dtype)


def _reduced_by_integers(x: Register) -> list[Register]:
    """As `_reduced`, for want of float64. The mantissa times 96 bits of 2 / pi gives turns in fixed point."""
    bits = _bits(abs(x))
    end = (bits >> 23) - 127 + 39  # of the bits that count down to 2**-62 of a quarter turn
    mantissa, shift = (z.convert("extsi", int64) for z in (bits & 0x7FFFFF | 0x800000, 32 - (end & 31)))

    def times_word(later: int) -> Register:
        window = mantissa.like(0)
        for word in range(1, 6):
            digits = _two_over_pi(256) >> 256 - 32 * (word + later + 1)
            window = select((end >> 5).equals(word), (digits + 2**63) % 2**64 - 2**63, window)
        return mantissa * (window >> shift & 0xFFFFFFFF)

    fixed = (times_word(-1) << 32) + times_word(0) + (times_word(1) >> 32)
    turns = fixed + 2**61 >> 62
    angle = (fixed - (turns << 62)).convert("sitofp", float32) * (math.pi / 2 * 2.0**-62)
    is_small = abs(x) < math.pi / 4
    return [select(is_small, 0, turns.convert("trunci", int32)), select(is_small, abs(x), angle)]


def _reduced(x: Register) -> list[Register]:
    """abs(x) as quarter turns and a small angle. The long reduction runs only if some lane needs it."""
    is_far = (abs(x) > _NEAR_ANGLE) & (abs(x) < math.inf)

    def reduce_far(_: object, known: list[Register]) -> list[Register]:
        turns, rest = _quarter_turns(select(is_far, abs(x), 0))
        far = turns.convert("trunci", int32), _as(rest * (math.pi / 2), x.dtype)
        return [select(is_far, new, old) for new, old in zip(far, known)]

    reduced = _reduced_near(x)
    stop = _largest(select(is_far, reduced[0].like(2), 0))  # 1 would become a cast that SPIR-V lacks
    return x.writer.loop(0, stop, 2, reduced, reduce_far)


def _taylor(angle: Register, first: int) -> list[float]:
    """The coefficients of a sine or a cosine after that of the power `first`."""
    return [(-1) ** k / math.factorial(2 * k + first) for k in range(1, _pick(angle, 6 - first, 9))]


def _small_sin(x: Register) -> Register:
    return (x * x * x).multiply_add(_polynomial(x * x, _taylor(x, 1)), x)


def _small_cos(x: Register) -> Register:
    return _polynomial(x * x, [1, *_taylor(x, 0)])


def _sine(x: Register, quarter_turns: Operand, if_small: Callable[[Register], Register]) -> Register:
    """Of abs(x), and so many quarter turns more. For a small x, `if_small` gives the same bits."""
    writer = x.writer

    def anywhere() -> list[Register]:
        turns, angle = _reduced(x) if writer.target.has_64_bits else _reduced_by_integers(x)
        turns += quarter_turns
        result = select((turns & 1).equals(0), _small_sin(angle), _small_cos(angle))
        return [select(abs(x) < math.inf, select((turns & 2).equals(0), result, -result), math.nan)]

    if writer.target.is_gpu or x.lanes >= writer.target.lanes(x.dtype):
        return anywhere()[0]
    # A few lanes are mostly a loop's state, whose next step waits for them.
    return writer.branch((abs(x) < 0.78).reduced("and"), lambda: [if_small(x)], anywhere, [x])[0]


def sin(x: Register) -> Register:
    half_turn = select(x < 0, x.writer.constant(2, int32, x.lanes), 0)
    return select(abs(x) < 1e-9, x, _sine(x, half_turn, _small_sin))


def cos(x: Register) -> Register:
    return _sine(x, 1, _small_cos)


def atan(x: Register) -> Register:
    """From the nearest of 0, 45 and 90 degrees."""
    size = abs(x)
    small, large = size < 0.5, size > 2
    t = select(small, size, divide(select(large, -1, size - 1), select(large, size, size + 1)))
    series = _polynomial(t * t, [(-1) ** k / (2 * k + 1) for k in range(1, _pick(x, 11, 26))])
    start = select(small, 0, select(large, x.like(math.pi / 2), math.pi / 4))
    return copysign(start + (t * t * series).multiply_add(t, t), x)


def _scaled_erfc(inverse: float) -> float:
    return math.erfc(1 / inverse) * math.exp(inverse**-2)


def _single_erf(x: Register) -> Register:
    """erfc is (1 - u / 4)**4 for a smooth u, and nothing beyond 4. Two squarings then cancel no digits."""
    size = select(abs(x) > 4, 4, abs(x))
    u = _split_polynomial(size, _ERF_EXCESS).multiply_add(size, size)
    for factor in (-1 / 8, -1 / 4):
        u = (u * factor).multiply_add(u, u)
    return copysign(u, x)


def erf(x: Register) -> Register:
    if x.dtype is float32:
        return _single_erf(x)
    taylor = [(-1) ** k / (math.factorial(k) * (2 * k + 1)) for k in range(18)]
    near = x * _polynomial(x * x, [2 / math.sqrt(math.pi) * coefficient for coefficient in taylor])
    size = _clamp(abs(x), 1, 6)
    far = 1 - exp(-size * size) * _fitted(1 / size, _scaled_erfc, 1 / 6, 1, 22)
    return select(abs(x) < 1, near, copysign(far, x))


def remainder(x: Register, y: Register) -> Register:
    """C's fmod, exactly: long division, as many bits at a time as keep each product exact."""
    bits = _pick(x, 11, 25)
    divisor = abs(y)
    normal, shift = _normalized(divisor)

    def reduce(_: object, carried: list[Register]) -> list[Register]:
        (rest,) = carried
        gap = maximum(_exponent(rest) - _exponent(divisor) - (bits - 1), 0)
        # Work away from both ends of the range, where a part would flush to zero or overflow.
        zoom = select(_exponent(divisor) + gap < 0, gap.like(64), -64)
        scaled = (_bits(normal) + (gap + zoom - shift << _pick(x, 23, 52))).convert("bitcast", x.dtype)
        dividend, back = rest * _power_of_two(zoom, x), _power_of_two(-zoom, x)
        high, quotient = _head(scaled, _pick(x, 12, 27)), dividend / scaled
        quotient = floor(quotient + 0.5 if x.writer.target.fast_math else quotient)  # never too small
        left = (dividend - quotient * high) - quotient * (scaled - high)
        return [select(rest < divisor, rest, select(left < 0, left + scaled, left) * back)]

    distance = maximum(_exponent(abs(x)) - _exponent(divisor), 0)
    longest = _largest(distance if x.dtype is float32 else distance.convert("trunci", int32))
    (rest,) = x.writer.loop(0, x.writer.index_op("divui", longest, bits - 2) + 2, 1, [abs(x)], reduce)
    return select((abs(x) < math.inf) & (normal > 0), copysign(rest, x), math.nan)


def maximum(x: Register, y: Operand) -> Register:
    """NaN wins."""
    return select((x > y) | x.differs(x), x, y) if x.dtype.is_floating_point else select(x > y, x, y)


def minimum(x: Register, y: Operand) -> Register:
    return select((x < y) | x.differs(x), x, y) if x.dtype.is_floating_point else select(x < y, x, y)
