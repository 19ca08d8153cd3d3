"""Copies, and changes of dtype and of device."""

from functools import partial, partialmethod
from typing import Any

from ..devices import DEVICES, check_device
from ..ir import types
from ..ir.errors import ArgumentTypeError
from ..ir.placement import HOST
from ..ir.primitives import memory
from ..ir.types import DType
from ..tensors import Tensor, read, state_of, wrap
from . import formats, promotion
from .masked import Masked
from .registry import PYTHON_DTYPES, function, method, op


def _copy(
    input: Tensor, dtype: DType, format: formats.memory_format | None, device: str | None = None
) -> Tensor:
    if isinstance(input, Masked):
        return input.like(_copy(input.whole, dtype, format, device))
    value, order = read(input), formats.order_for(format, state_of(input).layout)
    return wrap(memory.copy(value) if dtype is value.dtype else value.cast(dtype), order, device)


@op()
def clone(input: Tensor, *, memory_format: formats.memory_format | None = None) -> Tensor:
    return _copy(input, input.dtype, memory_format)


@method()
def to(
    self: Tensor,
    *targets: Any,
    dtype: DType | None = None,
    device: Any = None,
    non_blocking: bool = False,
    copy: bool = False,
    memory_format: formats.memory_format | None = None,
) -> Tensor:
    """Takes a dtype, a device, both, or a tensor to match, and after those `non_blocking` and `copy`."""
    flags = [item for item in targets if isinstance(item, bool)]
    place = check_device(device)
    for item in targets:
        if isinstance(item, Tensor):
            dtype, place = item.dtype, device_name(item)
        elif isinstance(item, DType):
            dtype = item
        elif isinstance(item, type) and item in PYTHON_DTYPES:
            dtype = PYTHON_DTYPES[item]
        elif not isinstance(item, bool):
            place = check_device(item) or place
    if not isinstance(dtype, DType | None):
        raise ArgumentTypeError(f"expected a dtype such as compiled_grad.float32, and got {dtype!r}")
    placed = memory_format in (None, formats.PRESERVE) or memory_format is formats.format_of(
        state_of(self).layout
    )
    stays = place is None or place == device_name(self)
    unchanged = placed and stays and dtype in (None, self.dtype) and not (copy or any(flags[1:]))
    return self if unchanged else _copy(self, dtype or self.dtype, memory_format, place)


def device_name(input: Tensor) -> str:
    return state_of(input.whole if isinstance(input, Masked) else input).device


@method()
def type_as(self: Tensor, other: Tensor) -> Tensor:
    return to(self, other)


@method()
def cpu(self: Tensor, memory_format: formats.memory_format | None = None) -> Tensor:
    return to(self, HOST, memory_format=memory_format)


@method()
def cuda(self: Tensor, device: Any = None, non_blocking: bool = False) -> Tensor:
    return to(self, "cuda" if device is None else device)


@op("conj", "resolve_conj")
def real(input: Tensor) -> Tensor:
    """There are no complex numbers, so this is the tensor itself."""
    return input


@op()
def is_complex(input: Tensor) -> bool:
    return False


@method()
def get_device(self: Tensor) -> int:
    return -1 if device_name(self) == HOST else 0


@method()
def element_size(self: Tensor) -> int:
    return self.dtype.itemsize


@function()
def result_type(tensor1: Any, tensor2: Any) -> DType:
    return promotion.result_type(tensor1, tensor2)


function()(promotion.promote_types)
function()(promotion.can_cast)


@op()
def is_floating_point(input: Tensor) -> bool:
    return input.dtype.is_floating_point


@function()
def is_tensor(obj: Any) -> bool:
    return isinstance(obj, Tensor)


def _is_on(device: str, input: Tensor) -> bool:
    return device_name(input) == device


DTYPE_ALIASES = {
    "bool": types.bool_,
    "short": types.int16,
    "int": types.int32,
    "long": types.int64,
    "half": types.float16,
    "bfloat16": types.bfloat16,
    "float": types.float32,
    "double": types.float64,
}

CASTS = DTYPE_ALIASES | {"byte": types.uint8, "char": types.int8}

for _name, _dtype in CASTS.items():
    setattr(Tensor, _name, partialmethod(to, _dtype))
for _name, _attribute in {
    "device": property(lambda self: DEVICES[device_name(self)]),
    "layout": formats.layout.strided,
    **{f"is_{name}": property(partial(_is_on, name)) for name in DEVICES},
    "is_sparse": False,
    "real": property(real),
    "itemsize": property(element_size),
    "nbytes": property(lambda self: self.numel() * self.dtype.itemsize),
}.items():
    setattr(Tensor, _name, _attribute)
