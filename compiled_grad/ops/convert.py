"""Copies, and changes of dtype."""

from functools import partialmethod
from typing import Any

from ..devices import CPU, check_device
from ..ir import types
from ..ir.primitives import memory
from ..ir.types import DType
from ..tensors import Tensor, read, state_of, wrap
from .masked import Masked
from .registry import function, method, op


def _copy(input: Tensor, dtype: DType) -> Tensor:
    if isinstance(input, Masked):
        return input.like(_copy(input.whole, dtype))
    value = read(input)
    return wrap(
        memory.copy(value) if dtype is value.dtype else value.cast(dtype), state_of(input).layout.order
    )


@op()
def clone(input: Tensor) -> Tensor:
    return _copy(input, input.dtype)


@method()
def to(
    self: Tensor,
    *where: Any,
    dtype: DType | None = None,
    device: Any = None,
    copy: bool = False,
    non_blocking: bool = False,
) -> Tensor:
    """Takes a dtype, a device, both, or a tensor to match."""
    for item in (*where, device):
        if isinstance(item, DType | Tensor):
            dtype = item if isinstance(item, DType) else item.dtype
        elif not isinstance(item, bool):
            check_device(item)
    return _copy(self, dtype or self.dtype) if copy or dtype not in (None, self.dtype) else self


@method()
def type_as(self: Tensor, other: Tensor) -> Tensor:
    return to(self, other.dtype)


@method()
def cpu(self: Tensor) -> Tensor:
    return self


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

for _name, _dtype in (DTYPE_ALIASES | {"byte": types.uint8, "char": types.int8}).items():
    setattr(Tensor, _name, partialmethod(to, _dtype))
Tensor.device = CPU  # type: ignore[attr-defined]
