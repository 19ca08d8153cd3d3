"""Values out to Python and NumPy, and arrays in."""

import ctypes
import math
import sys
import weakref
from types import FrameType
from typing import Any

import numpy as np

from ..core.branches import assertion_message, failing_answer, is_condition
from ..core.state import State, tracking
from ..core.tensor import Tensor, any_state, current_trace, paired, tensor_of, wrap
from ..core.trace import NoValue, Sources, ValueNeeded
from ..core.weak import Weak, ordinary, shadow_of
from ..ir.context import context, setting
from ..ir.eager import stamps
from ..ir.eager.checks import require_none
from ..ir.eager.storage import Storage
from ..ir.eager.trail import Kind, note
from ..ir.errors import ArgumentTypeError, ProgramError
from ..ir.layout import Layout, contiguous
from ..ir.placement import HOST
from ..ir.primitives.memory import constant
from ..ir.types import Array, DType, Type, bfloat16, bool_, complex_of, dtype_of, float64, int64, pairs_of
from . import capsules
from .promotion import value_of
from .registry import function, method
from .yielding import digits, weak

_READ_OUTSIDE = "return the tensor, and read it outside"
_CONVERSIONS = ("numpy()", "NumPy", "DLPack", "tolist()", "item()", "float()", "int()")
# One storage for each piece of NumPy's memory, so that tensors which overlap there are known to.
_shared: weakref.WeakValueDictionary[tuple[int, int, DType], Storage] = weakref.WeakValueDictionary()


def _no_value(reader: str, reason: str, instead: str) -> ProgramError:
    kind = ValueNeeded if reader in _CONVERSIONS else ProgramError
    return kind(f"{reader} needs a tensor's value, and {reason}", help=instead)


def array_of(tensor: Tensor, reader: str = "this line", instead: str = _READ_OUTSIDE) -> Array:
    """The tensor's memory, to be read at once."""
    if context.graph is not None:
        raise _no_value(reader, "while compile, vmap or checkpoint traces there is none", instead)
    state = any_state(tensor)
    array = np.asarray(state.variable.storage.view(state.layout))
    return complex_of(array) if state.is_complex else array


def values_of(
    tensor: Tensor, reader: str, instead: str = _READ_OUTSIDE, sources: Sources = Sources.CONSTANTS
) -> Array:
    """The elements, to be read at once. While tracing, they must follow from the sources."""
    if context.graph is None:
        return array_of(tensor)
    try:
        array = current_trace().evaluate(any_state(tensor).read(), sources)
        return complex_of(array) if tensor._state.is_complex else array
    except NoValue as reason:
        raise _no_value(reader, f"this one {reason}", instead) from None


def _key(array: Array, dtype: DType) -> tuple[int, int, DType]:
    try:
        address = ctypes.addressof(ctypes.c_char.from_buffer(array))  # type: ignore[arg-type]
    except (TypeError, ValueError):  # only a plain, writable block has a buffer; this way takes longer
        address = array.__array_interface__["data"][0]
    return address, array.nbytes, dtype


