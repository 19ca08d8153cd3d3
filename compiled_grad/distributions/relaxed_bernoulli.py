from collections.abc import Sequence
from typing import Any

from ..core.tensor import Tensor
from ..nn.functional import logsigmoid
from ..ops.creation import as_tensor
from .constraints import real, unit_interval
from .distribution import ByChance
from .transforms import SigmoidTransform


class RelaxedBernoulli(ByChance):
    """A Bernoulli draw made smooth, so that gradients flow through it. A low temperature makes it sharp."""

    arg_constraints, support, has_rsample = {"probs": unit_interval, "logits": real}, unit_interval, True

    def __init__(
        self, temperature: Any, probs: Any = None, logits: Any = None, validate_args: bool | None = None
    ) -> None:
        super().__init__(probs, logits, validate_args)
        self.temperature = as_tensor(temperature, self.probs.dtype)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        noise = self._fractions(self.probs, sample_shape).logit()
        return SigmoidTransform()((self.logits + noise) / self.temperature)

    def _log_prob(self, value: Tensor) -> Tensor:
        sigmoid = SigmoidTransform()
        x = sigmoid.inv(value)
        noise = x * self.temperature - self.logits
        return (
            self.temperature.log()
            + logsigmoid(noise)
            + logsigmoid(-noise)
            - sigmoid.log_abs_det_jacobian(x, value)
        )
