"""Matrix products and their kin. Each is one `contract` of two views."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..core.autocast import HALF, WIDEST_ON_GPU, Autocast, halved, to_half, to_widest, untouched
from ..core.quantized import quantized
from ..core.tensor import Tensor, read, wrap
from ..ir.eager.blocks import evaluated, runs_on_arrays
from ..ir.eager.composite import composite
from ..ir.eager.value import Value, with_derivative
from ..ir.errors import ProgramError
from ..ir.layout import Layout, contiguous
from ..ir.primitives.reductions import contract
from ..ir.sizes import is_always_one, product
from ..ir.types import Type, broadcast_shapes, int64
from ..runtime.precision import roundings
from .arguments import axes_of, integer
from .creation import as_tensor
from .pointwise import install_operator
from .promotion import result_type
from .registry import function, op

_DTYPE = vars(Tensor)["dtype"].fget  # which refuses what is no tensor


def same_dtype(name: str, *operands: Tensor | None) -> None:
    dtypes = [_DTYPE(x) for x in operands if x is not None]
    if len(set(dtypes)) > 1:
        given = " and ".join(dtype.name for dtype in dtypes)
        raise ProgramError(f"{name} needs operands of one dtype, and got {given}", help="use .to()")


def matrix_product(x: Value, y: Value) -> Value:
    """Of operands with two or more axes. Each keeps the order that its axes have in memory."""
    is_transposed = is_always_one(y.layout.strides[-2]) and not is_always_one(y.layout.strides[-1])
    if multiplies_arrays(x, y):
        return flipped_product(x, _flipped(y, is_transposed), (False, is_transposed))
    batch = broadcast_shapes(x.shape[:-2], y.shape[:-2])
    rank, (rows, depth), columns = len(batch), x.shape[-2:], y.shape[-1]
    x_batch, y_batch = ((1,) * (rank + 2 - len(z.shape)) + z.shape[:-2] for z in (x, y))
    if is_transposed:
        y = _flipped(y, True)
        x, y, axis = x.reshape((*x_batch, rows, 1, depth)), y.reshape((*y_batch, 1, columns, depth)), rank + 2
    else:
        x, y, axis = x.reshape((*x_batch, rows, depth, 1)), y.reshape((*y_batch, 1, depth, columns)), rank + 1
    return contract(x, y, axes=(axis,)).reshape((*batch, rows, columns))


def _flipped(x: Value, flip: bool) -> Value:
    return x.permute([*range(len(x.shape) - 2), len(x.shape) - 1, len(x.shape) - 2]) if flip else x


def multiplies_arrays(x: Value, y: Value) -> bool:
    fit = runs_on_arrays(x.storage) and runs_on_arrays(y.storage)
    return fit and x.dtype is y.dtype and x.shape[:-2] == y.shape[:-2]


def flipped_product(x: Value, y: Value, flips: tuple[bool, bool]) -> Value:
    """With each operand transposed or not. Uncompiled, the views around a `contract` would take most time."""
    if not multiplies_arrays(x, y):
        return matrix_product(*map(_flipped, (x, y), flips))
    left, right = x.data.mT if flips[0] else x.data, y.data.mT if flips[1] else y.data
    result = evaluated(Type((*left.shape[:-1], right.shape[-1]), x.dtype), np.matmul, left, right)
    return with_derivative("matmul", result, [x, y], _left_rule, _right_rule, flips=flips)


def _left_rule(g: Value, y: Value, flips: tuple[bool, bool]) -> Value:
    left, right = flips
    return flipped_product(y, g, (right, True)) if left else flipped_product(g, y, (False, not right))


def _right_rule(g: Value, x: Value, flips: tuple[bool, bool]) -> Value:
    left, right = flips
    return flipped_product(g, x, (True, left)) if right else flipped_product(x, g, (not left, False))


def exact_product(x: Value, y: Value) -> Value:
    """For linear algebra, which rounding would spoil. `with_precision` rounds no graph with such a call."""
    if not any(roundings()):
        return matrix_product(x, y)
    batch = broadcast_shapes(x.shape[:-2], y.shape[:-2])
    return composite("exact_product")(matrix_product)(*(z.expand(batch + z.shape[-2:]) for z in (x, y)))


@op(autocast=HALF, yields=True)
def matmul(input: Tensor, other: Tensor) -> Tensor:
    """The product `@` of matrices or vectors. Leading dimensions broadcast."""
    x, y = read(input), read(other)
    if x.dtype is not y.dtype:
        same_dtype("matmul", input, other)
    if not x.shape or not y.shape or x.shape[-1] != y.shape[-min(len(y.shape), 2)]:
        raise ProgramError(f"shapes {x.shape} and {y.shape} cannot be multiplied as matrices")
    columns = y.shape[-1:] if len(y.shape) > 1 else ()
    if matrix := quantized(y):
        result = matrix.applied_to(x.reshape((product(x.shape[:-1]), x.shape[-1])))
        return wrap(result.reshape(x.shape[:-1] + columns))
    y = y if columns else y.reshape((*y.shape, 1))
    if len(y.shape) == 2 and (rows := x.layout.reshape((product(x.shape[:-1]), x.shape[-1]))):
        return wrap(matrix_product(x.reshape(rows.shape), y).reshape(x.shape[:-1] + columns))
    result = matrix_product(x if len(x.shape) > 1 else x.reshape((1, *x.shape)), y)
    return wrap(result.reshape(result.shape[:-2] + x.shape[-2:-1] + columns))


def _operand(x: Any) -> Tensor:
    return x if isinstance(x, Tensor) else as_tensor(x)


install_operator("matmul", lambda x, y: matmul(_operand(x), _operand(y)))
del Tensor.__imatmul__  # type: ignore[attr-defined]  # as in PyTorch, `x @= y` binds a new tensor


def _of_ranks(name: str, input: Tensor, other: Tensor, *ranks: int) -> Tensor:
    if (input.ndim, other.ndim) != ranks or input.shape[:-2] != other.shape[:-2]:
        shapes = f"{tuple(input.shape)} and {tuple(other.shape)}"
        raise ProgramError(f"{name} needs {ranks[0]} and {ranks[1]} dimensions that fit, and got {shapes}")
    return matmul(input, other)


@op(yields=True)
def mm(input: Tensor, mat2: Tensor) -> Tensor:
    """The product of two matrices."""
    return _of_ranks("mm", input, mat2, 2, 2)


@op(yields=True)
def bmm(input: Tensor, mat2: Tensor) -> Tensor:
    """The products of two batches of matrices, which do not broadcast."""
    return _of_ranks("bmm", input, mat2, 3, 3)


@op(autocast=Autocast(cpu=untouched, gpu=to_half), yields=True)
def mv(input: Tensor, vec: Tensor) -> Tensor:
    """The product of a matrix and a vector."""
    return _of_ranks("mv", input, vec, 2, 1)


@op(autocast=Autocast(cpu=untouched, gpu=to_widest), yields=True)
def dot(input: Tensor, tensor: Tensor) -> Tensor:
    """The sum of the products of two vectors' elements."""
    return _of_ranks("dot", input, tensor, 1, 1)


