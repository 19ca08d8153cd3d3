import math
from collections.abc import Sequence
from typing import Any

from ..core.tensor import Tensor
from ..ops.floats import finfo
from .constraints import (
    positive,
)
from .distribution import Distribution, derived
from .gamma import Gamma
from .utils import log_beta, parameters


class FisherSnedecor(Distribution):
    """The ratio of two mean squares of normal draws."""

    arg_constraints, support, has_rsample = {"df1": positive, "df2": positive}, positive, True

    def __init__(self, df1: Any, df2: Any, validate_args: bool | None = None) -> None:
        self.df1, self.df2 = parameters(df1, df2)
        super().__init__(self.df1.shape, (), validate_args)

    mean = derived(lambda self: (self.df2 / (self.df2 - 2)).where(self.df2 > 2, math.nan))
    mode = derived(lambda self: ((1 - 2 / self.df1) / (1 + 2 / self.df2)).where(self.df1 > 2, math.nan))

    @derived
    def variance(self) -> Tensor:
        m, n = self.df1, self.df2
        mean: Tensor = self.mean
        return (2 * mean**2 * (m + n - 2) / (m * (n - 4))).where(n > 4, math.nan)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        first = Gamma(self.df1 / 2, self.df1 / 2, validate_args=False).rsample(sample_shape)
        second = Gamma(self.df2 / 2, self.df2 / 2, validate_args=False).rsample(sample_shape)
        return (first / second).clamp(min=finfo(first.dtype).tiny)

    def _log_prob(self, value: Tensor) -> Tensor:
        a, b, odds = self.df1 / 2, self.df2 / 2, value * self.df1 / self.df2
        return a * odds.log() - (a + b) * odds.log1p() - value.log() - log_beta(a, b)
