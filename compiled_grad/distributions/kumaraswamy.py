import math
from typing import Any

from numpy import euler_gamma

from ..core.tensor import Tensor
from ..special import xlog1py
from .constraints import (
    positive,
    unit_interval,
)
from .distribution import ByQuantiles, derived
from .utils import log_beta


class Kumaraswamy(ByQuantiles):
    """Much like a beta distribution, with a `cdf` in closed form."""

    arg_constraints, support = {"concentration1": positive, "concentration0": positive}, unit_interval
    concentration1: Tensor
    concentration0: Tensor

    def __init__(self, concentration1: Any, concentration0: Any, validate_args: bool | None = None) -> None:
        super().__init__(validate_args, concentration1, concentration0)

    mean = derived(lambda self: self._moment(1))
    variance = derived(lambda self: self._moment(2) - self._moment(1) ** 2)

    @derived
    def mode(self) -> Tensor:
        a, b = self.concentration1, self.concentration0
        return (((a - 1) / (a * b - 1)) ** (1 / a)).where((a >= 1) & (b >= 1), math.nan)

    def _moment(self, order: int) -> Tensor:
        return self.concentration0 * log_beta(1 + order / self.concentration1, self.concentration0).exp()

    def _log_prob(self, value: Tensor) -> Tensor:
        a, b = self.concentration1, self.concentration0
        return (a * b).log() + (a - 1).xlogy(value) + xlog1py(b - 1, -(value**a))

    def _cdf(self, value: Tensor) -> Tensor:
        return -(self.concentration0 * (-(value**self.concentration1)).log1p()).expm1()

    def icdf(self, value: Tensor) -> Tensor:
        return (-((-value).log1p() / self.concentration0).expm1()) ** (1 / self.concentration1)

    def entropy(self) -> Tensor:
        a, b = self.concentration1, self.concentration0
        return 1 - 1 / b + (1 - 1 / a) * ((b + 1).digamma() + euler_gamma) - (a * b).log()
