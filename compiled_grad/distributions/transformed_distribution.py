from collections.abc import Sequence
from typing import Any

from ..autograd.modes import no_grad
from ..core.tensor import Tensor
from ..ir.errors import ArgumentError
from ..ops.creation import as_tensor
from .constraints import independent
from .distribution import Distribution, derived
from .independent import Independent
from .transforms import ComposeTransform, Transform
from .utils import sum_last


class TransformedDistribution(Distribution):
    """Another distribution's draws, passed through transforms."""

    def __init__(
        self,
        base_distribution: Distribution,
        transforms: Transform | Sequence[Transform],
        validate_args: bool | None = None,
    ) -> None:
        self.transforms = [transforms] if isinstance(transforms, Transform) else list(transforms)
        whole, base, rank = (
            ComposeTransform(self.transforms),
            base_distribution,
            len(base_distribution.event_shape),
        )
        if len(base._extended_shape()) < whole.domain.event_dim:
            raise ArgumentError(f"the transforms need draws with {whole.domain.event_dim} dimensions")
        shape = whole.forward_shape(base._extended_shape())
        if (needed := tuple(whole.inverse_shape(shape))) != base._extended_shape():
            base = base.expand(needed[: len(needed) - rank])
        if whole.domain.event_dim > rank:
            base = Independent(base, whole.domain.event_dim - rank)
        self.base_dist, self.has_rsample, batch = base, base.has_rsample, len(base.batch_shape)
        super().__init__(shape[:batch], shape[batch:], validate_args)

    @derived
    def support(self) -> Any:
        if not self.transforms:
            return self.base_dist.support
        last = self.transforms[-1].codomain
        return independent(last, len(self.event_shape) - last.event_dim)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        with no_grad():
            return ComposeTransform(self.transforms)(self.base_dist.sample(sample_shape))

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return ComposeTransform(self.transforms)(self.base_dist.rsample(sample_shape))

    def _log_prob(self, value: Tensor) -> Tensor:
        rank, stretches = len(self.event_shape), []
        for transform in reversed(self.transforms):
            x, rank = transform.inv(value), rank + transform.domain.event_dim - transform.codomain.event_dim
            stretches.append(
                sum_last(transform.log_abs_det_jacobian(x, value), rank - transform.domain.event_dim)
            )
            value = x
        return self.base_dist.log_prob(value) - sum(stretches)

    def _oriented(self, chance: Tensor) -> Tensor:
        rises = as_tensor(ComposeTransform(self.transforms).sign) > 0
        return chance.where(rises, 1 - chance)

    def _cdf(self, value: Tensor) -> Tensor:
        return self._oriented(self.base_dist.cdf(ComposeTransform(self.transforms).inv(value)))

    def icdf(self, value: Tensor) -> Tensor:
        return ComposeTransform(self.transforms)(self.base_dist.icdf(self._oriented(value)))
