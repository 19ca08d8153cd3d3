"""Ops whose result shares memory with their operand. Each is a function from layout to layout."""

from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any, cast

from ..core.dimensions import refuse
from ..core.state import Relayout
from ..core.tensor import Tensor, any_state, current_trace, read, state_of, tensor_of, wrap
from ..core.visibility import assume_not, copied
from ..ir.context import context
from ..ir.errors import ProgramError, RangeError, UnsupportedError
from ..ir.graph import PRIMITIVES
from ..ir.layout import Layout
from ..ir.layout import contiguous as row_major
from ..ir.sizes import Symbolic, at_most, product
from ..ir.types import DType
from .arguments import axes_of, axis_of, extent, integer, integers, shape_of
from .formats import CHANNELS_LAST_RANKS, CONTIGUOUS, order_for
from .masked import Masked
from .moving import window
from .registry import method, op


def viewed(input: Tensor, relayout: Relayout) -> Tensor:
    state = any_state(input)
    return tensor_of(state.view(state.of_elements(relayout)))


def view_op(
    *aliases: str, function: bool = True, inplace: bool = False
) -> Callable[[Callable[..., Layout]], Callable[..., Tensor]]:
    """Register a view. In place, the tensor itself becomes the view."""

    def register(relayout: Callable[..., Layout]) -> Callable[..., Tensor]:
        @wraps(relayout)
        def view(input: Tensor, *args: Any, **keywords: Any) -> Tensor:
            return viewed(input, lambda layout: relayout(layout, *args, **keywords))

        def become(self: Tensor, *args: Any, **keywords: Any) -> Tensor:
            state = any_state(self)
            state.relayout(state.of_elements(lambda layout: relayout(layout, *args, **keywords)))
            return self

        become.__doc__ = f"Like `{relayout.__name__}`, but this tensor itself becomes the view."
        for name in (relayout.__name__, *aliases) if inplace else ():
            setattr(Tensor, f"{name}_", become)
        return op(*aliases, function=function, yields=True)(view)

    return register


