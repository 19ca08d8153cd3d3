"""Linear layers and embeddings."""

from ...autograd.modes import no_grad
from ...core.autocast import HALF, WIDEST_ON_GPU, autocasting
from ...core.options import refuse, require_one_of
from ...core.quantized import quantized
from ...core.tensor import Sparse, Tensor, any_state, read, wrap
from ...ir.eager.blocks import runs_on_arrays
from ...ir.eager.checks import checked, require_none
from ...ir.eager.value import Value, with_derivative
from ...ir.errors import ArgumentError, ProgramError
from ...ir.primitives.elementwise import eq, where
from ...ir.primitives.memory import gather, iota
from ...ir.sizes import product
from ...ir.types import int64
from ...ops.convert import clone
from ...ops.creation import arange
from ...ops.products import einsum, flipped_product, matmul, same_dtype
from ...ops.sorting import searchsorted
from ...ops.views import position
from ...ops.yielding import yielding


@autocasting(HALF)
@yielding
def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`input @ weight.T + bias`."""
    if isinstance(input, Sparse) or isinstance(weight, Sparse):
        return input @ weight.t() if bias is None else input @ weight.t() + bias
    same_dtype("linear", input, weight, bias)
    state = any_state(weight)
    shape, matrix = any_state(input).elements.shape, state.elements.shape
    if not shape or len(matrix) not in (1, 2) or shape[-1] != matrix[-1]:
        raise ProgramError(f"an input of shape {tuple(shape)} does not fit a weight of shape {tuple(matrix)}")
    is_plain = len(matrix) == 2 and runs_on_arrays(state.variable.storage) and not state.is_complex
    if is_plain and not quantized(w := state.read()):  # the same, without the tensors in between
        x = read(input).reshape((product(shape[:-1]), shape[-1]))
        y = flipped_product(x, w, (False, True)).reshape((*shape[:-1], matrix[0]))
        return wrap(y if bias is None else y + read(bias))
    result = matmul(input, weight.t())
    return result if bias is None else result + bias


@autocasting(WIDEST_ON_GPU)
def bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`input1 @ weight[k] @ input2 + bias[k]` for each output feature k."""
    same_dtype("bilinear", input1, input2, weight, bias)
    if input1.shape[:-1] != input2.shape[:-1] or input1.shape[-1:] + input2.shape[-1:] != weight.shape[1:]:
        raise ProgramError(
            f"inputs of shapes {tuple(input1.shape)} and {tuple(input2.shape)} "
            f"do not fit a weight of shape {tuple(weight.shape)}"
        )
    result = einsum("...i,oij,...j->...o", input1, weight, input2)
    return result if bias is None else result + bias


def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """The rows of `weight` at the given indices. The row `padding_idx` gets no gradient."""
    refuse(sparse=sparse)
    if weight.ndim != 2:
        raise ProgramError(f"an embedding's weight must be a matrix, and has shape {tuple(weight.shape)}")
    count = len(weight)
    index = checked(read(input), count, f"an embedding of {count} rows", wrap_negative=False)
    if max_norm is not None:
        _shorten_rows(weight, wrap(index), max_norm, norm_type)
    matrix = quantized(table := read(weight))
    rows = matrix.rows_at(index) if matrix and not matrix.is_transposed else gather(table, index)
    if scale_grad_by_freq:
        uses = weight.new_zeros(count).index_put_([wrap(index)], weight.new_ones(()), accumulate=True)
        each = _with_last_axis(gather(read(uses), index))
        rows = with_derivative("embedding", rows, [rows], lambda g, each: g / each, each=each)
    if padding_idx is not None:
        is_padding = eq(_with_last_axis(index), position(padding_idx, count, 0))
        rows = where(is_padding, rows.with_step(None), rows)
    return wrap(rows)


def embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    """The "sum", "mean" or "max" of each bag's embeddings. A bag is a row, or starts at an offset."""
    require_one_of("mode", mode, ("sum", "mean", "max"))
    index, (bags, count) = input.flatten(), _bags(input, offsets, include_last_offset)
    rows = embedding(index, weight, None, max_norm, norm_type, scale_grad_by_freq, sparse)
    if per_sample_weights is not None:
        if mode != "sum" or per_sample_weights.shape != input.shape:
            raise ArgumentError('per_sample_weights need the mode "sum", and the shape of the input')
        rows = rows * per_sample_weights.reshape(-1, 1)
    if padding_idx is not None:
        bags = bags.where(index != position(padding_idx, len(weight), 0), count)
    total = rows.new_zeros(count + 1, rows.shape[1])  # the last takes what is in no bag
    if mode == "max":  # only the first of equal elements gets the gradient
        spread, place = bags[:, None].expand_as(rows), arange(len(rows))[:, None]
        largest = total.scatter_reduce(0, spread, rows.detach(), "amax", include_self=False)
        places = place.where((rows == largest[bags]) | rows.isnan(), len(rows))
        first = total.long().scatter_reduce(0, spread, places, "amin", include_self=False)
        rows = rows.where(place == first[bags], 0)
    total = total.index_add(0, bags, rows)
    if mode == "mean":
        total = (
            total
            / bags.new_zeros(count + 1).index_add(0, bags, bags.new_ones(len(bags))).clamp_min(1)[:, None]
        )
    return clone(total[:count])


def _bags(input: Tensor, offsets: Tensor | None, include_last_offset: bool) -> tuple[Tensor, int]:
    """The number of each element's bag, and how many bags there are."""
    place = arange(input.numel())
    if input.ndim == 2 and offsets is None:
        return place // (input.shape[1] or 1), len(input)
    if input.ndim != 1 or offsets is None or offsets.ndim != 1:
        raise ArgumentError("embedding_bag needs a matrix, or a vector and a vector of offsets")
    is_wrong = (offsets[:1] != 0).any() | (offsets[1:] < offsets[:-1]).any() | (offsets > len(input)).any()
    require_none(read(is_wrong), "offsets must start at 0, never fall, and stay within the input")
    return searchsorted(offsets[1:].long(), place, right=True), len(offsets) - include_last_offset


def _shorten_rows(weight: Tensor, index: Tensor, max_norm: float, norm_type: float) -> None:
    with no_grad():
        rows = weight[index]
        norms = rows.norm(norm_type, -1, keepdim=True)
        weight[index] = rows.where(norms <= max_norm, rows * (max_norm / (norms + 1e-7)))


def _with_last_axis(x: Value) -> Value:
    return x.reshape((*x.shape, 1))


def one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """A new last dimension, with 1 at each index and 0 elsewhere.

    Without `num_classes` the result's shape depends on values, which a compiled function refuses.
    """
    count = int(tensor.max()) + 1 if num_classes == -1 else num_classes
    labels = checked(read(tensor), count, f"{count} classes", wrap_negative=False)
    return wrap(eq(_with_last_axis(labels), iota(size=count)).cast(int64))
