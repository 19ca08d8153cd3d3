import math
from collections.abc import Sequence
from typing import Any

from ..core.tensor import Tensor
from .constraints import positive
from .distribution import Distribution, derived
from .gamma import Gamma


class InverseGamma(Distribution):
    """The reciprocal of a gamma draw."""

    arg_constraints, support, has_rsample = Gamma.arg_constraints, positive, True

    def __init__(self, concentration: Any, rate: Any, validate_args: bool | None = None) -> None:
        self.base_dist = Gamma(concentration, rate, validate_args=False)
        self.concentration, self.rate = self.base_dist.concentration, self.base_dist.rate
        super().__init__(self.rate.shape, (), validate_args)

    mean = derived(
        lambda self: (self.rate / (self.concentration - 1)).where(self.concentration > 1, math.inf)
    )
    mode = derived(lambda self: self.rate / (self.concentration + 1))
    variance = derived(
        lambda self: (self.mean**2 / (self.concentration - 2)).where(self.concentration > 2, math.inf)
    )

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return 1 / self.base_dist.rsample(sample_shape)

    def _log_prob(self, value: Tensor) -> Tensor:
        return self.base_dist.log_prob(1 / value) - 2 * value.log()

    def _cdf(self, value: Tensor) -> Tensor:
        return self.concentration.igammac(self.rate / value)

    def entropy(self) -> Tensor:
        a = self.concentration
        return a + self.rate.log() + a.lgamma() - (1 + a) * a.digamma()
