"""Special functions, with the names of `torch.special`. Most are ops under another name."""

import math
from typing import Any

from .core.names import unknown_name
from .ir.eager.value import Value
from .ir.primitives.elementwise import log, scale, where
from .ops import FUNCTIONS
from .ops.math import xlogy as _xlogy
from .ops.pointwise import differentiated, unary
from .ops.special import erfc as _erfc

_SAME = "digamma erf erfc erfinv exp2 expm1 log1p log_softmax logit logsumexp round sinc softmax xlogy"
_OPS = {name: name for name in _SAME.split()} | {"expit": "sigmoid", "gammaln": "lgamma", "psi": "digamma"}
globals().update({name: FUNCTIONS[op] for name, op in _OPS.items()})

ndtr = unary(lambda x: _erfc(x * -math.sqrt(0.5)) * 0.5, "ndtr")
ndtr.__doc__ = "The probability that a standard normal draw is below x."


@unary
@differentiated(lambda g, x: scale(g, -1 - log(x)))
def entr(x: Value) -> Value:
    """`-x * log(x)`, which is 0 at 0, and minus infinity below it."""
    return where(x < 0, -math.inf, -_xlogy(x, x))


__all__ = ["entr", "ndtr"]
__all__ += list(_OPS)


def __getattr__(name: str) -> Any:
    raise unknown_name(__name__, name, __all__)
