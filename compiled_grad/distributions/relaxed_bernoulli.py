from collections.abc import Sequence
from typing import Any

from ..core.tensor import Tensor
from ..nn.functional import logsigmoid
from ..ops.creation import as_tensor
from .constraints import real, unit_interval
from .distribution import ByChance, derived
from .transformed_distribution import TransformedDistribution
from .transforms import SigmoidTransform


class LogitRelaxedBernoulli(ByChance):
    """The log-odds of a `RelaxedBernoulli`."""

    arg_constraints, support, has_rsample = {"probs": unit_interval, "logits": real}, real, True

    def __init__(
        self, temperature: Any, probs: Any = None, logits: Any = None, validate_args: bool | None = None
    ) -> None:
        super().__init__(probs, logits, validate_args)
        self.temperature = as_tensor(temperature, self.probs.dtype)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        noise = self._fractions(self.probs, sample_shape).logit()
        return (self.logits + noise) / self.temperature

    def _log_prob(self, value: Tensor) -> Tensor:
        noise = value * self.temperature - self.logits
        return self.temperature.log() + logsigmoid(noise) + logsigmoid(-noise)


class RelaxedBernoulli(TransformedDistribution):
    """A Bernoulli draw made smooth, so that gradients flow through it. A low temperature makes it sharp."""

    arg_constraints, support, has_rsample = LogitRelaxedBernoulli.arg_constraints, unit_interval, True
    param_shape = derived(lambda self: self.probs.shape)

    def __init__(
        self, temperature: Any, probs: Any = None, logits: Any = None, validate_args: bool | None = None
    ) -> None:
        base = LogitRelaxedBernoulli(temperature, probs, logits, validate_args)
        super().__init__(base, SigmoidTransform(), validate_args)
        self.temperature, self.probs, self.logits = base.temperature, base.probs, base.logits
