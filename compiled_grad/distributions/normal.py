import math
from collections.abc import Sequence
from typing import Any

from ..core.tensor import Tensor, wrap
from ..ir.types import broadcast_shapes
from ..ops.arithmetic import addcmul
from ..ops.creation import as_tensor
from ..ops.promotion import floating, result_type
from ..ops.random import gaussian
from .constraints import positive, real
from .exp_family import ExponentialFamily

_LOG_ROOT_TAU = math.log(math.tau) / 2


class Normal(ExponentialFamily):
    """The Gaussian with mean `loc` and standard deviation `scale`."""

    arg_constraints, support, has_rsample = {"loc": real, "scale": positive}, real, True
    loc: Tensor
    scale: Tensor

    def __init__(self, loc: Any, scale: Any, validate_args: bool | None = None) -> None:
        loc, scale = (as_tensor(x, floating(result_type(loc, scale))) for x in (loc, scale))
        super().__init__(broadcast_shapes(loc.shape, scale.shape), (), validate_args)
        self._require(~loc.isnan() & (scale > 0), "a loc that is a number and a positive scale")
        self.loc = self.mean = self.mode = loc.expand(self.batch_shape)
        self.scale = self.stddev = scale.expand(self.batch_shape)

    @property
    def variance(self) -> Tensor:
        """The variance of each element."""
        return self.scale**2

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        noise = gaussian((*sample_shape, *self.batch_shape), self.loc.dtype).cast(self.loc.dtype)
        return addcmul(self.loc, wrap(noise), self.scale)

    def log_prob(self, value: Tensor) -> Tensor:
        """The logarithm of the density or the mass at `value`."""
        self._require(~value.isnan(), "values that are numbers")
        return ((value - self.loc) / self.scale) ** 2 * -0.5 - self.scale.log() - _LOG_ROOT_TAU

    def entropy(self) -> Tensor:
        """The entropy of each distribution of the batch, in nats."""
        return self.scale.log() + (0.5 + _LOG_ROOT_TAU)

    def cdf(self, value: Tensor) -> Tensor:
        """The probability of a draw below `value`."""
        return ((self.loc - value) / (self.scale * math.sqrt(2))).erfc() / 2

    def icdf(self, value: Tensor) -> Tensor:
        """The point below which a draw falls with the probability `value`."""
        return (2 * value - 1).erfinv() * math.sqrt(2) * self.scale + self.loc
