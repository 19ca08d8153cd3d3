from collections.abc import Sequence
from typing import Any

from ..core.tensor import Tensor
from ..nn.functional import logsigmoid
from ..special import xlog1py
from .constraints import nonnegative_integer, real, unit_interval
from .distribution import ByChance, derived


class Geometric(ByChance):
    """The number of failures before a first success."""

    arg_constraints, support = {"probs": unit_interval, "logits": real}, nonnegative_integer

    def __init__(self, probs: Any = None, logits: Any = None, validate_args: bool | None = None) -> None:
        super().__init__(probs, logits, validate_args)
        self._require(self.probs > 0, "probabilities above 0")

    mean = derived(lambda self: 1 / self.probs - 1)
    mode = derived(lambda self: self.probs.new_zeros(self.probs.shape))
    variance = derived(lambda self: self.mean / self.probs)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return (self._fractions(self.probs, sample_shape).log() / (-self.probs.detach()).log1p()).floor()

    def _log_prob(self, value: Tensor) -> Tensor:
        return xlog1py(value, -self.probs) + self.probs.log()

    def entropy(self) -> Tensor:
        return -logsigmoid(self.logits) - (1 / self.probs - 1) * logsigmoid(-self.logits)
