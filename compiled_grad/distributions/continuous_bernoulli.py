from collections.abc import Sequence
from typing import Any

from ..core.tensor import Tensor
from ..ops.floats import finfo
from .constraints import real, unit_interval
from .distribution import ByChance, derived
from .exp_family import ExponentialFamily


class ContinuousBernoulli(ByChance, ExponentialFamily):
    """A number from 0 to 1, whose density is in proportion to `exp(logits * x)`."""

    arg_constraints, support, has_rsample = {"probs": unit_interval, "logits": real}, unit_interval, True

    def __init__(
        self,
        probs: Any = None,
        logits: Any = None,
        lims: tuple[float, float] = (0.499, 0.501),
        validate_args: bool | None = None,
    ) -> None:
        """`lims` is without effect: near one half, a series always stands in."""
        super().__init__(probs, logits, validate_args)

    def _near_zero(self, exact: Tensor, *series: float) -> Tensor:
        """The series is in powers of the logits, for where the exact form cancels."""
        near = sum(
            (factor * self.logits**power for power, factor in enumerate(series) if factor),
            exact.new_zeros(exact.shape),
        )
        return exact.where(self.logits.abs() > 2 * finfo(exact.dtype).eps ** (1 / 9), near)

    @derived
    def mean(self) -> Tensor:
        return self._near_zero(
            -1 / (-self.logits).expm1() - 1 / self.logits, 0.5, 1 / 12, 0, -1 / 720, 0, 1 / 30240
        )

    @derived
    def variance(self) -> Tensor:
        return self._near_zero(
            self.logits**-2 - (2 * (self.logits / 2).sinh()) ** -2, 1 / 12, 0, -1 / 240, 0, 1 / 6048
        )

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.icdf(self._fractions(self.probs, sample_shape))

    def _log_prob(self, value: Tensor) -> Tensor:
        size = self.logits.abs()
        normalizer = self.logits.clamp(min=0) + (-(-size).expm1() / size).log()
        return self.logits * value - self._near_zero(normalizer, 0, 0.5, 1 / 24, 0, -1 / 2880, 0, 1 / 181440)

    def _cdf(self, value: Tensor) -> Tensor:
        x, size = value.clamp(0, 1), self.logits.where(self.logits > 0, -self.logits)
        exact = (self.logits.clamp(min=0) * (x - 1)).exp() * (-size * x).expm1() / (-size).expm1()
        return exact.where(self.logits != 0, x + self.logits * x * (x - 1) / 2)

    def icdf(self, value: Tensor) -> Tensor:
        rate = self.logits
        small, large = (value * rate.expm1()).log1p(), (value.log() + rate).logaddexp((-value).log1p())
        return (small.where(rate < 1, large) / rate).where(rate != 0, value - rate * value * (value - 1) / 2)

    def entropy(self) -> Tensor:
        return -self._log_prob(self.mean)
