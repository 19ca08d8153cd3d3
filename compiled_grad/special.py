"""Special functions, with the names of `torch.special`. Many are ops under another name."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from .core.names import unknown_name
from .core.tensor import Tensor
from .ir.eager.value import Value
from .ir.primitives.elementwise import absolute, eq, exp, log, minimum, scale, sin, sqrt, where
from .ir.primitives.elementwise import log1p as _log1p
from .ir.types import float64
from .ops import FUNCTIONS, bessel, transcendental
from .ops.anomalies import watch_all
from .ops.floats import is_infinite, negated_where
from .ops.math import xlogy as _xlogy
from .ops.orthogonal import chebyshev, family
from .ops.pointwise import differentiated, pointwise, unary
from .ops.special import erfc as _erfc
from .ops.special import erfcx as _erfcx
from .ops.special import erfinv as _erfinv

if TYPE_CHECKING:
    from .stubs.special import *  # noqa: F403

_SAME = """
digamma erf erfc erfinv exp2 expm1 i0 log1p log_softmax logit logsumexp polygamma round sinc softmax xlogy
"""
_OPS = {name: name for name in _SAME.split()} | {"expit": "sigmoid", "gammaln": "lgamma", "psi": "digamma"}
_OPS |= {"gammainc": "igamma", "gammaincc": "igammac", "modified_bessel_i0": "i0", "multigammaln": "mvlgamma"}
_ROOT_HALF, _ROOT_HALF_PI = math.sqrt(0.5), math.sqrt(math.pi / 2)


def erfcx(input: Tensor) -> Tensor:
    """`exp(x * x) * erfc(x)`, which does not underflow."""
    return pointwise(_erfcx, input, to_float=True)


def ndtr(input: Tensor) -> Tensor:
    """The probability that a standard normal draw is below x."""
    return pointwise(lambda x: _erfc(x * -_ROOT_HALF) * 0.5, input, to_float=True)


@differentiated(lambda g, x: scale(g, 1 / (_erfcx(x * -_ROOT_HALF) * _ROOT_HALF_PI)))
def _log_ndtr(x: Value) -> Value:
    return where(x < -1, log(_erfcx(x * -_ROOT_HALF) / 2) - x / 2 * x, _log1p(_erfc(x * _ROOT_HALF) / -2))


def log_ndtr(input: Tensor) -> Tensor:
    """The logarithm of `ndtr`, accurate in both tails."""
    return pointwise(_log_ndtr, input, to_float=True)


@differentiated(lambda g, out: scale(g, exp(out * out / 2) * math.sqrt(math.tau)))
def _ndtri(p: Value) -> Value:
    """In the tails `2p - 1` has lost its digits, so there Newton's method inverts the logarithm."""
    tail = minimum(p, 1 - p)
    depth = log(tail)
    x = sqrt(-2 * depth - log(depth * (-2 * math.tau)))
    for _ in range(4 if p.dtype is float64 else 3):
        ratio = _erfcx(x * _ROOT_HALF)
        x += (log(ratio / 2) - x / 2 * x - depth) * ratio * _ROOT_HALF_PI
    x = negated_where(p < 0.5, where(eq(tail, 0), math.inf, x))
    return where(tail > 0.05, _erfinv(2 * p - 1) / _ROOT_HALF, x)


def ndtri(input: Tensor) -> Tensor:
    """The inverse of `ndtr`."""
    return pointwise(_ndtri, input, to_float=True)


@differentiated(lambda g, x: scale(g, -1 - log(x)))
def _entr(x: Value) -> Value:
    return where(x < 0, -math.inf, -_xlogy(x, x))


def entr(input: Tensor) -> Tensor:
    """`-x * log(x)`, which is 0 at 0, and minus infinity below it."""
    return pointwise(_entr, input, to_float=True)


@differentiated(
    lambda g, x, y: scale(g, where(eq(x, 0) & (y <= -1), 0, _log1p(y))), lambda g, x, y: scale(g, x / (1 + y))
)
def _xlog1py(x: Value, y: Value) -> Value:
    return where(eq(x, 0) & eq(y, y), 0, x * _log1p(y))


