"""Special functions, with the names of `torch.special`. Most are ops under another name."""

import math
from typing import TYPE_CHECKING, Any

from .core.names import unknown_name
from .core.tensor import Tensor
from .ir.eager.value import Value
from .ir.primitives.elementwise import log, scale, where
from .ops import FUNCTIONS
from .ops.math import xlogy as _xlogy
from .ops.pointwise import differentiated, pointwise
from .ops.special import erfc as _erfc

if TYPE_CHECKING:
    from .stubs.special import *  # noqa: F403

_SAME = "digamma erf erfc erfinv exp2 expm1 log1p log_softmax logit logsumexp round sinc softmax xlogy"
_OPS = {name: name for name in _SAME.split()} | {"expit": "sigmoid", "gammaln": "lgamma", "psi": "digamma"}
globals().update({name: FUNCTIONS[op] for name, op in _OPS.items()})


def ndtr(input: Tensor) -> Tensor:
    """The probability that a standard normal draw is below x."""
    return pointwise(lambda x: _erfc(x * -math.sqrt(0.5)) * 0.5, input, to_float=True)


@differentiated(lambda g, x: scale(g, -1 - log(x)))
def _entr(x: Value) -> Value:
    return where(x < 0, -math.inf, -_xlogy(x, x))


def entr(input: Tensor) -> Tensor:
    """`-x * log(x)`, which is 0 at 0, and minus infinity below it."""
    return pointwise(_entr, input, to_float=True)


__all__ = ["entr", "ndtr"]
__all__ += list(_OPS)


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        raise unknown_name(__name__, name, __all__)
