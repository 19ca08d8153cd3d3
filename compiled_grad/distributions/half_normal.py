import math
from typing import Any

from ..core.tensor import Tensor
from .constraints import nonnegative, positive
from .distribution import ByQuantiles, derived


class HalfNormal(ByQuantiles):
    """The magnitude of a normal draw around 0."""

    arg_constraints, support = {"scale": positive}, nonnegative
    scale: Tensor

    def __init__(self, scale: Any, validate_args: bool | None = None) -> None:
        super().__init__(validate_args, scale)

    mean = derived(lambda self: self.scale * math.sqrt(2 / math.pi))
    mode = derived(lambda self: self.scale.new_zeros(self.scale.shape))
    variance = derived(lambda self: self.scale**2 * (1 - 2 / math.pi))

    def _log_prob(self, value: Tensor) -> Tensor:
        return (0.5 - (value / self.scale) ** 2 / 2 - self.entropy()).where(value >= 0, -math.inf)

    def _cdf(self, value: Tensor) -> Tensor:
        return (value / (self.scale * math.sqrt(2))).erf()

    def icdf(self, prob: Tensor) -> Tensor:
        return prob.erfinv() * self.scale * math.sqrt(2)

    def entropy(self) -> Tensor:
        return self.scale.log() + (1 + math.log(math.pi / 2)) / 2
