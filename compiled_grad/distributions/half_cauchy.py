import math
from typing import Any

from ..core.tensor import Tensor
from .constraints import nonnegative, positive
from .distribution import ByQuantiles, derived


class HalfCauchy(ByQuantiles):
    """The magnitude of a Cauchy draw around 0."""

    arg_constraints, support = {"scale": positive}, nonnegative
    scale: Tensor

    def __init__(self, scale: Any, validate_args: bool | None = None) -> None:
        super().__init__(validate_args, scale)

    mean = variance = derived(lambda self: self.scale.new_full(self.scale.shape, math.inf))
    mode = derived(lambda self: self.scale.new_zeros(self.scale.shape))

    def _log_prob(self, value: Tensor) -> Tensor:
        density = -(math.pi / 2 * self.scale).log() - (value / self.scale).square().log1p()
        return density.where(value >= 0, -math.inf)

    def _cdf(self, value: Tensor) -> Tensor:
        return (value / self.scale).atan() * (2 / math.pi)

    def icdf(self, prob: Tensor) -> Tensor:
        return self.scale * (math.pi / 2 * prob).tan()

    def entropy(self) -> Tensor:
        return (math.tau * self.scale).log()
