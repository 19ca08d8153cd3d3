"""Reductions and scans of complex numbers."""

from typing import Any

from ...core.tensor import Tensor, read, wrap
from ...ir.errors import ProgramError
from ...ir.types import DType
from .. import reductions
from ..arguments import axis_of, shape_of
from ..joining import cat
from ..pairs import joined, view_as_complex, view_as_real
from .rules import as_they_are, partwise, rule

partwise("sum mean cumsum", "input")
as_they_are("trace count_nonzero var_mean std_mean dist trapezoid cumulative_trapezoid gradient")
partwise("diff", "input", "prepend", "append")


@rule("sum_to_size")
def _sum_to_size(self: Tensor, *size: Any) -> Tensor:
    total = view_as_complex(view_as_real(self).sum_to_size(*shape_of(size), 2))
    return total if self.ndim else total.clone()


@rule("any")
def _any(input: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    return (input != 0).any(dim, keepdim)


@rule("all")
def _all(input: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    return (input != 0).all(dim, keepdim)


@rule("var")
def _var(input: Tensor, *args: Any, **keywords: Any) -> Tensor:
    return reductions.var(input.real, *args, **keywords) + reductions.var(input.imag, *args, **keywords)


@rule("std")
def _std(input: Tensor, *args: Any, **keywords: Any) -> Tensor:
    return wrap(reductions.root(read(_var(input, *args, **keywords))))


@rule("norm")
def _norm(
    input: Tensor, p: Any = 2, dim: Any = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Tensor:
    if dtype and dtype.is_complex != input.is_complex():
        raise ProgramError(f"the norm of {input.dtype.name} numbers cannot be computed in {dtype.name}")
    return reductions.norm(input.to(dtype).abs(), p, dim, keepdim)


@rule("prod")
def _prod(input: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: DType | None = None) -> Tensor:
    """As a tree."""
    x = input.to(dtype)
    axes = range(x.ndim) if dim is None or not x.ndim else [axis_of(dim, x.ndim)]
    x = x.flatten() if dim is None or not x.ndim else x.movedim(dim, 0)
    x = x if len(x) else x.sum(0, keepdim=True) + 1
    while half := len(x) // 2:
        products = x[:half] * x[half : 2 * half]
        x = cat([products, x[-1:]]) if len(x) % 2 else products
    shape = [1 if a in axes else size for a, size in enumerate(input.shape) if keepdim or a not in axes]
    return x.reshape(shape).clone().contiguous()


@rule("cumprod")
def _cumprod(input: Tensor, dim: int, *, dtype: DType | None = None) -> Tensor:
    """Each round doubles the run that an element is the product of."""
    x, run = input.to(dtype).reshape(input.shape or 1).movedim(dim, 0), 1
    while run < len(x):
        x, run = cat([x[:run], x[run:] * x[:-run]]), 2 * run
    return x.movedim(0, dim).reshape(input.shape).clone().contiguous()


@rule("logsumexp")
def _logsumexp(input: Tensor, dim: Any, keepdim: bool = False) -> Tensor:
    sizes = input.real.detach()
    peak = sizes.logsumexp(dim, True).nan_to_num(0, 0, 0)
    total = (input - peak).exp().sum(dim, keepdim)
    return total.log() + peak.reshape(total.shape)


@rule("cov")
def _cov(input: Tensor, **options: Any) -> Tensor:
    """Of the covariances between the real and the imaginary parts."""
    x = input[(None,) * (2 - input.ndim)]
    both, size = cat([x.real, x.imag]).cov(**options), len(x)
    return joined(both[:size, :size] + both[size:, size:], both[size:, :size] - both[:size, size:]).squeeze()


@rule("corrcoef")
def _corrcoef(input: Tensor) -> Tensor:
    covariance = _cov(input)
    if not covariance.ndim:
        return covariance / covariance
    deviations = covariance.real.diagonal().sqrt()
    return view_as_complex(view_as_real(covariance / deviations[:, None] / deviations).clamp(-1, 1))
