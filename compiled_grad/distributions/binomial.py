from collections.abc import Sequence
from typing import Any

from ..core.tensor import Tensor
from ..nn.functional import logsigmoid
from ..ops.creation import arange
from ..ops.rejection import binomial
from .constraints import integer_interval, nonnegative_integer, real, unit_interval
from .distribution import ByChance, derived
from .utils import log_beta


class Binomial(ByChance):
    """The number of successes in `total_count` trials."""

    arg_constraints = {"total_count": nonnegative_integer, "probs": unit_interval, "logits": real}
    has_enumerate_support = True
    total_count: Tensor

    def __init__(
        self, total_count: Any = 1, probs: Any = None, logits: Any = None, validate_args: bool | None = None
    ) -> None:
        super().__init__(probs, logits, validate_args, total_count=total_count)

    support = derived(lambda self: integer_interval(0, self.total_count))
    mean = derived(lambda self: self.total_count * self.probs)
    mode = derived(lambda self: ((self.total_count + 1) * self.probs).floor().minimum(self.total_count))
    variance = derived(lambda self: self.mean * (1 - self.probs))

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return binomial(self.total_count.expand(self._extended_shape(sample_shape)), self.probs)

    def _log_prob(self, value: Tensor) -> Tensor:
        wins, losses = value.to(self.probs.dtype), self.total_count - value
        ways = -log_beta(wins + 1, losses + 1) - self.total_count.log1p()
        return ways + wins * logsigmoid(self.logits) + losses * logsigmoid(-self.logits)

    def entropy(self) -> Tensor:
        logarithms = self._log_prob(self.enumerate_support(False))
        return -(logarithms.exp() * logarithms).sum(0)

    def _outcomes(self) -> Tensor:
        if (most := int(self.total_count.max())) != int(self.total_count.min()):
            self._lacks("list of its values, since its total counts differ")
        return arange(most + 1, dtype=self.probs.dtype)
