from typing import Any

from ..core.tensor import Tensor
from .constraints import positive, real
from .distribution import ByQuantiles, derived


class Laplace(ByQuantiles):
    """An exponential distribution on each side of `loc`."""

    arg_constraints, support = {"loc": real, "scale": positive}, real
    loc: Tensor
    scale: Tensor

    def __init__(self, loc: Any, scale: Any, validate_args: bool | None = None) -> None:
        super().__init__(validate_args, loc, scale)

    mean = mode = derived(lambda self: self.loc)
    variance = derived(lambda self: 2 * self.scale**2)

    def _log_prob(self, value: Tensor) -> Tensor:
        return -(2 * self.scale).log() - (value - self.loc).abs() / self.scale

    def _cdf(self, value: Tensor) -> Tensor:
        z = (value - self.loc) / self.scale
        return (z.exp() / 2).where(z < 0, 1 - (-z).exp() / 2)

    def icdf(self, value: Tensor) -> Tensor:
        return self.loc + self.scale * (2 * value).log().where(value < 0.5, -(2 - 2 * value).log())

    def entropy(self) -> Tensor:
        return 1 + (2 * self.scale).log()
