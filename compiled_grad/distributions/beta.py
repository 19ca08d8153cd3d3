from collections.abc import Sequence
from typing import Any

from ..core.tensor import Tensor
from ..ops.joining import stack
from .constraints import positive, unit_interval
from .dirichlet import Dirichlet
from .distribution import derived
from .exp_family import ExponentialFamily
from .utils import parameters


class Beta(ExponentialFamily):
    """A probability: the first of the two that a Dirichlet distribution draws."""

    arg_constraints = {"concentration1": positive, "concentration0": positive}
    support, has_rsample = unit_interval, True

    def __init__(self, concentration1: Any, concentration0: Any, validate_args: bool | None = None) -> None:
        self.concentration1, self.concentration0 = pair = parameters(concentration1, concentration0)
        self._dirichlet = Dirichlet(stack(pair, -1), validate_args=False)
        super().__init__(pair[0].shape, (), validate_args)

    mean = derived(lambda self: self._dirichlet.mean[..., 0])
    mode = derived(lambda self: self._dirichlet.mode[..., 0])
    variance = derived(lambda self: self._dirichlet.variance[..., 0])

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self._dirichlet.rsample(sample_shape)[..., 0]

    def _log_prob(self, value: Tensor) -> Tensor:
        return self._dirichlet.log_prob(stack([value, 1 - value], -1))

    def entropy(self) -> Tensor:
        return self._dirichlet.entropy()
