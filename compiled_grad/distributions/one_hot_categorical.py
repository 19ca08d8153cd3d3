from collections.abc import Sequence
from typing import Any

from ..core.tensor import Tensor
from ..nn.functional import one_hot
from . import constraints
from .categorical import Categorical
from .distribution import Distribution, derived


class OneHotCategorical(Distribution):
    """A `Categorical` whose draws are vectors with a single 1."""

    arg_constraints, support, has_enumerate_support = Categorical.arg_constraints, constraints.one_hot, True

    def __init__(self, probs: Any = None, logits: Any = None, validate_args: bool | None = None) -> None:
        self._categorical = inner = Categorical(probs, logits, validate_args)
        super().__init__(inner.batch_shape, inner.probs.shape[-1:], validate_args)
        self.probs, self.logits = inner.probs, inner.logits

    mean = derived(lambda self: self.probs)
    mode = derived(lambda self: self._vectors(self._categorical.mode))
    variance = derived(lambda self: self.probs * (1 - self.probs))

    def _vectors(self, classes: Tensor) -> Tensor:
        return one_hot(classes, self.event_shape[0]).to(self.probs.dtype)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self._vectors(self._categorical.sample(sample_shape))

    def _log_prob(self, value: Tensor) -> Tensor:
        return self._categorical.log_prob(value.argmax(-1))

    def entropy(self) -> Tensor:
        return self._categorical.entropy()

    def _outcomes(self) -> Tensor:
        return self._vectors(self._categorical._outcomes())


class OneHotCategoricalStraightThrough(OneHotCategorical):
    """The same, and a sample has the gradient of the probabilities."""

    has_rsample = True

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.sample(sample_shape) + (self.probs - self.probs.detach())
