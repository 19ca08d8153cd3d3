import math
from collections.abc import Sequence
from typing import Any

from ..core.tensor import Tensor
from ..ir.errors import ArgumentError
from ..ops.creation import arange
from .constraints import corr_cholesky, positive
from .distribution import Distribution
from .gamma import Gamma
from .utils import log_diagonal, parameters


class LKJCholesky(Distribution):
    """The Cholesky factor of a correlation matrix whose density goes as `det ** (concentration - 1)`."""

    arg_constraints, support = {"concentration": positive}, corr_cholesky

    def __init__(self, dim: int, concentration: Any = 1.0, validate_args: bool | None = None) -> None:
        if dim < 2:
            raise ArgumentError(f"LKJCholesky needs a dim of 2 or more, not {dim}")
        self.dim, (self.concentration,) = dim, parameters(concentration)
        super().__init__(self.concentration.shape, (dim, dim), validate_args)

    def _shapes(self) -> Tensor:
        """For each row, that of the gamma draw in its squared diagonal element."""
        return (
            self.concentration[..., None]
            + (self.dim - 1 - arange(self.dim, dtype=self.concentration.dtype)) / 2
        )

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """As the rows of Bartlett's decomposition, each of length 1."""
        squares = Gamma(self._shapes(), 0.5, validate_args=False).sample(sample_shape)
        rows = (
            squares.new_empty(self._extended_shape(sample_shape)).normal_().tril(-1)
            + squares.sqrt().diag_embed()
        )
        return rows / rows.norm(dim=-1, keepdim=True)

    def _log_prob(self, value: Tensor) -> Tensor:
        shapes = self._shapes()
        halves = arange(self.dim, dtype=shapes.dtype) / 2
        normalizers = halves * math.log(math.pi) + shapes.lgamma() - (shapes + halves).lgamma()
        return (2 * (shapes - 1) * log_diagonal(value) - normalizers)[..., 1:].sum(-1)
