"""`scatter_maximum` on the CPU: one pass over the values, where its decomposition has to sort them."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from compiled_grad.ir.graph import Node
from compiled_grad.ir.sizes import Shape, Size

from ..target import CustomKernel
from .custom import Strided
from .math import maximum, minimum
from .vectors import Vectors


def _emit(
    scalars: Vectors, operands: Sequence[Strided], results: Sequence[Strided], attrs: Mapping[str, Any]
) -> tuple[int, int]:
    (base, values, index), (result,), axis, writer = operands, results, attrs["axis"], scalars.writer

    def for_each(shape: Shape, has_rows: bool, body: Callable[..., None], *point: Size) -> None:
        """The body gets whole vectors while a row has them, if it may, and then single elements."""
        size = shape[len(point)]
        if len(point) < len(shape) - 1:
            return writer.repeat(0, size, 1, partial(for_each, shape, has_rows, body, *point))
        vectors = Vectors(writer, writer.target.lanes(result.dtype), 0)
        whole = size - writer.index_op("remui", size, vectors.lanes) if has_rows else 0
        writer.repeat(0, whole, vectors.lanes, partial(body, vectors, *point))
        writer.repeat(whole, size, 1, partial(body, scalars, *point))

    def copy(vectors: Vectors, *point: Size) -> None:
        x = vectors.load(base.memory, base.address(*point), base.dtype, base.layout.strides[-1])
        vectors.store(result.memory, result.address(*point), x)

    def raise_to_value(vectors: Vectors, *point: Size) -> None:
        chosen = scalars.load(index.memory, index.address(*point), index.dtype)
        chosen = maximum(minimum(chosen, scalars.integer(result.layout.shape[axis] - 1)), 0)
        place = result.address(*point[:axis], writer.position(chosen), *point[axis + 1 :])
        x = vectors.load(values.memory, values.address(*point), values.dtype, values.layout.strides[-1])
        vectors.store(result.memory, place, maximum(x, vectors.load(result.memory, place, result.dtype)))

    for_each(base.layout.shape, True, copy)
    moves_rows = axis < len(values.layout.shape) - 1 and index.layout.strides[-1] == 0
    for_each(values.layout.shape, moves_rows, raise_to_value)
    return 1, 0


def _accepts(call: Node) -> bool:
    return len(call.args) == 3


SCATTER_MAXIMUM = CustomKernel("scatter_maximum", _accepts, _emit)
