"""Sparse tensors. One is a record of dense tensors, so `compile`, loops and transforms take it apart."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..core.names import attributes, unknown_name
from ..core.tensor import Size, Sparse, Tensor, read, wrap
from ..ir.context import context
from ..ir.eager.checks import checked, require_none
from ..ir.eager.value import Value, with_derivative
from ..ir.errors import ArgumentTypeError, ProgramError, UnsupportedError
from ..ir.types import DType, float32, float64, int64
from . import blas, counting, products, uncompiled  # noqa: F401 - some only register ops that are wrapped below
from .arguments import axes_of, axis_of, shape_of
from .creation import arange, as_tensor
from .formats import layout as Layout
from .gate import takes_complex
from .joining import cat, stack
from .registry import FUNCTIONS, function, method
from .sorting import searchsorted


@dataclass(eq=False, repr=False)
class SparseTensor(Sparse):
    """Entries at fixed places. Several at one place add up."""

    places: Tensor  # a row for each sparse dimension
    entries: Tensor
    shape: Size
    is_sparse_csr: bool = False  # then it is also ordered
    is_ordered: bool = False  # by rows, with each place once

    __array_priority__ = Tensor.__array_priority__

    dtype = property(lambda self: self.entries.dtype)
    device = property(lambda self: self.entries.device)
    is_cuda = property(lambda self: self.entries.is_cuda)
    is_leaf = property(lambda self: self.entries.is_leaf)
    requires_grad = property(lambda self: self.entries.requires_grad)
    ndim = property(lambda self: len(self.shape))
    is_sparse = property(lambda self: not self.is_sparse_csr)
    layout = property(lambda self: Layout.sparse_csr if self.is_sparse_csr else Layout.sparse_coo)
    T = mT = property(lambda self: self.t())

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[axis_of(dim, self.ndim)]

    def dim(self) -> int:
        return len(self.shape)

    def numel(self) -> int:
        return self.shape.numel()

    def __len__(self) -> int:
        return self.shape[0]

    def is_floating_point(self) -> bool:
        return self.entries.is_floating_point()

    def sparse_dim(self) -> int:
        return self.places.shape[0]

    def is_coalesced(self) -> bool:
        return self.is_ordered

    def _nnz(self) -> int:
        return self.entries.shape[0]

    def _indices(self) -> Tensor:
        return self.places

    def _values(self) -> Tensor:
        return self.entries.detach()

    def _ordered(self) -> SparseTensor:
        if not self.is_ordered:
            raise ProgramError("this sparse tensor may have repeated indices", help="call coalesce() first")
        return self

    def indices(self) -> Tensor:
        return self._ordered().places

    def values(self) -> Tensor:
        return self._ordered().entries

    def col_indices(self) -> Tensor:
        return self.indices()[1]

    def crow_indices(self) -> Tensor:
        return searchsorted(self.indices()[0], arange(self.shape[0] + 1, device=self.device))

    @property
    def grad(self) -> SparseTensor | None:
        return None if (grad := self.entries.grad) is None else self._as_gradient(grad)

    @grad.setter
    def grad(self, grad: None) -> None:
        self.entries.grad = grad

    def _as_gradient(self, grad: Tensor) -> SparseTensor:
        """That of the entries. Those at one place have the same."""
        total, count = (replace(self, entries=x).coalesce() for x in (grad, grad.new_ones(grad.shape)))
        return replace(total, entries=total.entries / count.entries)

    def requires_grad_(self, requires_grad: bool = True) -> SparseTensor:
        if requires_grad != self.requires_grad:  # the tensor that it was made from stays as it is
            self.entries = self.entries.detach().requires_grad_(requires_grad)
        return self

    def _map(self, change: Callable[[Tensor], Tensor]) -> SparseTensor:
        if (entries := change(self.entries)) is self.entries:
            return self
        return replace(self, places=self.places.to(entries.device), entries=entries)

    def coalesce(self) -> SparseTensor:
        if self.is_ordered or not self._nnz():
            return self if self.is_ordered else replace(self, is_ordered=True)
        flat = self.places[0]
        for row, size in zip(self.places[1:], self.shape[1:]):
            flat = flat * size + row
        kept, target = flat.unique(return_inverse=True)
        places = self.places.new_empty(self.sparse_dim(), len(kept)).index_copy(1, target, self.places)
        zeros = self.entries.new_zeros(len(kept), *self.entries.shape[1:])
        return replace(self, places=places, entries=zeros.index_add(0, target, self.entries), is_ordered=True)

    def to_dense(self) -> Tensor:
        zeros = self.entries.new_zeros(self.shape)
        return zeros.index_put_(tuple(self.places), self.entries, accumulate=True)

    def to_sparse(self, *, layout: Layout | None = None) -> SparseTensor:
        if layout not in (None, Layout.sparse_coo, Layout.sparse_csr):
            raise UnsupportedError(f"the sparse layouts are sparse_coo and sparse_csr, and got {layout!r}")
        return self.to_sparse_csr() if layout is Layout.sparse_csr else self.to_sparse_coo()

    def to_sparse_coo(self) -> SparseTensor:
        return replace(self, is_sparse_csr=False)

    def to_sparse_csr(self) -> SparseTensor:
        return replace(_matrix(self, "to_sparse_csr").coalesce(), is_sparse_csr=True)

    def t(self) -> SparseTensor:
        """In the layout `sparse_coo`."""
        return SparseTensor(_matrix(self, "a transpose").places.flip(0), self.entries, self.shape[::-1])

    def transpose(self, dim0: int, dim1: int) -> SparseTensor:
        return self if axis_of(dim0, self.ndim) == axis_of(dim1, self.ndim) else self.t()

    def sum(self, dim: Any = None) -> Any:
        """Of all entries, or along one dimension of a matrix."""
        if dim is None or len(axes := axes_of(dim, self.ndim)) in (0, self.ndim):
            return self.entries.sum()
        kept = _matrix(self, "a sum along a dimension").ndim - 1 - axes[0]
        return SparseTensor(self.places[kept, None], self.entries, Size([self.shape[kept]]))

    def __mul__(self, other: Any) -> SparseTensor:
        if isinstance(other, Tensor) and other.ndim:
            other = other.expand(self.shape)[tuple(self.places)]
        return self._map(lambda x: x * _dense(other))

    __rmul__ = mul = __mul__

    def __truediv__(self, other: Any) -> SparseTensor:
        if getattr(other, "ndim", 0):
            raise UnsupportedError("a sparse tensor can be divided only by one number")
        return self._map(lambda x: x / other)

    def __neg__(self) -> SparseTensor:
        return self._map(Tensor.neg)

    def __add__(self, other: Any) -> Any:
        if not isinstance(other, SparseTensor):
            return self.to_dense() + other if isinstance(other, Tensor) else NotImplemented
        if other.shape != self.shape:
            raise ProgramError(f"sparse shapes {tuple(self.shape)} and {tuple(other.shape)} cannot be added")
        return SparseTensor(
            cat([self.places, other.places], 1), cat([self.entries, other.entries]), self.shape
        )

    __radd__ = add = __add__

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __matmul__(self, other: Tensor) -> Tensor:
        (rows, depth), axis = _matrix(self, "a product").shape, max(_dense(other).ndim - 2, 0)
        if other.shape[axis : axis + 1] != (depth,):
            raise ProgramError(
                f"shapes {tuple(self.shape)} and {tuple(other.shape)} cannot be multiplied as matrices"
            )
        products.same_dtype("a sparse product", self.entries, other)
        if not context.graph and other.ndim == 2 and other.dtype in (float32, float64):
            return _by_rows(self, other)
        terms = other.movedim(axis, 0).index_select(0, self.places[1])
        terms = terms * self.entries.reshape(self._nnz(), *[1] * (other.ndim - 1))
        total = terms.new_zeros(rows, *terms.shape[1:]).index_add_(0, self.places[0], terms)
        return total.movedim(0, axis).contiguous()

    matmul = mm = mv = __matmul__

    def __rmatmul__(self, other: Tensor) -> Tensor:
        return (self.t() @ other.mT).mT.contiguous() if other.ndim > 1 else self.t() @ other

    def __repr__(self) -> str:
        parts = f"indices={self.places}, values={self.entries}"
        return f"tensor({parts}, size={tuple(self.shape)}, layout={self.layout})"

    def __getattr__(self, name: str) -> Any:
        raise unknown_name("a sparse tensor", name, attributes(type(self)), like="a tensor")


def _of_entries(name: str) -> Callable[..., SparseTensor]:
    return lambda self, *args, **keywords: self._map(lambda x: getattr(x, name)(*args, **keywords))


for _name in ("to", "cpu", "cuda", "type_as", "half", "bfloat16", "float", "double", "detach", "clone"):
    setattr(SparseTensor, _name, _of_entries(_name))


def _matrix(x: SparseTensor, what: str) -> SparseTensor:
    if (x.ndim, x.sparse_dim()) != (2, 2):
        raise UnsupportedError(
            f"{what} needs a matrix whose dimensions are both sparse, and the shape is {tuple(x.shape)}"
        )
    return x


def _dense(operand: Any) -> Any:
    if isinstance(operand, SparseTensor):
        raise UnsupportedError("only one factor of a product can be sparse", help="call to_dense() on one")
    return operand


def _by_rows(matrix: SparseTensor, dense: Tensor) -> Tensor:
    """Uncompiled, a scatter of the terms would take several times as long."""

    def of_entries(g: Value, y: Value, places: Value) -> Value:
        rows, columns = wrap(places)
        return read((wrap(g)[rows] * wrap(y)[columns]).sum(1))

    def of_dense(g: Value, x: Value, places: Value, shape: Size) -> Value:
        return read(SparseTensor(wrap(places), wrap(x), shape).t() @ wrap(g))

    where = (
        checked(read(x), n, "a sparse matrix", wrap_negative=False)
        for x, n in zip(matrix.places, matrix.shape)
    )
    operands = read(matrix.entries), read(dense)
    result = uncompiled.call(uncompiled.sparse_product, *where, *operands, height=matrix.shape[0])
    named = {"places": read(matrix.places), "shape": matrix.shape}
    return wrap(with_derivative("sparse_product", result, operands, of_entries, of_dense, **named))


def _index(given: Any, device: Any) -> Tensor:
    index = as_tensor(given, device=device)
    if index.is_floating_point() and index.numel():
        raise ArgumentTypeError(f"the indices of a sparse tensor must be integers, not {index.dtype.name}")
    return index.to(int64)


@takes_complex
@function()
def sparse_coo_tensor(
    indices: Any,
    values: Any,
    size: Sequence[int] | None = None,
    *,
    dtype: DType | None = None,
    device: Any = None,
    requires_grad: bool = False,
    check_invariants: bool | None = None,
    is_coalesced: bool | None = None,
) -> SparseTensor:
    """A sparse tensor with a value at each column of `indices`. Gradients flow back to the values."""
    entries = as_tensor(values, dtype, device)
    places = _index(indices, entries.device)
    if places.ndim != 2 or not len(places) or places.shape[1:] != entries.shape[:1]:
        raise ProgramError(
            f"indices of shape {tuple(places.shape)} do not fit values of shape {tuple(entries.shape)}"
        )
    if size is None:
        size = [*(int(row.max()) + 1 if row.numel() else 0 for row in places), *entries.shape[1:]]
    shape = Size(shape_of([size]))
    if len(shape) < len(places) or shape[len(places) :] != entries.shape[1:]:
        raise ProgramError(f"these indices and values do not make a tensor of shape {tuple(shape)}")
    for axis, row in enumerate(places):
        checked(read(row), shape[axis], f"dimension {axis} with size {shape[axis]}", wrap_negative=False)
    result = SparseTensor(places, entries, shape, is_ordered=bool(is_coalesced))
    return result._map(Tensor.detach).requires_grad_() if requires_grad else result


@takes_complex
@function()
def sparse_csr_tensor(
    crow_indices: Any, col_indices: Any, values: Any, size: Sequence[int] | None = None, **options: Any
) -> SparseTensor:
    """A sparse matrix whose row `i` has the values from `crow_indices[i]` up to `crow_indices[i + 1]`."""
    entries = as_tensor(values, options.get("dtype"), options.get("device"))
    starts, columns = (_index(x, entries.device) for x in (crow_indices, col_indices))
    if (starts.ndim, columns.ndim, entries.ndim) != (1, 1, 1):
        raise UnsupportedError(
            "sparse_csr_tensor takes three vectors: there are no batches of sparse matrices"
        )
    if not len(starts) or (size is not None and tuple(size[:1]) != (len(starts) - 1,)):
        raise ProgramError(f"crow_indices needs one element more than there are rows, and has {len(starts)}")
    is_wrong = (starts.diff() < 0).any() | (starts[0] != 0) | (starts[-1] != len(columns))
    require_none(read(is_wrong), f"crow_indices must rise from 0 to the number of values, {len(columns)}")
    rows = searchsorted(starts[1:], arange(len(columns), device=entries.device), right=True)
    size = (len(starts) - 1, int(columns.max()) + 1 if len(columns) else 0) if size is None else size
    result = sparse_coo_tensor(stack([rows, columns]), entries, size, **options)
    return replace(result, is_sparse_csr=True, is_ordered=True)


@takes_complex
@method()
def to_sparse(self: Tensor, sparse_dim: int | None = None, *, layout: Layout | None = None) -> SparseTensor:
    """The nonzero elements, or with `sparse_dim`, the slices that have any."""
    rank = self.ndim if sparse_dim is None else sparse_dim
    if not 1 <= rank <= self.ndim:
        raise ProgramError(f"a tensor of shape {tuple(self.shape)} cannot have {rank} sparse dimensions")
    places = (self != 0)[..., None].flatten(rank).any(-1).nonzero().T
    return SparseTensor(places, self[tuple(places)], self.shape, is_ordered=True).to_sparse(layout=layout)


@takes_complex
@method()
def to_sparse_coo(self: Tensor) -> SparseTensor:
    """`to_sparse()`."""
    return to_sparse(self)


@takes_complex
@method()
def to_sparse_csr(self: Tensor) -> SparseTensor:
    """The nonzero elements of a matrix, by rows."""
    return to_sparse(self, layout=Layout.sparse_csr)


@takes_complex
@method()
def to_dense(self: Tensor) -> Tensor:
    """The tensor itself."""
    return self


@takes_complex
@function("dsmm")
def spmm(input: Tensor | SparseTensor, mat2: Tensor | SparseTensor) -> Tensor:
    """The product of two matrices, of which one may be sparse."""
    return FUNCTIONS["mm"](input, mat2)  # type: ignore[no-any-return]


def _taking_sparse(name: str, compute: Callable[..., Tensor], *ranks: int) -> None:
    dense = FUNCTIONS[name]

    @functools.wraps(dense)
    def call(*args: Any, **keywords: Any) -> Any:
        if SparseTensor not in map(type, args):
            return dense(*args, **keywords)
        args += tuple(keywords.pop(key) for key in ("other", "mat2", "vec") if key in keywords)
        if ranks and tuple(x.ndim for x in args[-2:]) != ranks:
            raise ProgramError(f"{name} needs factors of {ranks[0]} and {ranks[1]} dimensions")
        return compute(*args, **keywords)

    FUNCTIONS[name] = call
    setattr(Tensor, name, call)


def _added_product(input: Tensor, x: Any, y: Any, *, beta: Any = 1, alpha: Any = 1) -> Any:
    return alpha * (x @ y) + (beta * input if beta else 0)


_taking_sparse("matmul", operator.matmul)
_taking_sparse("mm", operator.matmul, 2, 2)
_taking_sparse("mv", operator.matmul, 2, 1)
_taking_sparse("addmm", _added_product, 2, 2)
_taking_sparse("addmv", _added_product, 2, 1)
