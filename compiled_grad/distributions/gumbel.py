import math
from typing import Any

from numpy import euler_gamma

from ..core.tensor import Tensor
from .constraints import positive, real
from .distribution import ByQuantiles, derived


class Gumbel(ByQuantiles):
    """The limit of the largest of many draws."""

    arg_constraints, support = {"loc": real, "scale": positive}, real
    loc: Tensor
    scale: Tensor

    def __init__(self, loc: Any, scale: Any, validate_args: bool | None = None) -> None:
        super().__init__(validate_args, loc, scale)

    mean = derived(lambda self: self.loc + self.scale * euler_gamma)
    mode = derived(lambda self: self.loc)
    variance = derived(lambda self: (math.pi * self.scale) ** 2 / 6)

    def _log_prob(self, value: Tensor) -> Tensor:
        z = (self.loc - value) / self.scale
        return z - z.exp() - self.scale.log()

    def _cdf(self, value: Tensor) -> Tensor:
        return (-((self.loc - value) / self.scale).exp()).exp()

    def icdf(self, value: Tensor) -> Tensor:
        return self.loc - self.scale * (-value.log()).log()

    def entropy(self) -> Tensor:
        return self.scale.log() + (1 + euler_gamma)
