from collections.abc import Sequence
from typing import Any

from ..core.tensor import Tensor
from ..nn.functional import logsigmoid
from ..ops.rejection import poisson
from .constraints import half_open_interval, nonnegative, nonnegative_integer, real
from .distribution import ByChance, derived
from .gamma import Gamma


class NegativeBinomial(ByChance):
    """The number of successes before `total_count` failures."""

    arg_constraints = {"total_count": nonnegative, "probs": half_open_interval(0.0, 1.0), "logits": real}
    support = nonnegative_integer
    total_count: Tensor

    def __init__(
        self, total_count: Any, probs: Any = None, logits: Any = None, validate_args: bool | None = None
    ) -> None:
        super().__init__(probs, logits, validate_args, total_count=total_count)

    mean = derived(lambda self: self.total_count * self.logits.exp())
    mode = derived(lambda self: ((self.total_count - 1) * self.logits.exp()).floor().clamp(min=0))
    variance = derived(lambda self: self.mean / (-self.logits).sigmoid())

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return poisson(
            Gamma(self.total_count, (-self.logits).exp(), validate_args=False).sample(sample_shape)
        )

    def _log_prob(self, value: Tensor) -> Tensor:
        count, wins = self.total_count, value.to(self.probs.dtype)
        ways = ((count + wins).lgamma() - (wins + 1).lgamma() - count.lgamma()).where(count + wins != 0, 0)
        return ways + wins * logsigmoid(self.logits) + count * logsigmoid(-self.logits)