@op(autocast=Autocast(cpu=untouched, gpu=to_widest), yields=True)
def vdot(input: Tensor, other: Tensor) -> Tensor:
    """`dot`, with the conjugates of the first vector."""
    return dot(input.conj(), other)


@op("ger", yields=True)
def outer(input: Tensor, vec2: Tensor) -> Tensor:
    """The matrix of each element of one vector times each of another."""
    if (input.ndim, vec2.ndim) != (1, 1):
        raise ProgramError(f"outer needs two vectors, and got {tuple(input.shape)} and {tuple(vec2.shape)}")
    return input[:, None] * vec2


_TERM = re.compile(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*")


def subscripts(equation: str, ranks: Sequence[int]) -> tuple[list[list[Any]], list[Any]]:
    """The labels of each operand's axes and of the result's. Those under an ellipsis are negative numbers."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) != len(ranks) or not all(map(_TERM.fullmatch, (*terms, right))):
        raise ProgramError(f"{equation!r} is not an einsum equation for {len(ranks)} operands")

    def labels(term: str, hidden: int) -> list[Any]:
        before, dots, after = term.partition("...")
        return [*before, *range(-hidden if dots else 0, 0), *after]

    hidden = [rank - len(term.replace("...", "")) if "..." in term else 0 for term, rank in zip(terms, ranks)]
    inputs = [labels(term, count) for term, count in zip(terms, hidden)]
    if not arrow:
        once = [letter for letter in left if letter.isalpha() and left.count(letter) == 1]
        right = "..." + "".join(sorted(once))
    output = labels(right, max(hidden))
    if (
        list(map(len, inputs)) != list(ranks)
        or len(set(output)) < len(output)
        or set(output).difference(*inputs)
    ):
        raise ProgramError(f"{equation!r} does not fit operands with {', '.join(map(str, ranks))} dimensions")
    return inputs, output


def _spread(x: Value, labels: list[Any], order: list[Any]) -> Value:
    """One axis for each label in `order`. A repeated label takes the diagonal."""
    own, shape, strides = contiguous(x.shape), [], []
    for label in order:
        axes = [a for a, other in enumerate(labels) if other == label]
        if len({x.shape[a] for a in axes}) > 1:
            raise ProgramError(f"einsum's {label!r} names axes of different sizes in shape {x.shape}")
        shape.append(x.shape[axes[0]] if axes else 1)
        strides.append(sum(own.strides[a] for a in axes))
    return x.view(Layout(tuple(shape), tuple(strides)))


def sum_of_products(operands: Sequence[Value], inputs: list[list[Any]], output: list[Any]) -> Tensor:
    """Operands are multiplied from left to right, and each label is summed as early as it can be."""
    order = list(dict.fromkeys([*output, *(label for labels in inputs for label in labels)]))
    summed = range(len(output), len(order))
    result, *others = values = [_spread(x, labels, order) for x, labels in zip(operands, inputs)]
    broadcast_shapes(*(x.shape for x in values))
    for i, x in enumerate(others, 2):
        done = [a for a in summed if not any(order[a] in later for later in inputs[i:])]
        result = contract(result, x, axes=tuple(done))
    return wrap(result.sum(summed).reshape(result.shape[: len(output)]))


@function(autocast=Autocast(gpu=to_half), yields=True)
def einsum(equation: str, *operands: Any) -> Tensor:
    """A sum of products in index notation, such as "bij,bjk->bik"."""
    if not isinstance(equation, str):
        raise ProgramError('einsum needs its equation first, as a string such as "ij,jk->ik"')
    tensors = list(operands[0] if len(operands) == 1 and not isinstance(operands[0], Tensor) else operands)
    inputs, output = subscripts(equation, [x.ndim for x in tensors])
    uses = Counter(label for labels in inputs for label in set(labels) if label not in output)
    tensors = halved(*tensors) if max(uses.values(), default=0) > 1 else tensors
    dtype = result_type(*tensors)
    if 1 in uses.values() and not dtype.is_floating_point:
        dtype = int64  # a label of one operand alone is a plain `sum`, which widens integers
    return sum_of_products([read(x).cast(dtype) for x in tensors], inputs, output)


@function(autocast=WIDEST_ON_GPU, yields=True)
def tensordot(a: Tensor, b: Tensor, dims: Any = 2) -> Tensor:
    """`dims` counts the last axes of `a` that meet the first of `b`, or lists those of each."""
    dims = dims.tolist() if isinstance(dims, Tensor) else dims
    if not isinstance(dims, Sequence):
        if not 0 <= integer(dims) <= min(a.ndim, b.ndim):
            raise ProgramError(
                f"shapes {tuple(a.shape)} and {tuple(b.shape)} cannot meet in {dims} dimensions"
            )
        dims = range(-dims, 0), range(dims)
    of_a, of_b = axes_of(dims[0], a.ndim), axes_of(dims[1], b.ndim)
    if len(of_a) != len(of_b):
        raise ProgramError(f"tensordot needs as many dimensions of each operand, and got {dims}")
    partners = dict(zip(of_b, of_a))
    inputs = [list(range(a.ndim)), [partners.get(axis, a.ndim + axis) for axis in range(b.ndim)]]
    output = [label for labels in inputs for label in labels if label not in of_a]
    if product([(*a.shape, *b.shape)[label] for label in output]) != 1:
        a, b = halved(a, b)
    same_dtype("tensordot", a, b)
    return sum_of_products([read(a), read(b)], inputs, output)


@op(yields=True)
def inner(input: Tensor, other: Tensor) -> Tensor:
    """The dot products along the last dimensions, for every pair of rows."""
    if not input.ndim or not other.ndim:
        return input * other
    if input.shape[-1] != other.shape[-1]:
        raise ProgramError(f"shapes {tuple(input.shape)} and {tuple(other.shape)} differ in their last size")
    return tensordot(input, other, ([-1], [-1]))
