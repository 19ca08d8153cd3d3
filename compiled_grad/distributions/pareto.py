from typing import Any

from ..core.tensor import Tensor
from .constraints import greater_than_eq, positive
from .distribution import ByQuantiles, derived


class Pareto(ByQuantiles):
    """A power law from `scale` up."""

    arg_constraints = {"scale": positive, "alpha": positive}
    scale: Tensor
    alpha: Tensor

    def __init__(self, scale: Any, alpha: Any, validate_args: bool | None = None) -> None:
        super().__init__(validate_args, scale, alpha)

    support = derived(lambda self: greater_than_eq(self.scale))
    mean = derived(lambda self: self.scale * self.alpha / (self.alpha - 1).clamp(min=0))
    mode = derived(lambda self: self.scale)
    variance = derived(lambda self: self.mean**2 / (self.alpha * (self.alpha - 2).clamp(min=0)))

    def _log_prob(self, value: Tensor) -> Tensor:
        return (self.alpha / value).log() - self.alpha * (value / self.scale).log()

    def _cdf(self, value: Tensor) -> Tensor:
        return -(self.alpha * (self.scale / value).log()).expm1()

    def icdf(self, value: Tensor) -> Tensor:
        return self.scale * (-(-value).log1p() / self.alpha).exp()

    def entropy(self) -> Tensor:
        return (self.scale / self.alpha).log() + 1 + 1 / self.alpha
