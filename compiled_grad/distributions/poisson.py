from collections.abc import Sequence
from typing import Any

from ..core.tensor import Tensor
from ..ops.rejection import poisson
from .constraints import nonnegative, nonnegative_integer
from .distribution import derived
from .exp_family import ExponentialFamily
from .utils import parameters


class Poisson(ExponentialFamily):
    """The number of events that come at a constant rate."""

    arg_constraints, support = {"rate": nonnegative}, nonnegative_integer

    def __init__(self, rate: Any, validate_args: bool | None = None) -> None:
        (self.rate,) = parameters(rate)
        super().__init__(self.rate.shape, (), validate_args)

    mean = variance = derived(lambda self: self.rate)
    mode = derived(lambda self: self.rate.floor())

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return poisson(self.rate.expand(self._extended_shape(sample_shape)))

    def _log_prob(self, value: Tensor) -> Tensor:
        return value.xlogy(self.rate) - self.rate - (value.to(self.rate.dtype) + 1).lgamma()
