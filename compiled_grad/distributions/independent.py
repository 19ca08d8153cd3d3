from collections.abc import Sequence
from typing import Any

from ..core.tensor import Tensor
from ..ir.errors import ArgumentError
from .distribution import Distribution, kl_divergence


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

    mean = property(lambda self: self.base_dist.mean, doc="The mean of each element.")
    mode = property(lambda self: self.base_dist.mode, doc="The likeliest value.")
    stddev = property(
        lambda self: self.base_dist.variance.sqrt(), doc="The standard deviation of each element."
    )
    variance = property(lambda self: self.base_dist.variance, doc="The variance of each element.")

    def _total(self, terms: Tensor) -> Tensor:
        axes = tuple(range(-self.reinterpreted_batch_ndims, 0))
        return terms.sum(axes) if axes else terms

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.base_dist.sample(sample_shape)  # type: ignore[no-any-return]

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.base_dist.rsample(sample_shape)  # type: ignore[no-any-return]

    def log_prob(self, value: Tensor) -> Tensor:
        """The logarithm of the density or the mass at `value`."""
        return self._total(self.base_dist.log_prob(value))

    def entropy(self) -> Tensor:
        """The entropy of each distribution of the batch, in nats."""
        return self._total(self.base_dist.entropy())

    def _divergence_from(self, other: "Independent") -> Tensor:
        if self.reinterpreted_batch_ndims != other.reinterpreted_batch_ndims:
            raise ArgumentError("there is no divergence between events of different ranks")
        return self._total(kl_divergence(self.base_dist, other.base_dist))
