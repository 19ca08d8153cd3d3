"""A product that is scaled and added to a tensor, as in BLAS, and the cross product."""

from collections.abc import Callable
from typing import Any

from ..core.autocast import HALF, WIDEST_ON_GPU, Autocast, to_half, untouched
from ..core.quantized import as_operand
from ..core.tensor import Tensor, read, wrap
from ..ir.errors import ProgramError
from ..ir.primitives.elementwise import eq, where
from .arguments import axis_of
from .arithmetic import plus, times
from .joining import concatenate
from .products import bmm, mm, mv, outer, same_dtype
from .promotion import value_of, working
from .reductions import sum
from .registry import op


def _added(
    input: Tensor, multiply: Callable[[Tensor, Tensor], Tensor], *factors: Tensor, beta: Any, alpha: Any
) -> Tensor:
    """`beta * input + alpha * multiply(*factors)`, rounded once. With beta 0, a NaN in `input` is ignored."""
    same_dtype("a product and what is added to it", input, *factors)
    dtype = working(input.dtype)
    result = read(multiply(*(as_operand(x, dtype) for x in factors)))
    start = value_of(input, dtype).expand(result.shape)
    if beta != 1:
        start = where(eq(value_of(beta, dtype), 0), 0, times(beta, start))
    return wrap(plus(start, times(alpha, result)).cast(input.dtype))


@op(inplace=True, autocast=HALF, yields=True)
def addmm(input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    """`beta * input + alpha * (mat1 @ mat2)`."""
    return _added(input, mm, mat1, mat2, beta=beta, alpha=alpha)


@op(inplace=True, autocast=Autocast(cpu=untouched, gpu=to_half), yields=True)
def addmv(input: Tensor, mat: Tensor, vec: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    """`beta * input + alpha * (mat @ vec)`."""
    return _added(input, mv, mat, vec, beta=beta, alpha=alpha)


@op(inplace=True, autocast=Autocast(gpu=to_half), yields=True)
def addr(input: Tensor, vec1: Tensor, vec2: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    """`beta * input + alpha * outer(vec1, vec2)`."""
    return _added(input, outer, vec1, vec2, beta=beta, alpha=alpha)


@op(inplace=True, autocast=HALF, yields=True)
def baddbmm(input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    """`beta * input + alpha * (batch1 @ batch2)`."""
    return _added(input, bmm, batch1, batch2, beta=beta, alpha=alpha)


@op(inplace=True, autocast=HALF, yields=True)
def addbmm(input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    """`beta * input + alpha * (batch1 @ batch2).sum(0)`."""
    return _added(
        input, lambda x, y: sum(bmm(x, y), 0, dtype=x.dtype), batch1, batch2, beta=beta, alpha=alpha
    )


@op(autocast=WIDEST_ON_GPU, yields=True)
def cross(input: Tensor, other: Tensor, dim: int | None = None) -> Tensor:
    """The cross product. By default along the first dimension of size 3."""
    same_dtype("cross", input, other)
    axis = axis_of(
        next((a for a, n in enumerate(input.shape) if n == 3), 0) if dim is None else dim, input.ndim
    )
    if input.ndim != other.ndim or {*input.shape[axis : axis + 1], *other.shape[axis : axis + 1]} != {3}:
        shapes = f"{tuple(input.shape)} and {tuple(other.shape)}"
        raise ProgramError(f"cross needs size 3 in dimension {axis} of both operands, and got {shapes}")
    x, y = ([value_of(z, working(z.dtype)).slice(axis, i, 1) for i in range(3)] for z in (input, other))
    parts = [x[i - 2] * y[i - 1] - x[i - 1] * y[i - 2] for i in range(3)]
    return wrap(concatenate(parts, axis).cast(input.dtype))
