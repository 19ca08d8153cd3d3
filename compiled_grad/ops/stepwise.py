"""What the steps of a factorization need, for tensors that may be complex."""

from collections.abc import Callable, Sequence

from ..core.tensor import Tensor, any_state, paired, read, wrap
from ..ir.eager.value import Value
from ..ir.sizes import Size
from .factorizations import columns_of, rows_of
from .gathering import pick
from .iteration import for_each
from .pairs import joined
from .products import exact_product


def in_steps(
    times: Size, body: Callable[..., Sequence[Tensor]], *carried: Tensor, given: Sequence[Tensor] = ()
) -> list[Tensor]:
    """`for_each` on tensors."""
    are_complex = [x.is_complex() for x in (*carried, *given)]

    def values(tensors: Sequence[Tensor]) -> list[Value]:
        return [any_state(x).read() for x in tensors]

    def tensors(values: Sequence[Value]) -> list[Tensor]:
        return [paired(wrap(x), is_pairs) for x, is_pairs in zip(values, are_complex)]

    def step(k: Size, *operands: Value) -> list[Value]:
        return values(body(k, *tensors(operands)))

    return tensors(for_each(times, step, *values(carried), given=values(given)))


def moved(x: Tensor, move: Callable[[Value], Value]) -> Tensor:
    return joined(moved(x.real, move), moved(x.imag, move)) if x.is_complex() else wrap(move(read(x)))


def exact_matmul(x: Tensor, y: Tensor) -> Tensor:
    """`exact_product`."""
    if not x.is_complex():
        return wrap(exact_product(read(x), read(y)))
    (a, b), (c, d), times = (x.real, x.imag), (y.real, y.imag), exact_matmul
    return joined(times(a, c) - times(b, d), times(a, d) + times(b, c))


def row_at(x: Tensor, k: Size) -> Tensor:
    return moved(x, lambda part: rows_of(part, k))


def column_at(x: Tensor, k: Size) -> Tensor:
    return moved(x, lambda part: columns_of(part, k))


def picked(x: Tensor, index: Value, dim: int) -> Tensor:
    return moved(x, lambda part: pick(part, index, x.ndim + dim))
