import math
from collections.abc import Sequence
from typing import Any

from ..core.tensor import Tensor
from ..ops.arguments import integer
from ..ops.creation import arange
from . import constraints
from .binomial import Binomial
from .categorical import Categorical
from .distribution import Distribution, derived


class Multinomial(Distribution):
    """How often each class comes in `total_count` categorical draws."""

    arg_constraints = Categorical.arg_constraints
    total_count: int

    def __init__(
        self, total_count: int = 1, probs: Any = None, logits: Any = None, validate_args: bool | None = None
    ) -> None:
        self._categorical = inner = Categorical(probs, logits, validate_args)
        super().__init__(inner.batch_shape, inner.probs.shape[-1:], validate_args)
        self.total_count, self.probs, self.logits = integer(total_count), inner.probs, inner.logits

    support = derived(lambda self: constraints.multinomial(self.total_count))
    mean = derived(lambda self: self.total_count * self.probs)
    variance = derived(lambda self: self.mean * (1 - self.probs))

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        classes = self._categorical.sample((self.total_count, *sample_shape)).movedim(0, -1)
        counts = self.probs.new_zeros(self._extended_shape(sample_shape))
        return counts.scatter_add(-1, classes, counts.new_ones(classes.shape))

    def _log_prob(self, value: Tensor) -> Tensor:
        counts = value.to(self.probs.dtype)
        terms = (
            counts * self.logits.where((counts != 0) | (self.logits > -math.inf), 0) - (counts + 1).lgamma()
        )
        return (counts.sum(-1) + 1).lgamma() + terms.sum(-1)

    def entropy(self) -> Tensor:
        counts = arange(self.total_count + 1, dtype=self.probs.dtype).reshape(-1, *(1,) * self.probs.ndim)
        chances = Binomial(self.total_count, self.probs, validate_args=False).log_prob(counts).exp()
        repeats = (chances * (counts + 1).lgamma()).sum((0, -1))
        return self.total_count * self._categorical.entropy() - math.lgamma(self.total_count + 1) + repeats
