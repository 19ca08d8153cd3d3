"""A quantized matrix as a tensor's storage. Its elements are computed only for an op that asks for them.

Products and embeddings do not: they find the codes behind any view of whole rows.
"""

from typing import Any, NamedTuple

from ..ir.context import Location, context, setting
from ..ir.eager.composite import composite
from ..ir.eager.storage import Storage
from ..ir.eager.value import Value, full, with_derivative
from ..ir.eager.variable import Variable
from ..ir.errors import ProgramError
from ..ir.layout import Layout, contiguous
from ..ir.primitives.memory import copy, gather, iota
from ..ir.primitives.reductions import contract
from ..ir.sizes import Size, is_always_one
from ..ir.types import DType, Type, float32, float64, int8
from ..passes.quantized import GROUP, HALF, is_packed
from .state import State
from .tensor import Tensor, state_of, tensor_of


def _working(dtype: DType) -> DType:
    return dtype if dtype is float64 else float32


def _weights(codes: Value, scales: Value, dtype: DType) -> Value:
    """The last axis becomes three: the groups, the halves of each, and the weights in those."""
    if is_packed(codes.shape, scales.shape):
        shifts = (4 - 4 * iota(size=2)).cast(int8).reshape((2, 1))
        codes = (codes.reshape((*scales.shape, 1, HALF)) << shifts) >> 4
    groups = codes.reshape((*scales.shape, 2, HALF)).cast(dtype)
    return groups * scales.reshape((*scales.shape, 1, 1)).cast(dtype)


@composite("quantized_product")
def _quantized_product(x: Value, codes: Value, scales: Value, *, transposed: bool) -> Value:
    (rows, groups), count = scales.shape, x.shape[0]
    weights = _weights(codes, scales, x.dtype).reshape((1, rows, groups, 2, HALF))
    x = x.reshape((count, 1, groups, 2, HALF) if transposed else (count, rows, 1, 1, 1))
    axes = (2, 3, 4) if transposed else (1,)
    # A plain sum takes its terms as they are computed, where a contraction would store the weights.
    is_plain = is_always_one(count) and context.graph
    total = (x * weights).sum(axes) if is_plain else contract(x, weights, axes=axes)
    return total.reshape((count, rows if transposed else groups * GROUP))


def _product_rule(g: Value, codes: Value, scales: Value, transposed: bool) -> Value:
    return _product(g, codes, scales, not transposed)


def _product(x: Value, codes: Value, scales: Value, transposed: bool) -> Value:
    result = _quantized_product(x.with_step(None), codes, scales, transposed=transposed)
    named = {"codes": codes, "scales": scales, "transposed": transposed}
    return with_derivative("quantized_product", result, [x], _product_rule, **named)


class Matrix(NamedTuple):
    """Quantized rows. `passes/quantized.py` describes the format."""

    codes: Value
    scales: Value
    columns: Size  # zeros fill the last group
    dtype: DType
    is_transposed: bool = False

    def values(self) -> Value:
        *rows, groups = self.scales.shape
        weights = _weights(self.codes, self.scales, _working(self.dtype)).reshape((*rows, groups * GROUP))
        return weights.slice(len(rows), 0, self.columns).cast(self.dtype)

    def rows_at(self, index: Value) -> Value:
        return self._replace(codes=gather(self.codes, index), scales=gather(self.scales, index)).values()

    def applied_to(self, x: Value) -> Value:
        """`x @ self`, for a matrix x."""
        x, width = x.cast(_working(self.dtype)), self.scales.shape[1] * GROUP
        if self.is_transposed and width != self.columns:
            padded = Variable.holding(full(0, x.dtype, (x.shape[0], width)))
            padded.write(padded.whole.slice(1, 0, self.columns), x)
            x = padded.finish()
        result = _product(x, self.codes, self.scales, self.is_transposed)
        return (result if self.is_transposed else result.slice(1, 0, self.columns)).cast(self.dtype)


def _unchangeable() -> ProgramError:
    return ProgramError(
        "a quantized weight cannot be changed or trained",
        help="change it before quantize(), or train an adapter beside it; clone() gives an ordinary tensor",
    )


class _Dequantized(Storage):
    """Has no `data` until that is read, and refuses every write."""

    __slots__ = ("matrix",)

    def __init__(self, matrix: Matrix) -> None:
        type = Type((matrix.codes.shape[0], matrix.columns), matrix.dtype)
        super().__init__(None, type, context.graph, matrix.codes.storage.device)
        self.matrix, self.owned = matrix, True
        del self.data

    def __getattr__(self, name: str) -> Any:
        if name != "data":
            raise AttributeError(name)
        with setting(graph=self.graph):
            self.data = copy(self.matrix.values()).data
        if self.graph is None:
            self.data.flags.writeable = False  # or a write through `numpy()` would be lost
        return self.data

    def require_writable(self) -> None:
        raise _unchangeable()

    def evict(self, region: Layout, writer: Location | None, touched: Any = None) -> None:
        if writer is not None:
            self.require_writable()
        super().evict(region, writer, touched)


class QuantizedWeight(Tensor):
    """What a quantized layer gives as its weight. It is made anew each time, so a change would be lost."""

    __slots__ = ()

    @classmethod
    def of(cls, matrix: Matrix, layout: Layout | None = None) -> Tensor:
        storage = _Dequantized(matrix)
        return tensor_of(State.over(storage, layout or contiguous(storage.type.shape)), cls)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data" or (name == "requires_grad" and value):
            raise _unchangeable()
        super().__setattr__(name, value)


def quantized(x: Value) -> Matrix | None:
    """If x is some rows of a quantized matrix, or their transpose."""
    if not isinstance(x.storage, _Dequantized) or x.step or len(x.shape) != 2:
        return None
    matrix = x.storage.matrix
    is_transposed = x.layout.strides[1] != 1
    (rows, columns), strides, offset = x.layout.permute((1, 0)) if is_transposed else x.layout
    if columns != matrix.columns or strides != (columns, 1) or not isinstance(offset, int):
        return None
    first, skew = divmod(offset, int(columns))
    if skew:
        return None
    codes, scales = (part.slice(0, first, rows) for part in (matrix.codes, matrix.scales))
    return matrix._replace(codes=codes, scales=scales, is_transposed=is_transposed)


def as_operand(tensor: Tensor, dtype: DType) -> Tensor:
    """`tensor.to(dtype)`, for an op's own use: a quantized matrix stays one."""
    state = state_of(tensor) if type(tensor) in (Tensor, QuantizedWeight) else None
    if state and isinstance(storage := state.variable.storage, _Dequantized) and not tensor.requires_grad:
        return QuantizedWeight.of(storage.matrix._replace(dtype=dtype), state.layout)
    return tensor.to(dtype)
