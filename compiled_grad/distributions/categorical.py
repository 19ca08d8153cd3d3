import math
from collections.abc import Sequence
from typing import Any

from ..core.tensor import Tensor
from ..ir.errors import ArgumentError
from ..ir.types import broadcast_shapes
from ..ops.creation import arange
from ..ops.floats import finfo
from ..ops.random import multinomial
from ..ops.views import reshape
from .constraints import integer_interval, real_vector, simplex
from .distribution import Distribution, derived


class Categorical(Distribution):
    """One of the classes along the last dimension, by weights or by their logarithms."""

    arg_constraints, has_enumerate_support = {"probs": simplex, "logits": real_vector}, True
    support = derived(lambda self: integer_interval(0, self.probs.shape[-1] - 1))
    mean = variance = derived(lambda self: self.probs.new_full(self.batch_shape, math.nan))
    param_shape = derived(lambda self: self.probs.shape)
    logits: Tensor
    probs: Tensor

    def __init__(self, probs: Any = None, logits: Any = None, validate_args: bool | None = None) -> None:
        given = logits if probs is None else probs
        if (probs is None) == (logits is None) or not given.ndim:
            raise ArgumentError("Categorical needs either probs or logits, with a dimension of classes")
        super().__init__(given.shape[:-1], (), validate_args)
        if probs is None:
            self.logits, self.probs = logits.log_softmax(-1), logits.softmax(-1)
        else:
            self.probs = probs / probs.sum(-1, keepdim=True)
            least = finfo(self.probs.dtype).eps
            self.logits = self.probs.clamp(least, 1 - least).log()
        self._require(self.probs >= 0, "probabilities that are numbers, not negative and not all zero")

    @property
    def mode(self) -> Tensor:
        """The index of the likeliest class."""
        return self.probs.argmax(-1)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        rows = self.probs.reshape(-1, self.probs.shape[-1])
        return reshape(multinomial(rows, math.prod(sample_shape), True).T, (*sample_shape, *self.batch_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        """The logarithm of the density or the mass at `value`."""
        classes, shape = self.logits.shape[-1], broadcast_shapes(value.shape, self.batch_shape)
        index, is_class = value.long(), (value >= 0) & (value < classes)
        self._require(
            is_class if index is value else is_class & (value == index), f"classes from 0 to {classes - 1}"
        )
        return self.logits.expand(*shape, classes).gather(-1, index.expand(shape)[..., None])[..., 0]

    def entropy(self) -> Tensor:
        """The entropy of each distribution of the batch, in nats."""
        return -(self.probs * self.logits.where(self.probs > 0, 0)).sum(-1)

    def _outcomes(self) -> Tensor:
        return arange(self.probs.shape[-1], device=self.probs.device)

    def __repr__(self) -> str:
        return f"Categorical(batch_shape={tuple(self.batch_shape)}, classes={self.probs.shape[-1]})"
