"""Views, copies and writes of complex tensors."""

import warnings
from typing import Any

from ...core.tensor import Tensor, any_state, paired, wrap
from ...ir.context import here
from ...ir.errors import ProgramError, UnsupportedError
from ...ir.primitives.memory import copy
from ...ir.types import DType, bool_, broadcast_shapes
from .. import views
from ..arguments import integers
from ..convert import converted
from ..creation import as_tensor
from ..formats import CHANNELS_LAST_RANKS, CONTIGUOUS, memory_format, order_for
from ..gate import on_complex
from ..masked import Masked, through_masks
from ..pairs import joined, stored_value, view_as_complex, view_as_real
from .rules import as_they_are, named, parts, partwise, rule

as_they_are("""
    size stride dim numel nelement data_ptr element_size get_device is_complex is_floating_point is_tensor
    numpy tolist item from_numpy to type type_as cpu cuda pin_memory clone detach detach_ positive
    view view_as reshape_as flatten ravel unflatten squeeze unsqueeze permute transpose t adjoint movedim
    expand expand_as broadcast_to broadcast_tensors diagonal unfold
    split split_with_sizes chunk unbind tensor_split hsplit vsplit dsplit atleast_1d atleast_2d atleast_3d
    hstack vstack dstack column_stack block_diag meshgrid cartesian_prod combinations
    flipud fliplr rot90 tile diag_embed diagflat masked_select argwhere
    fill zero_ index_put_ index_put index_add index_copy index_fill put scatter scatter_add
    select_scatter slice_scatter diagonal_scatter
""")
partwise("cat stack", "tensors")
partwise("flip roll repeat_interleave diag tril triu gather index_select take take_along_dim", "input")
partwise("repeat", "self")
partwise("fill_ masked_fill_ index_fill_", "self", "value")
partwise("fill_diagonal_", "self", "fill_value")
partwise("masked_scatter_ index_copy_ put_", "self", "source")
partwise("scatter_add_", "self", "src")


@on_complex(converted)
def _converted(
    input: Tensor, dtype: DType, format: memory_format | None, device: str | None = None
) -> Tensor:
    if isinstance(input, Masked):
        return input.like(converted(input.whole, dtype, format, device))
    if not dtype.is_complex:
        return converted(_as_reals(input, dtype), dtype, format, device)
    pairs, order = stored_value(input, dtype), order_for(format, any_state(input).elements)
    return paired(wrap(copy(pairs) if dtype is input.dtype else pairs, (*order, input.ndim), device))


def _as_reals(input: Tensor, dtype: DType) -> Tensor:
    if dtype is bool_:
        return input != 0
    warnings.warn_explicit(
        "casting complex numbers to real discards the imaginary part", UserWarning, *here()
    )
    return input.real


@rule("reshape")
def _reshape(input: Tensor, *size: Any, shape: Any = None) -> Tensor:
    shape = views.resolved_shape(integers(size or [shape]), any_state(input).elements)
    return view_as_complex(views.reshape(view_as_real(input), (*shape, 2)))


@rule("narrow")
def _narrow(input: Tensor, dim: int, start: Any, length: int) -> Tensor:
    axis = views.existing_axis(any_state(input).elements, dim, "narrow")
    return view_as_complex(views.narrow(view_as_real(input), axis, start, length))


@rule("select")
def _select(input: Tensor, dim: int, index: Any) -> Tensor:
    axis = views.existing_axis(any_state(input).elements, dim, "select")
    return view_as_complex(views.select(view_as_real(input), axis, index))


@rule("as_strided")
def _as_strided(input: Tensor, size: Any, stride: Any, storage_offset: int | None = None) -> Tensor:
    strides, offset = [2 * x for x in integers([stride])], storage_offset and 2 * storage_offset
    return view_as_complex(views.as_strided(view_as_real(input), (*size, 2), (*strides, 1), offset))


@rule("as_strided_")
def _as_strided_(self: Tensor, *args: Any, **keywords: Any) -> Tensor:
    any_state(self).move(any_state(_as_strided(self, *args, **keywords)).layout)
    return self


@rule("storage_offset")
def _storage_offset(self: Tensor) -> int:
    return view_as_real(self).storage_offset() // 2


@rule("is_contiguous")
def _is_contiguous(self: Tensor, memory_format: Any = CONTIGUOUS) -> bool:
    if memory_format is CONTIGUOUS:
        return view_as_real(self).is_contiguous()
    if self.ndim != CHANNELS_LAST_RANKS.get(memory_format):
        return False
    return _is_contiguous(self.permute(order_for(memory_format, any_state(self).elements)))


@rule("contiguous")
def _contiguous(self: Tensor, memory_format: Any = CONTIGUOUS) -> Tensor:
    if memory_format is not CONTIGUOUS:
        return self if _is_contiguous(self, memory_format) else self.clone(memory_format=memory_format)
    pairs = view_as_real(self)
    return self if (result := pairs.contiguous()) is pairs else paired(result)


@rule("nonzero")
def _nonzero(input: Tensor, *, as_tuple: bool = False) -> Any:
    return (input != 0).nonzero(as_tuple=as_tuple)


rule("nonzero_static")(lambda input, **options: named("nonzero_static")(input != 0, **options))


@rule("where")
def _where(condition: Tensor, input: Any = None, other: Any = None) -> Any:
    if input is None and other is None:
        return _nonzero(condition, as_tuple=True)
    if Masked in map(type, (condition, input, other)):
        return through_masks(_where, condition, input, other)
    if condition.dtype is not bool_:
        raise ProgramError(f"where needs a boolean condition, and got {condition.dtype.name}")
    return joined(*(named("where")(condition, x, y) for x, y in zip(parts(input), parts(other))))


def _writing_to_a_copy(name: str) -> None:
    @rule(name)
    def write(input: Tensor, mask: Tensor, *args: Any, **keywords: Any) -> Any:
        copy = input.expand(broadcast_shapes(input.shape, mask.shape)).clone(memory_format=CONTIGUOUS)
        return named(f"{name}_")(copy, mask, *args, **keywords)


_writing_to_a_copy("masked_fill")
_writing_to_a_copy("masked_scatter")


@rule("copy_")
def _copy_(self: Tensor, src: Any, non_blocking: bool = False) -> Tensor:
    source = as_tensor(src, self.dtype)
    if broadcast_shapes(source.shape, self.shape) != self.shape:
        raise ProgramError(f"shape {tuple(source.shape)} does not broadcast to {tuple(self.shape)}")
    any_state(self).write(stored_value(source, self.dtype).expand(any_state(self).layout.shape))
    return self


@rule("index_add_")
def _index_add_(self: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Any = 1) -> Tensor:
    source = source if type(alpha) is int and alpha == 1 else source * alpha
    self.imag.index_add_(dim, index, source.imag)
    self.real.index_add_(dim, index, source.real)
    return self


@rule("scatter_")
def _scatter_(
    self: Tensor, dim: int, index: Tensor, src: Any = None, *, value: Any = None, reduce: str | None = None
) -> Tensor:
    if reduce == "multiply":
        raise UnsupportedError("scatter cannot multiply complex numbers")
    for target, part in zip((self.real, self.imag), parts(value if src is None else src)):
        target.scatter_(dim, index, part, reduce=reduce)
    return self
