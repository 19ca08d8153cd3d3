import math
from collections.abc import Sequence
from typing import Any

from ..core.tensor import Tensor
from ..ir.errors import ArgumentError
from ..ir.types import broadcast_shapes
from ..ops.linalg import cholesky, inv, solve_triangular
from .constraints import real_vector
from .distribution import Distribution, derived


class MultivariateNormal(Distribution):
    """The Gaussian over vectors, by its covariance, the inverse of that, or its lower Cholesky factor."""

    arg_constraints, support, has_rsample = {"loc": real_vector}, real_vector, True
    precision_matrix = derived(lambda self: self.scale_tril.cholesky_inverse())
    scale_tril: Tensor

    def __init__(
        self,
        loc: Tensor,
        covariance_matrix: Any = None,
        precision_matrix: Any = None,
        scale_tril: Any = None,
        validate_args: bool | None = None,
    ) -> None:
        given = [x for x in (covariance_matrix, precision_matrix, scale_tril) if x is not None]
        if len(given) != 1 or not loc.ndim or given[0].shape[-2:] != loc.shape[-1:] * 2:
            raise ArgumentError(
                f"MultivariateNormal needs one matrix that fits loc's shape {tuple(loc.shape)}"
            )
        super().__init__(broadcast_shapes(loc.shape[:-1], given[0].shape[:-2]), loc.shape[-1:], validate_args)
        if scale_tril is None:
            self._require(given[0].isclose(given[0].mT, atol=1e-6), "a matrix that is symmetric")
            scale_tril = cholesky(given[0] if precision_matrix is None else inv(precision_matrix))
        self._require(scale_tril == scale_tril.tril(), "a scale_tril that is lower triangular")
        self._require(scale_tril.diagonal(0, -2, -1) > 0, "a scale_tril with a positive diagonal")
        self.loc = self.mean = self.mode = loc.expand(self.batch_shape + self.event_shape)
        self.scale_tril = scale_tril.expand(self.batch_shape + self.event_shape * 2)

    @property
    def covariance_matrix(self) -> Tensor:
        """The covariance, with an event's size in the last two dimensions."""
        return self.scale_tril @ self.scale_tril.mT

    @property
    def variance(self) -> Tensor:
        """The variance of each element."""
        return self.scale_tril.square().sum(-1)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        noise = self.loc.new_empty((*sample_shape, *self.loc.shape, 1)).normal_()
        return self.loc + (self.scale_tril @ noise)[..., 0]

    def _whitened_square(self, columns: Tensor) -> Tensor:
        return solve_triangular(self.scale_tril, columns, upper=False).square().sum((-2, -1))

    def entropy(self) -> Tensor:
        """The entropy of each distribution of the batch, in nats."""
        half_log_determinant = self.scale_tril.diagonal(0, -2, -1).log().sum(-1)
        return half_log_determinant + self.event_shape[0] * (1 + math.log(math.tau)) / 2

    def log_prob(self, value: Tensor) -> Tensor:
        """The logarithm of the density or the mass at `value`."""
        if self._validate_args and value.shape[-1:] != self.event_shape:
            raise ArgumentError(
                f"values of shape {tuple(value.shape)} do not end in the event's, {tuple(self.event_shape)}"
            )
        distance = self._whitened_square((value - self.loc)[..., None])
        return (self.event_shape[0] - distance) / 2 - self.entropy()
