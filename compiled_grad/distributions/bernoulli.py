import math
from collections.abc import Sequence
from typing import Any

from ..core.tensor import Tensor
from ..nn.functional import binary_cross_entropy_with_logits
from ..ops.sampling import bernoulli
from ..ops.stacking import broadcast_tensors
from .constraints import boolean, real, unit_interval
from .distribution import ByChance, derived
from .exp_family import ExponentialFamily


class Bernoulli(ByChance, ExponentialFamily):
    """One or zero, by the probability of a one or by its log-odds."""

    arg_constraints, support, has_enumerate_support = {"probs": unit_interval, "logits": real}, boolean, True

    def __init__(self, probs: Any = None, logits: Any = None, validate_args: bool | None = None) -> None:
        super().__init__(probs, logits, validate_args)

    mean = derived(lambda self: self.probs)
    mode = derived(lambda self: (self.probs > 0.5).to(self.probs.dtype).where(self.probs != 0.5, math.nan))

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

    def _outcomes(self) -> Tensor:
        return self.probs.new_tensor([0, 1])

    def entropy(self) -> Tensor:
        """The entropy of each distribution of the batch, in nats."""
        return binary_cross_entropy_with_logits(self.logits, self.probs, reduction="none")
