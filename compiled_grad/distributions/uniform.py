import math
from collections.abc import Sequence
from typing import Any

from ..core.tensor import Tensor
from ..ops.creation import as_tensor
from ..ops.promotion import floating, result_type
from ..ops.stacking import broadcast_tensors
from .constraints import interval, real
from .distribution import Distribution, derived


class Uniform(Distribution):
    """Each number from `low` up to `high` is as likely as any other."""

    arg_constraints, has_rsample = {"low": real, "high": real}, True
    support = derived(lambda self: interval(self.low, self.high))
    mode = derived(lambda self: self.low * math.nan)

    def __init__(self, low: Any, high: Any, validate_args: bool | None = None) -> None:
        dtype = floating(result_type(low, high))
        self.low, self.high = broadcast_tensors(as_tensor(low, dtype), as_tensor(high, dtype))
        super().__init__(self.low.shape, (), validate_args)
        self._require(self.low < self.high, "a low that is less than its high")

    @property
    def mean(self) -> Tensor:
        """The mean of each element."""
        return (self.low + self.high) / 2

    @property
    def variance(self) -> Tensor:
        """The variance of each element."""
        return (self.high - self.low) ** 2 / 12

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        fractions = self.low.new_empty((*sample_shape, *self.batch_shape)).uniform_()
        return self.low + fractions * (self.high - self.low)

    def log_prob(self, value: Tensor) -> Tensor:
        """The logarithm of the density or the mass at `value`."""
        self._require((self.low <= value) & (value <= self.high), "values from low to high")
        return ((self.low <= value) & (value < self.high)).to(self.low.dtype).log() - self.entropy()

    def _cdf(self, value: Tensor) -> Tensor:
        return ((value - self.low) / (self.high - self.low)).clamp(0, 1)

    def icdf(self, value: Tensor) -> Tensor:
        return self.low + value * (self.high - self.low)

    def entropy(self) -> Tensor:
        """The entropy of each distribution of the batch, in nats."""
        return (self.high - self.low).log()
