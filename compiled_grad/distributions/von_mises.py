import math
from collections.abc import Sequence
from typing import Any

from ..core.tensor import Tensor
from ..ops.rejection import von_mises_sample
from ..special import i0e, i1e
from .constraints import (
    positive,
    real,
)
from .distribution import Distribution, derived
from .utils import parameters


class VonMises(Distribution):
    """An angle around `loc`: the circle's like of a normal distribution."""

    arg_constraints, support = {"loc": real, "concentration": positive}, real

    def __init__(self, loc: Any, concentration: Any, validate_args: bool | None = None) -> None:
        self.loc, self.concentration = parameters(loc, concentration)
        super().__init__(self.loc.shape, (), validate_args)

    mean = mode = derived(lambda self: self.loc)
    variance = derived(lambda self: 1 - i1e(self.concentration) / i0e(self.concentration))

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        offset = von_mises_sample(self.concentration.expand(self._extended_shape(sample_shape)))
        return (self.loc.detach() + offset + math.pi) % math.tau - math.pi

    def _log_prob(self, value: Tensor) -> Tensor:
        spread = ((value - self.loc) / 2).sin().square()
        return -2 * self.concentration * spread - (math.tau * i0e(self.concentration)).log()
