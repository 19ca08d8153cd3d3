import math
from collections.abc import Sequence
from typing import Any

from ..core.tensor import Tensor
from .constraints import positive, real
from .distribution import Distribution, derived
from .gamma import Gamma
from .utils import log_beta, parameters


class StudentT(Distribution):
    """A normal draw whose variance is itself drawn, which gives it heavy tails."""

    arg_constraints, support, has_rsample = {"df": positive, "loc": real, "scale": positive}, real, True

    def __init__(self, df: Any, loc: Any = 0.0, scale: Any = 1.0, validate_args: bool | None = None) -> None:
        self.df, self.loc, self.scale = parameters(df, loc, scale)
        super().__init__(self.df.shape, (), validate_args)

    mean = derived(lambda self: self.loc.where(self.df > 1, math.nan))
    mode = derived(lambda self: self.loc)

    @derived
    def variance(self) -> Tensor:
        return (
            (self.scale**2 * self.df / (self.df - 2))
            .where(self.df > 2, math.inf)
            .where(self.df > 1, math.nan)
        )

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        precision = Gamma(self.df / 2, self.df / 2, validate_args=False).rsample(sample_shape)
        return self.loc + self.scale * precision.new_empty(precision.shape).normal_() * precision.rsqrt()

    def _log_normalizer(self) -> Tensor:
        return self.scale.log() + self.df.log() / 2 + log_beta(self.df / 2, self.df.new_tensor(0.5))

    def _log_prob(self, value: Tensor) -> Tensor:
        z = (value - self.loc) / self.scale
        return -(self.df + 1) / 2 * (z * z / self.df).log1p() - self._log_normalizer()

    def entropy(self) -> Tensor:
        power = (self.df + 1) / 2
        return self._log_normalizer() + power * (power.digamma() - (self.df / 2).digamma())
