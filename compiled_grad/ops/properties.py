"""What a tensor tells of its shape, its dtype and its place."""

from functools import partial
from typing import Any, cast, overload

from ..core.devices import DEVICES, device
from ..core.tensor import Size, Tensor, any_state
from ..ir.errors import RangeError
from ..ir.placement import HOST
from . import formats
from .arguments import axis_of
from .convert import device_name
from .exchange import array_of
from .registry import function, method, op
from .sparse import SparseTensor


def _one_or_all(values: Any, dim: int | None) -> Any:
    if dim is not None and not values:
        raise RangeError(f"dimension {dim} was given, but the tensor has no dimensions")
    return values if dim is None else values[axis_of(dim, len(values))]


@overload
def size(self: Tensor, dim: None = None) -> Size: ...
@overload
def size(self: Tensor, dim: int) -> int: ...
@method()
def size(self: Tensor, dim: int | None = None) -> Any:
    """The shape, or the size of one dimension."""
    return _one_or_all(self.shape, dim)


@overload
def stride(self: Tensor, dim: None = None) -> tuple[int, ...]: ...
@overload
def stride(self: Tensor, dim: int) -> int: ...
@method()
def stride(self: Tensor, dim: int | None = None) -> Any:
    """How many elements of the storage lie between neighbours, for each dimension or for one."""
    state = any_state(self)
    strides = state.elements.strides
    return _one_or_all(tuple((cast(int, x) + 1) // 2 for x in strides) if state.is_complex else strides, dim)


@method("ndimension")
def dim(self: Tensor) -> int:
    """The number of dimensions."""
    return self.ndim


@op()
def numel(input: Tensor) -> int:
    """The number of elements."""
    return any_state(input).elements.size  # type: ignore[return-value]


@method()
def nelement(self: Tensor) -> int:
    """The number of elements."""
    return numel(self)


@method()
def data_ptr(self: Tensor) -> int:
    """The address of the first element."""
    return int(array_of(self, "data_ptr()").ctypes.data)


@op()
def is_complex(input: Tensor) -> bool:
    """Whether the dtype is complex64 or complex128."""
    return input.dtype.is_complex


@method()
def get_device(self: Tensor) -> int:
    """The index of the tensor's device, or -1 for the CPU."""
    return -1 if device_name(self) == HOST else 0


@method()
def element_size(self: Tensor) -> int:
    """The bytes of one element."""
    return self.dtype.itemsize


@op()
def is_floating_point(input: Tensor) -> bool:
    """Whether the dtype is one of the four kinds of float."""
    return input.dtype.is_floating_point


@function()
def is_tensor(obj: Any) -> bool:
    """Whether this is one of this library's tensors, dense or sparse."""
    return isinstance(obj, Tensor | SparseTensor)


def _is_on(device: str, input: Tensor) -> bool:
    return device_name(input) == device


def _device(self: Tensor) -> device:
    """Where the tensor lives."""
    return DEVICES[device_name(self)]


def _nbytes(self: Tensor) -> int:
    """The bytes of its elements."""
    return self.numel() * self.dtype.itemsize


for _name, _attribute in {
    "device": property(_device),
    "layout": formats.layout.strided,
    **{f"is_{name}": property(partial(_is_on, name), doc=f"Whether it is on {name}.") for name in DEVICES},
    **dict.fromkeys(
        ["is_meta", "is_mps", "is_nested", "is_quantized", "is_sparse", "is_sparse_csr", "is_xla", "is_xpu"],
        False,
    ),
    "itemsize": property(element_size),
    "nbytes": property(_nbytes),
}.items():
    setattr(Tensor, _name, _attribute)