def xlog1py(input: Any, other: Any) -> Tensor:
    """`x * log1p(y)`, which is 0 where x is, unless y is NaN."""
    return pointwise(_xlog1py, input, other, to_float=True)


def zeta(input: Any, other: Any) -> Tensor:
    """Hurwitz's zeta function: the sum of `(k + other) ** -input` over all k from 0."""
    return pointwise(transcendental.zeta, input, other, to_float=True)


def _spherical_j0(x: Value) -> Value:
    return where(is_infinite(x), 0, where(absolute(x) < 1e-4, 1 - x * x / 6, sin(x) / x))


def _made(compute: Callable[..., Tensor], name: str, doc: str) -> None:
    compute.__name__, compute.__doc__ = name, doc
    _MADE[name] = compute


_MADE = {name: FUNCTIONS[op] for name, op in _OPS.items()}
for _name, _compute, _doc in (
    ("i0e", bessel.i0e, "`exp(-abs(x)) * i0(x)`, which does not overflow."),
    ("i1", bessel.i1, "The modified Bessel function of the first kind, of order 1."),
    ("i1e", bessel.i1e, "`exp(-abs(x)) * i1(x)`, which does not overflow."),
    ("modified_bessel_i1", bessel.i1, "The same as `i1`."),
    ("modified_bessel_k0", lambda x: bessel.k0e(x) * exp(-x), "The one of the second kind, of order 0."),
    ("modified_bessel_k1", lambda x: bessel.k1e(x) * exp(-x), "The one of the second kind, of order 1."),
    ("scaled_modified_bessel_k0", bessel.k0e, "`exp(x) * modified_bessel_k0(x)`."),
    ("scaled_modified_bessel_k1", bessel.k1e, "`exp(x) * modified_bessel_k1(x)`."),
    ("bessel_j0", bessel.j0, "The Bessel function of the first kind, of order 0."),
    ("bessel_j1", bessel.j1, "The Bessel function of the first kind, of order 1."),
    ("bessel_y0", bessel.y0, "The Bessel function of the second kind, of order 0."),
    ("bessel_y1", bessel.y1, "The Bessel function of the second kind, of order 1."),
    ("airy_ai", bessel.airy, "Airy's function Ai."),
    ("spherical_bessel_j0", _spherical_j0, "`sin(x) / x`, which is 1 at 0."),
):
    _made(unary(_compute), _name, _doc)

for _name, _recurrence, _doc in (
    ("hermite_polynomial_h", lambda x, k, now, last: 2 * (x * now - k * last), "The physicists' Hermite"),
    ("hermite_polynomial_he", lambda x, k, now, last: x * now - k * last, "The probabilists' Hermite"),
    ("laguerre_polynomial_l", lambda x, k, p, q: ((2 * k + 1 - x) * p - k * q) / (k + 1), "The Laguerre"),
    ("legendre_polynomial_p", lambda x, k, p, q: ((2 * k + 1) * x * p - k * q) / (k + 1), "The Legendre"),
):
    _made(family(_recurrence), _name, f"{_doc} polynomial of degree `n`.")

for _letter, _before in zip("tuvw", (lambda x: x, lambda x: 0, lambda x: 1, lambda x: -1)):
    _name, _doc = f"chebyshev_polynomial_{_letter}", f"Chebyshev's polynomial {_letter.upper()} of degree `n`"
    _made(family(chebyshev, _before), _name, f"{_doc}.")
    _made(family(chebyshev, _before, shifted=True), f"shifted_{_name}", f"{_doc}, at `2 * x - 1`.")

globals().update(_MADE)
__all__ = ["entr", "erfcx", "log_ndtr", "ndtr", "ndtri", "xlog1py", "zeta"]
__all__ += list(_MADE)
watch_all(globals())


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        raise unknown_name(__name__, name, __all__)
