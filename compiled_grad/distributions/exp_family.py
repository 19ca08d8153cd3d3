from collections.abc import Sequence
from typing import Any

from ..core.tensor import Tensor
from ..func import vjp
from .distribution import Distribution
from .utils import sum_last


class ExponentialFamily(Distribution):
    """One whose log-density is linear in its natural parameters, but for a normalizer.

    A subclass that has `_natural_params`, `_log_normalizer` and `_mean_carrier_measure` gets its entropy from
    those, and its divergence from another of its class.
    """

    @property
    def _natural_params(self) -> Sequence[Tensor]:
        self._lacks("natural parameters")

    @property
    def _mean_carrier_measure(self) -> Any:
        self._lacks("mean carrier measure")

    def _log_normalizer(self, *natural_params: Tensor) -> Tensor:
        self._lacks("log-normalizer")

    def _tangent_plane(self, points: Sequence[Any]) -> Tensor:
        """That of the log-normalizer at this one's parameters. Its slopes are the statistics' means."""
        own = self._natural_params
        height, pullback = vjp(self._log_normalizer, *own)
        slopes = pullback(height.new_ones(height.shape))
        for start, slope, point in zip(own, slopes, points):
            height = height + sum_last((point - start) * slope, start.ndim - len(self.batch_shape))
        return height  # type: ignore[no-any-return]

    def entropy(self) -> Tensor:
        return self._tangent_plane([0] * len(self._natural_params)) - self._mean_carrier_measure  # type: ignore[no-any-return]
