"""Summaries and distances that are made of reductions."""

import math
from typing import Any, NamedTuple

from ..core.autocast import SINGLE, SINGLE_ON_GPU, Autocast, untouched
from ..core.tensor import Tensor, read
from ..ir.eager.checks import require_none
from ..ir.errors import ProgramError
from ..ir.types import DType
from .arguments import axis_of
from .arithmetic import clamp, where
from .comparison import ne
from .convert import to
from .floats import isnan
from .products import matmul
from .promotion import floating, result_type, working
from .reductions import amax, amin, mean, norm, require_float, std, sum, var
from .registry import function, op
from .views import diagonal, squeeze, t, unsqueeze


class Range(NamedTuple):
    """The least and the greatest elements."""

    min: Tensor
    max: Tensor


@op()
def aminmax(input: Tensor, *, dim: int | None = None, keepdim: bool = False) -> Range:
    """`amin` and `amax` together."""
    return Range(amin(input, dim, keepdim), amax(input, dim, keepdim))


@function()
def var_mean(
    input: Tensor,
    dim: Any = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> tuple[Tensor, Tensor]:
    """`var` and `mean` together."""
    spread = var(input, dim, unbiased, keepdim, correction=correction)
    return spread, mean(input, None if isinstance(dim, bool) else dim, keepdim)


@function()
def std_mean(
    input: Tensor,
    dim: Any = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> tuple[Tensor, Tensor]:
    """`std` and `mean` together."""
    spread = std(input, dim, unbiased, keepdim, correction=correction)
    return spread, mean(input, None if isinstance(dim, bool) else dim, keepdim)


@op()
def count_nonzero(input: Tensor, dim: Any = None) -> Tensor:
    """How many elements are not zero, along `dim` or overall."""
    return sum(ne(input, 0), dim)


@op(autocast=Autocast(gpu=untouched))
def nansum(input: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: DType | None = None) -> Tensor:
    """Like `sum`, but NaNs count as zero."""
    return sum(where(isnan(input), False, input), dim, keepdim, dtype=dtype)


@op()
def nanmean(input: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: DType | None = None) -> Tensor:
    """Like `mean`, but NaNs are left out."""
    dtype = dtype or input.dtype
    require_float(dtype, "nanmean")
    return to(nansum(input, dim, keepdim, dtype=working(dtype)) / sum(~isnan(input), dim, keepdim), dtype)


@op(autocast=Autocast(cpu=untouched))
def cov(
    input: Tensor, *, correction: int = 1, fweights: Tensor | None = None, aweights: Tensor | None = None
) -> Tensor:
    """The covariance matrix. Each row is a variable, and each column an observation."""
    dtype = floating(result_type(input, input if aweights is None else aweights))
    x = to(input, working(dtype))[(None,) * (2 - input.ndim)]
    given = [w for w in (fweights, aweights) if w is not None]
    if x.ndim > 2 or any(w.ndim > 1 or w.numel() != x.shape[1] for w in given):
        shapes = ", ".join(str(tuple(z.shape)) for z in (input, *given))
        raise ProgramError(f"cov needs a matrix, and a weight for each column, and got {shapes}")
    if fweights is not None and fweights.dtype.is_floating_point:
        raise ProgramError(f"fweights are counts, so they must be integers, not {fweights.dtype.name}")
    weights = math.prod((to(w, x.dtype) for w in given), start=x.new_ones(x.shape[1]))
    total = sum(weights)
    for w in given:
        require_none(read((w < 0) | (total <= 0)), "cov needs weights that are not negative and not all zero")
    centred = x - sum(x * weights, 1, keepdim=True) / total
    lost = correction if aweights is None else correction * sum(weights * aweights) / total
    return to(squeeze(matmul(centred, t(centred * weights)) / clamp(total - lost, min=0)), dtype)


@op()
def corrcoef(input: Tensor) -> Tensor:
    """The matrix of correlations between the rows."""
    covariance = cov(input)
    if not covariance.ndim:
        return covariance / covariance
    deviations = diagonal(covariance) ** 0.5
    return clamp(covariance / deviations[:, None] / deviations, -1, 1)


@op(autocast=SINGLE_ON_GPU)
def dist(input: Tensor, other: Tensor, p: float = 2) -> Tensor:
    """The `p`-norm of the difference."""
    return norm(input - other, p)


@function(autocast=SINGLE)
def cdist(
    x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str = "use_mm_for_euclid_dist_if_necessary"
) -> Tensor:
    """The `p`-norm distance between each row of one matrix and each of another.

    Every `compute_mode` takes differences: a matrix product would cancel for points that are close.
    """
    if min(x1.ndim, x2.ndim) < 2 or x1.shape[-1] != x2.shape[-1] or p < 0:
        shapes = f"{tuple(x1.shape)} and {tuple(x2.shape)}"
        raise ProgramError(f"cdist needs rows of one length and p >= 0, and got {shapes} with p={p}")
    return norm(unsqueeze(x1, -2) - unsqueeze(x2, -3), p if x1.shape[-1] else 1, -1)


@op(inplace=True, autocast=SINGLE_ON_GPU)
def renorm(input: Tensor, p: float, dim: int, maxnorm: float) -> Tensor:
    """Scale down each slice along `dim` whose `p`-norm is over `maxnorm`."""
    if input.ndim < 2 or p <= 0 or maxnorm < 0:
        given = f"shape {tuple(input.shape)}, p={p} and maxnorm={maxnorm}"
        raise ProgramError(f"renorm needs at least 2 dimensions, p > 0 and maxnorm >= 0, and got {given}")
    others = [a for a in range(input.ndim) if a != axis_of(dim, input.ndim)]
    norms = norm(input, p, others, keepdim=True, dtype=working(input.dtype))
    return to(input * where(norms > maxnorm, maxnorm / (norms + 1e-7), 1), input.dtype)
