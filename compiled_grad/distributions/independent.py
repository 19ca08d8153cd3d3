from collections.abc import Sequence
from typing import Any

from ..core.tensor import Tensor
from ..ir.errors import ArgumentError
from .constraints import independent
from .distribution import Distribution, derived
from .utils import sum_last


class Independent(Distribution):
    """Takes the last dimensions of another distribution's batch as one event."""

    def __init__(
        self, base_distribution: Any, reinterpreted_batch_ndims: int, validate_args: bool | None = None
    ) -> None:
        batch, event = base_distribution.batch_shape, base_distribution.event_shape
        kept = len(batch) - reinterpreted_batch_ndims
        if kept < 0:
            raise ArgumentError(
                f"a batch of shape {tuple(batch)} has no {reinterpreted_batch_ndims} dimensions"
            )
        super().__init__(batch[:kept], batch[kept:] + event, validate_args)
        self.base_dist, self.reinterpreted_batch_ndims = base_distribution, reinterpreted_batch_ndims
        self.has_rsample = base_distribution.has_rsample

    support = derived(lambda self: independent(self.base_dist.support, self.reinterpreted_batch_ndims))
    mean = property(lambda self: self.base_dist.mean, doc="The mean of each element.")
    mode = property(lambda self: self.base_dist.mode, doc="The likeliest value.")
    variance = property(lambda self: self.base_dist.variance, doc="The variance of each element.")

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.base_dist.sample(sample_shape)  # type: ignore[no-any-return]

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.base_dist.rsample(sample_shape)  # type: ignore[no-any-return]

    def log_prob(self, value: Tensor) -> Tensor:
        """The logarithm of the density or the mass at `value`."""
        return sum_last(self.base_dist.log_prob(value), self.reinterpreted_batch_ndims)

    def entropy(self) -> Tensor:
        """The entropy of each distribution of the batch, in nats."""
        return sum_last(self.base_dist.entropy(), self.reinterpreted_batch_ndims)
