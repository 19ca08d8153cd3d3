from typing import Any

from numpy import euler_gamma

from ..core.tensor import Tensor
from .constraints import positive
from .distribution import ByQuantiles, derived


class Weibull(ByQuantiles):
    """A power of an exponential draw."""

    arg_constraints, support = {"scale": positive, "concentration": positive}, positive
    scale: Tensor
    concentration: Tensor

    def __init__(self, scale: Any, concentration: Any, validate_args: bool | None = None) -> None:
        super().__init__(validate_args, scale, concentration)

    mean = derived(lambda self: self._moment(1))
    mode = derived(lambda self: self.scale * (1 - 1 / self.concentration) ** (1 / self.concentration))
    variance = derived(lambda self: self._moment(2) - self._moment(1) ** 2)

    def _moment(self, order: int) -> Tensor:
        return self.scale**order * (1 + order / self.concentration).lgamma().exp()

    def _log_prob(self, value: Tensor) -> Tensor:
        power = self.concentration * (value / self.scale).log()
        return (self.concentration / value).log() + power - power.exp()

    def _cdf(self, value: Tensor) -> Tensor:
        return -(-((value / self.scale) ** self.concentration)).expm1()

    def icdf(self, value: Tensor) -> Tensor:
        return self.scale * (-(-value).log1p()) ** (1 / self.concentration)

    def entropy(self) -> Tensor:
        return euler_gamma * (1 - 1 / self.concentration) + (self.scale / self.concentration).log() + 1
