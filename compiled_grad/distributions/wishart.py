import math
from collections.abc import Sequence
from typing import Any

from ..core.tensor import Tensor
from ..ir.errors import ArgumentError
from ..ir.types import broadcast_shapes
from ..ops.creation import arange, as_tensor
from ..ops.linalg import slogdet
from .chi2 import Chi2
from .constraints import (
    positive_definite,
)
from .distribution import derived
from .exp_family import ExponentialFamily
from .multivariate_normal import MultivariateNormal
from .utils import log_diagonal


class Wishart(ExponentialFamily):
    """The sum of `df` outer products of normal vectors, with a covariance as for `MultivariateNormal`."""

    support, has_rsample = positive_definite, True
    df: Tensor
    scale_tril: Tensor

    def __init__(
        self,
        df: Any,
        covariance_matrix: Any = None,
        precision_matrix: Any = None,
        scale_tril: Any = None,
        validate_args: bool | None = None,
    ) -> None:
        matrices = covariance_matrix, precision_matrix, scale_tril
        if len(given := [x for x in matrices if x is not None]) != 1 or given[0].ndim < 2:
            raise ArgumentError("Wishart needs one matrix")
        factor = MultivariateNormal(
            given[0].new_zeros(given[0].shape[-1]), *matrices, validate_args
        ).scale_tril
        df = as_tensor(df, factor.dtype)
        super().__init__(broadcast_shapes(df.shape, factor.shape[:-2]), factor.shape[-2:], validate_args)
        self.df, self.scale_tril = df.expand(self.batch_shape), factor.expand(self._extended_shape())
        self._require(df > factor.shape[-1] - 1, f"a df above {factor.shape[-1] - 1}")

    covariance_matrix = derived(lambda self: self.scale_tril @ self.scale_tril.mT)
    precision_matrix = derived(lambda self: self.scale_tril.cholesky_inverse())
    mean = derived(lambda self: self.df[..., None, None] * self.covariance_matrix)

    @derived
    def mode(self) -> Tensor:
        factor = self.df[..., None, None] - self.event_shape[0] - 1
        return factor.where(factor > 0, math.nan) * self.covariance_matrix  # type: ignore[no-any-return]

    @derived
    def variance(self) -> Tensor:
        matrix, diagonal = self.covariance_matrix, self.scale_tril.square().sum(-1, True)
        return self.df[..., None, None] * (matrix**2 + diagonal * diagonal.mT)  # type: ignore[no-any-return]

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """By Bartlett's decomposition."""
        squares = Chi2(self.df[..., None] - arange(self.event_shape[0]), False).rsample(sample_shape)
        noise = squares.new_empty(self._extended_shape(sample_shape)).normal_()
        factor = self.scale_tril @ (noise.tril(-1) + squares.sqrt().diag_embed())
        return factor @ factor.mT

    def _log_partition(self) -> Tensor:
        size = self.event_shape[0]
        return self.df * log_diagonal(self.scale_tril * math.sqrt(2)).sum(-1) + (self.df / 2).mvlgamma(size)

    def _log_prob(self, value: Tensor) -> Tensor:
        spread = value.cholesky_solve(self.scale_tril).diagonal(0, -2, -1).sum(-1)
        return ((self.df - self.event_shape[0] - 1) * slogdet(value)[1] - spread) / 2 - self._log_partition()

    def _mean_log_determinant(self) -> Tensor:
        halves = (self.df[..., None] - arange(self.event_shape[0])) / 2
        return (halves.digamma() + math.log(2) + 2 * log_diagonal(self.scale_tril)).sum(-1)

    def entropy(self) -> Tensor:
        size, log_determinant = self.event_shape[0], self._mean_log_determinant()
        return self._log_partition() + (self.df * size - (self.df - size - 1) * log_determinant) / 2