def _allocation(array: Array) -> Array:
    """The memory that the array is a view of, gaps included. Of another library's, the span in use."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    if array.flags.forc:
        return array
    low, high = np.lib.array_utils.byte_bounds(array)
    first = array[tuple(slice(-1, None) if stride < 0 else slice(1) for stride in array.strides)]
    return np.lib.stride_tricks.as_strided(first.reshape(1).view(np.uint8), (high - low,), (1,))


def is_traced_array(data: Any) -> bool:
    """Whether this stands for an array that was given to a compiled function."""
    return isinstance(data, np.ndarray) and hasattr(type(data), "__traced__")


@function()
def from_numpy(ndarray: Array) -> Tensor:
    """A tensor in the array's own memory, or in a copy if that is read-only or oddly aligned."""
    if is_traced_array(ndarray):
        return ndarray.__traced__()  # type: ignore[attr-defined,no-any-return]
    if not isinstance(ndarray, np.ndarray):
        raise ArgumentTypeError(f"from_numpy needs an array, and got {type(ndarray).__name__}")
    dtype, trail = dtype_of(ndarray.dtype.newbyteorder("=")), note(Kind.MADE, "made here, from an array")
    if dtype.is_complex:
        return paired(from_numpy(pairs_of(ndarray)))
    if context.trace and current_trace().outlasts(ndarray):
        with setting(graph=None, trace=None):  # a captured array is an input, so that a write reaches it
            return from_numpy(ndarray)
    if context.graph is not None:
        value = constant(value=np.array(ndarray, dtype.numpy, order="C"))
        value.trail = trail
        return wrap(value)
    root = _allocation(ndarray)
    start = 0 if root is ndarray else _key(ndarray, dtype)[0] - _key(root, dtype)[0]
    aligned = math.gcd(start, root.nbytes, *ndarray.strides) % dtype.itemsize == 0
    if not (aligned and ndarray.size and ndarray.flags.writeable and ndarray.dtype.isnative):
        root = ndarray = np.array(ndarray, dtype.numpy, order="C")
        start = 0
    if (storage := _shared.get(key := _key(root, dtype))) is None or not root.size:
        memory = np.asarray(root).ravel("K").view(dtype.numpy)
        storage = _shared[key] = Storage(memory, Type(memory.shape, dtype))
        storage.owned = storage.shared = True
    layout = contiguous(ndarray.shape)
    if not ndarray.flags.c_contiguous:
        layout = Layout(ndarray.shape, tuple(stride // dtype.itemsize for stride in ndarray.strides))
    return tensor_of(State.over(storage, layout.shift(start // dtype.itemsize), None, trail))


@method()
def numpy(self: Tensor, *, force: bool = False) -> Array:
    """An array in the tensor's own memory. Of a weak float, a float64 copy that cannot be written."""
    array, state = array_of(self, "numpy()"), any_state(self)
    storage = state.variable.storage
    if storage.device != HOST:
        if force:
            return numpy(self.cpu(), force=True)
        raise ArgumentTypeError(f"a tensor on {self.device} cannot be a NumPy array", help="call cpu() first")
    if state.history() and tracking() and not force:
        raise ProgramError(
            "an array cannot carry a gradient, and this tensor requires one", help="detach() it first"
        )
    if type(self) is Weak and shadow_of(self) is not None:
        array = array_of(digits(self)).copy()
        array.flags.writeable = False
        return array
    if not storage.shared:
        storage.evict(storage.whole, None)
        storage.shared = True
        _shared[_key(storage.data, storage.type.dtype)] = storage
        if storage.buffer and storage.watched:
            stamps.structure.renew()
    return array.view()


@method()
def __array__(self: Tensor, dtype: Any = None, copy: bool | None = None) -> Array:
    return np.array(
        values_of(digits(self), "NumPy") if copy and not self.requires_grad else numpy(self), dtype, copy=copy
    )


@method()
def tolist(self: Tensor) -> Any:
    """The elements as nested lists of Python numbers."""
    array = values_of(digits(self), "tolist()")
    return (array.astype(np.float32) if self.dtype.is_half else array).tolist()


def require_one_element(self: Tensor, reader: str) -> None:
    if self.numel() != 1:
        raise ProgramError(
            f"{reader} needs a tensor of one element, and this one has shape {tuple(self.shape)}"
        )


def _is_rounded(tensor: Tensor) -> bool:
    node = current_trace().contents.current(any_state(tensor).read().data)
    while node.op in ("view", "neg", "cast"):
        node = node.args[0]
    return node.op in ("floor", "trunc", "round")


def only_element(self: Tensor, reader: str, instead: str, sources: Sources = Sources.CONSTANTS) -> Any:
    if context.graph or self._state.layout.shape:
        require_one_element(self, reader)
    if context.trace and _is_rounded(self):  # a count, as of a solver's steps, which seldom changes
        sources = Sources.INPUTS
    array = values_of(digits(self), reader, instead, sources)
    return float(array.item()) if array.dtype.kind == "V" else array.item()


@method()
def item(self: Tensor) -> Any:
    """The only element, as a Python number. A compiled function can read a constant's, and test any other."""
    if context.graph and self.dtype is bool_:
        return truth_of(self, sys._getframe())
    if context.graph and is_condition(sys._getframe(2)):  # past the wrapper that each op has
        # It stays a tensor, so that the guard is on the condition's answer and not on this number.
        require_one_element(self, "item()")
        return weak(
            value_of(self, float64 if self.dtype.is_floating_point else int64).with_step(None).reshape(())
        )
    return only_element(
        self, "item()", "keep computing with the tensor, or return it and call item() outside"
    )


@method()
def __bool__(self: Tensor) -> bool:
    return truth_of(self, sys._getframe(1))


def truth_of(self: Tensor, caller: FrameType) -> bool:
    instead = "choose with where(condition, a, b) or cond, or decide outside the function"
    if context.graph is None:
        return bool(only_element(self, "a condition", instead))
    require_one_element(self, "a condition")
    truth = value_of(self, bool_)
    if (failing := failing_answer(caller)) is None:
        return bool(values_of(wrap(truth), "a condition", instead, Sources.INPUTS))
    require_none(truth if failing else ~truth, assertion_message(caller), "assertion")
    return not failing


@method()
def __float__(self: Tensor) -> float:
    return float(only_element(self, "float()", "keep computing with the tensor: x.float() changes its dtype"))


@method()
def __complex__(self: Tensor) -> complex:
    return complex(only_element(self, "complex()", "keep computing with the tensor"))


@method()
def __int__(self: Tensor) -> int:
    is_tested = context.graph and not self.dtype.is_floating_point and is_condition(sys._getframe(1))
    instead = "keep computing with the tensor: x.long() changes its dtype"
    return int(only_element(self, "int()", instead, Sources.INPUTS if is_tested else Sources.CONSTANTS))


@method()
def __index__(self: Tensor) -> int:
    if self.dtype.part.is_floating_point or self.numel() != 1:
        raise ArgumentTypeError(
            f"only a tensor of one integer can be used as an integer, not {any_state(self).tensor_type}"
        )
    return int(
        only_element(self, "a size or a slice", "index a tensor with it, or use x.narrow(dim, start, length)")
    )


@method()
def __dlpack__(self: Tensor, **options: Any) -> Any:
    array = numpy(ordinary(self))
    if min(array.strides, default=0) < 0:  # PyTorch, for one, cannot take a negative stride
        if options.get("copy") is False:
            raise BufferError("a tensor with a negative stride passes through DLPack only as a copy")
        array = array.copy()
    return capsules.capsule_of(array, **options)


@method()
def __dlpack_device__(self: Tensor) -> tuple[int, int]:
    return array_of(self, "DLPack").__dlpack_device__()


@function()
def from_dlpack(ext_tensor: Any) -> Tensor:
    """A tensor in the memory of any library's array, or in a copy if that is read-only."""
    if not hasattr(ext_tensor, "__dlpack__"):
        raise ArgumentTypeError(
            f"from_dlpack needs an array with __dlpack__, and got {type(ext_tensor).__name__}"
        )
    return from_numpy((foreign_array if is_foreign(ext_tensor) else capsules.array_from)(ext_tensor))


def is_foreign(data: Any) -> bool:
    """Whether this is a PyTorch tensor. Nobody holds one before PyTorch is imported."""
    return isinstance(data, getattr(sys.modules.get("torch"), "Tensor", ())) and not isinstance(data, Tensor)


def foreign_array(tensor: Any) -> Array:
    """A PyTorch tensor's values, in its own memory if that is the host's."""
    torch = sys.modules["torch"]
    if tensor.dtype is torch.bfloat16:
        return np.asarray(tensor.view(torch.int16).numpy(force=True)).view(bfloat16.numpy)
    return np.asarray(tensor.numpy(force=True))
