import math
from collections.abc import Sequence

from ..core.tensor import Tensor
from ..ir.errors import ArgumentError
from ..ir.types import broadcast_shapes
from ..ops.creation import eye
from ..ops.linalg import cholesky, solve_triangular
from .constraints import (
    independent,
    positive,
    real,
    real_vector,
)
from .distribution import Distribution, derived
from .utils import log_diagonal


class LowRankMultivariateNormal(Distribution):
    """The Gaussian whose covariance is `cov_factor @ cov_factor.T + diag(cov_diag)`."""

    arg_constraints = {
        "loc": real_vector,
        "cov_factor": independent(real, 2),
        "cov_diag": independent(positive, 1),
    }
    support, has_rsample = real_vector, True

    def __init__(
        self, loc: Tensor, cov_factor: Tensor, cov_diag: Tensor, validate_args: bool | None = None
    ) -> None:
        if not loc.ndim or not loc.shape[-1:] == cov_factor.shape[-2:-1] == cov_diag.shape[-1:]:
            raise ArgumentError(f"cov_factor and cov_diag must fit loc's shape {tuple(loc.shape)}")
        shape = broadcast_shapes(loc.shape, cov_factor.shape[:-1], cov_diag.shape)
        self.loc, self.cov_diag = loc.expand(shape), cov_diag.expand(shape)
        self.cov_factor = cov_factor.expand(*shape, cov_factor.shape[-1])
        super().__init__(shape[:-1], shape[-1:], validate_args)
        # Woodbury's identity needs only this small matrix.
        small = (cov_factor / cov_diag[..., None]).mT @ cov_factor + eye(
            cov_factor.shape[-1], dtype=loc.dtype
        )
        self._capacitance = cholesky(small).expand(*shape[:-1], *small.shape[-2:])

    mean = mode = derived(lambda self: self.loc)
    variance = derived(lambda self: self.cov_factor.square().sum(-1) + self.cov_diag)
    covariance_matrix = derived(
        lambda self: self.cov_factor @ self.cov_factor.mT + self.cov_diag.diag_embed()
    )
    scale_tril = derived(lambda self: cholesky(self.covariance_matrix))
    precision_matrix = derived(lambda self: self.scale_tril.cholesky_inverse())

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        shape = self._extended_shape(sample_shape)
        shared, own = (
            self.loc.new_empty(x).normal_() for x in ((*shape[:-1], self.cov_factor.shape[-1], 1), shape)
        )
        return self.loc + (self.cov_factor @ shared)[..., 0] + self.cov_diag.sqrt() * own

    def _whitened_square(self, columns: Tensor) -> Tensor:
        scaled = columns / self.cov_diag[..., None]
        explained = solve_triangular(self._capacitance, self.cov_factor.mT @ scaled, upper=False)
        return (columns * scaled).sum((-2, -1)) - explained.square().sum((-2, -1))

    def _log_prob(self, value: Tensor) -> Tensor:
        return (
            self.event_shape[0] - self._whitened_square((value - self.loc)[..., None])
        ) / 2 - self.entropy()

    def entropy(self) -> Tensor:
        return log_diagonal(self._capacitance).sum(-1) + (math.tau * math.e * self.cov_diag).log().sum(-1) / 2
