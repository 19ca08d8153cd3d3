import math
from typing import Any

from ..core.tensor import Tensor
from .constraints import positive, real
from .distribution import ByQuantiles, derived


class Cauchy(ByQuantiles):
    """The ratio of two normal draws, moved and scaled. It has no mean."""

    arg_constraints, support = {"loc": real, "scale": positive}, real
    loc: Tensor
    scale: Tensor

    def __init__(self, loc: Any, scale: Any, validate_args: bool | None = None) -> None:
        super().__init__(validate_args, loc, scale)

    mean = derived(lambda self: self.loc.new_full(self.loc.shape, math.nan))
    mode = derived(lambda self: self.loc)
    variance = derived(lambda self: self.loc.new_full(self.loc.shape, math.inf))

    def _log_prob(self, value: Tensor) -> Tensor:
        return -(math.pi * self.scale).log() - ((value - self.loc) / self.scale).square().log1p()

    def _cdf(self, value: Tensor) -> Tensor:
        return ((value - self.loc) / self.scale).atan() / math.pi + 0.5

    def icdf(self, value: Tensor) -> Tensor:
        return self.loc + self.scale * (math.pi * (value - 0.5)).tan()

    def entropy(self) -> Tensor:
        return (4 * math.pi * self.scale).log()
