"""Copies, and changes of dtype."""

from functools import partialmethod
from typing import Any

from ..devices import CPU, check_device
from ..ir import types
from ..ir.errors import ArgumentTypeError
from ..ir.primitives import memory
from ..ir.types import DType
from ..tensors import Tensor, read, state_of, wrap
from . import formats, promotion
from .masked import Masked
from .registry import function, method, op


def _copy(input: Tensor, dtype: DType, format: formats.memory_format | None) -> Tensor:
    if isinstance(input, Masked):
        return input.like(_copy(input.whole, dtype, format))
    value, order = read(input), formats.order_for(format, state_of(input).layout)
    return wrap(memory.copy(value) if dtype is value.dtype else value.cast(dtype), order)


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
    for item in (*targets, device):
        if isinstance(item, DType | Tensor):
            dtype = item if isinstance(item, DType) else item.dtype
        elif not isinstance(item, bool):
            check_device(item)
    if not isinstance(dtype, DType | None):
        raise ArgumentTypeError(f"expected a dtype such as compiled_grad.float32, and got {dtype!r}")
    placed = memory_format in (None, formats.PRESERVE) or memory_format is formats.format_of(
        state_of(self).layout
    )
    unchanged = placed and dtype in (None, self.dtype) and not (copy or any(flags[1:]))
    return self if unchanged else _copy(self, dtype or self.dtype, memory_format)


@method()
def type_as(self: Tensor, other: Tensor) -> Tensor:
    return to(self, other.dtype)


@method()
def cpu(self: Tensor, memory_format: formats.memory_format | None = None) -> Tensor:
    return to(self, memory_format=memory_format)


@method()
def cuda(self: Tensor, device: Any = None, non_blocking: bool = False) -> Tensor:
    return to(self, "cuda")


@op("conj", "resolve_conj")
def real(input: Tensor) -> Tensor:
    """There are no complex numbers, so this is the tensor itself."""
    return input


@op()
def is_complex(input: Tensor) -> bool:
    return False


@method()
def get_device(self: Tensor) -> int:
    return -1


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
    "device": CPU,
    "layout": formats.layout.strided,
    "is_cpu": True,
    "is_cuda": False,
    "is_sparse": False,
    "real": property(real),
    "itemsize": property(element_size),
    "nbytes": property(lambda self: self.numel() * self.dtype.itemsize),
}.items():
    setattr(Tensor, _name, _attribute)
