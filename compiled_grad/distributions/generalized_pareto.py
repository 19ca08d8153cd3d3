import math
from typing import Any

from ..core.tensor import Tensor
from .constraints import interval, positive, real
from .distribution import ByQuantiles, derived


class GeneralizedPareto(ByQuantiles):
    """The limit of what exceeds a high threshold. At a concentration of 0 it is exponential."""

    arg_constraints = {"loc": real, "scale": positive, "concentration": real}
    loc: Tensor
    scale: Tensor
    concentration: Tensor

    def __init__(self, loc: Any, scale: Any, concentration: Any, validate_args: bool | None = None) -> None:
        super().__init__(validate_args, loc, scale, concentration)

    mean = derived(
        lambda self: (self.loc + self.scale / (1 - self.concentration)).where(
            self.concentration < 1, math.nan
        )
    )
    mode = derived(lambda self: self.loc)

    @derived
    def variance(self) -> Tensor:
        c = self.concentration
        return ((self.scale / (1 - c)) ** 2 / (1 - 2 * c)).where(c < 0.5, math.nan)

    @derived
    def support(self) -> Any:
        return interval(
            self.loc, (self.loc - self.scale / self.concentration).where(self.concentration < 0, math.inf)
        )

    def _hazard(self, value: Tensor) -> Tensor:
        c, z = self.concentration, (value - self.loc) / self.scale
        return ((c * z).log1p() / c).where(c != 0, z - c * z * z / 2)

    def _log_prob(self, value: Tensor) -> Tensor:
        return -self.scale.log() - (1 + self.concentration) * self._hazard(value)

    def _cdf(self, value: Tensor) -> Tensor:
        return -(-self._hazard(value)).expm1()

    def log_cdf(self, value: Tensor) -> Tensor:
        """The logarithm of `cdf`."""
        return (-self.log_survival_function(value).expm1()).log()

    def log_survival_function(self, value: Tensor) -> Tensor:
        """The logarithm of the probability of a draw above `value`."""
        if self._validate_args:
            self._validate_sample(value)
        return -self._hazard(value)

    def icdf(self, value: Tensor) -> Tensor:
        c, wait = self.concentration, -(-value).log1p()
        return self.loc + self.scale * ((c * wait).expm1() / c).where(c != 0, wait + c * wait * wait / 2)

    def entropy(self) -> Tensor:
        return self.scale.log() + self.concentration + 1
