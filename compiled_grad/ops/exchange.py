"""Values out to Python and NumPy, and arrays in."""

import weakref
from typing import Any

import numpy as np

from .. import changes
from ..ir.context import context
from ..ir.errors import ArgumentTypeError, ProgramError
from ..ir.layout import Layout, contiguous
from ..ir.primitives.memory import constant
from ..ir.storage import Storage
from ..ir.trail import Kind, note
from ..ir.types import Array, DType, Type, dtype_of
from ..state import State, tracking
from ..tensors import Tensor, state_of, tensor_of, wrap
from .promotion import default
from .registry import function, method

# One storage for each piece of NumPy's memory, so that tensors which overlap there are known to.
_shared: weakref.WeakValueDictionary[tuple[int, int, DType], Storage] = weakref.WeakValueDictionary()


def array_of(
    tensor: Tensor, reader: str = "this line", instead: str = "return the tensor, and read it outside"
) -> Array:
    """The tensor's memory, to be read at once."""
    if context.graph is not None:
        raise ProgramError(
            f"{reader} needs a tensor's value, and while a compiled function is traced there is none",
            help=instead,
        )
    state = state_of(tensor)
    return state.variable.storage.view(state.layout)  # type: ignore[no-any-return]


def _key(array: Array, dtype: DType) -> tuple[int, int, DType]:
    return array.__array_interface__["data"][0], array.nbytes, dtype


@function()
def from_numpy(ndarray: Array) -> Tensor:
    """A tensor in the array's own memory, or in a copy if that is read-only or oddly aligned."""
    if not isinstance(ndarray, np.ndarray):
        raise ArgumentTypeError(f"from_numpy needs an array, and got {type(ndarray).__name__}")
    dtype, trail = dtype_of(ndarray.dtype.newbyteorder("=")), note(Kind.MADE, "made here, from an array")
    if context.graph is not None:
        value = constant(value=np.array(ndarray, dtype.numpy, order="C"))
        value.trail = trail
        return wrap(value)
    root = ndarray
    while isinstance(root.base, np.ndarray):
        root = root.base
    start = _key(ndarray, dtype)[0] - _key(root, dtype)[0]
    aligned = not any(step % dtype.itemsize for step in (start, root.nbytes, *ndarray.strides))
    if not (
        aligned and ndarray.size and ndarray.flags.writeable and ndarray.dtype.isnative and root.flags.forc
    ):
        root = ndarray = np.array(ndarray, dtype.numpy, order="C")
        start = 0
    if (storage := _shared.get(_key(root, dtype))) is None or not root.size:
        memory = np.asarray(root).ravel("K").view(dtype.numpy)
        storage = _shared[_key(root, dtype)] = Storage(memory, Type(memory.shape, dtype))
        storage.owned = storage.shared = True
    strides = tuple(stride // dtype.itemsize for stride in ndarray.strides)
    layout = contiguous(ndarray.shape) if ndarray.flags.c_contiguous else Layout(ndarray.shape, strides)
    return tensor_of(State.over(storage, layout.shift(start // dtype.itemsize), None, trail))


@method()
def numpy(self: Tensor, *, force: bool = False) -> Array:
    """An array in the tensor's own memory."""
    array_of(self, "numpy()")
    if self.requires_grad and tracking() and not force:
        raise ProgramError(
            "an array cannot carry a gradient, and this tensor requires one", help="detach() it first"
        )
    storage = state_of(self).variable.storage
    if not storage.shared:
        storage.evict(contiguous(storage.type.shape), None)
        storage.shared = True
        _shared[_key(storage.data, storage.type.dtype)] = storage
        if storage.buffer:
            changes.structure.renew()
    return array_of(self).view()


@method()
def __array__(self: Tensor, dtype: Any = None, copy: bool | None = None) -> Array:
    return np.array(
        array_of(self, "NumPy") if copy and not self.requires_grad else numpy(self), dtype, copy=copy
    )


@method()
def tolist(self: Tensor) -> Any:
    array = array_of(self, "tolist()")
    return (array.astype(np.float32) if self.dtype.is_half else array).tolist()


def _only(self: Tensor, *why: str) -> Any:
    array = array_of(self, *why)
    if array.size != 1:
        raise ProgramError(f"{why[0]} needs a tensor of one element, and this one has shape {array.shape}")
    return float(array.item()) if self.dtype.is_half else array.item()


@method()
def item(self: Tensor) -> Any:
    return _only(self, "item()", "keep computing with the tensor, or return it and call item() outside")


@method()
def __bool__(self: Tensor) -> bool:
    return bool(
        _only(self, "a condition", "choose with where(condition, a, b), or decide outside the function")
    )


@method()
def __float__(self: Tensor) -> float:
    return float(_only(self, "float()", "keep computing with the tensor: x.float() changes its dtype"))


@method()
def __int__(self: Tensor) -> int:
    return int(_only(self, "int()", "keep computing with the tensor: x.long() changes its dtype"))


@method()
def __index__(self: Tensor) -> int:
    if self.dtype.is_floating_point or self.numel() != 1:
        raise ArgumentTypeError(
            f"only a tensor of one integer can be used as an integer, not {state_of(self).type}"
        )
    return int(_only(self, "a size or a slice", "index with a tensor, as in x[start + arange(n)]"))


@method()
def __format__(self: Tensor, spec: str) -> str:
    return format(_only(self, "formatting", _PRINT), spec) if self.ndim == 0 else format(repr(self), spec)


_PRINT = "compiled_grad.print(...) prints on every call"


@method()
def __repr__(self: Tensor) -> str:
    array = array_of(self, "printing", _PRINT)
    array = array.astype(np.float32) if self.dtype.is_half else array
    parts = [np.array2string(array, precision=4, separator=", ", prefix="tensor(", floatmode="maxprec_equal")]
    if array.size == 0 and array.ndim != 1:
        parts.append(f"size={array.shape}")
    if self.dtype.name not in (default.dtype.name, "int64", "bool"):
        parts.append(f"dtype={self.dtype}")
    if self.requires_grad:
        parts.append("requires_grad=True" if self.grad_fn is None else f"grad_fn=<{self.grad_fn.name}>")
    return f"tensor({', '.join(parts)})"
