import math
from collections.abc import Sequence
from typing import Any

from ..core.tensor import Tensor
from ..ops.creation import as_tensor
from .categorical import Categorical
from .constraints import real_vector, simplex
from .distribution import Distribution, derived
from .transformed_distribution import TransformedDistribution
from .transforms import ExpTransform


class ExpRelaxedCategorical(Distribution):
    """The logarithm of a `RelaxedOneHotCategorical`."""

    arg_constraints, support, has_rsample = Categorical.arg_constraints, real_vector, True
    param_shape = derived(lambda self: self.probs.shape)

    def __init__(
        self, temperature: Any, probs: Any = None, logits: Any = None, validate_args: bool | None = None
    ) -> None:
        inner = Categorical(probs, logits, validate_args)
        super().__init__(inner.batch_shape, inner.probs.shape[-1:], validate_args)
        self.probs, self.logits = inner.probs, inner.logits
        self.temperature = as_tensor(temperature, self.probs.dtype)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        noise = -(-self._fractions(self.probs, sample_shape).log()).log()
        return ((self.logits + noise) / self.temperature).log_softmax(-1)

    def _log_prob(self, value: Tensor) -> Tensor:
        classes, scores = self.event_shape[0], (self.logits - self.temperature * value).log_softmax(-1)
        return scores.sum(-1) + math.lgamma(classes) + (classes - 1) * self.temperature.log()


class RelaxedOneHotCategorical(TransformedDistribution):
    """The softmax of logits with Gumbel noise. A low temperature makes it nearly one-hot."""

    arg_constraints, support, has_rsample = Categorical.arg_constraints, simplex, True

    def __init__(
        self, temperature: Any, probs: Any = None, logits: Any = None, validate_args: bool | None = None
    ) -> None:
        base = ExpRelaxedCategorical(temperature, probs, logits, validate_args)
        super().__init__(base, ExpTransform(), validate_args)
        self.temperature, self.probs, self.logits = base.temperature, base.probs, base.logits
