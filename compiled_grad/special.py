"""Special functions, with the names of `torch.special`. Many are ops under another name."""

import math
from typing import TYPE_CHECKING, Any

from .core.names import unknown_name
from .core.tensor import Tensor
from .ir.eager.value import Value
from .ir.primitives.elementwise import eq, exp, log, minimum, scale, sqrt, where
from .ir.types import float64
from .ir.primitives.elementwise import log1p as _log1p
from .ops import FUNCTIONS, transcendental
from .ops.floats import negated_where
from .ops.math import xlogy as _xlogy
from .ops.pointwise import differentiated, pointwise
from .ops.special import erfc as _erfc
from .ops.special import erfcx as _erfcx
from .ops.special import erfinv as _erfinv

if TYPE_CHECKING:
    from .stubs.special import *  # noqa: F403

_SAME = """
digamma erf erfc erfinv exp2 expm1 i0 log1p log_softmax logit logsumexp polygamma round sinc softmax xlogy
"""
_OPS = {name: name for name in _SAME.split()} | {"expit": "sigmoid", "gammaln": "lgamma", "psi": "digamma"}
_OPS |= {"gammainc": "igamma", "gammaincc": "igammac", "multigammaln": "mvlgamma"}
globals().update({name: FUNCTIONS[op] for name, op in _OPS.items()})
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


def i0e(input: Tensor) -> Tensor:
    """`exp(-abs(x)) * i0(x)`, which does not overflow."""
    return pointwise(transcendental.i0e, input, to_float=True)


def i1(input: Tensor) -> Tensor:
    """The modified Bessel function of the first kind, of order 1."""
    return pointwise(transcendental.i1, input, to_float=True)


def i1e(input: Tensor) -> Tensor:
    """`exp(-abs(x)) * i1(x)`, which does not overflow."""
    return pointwise(transcendental.i1e, input, to_float=True)


__all__ = ["entr", "erfcx", "i0e", "i1", "i1e", "log_ndtr", "ndtr", "ndtri", "xlog1py", "zeta"]
__all__ += list(_OPS)


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        raise unknown_name(__name__, name, __all__)
