from collections.abc import Sequence
from typing import Any

from ..core.tensor import Tensor
from ..ir.errors import ArgumentError
from ..nn.functional import binary_cross_entropy_with_logits
from ..ops.creation import as_tensor
from ..ops.floats import finfo
from ..ops.promotion import floating, result_type
from ..ops.sampling import bernoulli
from ..ops.stacking import broadcast_tensors
from .distribution import Distribution


class Bernoulli(Distribution):
    """One or zero, by the probability of a one or by its log-odds."""

    def __init__(self, probs: Any = None, logits: Any = None, validate_args: bool | None = None) -> None:
        if (probs is None) == (logits is None):
            raise ArgumentError("Bernoulli needs either probs or logits")
        given = logits if probs is None else probs
        given = as_tensor(given, floating(result_type(given)))
        super().__init__(given.shape, (), validate_args)
        self.probs = self.mean = given.sigmoid() if probs is None else given
        self.logits = given if probs is None else given.logit(finfo(given.dtype).eps)
        self._require((self.probs >= 0) & (self.probs <= 1), "probabilities between 0 and 1")

    @property
    def variance(self) -> Tensor:
        """The variance of each element."""
        return self.probs * (1 - self.probs)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return bernoulli(self.probs.detach().expand((*sample_shape, *self.batch_shape)))

    def log_prob(self, value: Tensor) -> Tensor:
        """The logarithm of the density or the mass at `value`."""
        self._require(value.eq(0) | value.eq(1), "values that are 0 or 1")
        return -binary_cross_entropy_with_logits(*broadcast_tensors(self.logits, value), reduction="none")

    def entropy(self) -> Tensor:
        """The entropy of each distribution of the batch, in nats."""
        return binary_cross_entropy_with_logits(self.logits, self.probs, reduction="none")
