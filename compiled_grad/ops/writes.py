"""Ops that change a tensor's elements, each with the twin that changes a copy."""

from collections.abc import Callable, Sequence
from typing import Any

from ..ir.errors import ProgramError
from ..ir.layout import Layout
from ..ir.types import bool_, broadcast_shapes
from ..ir.value import Value
from ..state import Region
from ..tensors import Tensor, read, state_of
from .arguments import axis_of
from .creation import as_tensor
from .indexing import assign, at_least_1d, coordinates_along, leading, vector_index
from .promotion import value_of
from .registry import method, op


def _with_copying_twin(write: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def twin(input: Tensor, *args: Any, **keywords: Any) -> Tensor:
        return write(input.clone(), *args, **keywords)

    twin.__name__ = write.__name__.removesuffix("_")
    op()(twin)
    return method()(write)


def _scalar(value: Any, target: Tensor, name: str) -> Value:
    if isinstance(value, Tensor) and value.ndim:
        raise ProgramError(f"{name} needs a number or a 0-d tensor, and got shape {tuple(value.shape)}")
    return value_of(value, target.dtype)


@method()
def copy_(self: Tensor, src: Any, non_blocking: bool = False) -> Tensor:
    state_of(self).write(read(as_tensor(src)).cast(self.dtype).expand(self.shape))
    return self


@_with_copying_twin
def fill_(self: Tensor, value: Any) -> Tensor:
    state_of(self).write(_scalar(value, self, "fill_"))
    return self


@op()
def zero_(input: Tensor) -> Tensor:
    return fill_(input, 0)


@method()
def masked_fill_(self: Tensor, mask: Tensor, value: Any) -> Tensor:
    if mask.dtype is not bool_:
        raise ProgramError(f"masked_fill needs a boolean mask, and got {mask.dtype.name}")
    state = state_of(self)
    state.write(_scalar(value, self, "masked_fill"), Region(state.layout, (), read(mask).expand(self.shape)))
    return self


@op()
def masked_fill(input: Tensor, mask: Tensor, value: Any) -> Tensor:
    shape = broadcast_shapes(input.shape, mask.shape)
    return masked_fill_(input.expand(shape).clone() if shape != input.shape else input.clone(), mask, value)


@_with_copying_twin
def index_put_(self: Tensor, indices: Sequence[Tensor], values: Tensor, accumulate: bool = False) -> Tensor:
    assign(self, tuple(indices), values, accumulate)
    return self


def _layout(self: Tensor) -> Layout:
    layout = state_of(self).layout
    return layout if layout.shape else layout.splice(0, 0, (1,), (1,))


def _same_dtype(source: Tensor, self: Tensor) -> Value:
    if source.dtype is not self.dtype:
        raise ProgramError(
            f"the source is {source.dtype.name}, and must be {self.dtype.name} like its target"
        )
    return at_least_1d(read(source))


def _write_along(self: Tensor, dim: int, index: Tensor, source: Value, accumulate: bool = False) -> Tensor:
    layout, axis = _layout(self), axis_of(dim, self.ndim)
    order, positions = (
        leading(axis, len(layout.shape)),
        vector_index(index, layout.shape, axis, not source.shape),
    )
    expected = layout.shape[:axis] + positions.shape + layout.shape[axis + 1 :]
    if source.shape not in ((), expected):
        raise ProgramError(
            f"the source has shape {source.shape}, and the index and target ask for {expected}"
        )
    state_of(self).write(
        source.expand(expected).permute(order), Region(layout.permute(order), [positions]), accumulate
    )
    return self


@_with_copying_twin
def index_add_(self: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Any = 1) -> Tensor:
    return _write_along(self, dim, index, _same_dtype(source if alpha == 1 else source * alpha, self), True)


@_with_copying_twin
def index_copy_(self: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return _write_along(self, dim, index, _same_dtype(source, self))


@_with_copying_twin
def index_fill_(self: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    return _write_along(self, dim, index, _scalar(value, self, "index_fill"))


def _scatter(self: Tensor, dim: int, index: Tensor, src: Any, accumulate: bool) -> Tensor:
    if index.numel() == 0:
        return self
    indices = coordinates_along(index, self.shape, dim, "scatter")
    if isinstance(src, Tensor):
        value, shape = _same_dtype(src, self), index.shape or (1,)
        if len(value.shape) != len(shape) or any(need > have for need, have in zip(shape, value.shape)):
            raise ProgramError(
                f"scatter's index of shape {tuple(shape)} does not fit its source, {value.shape}"
            )
        for axis, size in enumerate(shape):
            value = value.slice(axis, 0, size)
    else:
        value = value_of(src, self.dtype)
    state_of(self).write(value, Region(_layout(self), indices), accumulate)
    return self


@_with_copying_twin
def scatter_(
    self: Tensor, dim: int, index: Tensor, src: Any = None, *, value: Any = None, reduce: str | None = None
) -> Tensor:
    if reduce not in (None, "add"):
        raise ProgramError(f'scatter can reduce only by "add", not by {reduce!r}')
    return _scatter(self, dim, index, value if src is None else src, reduce == "add")


@_with_copying_twin
def scatter_add_(self: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    return _scatter(self, dim, index, src, True)