def resolved_shape(shape: tuple[Any, ...], old: Layout) -> tuple[Any, ...]:
    """The shape with its -1 filled in."""
    known = product(size for size in shape if size != -1)
    can_fill = shape.count(-1) == 1 and known != 0
    filled = tuple(cast(Any, old.size) // known if can_fill and size == -1 else size for size in shape)
    if product(filled) != old.size or any(size < 0 for size in filled):
        raise ProgramError(
            f"shape {shape} is invalid for a tensor of shape {old.shape}, with {old.size} elements"
        )
    return tuple(map(extent, filled))


@view_op(function=False)
def view(x: Layout, *sizes: Any, size: Any = None, dtype: DType | None = None) -> Layout:
    """Like `reshape`, but it raises where that would copy."""
    if dtype or (sizes and isinstance(sizes[0], DType)):
        raise UnsupportedError(
            "memory cannot be viewed as another dtype", help="to(dtype) converts the values"
        )
    shape = resolved_shape(integers(sizes or [size]), x)
    if result := x.reshape(shape):
        return result
    raise ProgramError(
        f"a tensor of shape {x.shape} and strides {x.strides} has no view of shape {shape}",
        help="use reshape(), which copies when it must",
    )


@op(yields=True)
def reshape(input: Tensor, *size: Any, shape: Any = None) -> Tensor:
    """The elements in another shape, in which one size may be -1: a view if the strides allow."""
    layout = state_of(input).layout
    shape = resolved_shape(integers(size or [shape]), layout)
    if layout.reshape(shape):
        return view(input, shape)
    return copied(input, wrap(read(input).reshape(shape)), Layout.reshape)


@method(yields=True)
def view_as(self: Tensor, other: Tensor) -> Tensor:
    """`view` in the shape of another tensor."""
    return view(self, other.shape)


@method(yields=True)
def reshape_as(self: Tensor, other: Tensor) -> Tensor:
    """`reshape` to the shape of another tensor."""
    return reshape(self, other.shape)


@op(yields=True)
def flatten(input: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    """Merge the dimensions from `start_dim` to `end_dim`: a view if the strides allow."""
    first, last, shape = axis_of(start_dim, input.ndim), axis_of(end_dim, input.ndim), input.shape
    if first > last:
        raise ProgramError(f"flatten's start_dim {start_dim} comes after its end_dim {end_dim}")
    if first == last and shape:
        return input
    return reshape(input, (*shape[:first], product(shape[first : last + 1]), *shape[last + 1 :]))


@op(yields=True)
def ravel(input: Tensor) -> Tensor:
    """The elements as a contiguous vector: a view if they lie that way."""
    return view(contiguous(input), (input.numel(),))


@view_op()
def unflatten(x: Layout, dim: int, sizes: Sequence[int]) -> Layout:
    """A view with one dimension split into several."""
    axis = axis_of(dim, len(x.shape))
    inner = row_major(resolved_shape(integers([sizes]), x.permute([axis])))
    return x.splice(axis, 1, inner.shape, tuple(stride * x.strides[axis] for stride in inner.strides))


@view_op(inplace=True)
def squeeze(x: Layout, *dims: Any, dim: Any = None) -> Layout:
    """A view without the dimensions of size 1: all, or those among `dim`."""
    rank = len(x.shape)
    axes = range(rank) if dim is None and not dims else axes_of(integers(dims or [dim]), rank)
    for axis in axes:
        if isinstance(size := x.shape[axis], Symbolic) and not at_most(2, size):
            refuse(f"whether {size} is 1, to squeeze it")
    return x.permute(a for a, size in enumerate(x.shape) if a not in axes or size != 1)


@view_op(inplace=True)
def unsqueeze(x: Layout, dim: int) -> Layout:
    """A view with a new dimension of size 1."""
    axis = axis_of(dim, len(x.shape) + 1)
    return x.splice(axis, 0, (1,), (x.shape[axis] * x.strides[axis] if axis < len(x.shape) else 1,))


@view_op()
def permute(x: Layout, *order: Any, dims: Any = None) -> Layout:
    """A view with the dimensions in the given order."""
    dims = integers(order if dims is None else [dims])
    if len(dims) != len(x.shape):
        raise ProgramError(f"permute was given {len(dims)} dimensions for a tensor of shape {x.shape}")
    return x.permute(axes_of(dims, len(x.shape)))


@view_op("swapaxes", "swapdims", inplace=True)
def transpose(x: Layout, dim0: int, dim1: int) -> Layout:
    """A view with two dimensions swapped."""
    first, second = axis_of(dim0, len(x.shape)), axis_of(dim1, len(x.shape))
    return x.permute({first: second, second: first}.get(a, a) for a in range(len(x.shape)))


@view_op(inplace=True)
def t(x: Layout) -> Layout:
    """A matrix's transpose, as a view."""
    if len(x.shape) > 2:
        raise ProgramError(f"t() needs at most 2 dimensions, and got shape {x.shape}", help="use transpose()")
    return x.permute(reversed(range(len(x.shape))))


@op(yields=True)
def adjoint(input: Tensor) -> Tensor:
    """The last two dimensions swapped, and conjugated: of a real tensor, a view."""
    return _transposed(input).conj()


def _transposed(self: Tensor) -> Tensor:
    """A view with the last two dimensions swapped."""
    return transpose(self, -2, -1)


def _hermitian(self: Tensor) -> Tensor:
    """A matrix's conjugate transpose: of a real one, a view."""
    return t(self).conj()


def _reversed(self: Tensor) -> Tensor:
    """A view with the dimensions in reverse order."""
    return permute(self, tuple(reversed(range(self.ndim))))


for _name, _view in {"T": _reversed, "H": _hermitian, "mT": _transposed, "mH": adjoint}.items():
    setattr(Tensor, _name, property(_view))


@view_op("moveaxis")
def movedim(x: Layout, source: Any, destination: Any) -> Layout:
    """A view with dimensions moved to new positions, and the others in order."""
    rank = len(x.shape)
    sources, destinations = axes_of(source, rank), axes_of(destination, rank)
    if len(sources) != len(destinations):
        raise ProgramError(
            f"movedim needs as many destinations as sources, and got {source} and {destination}"
        )
    moved, rest = dict(zip(destinations, sources)), (a for a in range(rank) if a not in sources)
    return x.permute(moved[a] if a in moved else next(rest) for a in range(rank))


@view_op(function=False)
def expand(x: Layout, *sizes: Any, size: Any = None) -> Layout:
    """A view that repeats dimensions of size 1, or adds leading ones. -1 keeps a size."""
    shape = integers(sizes if size is None else [size])
    old = (-1,) * (len(shape) - len(x.shape)) + x.shape
    return x.expand(shape_of([[before if new == -1 else new for new, before in zip(shape, old)]]))


@op(yields=True)
def broadcast_to(input: Tensor, size: Any) -> Tensor:
    """A view that repeats the tensor to fill a shape."""
    return expand(input, size=size)


@method(yields=True)
def expand_as(self: Tensor, other: Tensor) -> Tensor:
    """`expand` to the shape of another tensor."""
    return expand(self, other.shape)


def existing_axis(x: Layout, dim: int, name: str) -> int:
    if not x.shape:
        raise RangeError(f"{name} cannot be applied to a 0-d tensor")
    return axis_of(dim, len(x.shape))


@op(yields=True)
def narrow(input: Tensor, dim: int, start: Any, length: int) -> Tensor:
    """A view of `length` slices along `dim`, from `start`."""
    state = state_of(input)
    axis = existing_axis(state.layout, dim, "narrow")
    if _is_traced_integer(start):
        return window(state, axis, start.reshape(()).long(), integer(length))
    return tensor_of(state.view(lambda x: _narrowed(x, dim, axis, start, length)))


def _is_traced_integer(x: Any) -> bool:
    return isinstance(x, Tensor) and bool(context.graph) and x.numel() == 1 and x.dtype.numpy.kind in "iu"


def _narrowed(x: Layout, dim: int, axis: int, start: Any, length: Any) -> Layout:
    size, start, length = x.shape[axis], integer(start), integer(length)
    if not -size <= start <= size:
        raise RangeError(f"start {start} is out of range for dimension {dim} of shape {x.shape}")
    start = start + size if start < 0 else start
    if not 0 <= length <= size - start:
        raise ProgramError(f"start {start} and length {length} do not fit dimension {dim} of shape {x.shape}")
    return x.slice(axis, start, extent(length))


def position(index: int, size: Any, dim: int) -> Any:
    if not -size <= index < size:
        raise RangeError(f"index {index} is out of bounds for dimension {dim} with size {size}")
    return index + size if index < 0 else index


@op(yields=True)
def select(input: Tensor, dim: int, index: Any) -> Tensor:
    """A view of one slice along `dim`, without that dimension."""
    state = state_of(input)
    axis = existing_axis(state.layout, dim, "select")
    if _is_traced_integer(index):
        return input[(*[slice(None)] * axis, index.reshape(()).long())]
    return tensor_of(state.view(lambda x: x.select(axis, position(integer(index), x.shape[axis], axis))))


@view_op()
def diagonal(x: Layout, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Layout:
    """A view of the diagonals of two dimensions, which become one last dimension."""
    row, column = axes_of((dim1, dim2), len(x.shape))
    down, across = max(-offset, 0), max(offset, 0)
    rows, columns = extent(x.shape[row] - down), extent(x.shape[column] - across)
    length = min(rows, columns)
    rest = x.permute(a for a in range(len(x.shape)) if a not in (row, column))
    start = down * x.strides[row] + across * x.strides[column] if length else 0
    return rest.splice(len(rest.shape), 0, (length,), (x.strides[row] + x.strides[column],)).shift(start)


@view_op(function=False)
def unfold(x: Layout, dimension: int, size: int, step: int) -> Layout:
    """A view of the windows of `size` along a dimension, `step` apart, in a new last dimension."""
    axis = axis_of(dimension, len(x.shape))
    length, stride = cast(Any, (x.shape[axis], x.strides[axis])) if x.shape else (1, 1)
    if not 0 <= size <= length or step < 1:
        raise ProgramError(f"windows of size {size} and step {step} do not fit dimension {axis} of {x.shape}")
    if x.shape:
        x = x.slice(axis, 0, (length - size) // step + 1, step)
    return x.splice(len(x.shape), 0, (size,), (stride,))


def _whole_storage(input: Tensor, name: str) -> Any:
    state = state_of(input)
    if context.trace and current_trace().is_excerpt(state.variable.storage):
        raise ProgramError(
            f"{name} needs the whole storage, and the traced function was given only a slice of it",
            help="pass the base, and take the slice inside",
        )
    return state


@op(yields=True)
def as_strided(input: Tensor, size: Any, stride: Any, storage_offset: int | None = None) -> Tensor:
    """A view of the storage with any sizes, strides and offset."""
    state = _whole_storage(input, "as_strided")
    offset = state.layout.offset if storage_offset is None else integer(storage_offset)
    layout = Layout(shape_of([size]), shape_of([stride]), offset)
    PRIMITIVES["view"].infer(state.variable.storage.type, layout=layout)
    return tensor_of(state.alias(layout))


@method()
def as_strided_(self: Tensor, size: Any, stride: Any, storage_offset: int | None = None) -> Tensor:
    """Make this tensor look at its storage with other sizes, strides and offset."""
    state_of(self).move(state_of(as_strided(self, size, stride, storage_offset)).layout)
    return self


@op(yields=True)
def detach(input: Tensor) -> Tensor:
    """The same memory, with a new and empty history."""
    if isinstance(input, Masked):
        return input.like(detach(input.whole))
    return tensor_of(any_state(input).detached())


@op()
def detach_(input: Tensor) -> Tensor:
    """Drop this tensor's history, and make it a leaf."""
    state = any_state(input)
    state.restart(state.detached().variable, state.layout, None)
    return input


@method(yields=True)
def contiguous(self: Tensor, memory_format: Any = CONTIGUOUS) -> Tensor:
    """The tensor itself if it lies in this order in memory, and otherwise a copy that does."""
    layout = state_of(self).layout
    if _lies_as(memory_format, layout):
        return self
    result = wrap(read(self), order_for(memory_format, layout))
    return copied(self, result, lambda layout, shape: _lies_as(memory_format, layout))


@method(yields=True)
def is_contiguous(self: Tensor, memory_format: Any = CONTIGUOUS) -> bool:
    """Whether the elements lie in order in memory, without gaps."""
    layout = state_of(self).layout
    if not (answer := _lies_as(memory_format, layout)):
        assume_not(partial(_lies_as, memory_format), layout)
    return answer


def _lies_as(memory_format: Any, layout: Layout) -> bool:
    if memory_format not in CHANNELS_LAST_RANKS:
        return layout.is_contiguous
    fits = len(layout.shape) == CHANNELS_LAST_RANKS[memory_format]
    return fits and layout.permute(order_for(memory_format, layout)).is_contiguous


@method(yields=True)
def storage_offset(self: Tensor) -> int:
    """Where the first element lies in the storage, counted in elements."""
    return _whole_storage(self, "storage_offset").layout.offset  # type: ignore[no-any-return]
