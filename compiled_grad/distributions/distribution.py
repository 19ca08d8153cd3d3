from collections.abc import Sequence
from typing import Any

from ..autograd.modes import no_grad
from ..core.tensor import Size, Tensor, read
from ..ir.eager.checks import require_none
from ..ir.errors import UnsupportedError


class Distribution:
    """A batch of distributions. Unless `validate_args` is False, invalid values raise, compiled or not."""

    has_rsample = False

    def __init__(
        self,
        batch_shape: Sequence[Any] = (),
        event_shape: Sequence[int] = (),
        validate_args: bool | None = None,
    ) -> None:
        self.batch_shape, self.event_shape = Size(batch_shape), Size(event_shape)
        self._validate_args = validate_args is not False

    def _require(self, holds: Tensor, what: str) -> None:
        if self._validate_args:
            require_none(read(~holds), f"{type(self).__name__} needs {what}", "value")

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """A draw without history, whose shape is `sample_shape`, the batch's, and the event's."""
        with no_grad():
            return self.rsample(sample_shape)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """A sample that gradients flow through."""
        raise UnsupportedError(f"{type(self).__name__} has no differentiable samples")

    def _divergence_from(self, other: Any) -> Tensor:
        raise UnsupportedError(f"there is no divergence for {type(self).__name__}")


def kl_divergence(p: Distribution, q: Distribution) -> Tensor:
    """The Kullback-Leibler divergence KL(p || q) of two distributions of one kind."""
    if not isinstance(p, type(q)) and not isinstance(q, type(p)):
        raise UnsupportedError(f"there is no divergence of a {type(p).__name__} from a {type(q).__name__}")
    return p._divergence_from(q)
