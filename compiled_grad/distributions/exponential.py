from typing import Any

from ..core.tensor import Tensor
from .constraints import nonnegative, positive
from .distribution import ByQuantiles, derived
from .exp_family import ExponentialFamily


class Exponential(ByQuantiles, ExponentialFamily):
    """The wait for an event that comes at a constant rate."""

    arg_constraints, support = {"rate": positive}, nonnegative
    rate: Tensor

    def __init__(self, rate: Any, validate_args: bool | None = None) -> None:
        super().__init__(validate_args, rate)

    mean = stddev = derived(lambda self: 1 / self.rate)
    mode = derived(lambda self: self.rate.new_zeros(self.rate.shape))
    variance = derived(lambda self: self.rate**-2)

    def _log_prob(self, value: Tensor) -> Tensor:
        return self.rate.log() - self.rate * value

    def _cdf(self, value: Tensor) -> Tensor:
        return -(-self.rate * value).expm1()

    def icdf(self, value: Tensor) -> Tensor:
        return -(-value).log1p() / self.rate

    def entropy(self) -> Tensor:
        return 1 - self.rate.log()
