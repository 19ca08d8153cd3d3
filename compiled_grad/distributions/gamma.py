from collections.abc import Sequence
from typing import Any

from ..core.tensor import Tensor
from ..ops.floats import finfo
from ..ops.rejection import log_gamma_sample
from .constraints import nonnegative, positive
from .distribution import derived
from .exp_family import ExponentialFamily
from .utils import parameters


class Gamma(ExponentialFamily):
    """The wait for `concentration` events that come at a constant rate."""

    arg_constraints, support, has_rsample = {"concentration": positive, "rate": positive}, nonnegative, True

    def __init__(self, concentration: Any, rate: Any, validate_args: bool | None = None) -> None:
        self.concentration, self.rate = parameters(concentration, rate)
        super().__init__(self.rate.shape, (), validate_args)

    mean = derived(lambda self: self.concentration / self.rate)
    mode = derived(lambda self: ((self.concentration - 1) / self.rate).clamp(min=0))
    variance = derived(lambda self: self.concentration / self.rate**2)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        drawn = log_gamma_sample(self.concentration.expand(self._extended_shape(sample_shape))).exp()
        return (drawn / self.rate).to(self.rate.dtype).clamp(min=finfo(self.rate.dtype).tiny)

    def _log_prob(self, value: Tensor) -> Tensor:
        a = self.concentration
        return a * self.rate.log() + (a - 1).xlogy(value) - self.rate * value - a.lgamma()

    def _cdf(self, value: Tensor) -> Tensor:
        return self.concentration.igamma(self.rate * value)

    def entropy(self) -> Tensor:
        a = self.concentration
        return a - self.rate.log() + a.lgamma() + (1 - a) * a.digamma()
