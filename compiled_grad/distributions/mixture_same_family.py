from collections.abc import Sequence

from ..core.tensor import Tensor
from ..ir.errors import ArgumentError
from .categorical import Categorical
from .constraints import MixtureSameFamilyConstraint
from .distribution import Distribution, derived


class MixtureSameFamily(Distribution):
    """A draw from one of the components along the last dimension of a batch, which a `Categorical` picks."""

    def __init__(
        self,
        mixture_distribution: Categorical,
        component_distribution: Distribution,
        validate_args: bool | None = None,
    ) -> None:
        batch = component_distribution.batch_shape
        if (
            not isinstance(mixture_distribution, Categorical)
            or mixture_distribution.probs.shape[-1:] != batch[-1:]
        ):
            raise ArgumentError(
                f"components in a batch of shape {tuple(batch)} need a Categorical over the last"
            )
        super().__init__(batch[:-1], component_distribution.event_shape, validate_args)
        self.mixture_distribution = mixture_distribution.expand(batch[:-1])
        self.component_distribution = component_distribution

    support = derived(
        lambda self: (own := self.component_distribution.support) and MixtureSameFamilyConstraint(own)
    )
    mean = derived(lambda self: self._mixed(self.component_distribution.mean))

    @derived
    def variance(self) -> Tensor:
        parts = self.component_distribution
        return self._mixed(parts.variance + (parts.mean - self._for_each(self.mean)) ** 2)

    def _for_each(self, value: Tensor) -> Tensor:
        return value.unsqueeze(-1 - len(self.event_shape))

    def _mixed(self, parts: Tensor) -> Tensor:
        weights, rank = self.mixture_distribution.probs, len(self.event_shape)
        return (weights.reshape(*weights.shape, *(1,) * rank) * parts).sum(-1 - rank)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        drawn, chosen = (
            self.component_distribution.sample(sample_shape),
            self.mixture_distribution.sample(sample_shape),
        )
        axis = chosen.ndim
        return drawn.take_along_dim(chosen.reshape(*chosen.shape, *(1,) * (drawn.ndim - axis)), axis).squeeze(
            axis
        )

    def _validate_sample(self, value: Tensor) -> None:
        """The components check it."""

    def _log_prob(self, value: Tensor) -> Tensor:
        parts = self.component_distribution.log_prob(self._for_each(value))
        return (parts + self.mixture_distribution.logits.log_softmax(-1)).logsumexp(-1)

    def _cdf(self, value: Tensor) -> Tensor:
        return self._mixed(self.component_distribution.cdf(self._for_each(value)))
