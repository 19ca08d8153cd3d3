from collections.abc import Sequence

from ..core.tensor import Tensor
from ..ir.errors import ArgumentError
from ..nn.functional import one_hot
from ..ops.floats import finfo
from ..ops.rejection import log_gamma_sample
from .constraints import independent, positive, simplex
from .distribution import derived
from .exp_family import ExponentialFamily
from .utils import parameters


class Dirichlet(ExponentialFamily):
    """Probabilities of the classes along the last dimension: the shares of gamma draws in their sum."""

    arg_constraints, support, has_rsample = {"concentration": independent(positive, 1)}, simplex, True

    def __init__(self, concentration: Tensor, validate_args: bool | None = None) -> None:
        if not concentration.ndim:
            raise ArgumentError("Dirichlet needs a concentration with a dimension of classes")
        (self.concentration,) = parameters(concentration)
        super().__init__(concentration.shape[:-1], concentration.shape[-1:], validate_args)

    mean = derived(lambda self: self.concentration / self.concentration.sum(-1, True))
    variance = derived(lambda self: self.mean * (1 - self.mean) / (self.concentration.sum(-1, True) + 1))

    @derived
    def mode(self) -> Tensor:
        excess = (self.concentration - 1).clamp(min=0)
        corner = one_hot(self.concentration.argmax(-1), excess.shape[-1]).to(excess.dtype)
        return corner.where((self.concentration < 1).all(-1, True), excess / excess.sum(-1, True))

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        shares = log_gamma_sample(self.concentration.expand(self._extended_shape(sample_shape))).softmax(-1)
        limits = finfo(self.concentration.dtype)
        return shares.to(self.concentration.dtype).clamp(limits.tiny, 1 - limits.eps / 2)

    def _log_partition(self) -> Tensor:
        return self.concentration.lgamma().sum(-1) - self.concentration.sum(-1).lgamma()

    def _cross_entropy(self, other: "Dirichlet") -> Tensor:
        logarithms = self.concentration.digamma() - self.concentration.sum(-1, True).digamma()
        return other._log_partition() - ((other.concentration - 1) * logarithms).sum(-1)

    def _log_prob(self, value: Tensor) -> Tensor:
        return (self.concentration - 1).xlogy(value).sum(-1) - self._log_partition()

    def entropy(self) -> Tensor:
        return self._cross_entropy(self)
