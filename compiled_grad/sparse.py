"""Sparse matrices of a fixed pattern, with the names of `torch.sparse`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from .core.names import unknown_name
from .core.tensor import Tensor
from .ir.types import float32, float64
from .ops import FUNCTIONS
from .ops.sparse import SparseTensor, sparse_coo_tensor, spmm

__all__ = ["DoubleTensor", "FloatTensor", "addmm", "mm", "sum"]


def mm(mat1: Tensor | SparseTensor, mat2: Tensor | SparseTensor) -> Tensor:
    """The product of two matrices, of which one may be sparse."""
    return spmm(mat1, mat2)


def addmm(mat: Tensor, mat1: SparseTensor, mat2: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    """`beta * mat + alpha * (mat1 @ mat2)`."""
    return FUNCTIONS["addmm"](mat, mat1, mat2, beta=beta, alpha=alpha)  # type: ignore[no-any-return]


def sum(input: SparseTensor, dim: Any = None) -> Any:
    """The sum of all entries, or the sparse sums along one dimension of a matrix."""
    return input.sum(dim)


def FloatTensor(indices: Tensor, values: Tensor, size: Sequence[int] | None = None) -> SparseTensor:
    """The older spelling of `sparse_coo_tensor`, for float32."""
    return sparse_coo_tensor(indices, values, size, dtype=float32)


def DoubleTensor(indices: Tensor, values: Tensor, size: Sequence[int] | None = None) -> SparseTensor:
    """The same for float64."""
    return sparse_coo_tensor(indices, values, size, dtype=float64)


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        raise unknown_name(__name__, name, __all__)
