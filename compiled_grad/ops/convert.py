"""Copies, and changes of dtype and of device."""

from typing import Any

from ..core.devices import check_device
from ..core.tensor import Tensor, any_state, not_a_tensor, state_of, wrap
from ..core.weak import is_weak, ordinary
from ..ir import types
from ..ir.placement import HOST
from ..ir.primitives import memory
from ..ir.types import DType
from . import formats, promotion
from .anomalies import watched
from .gate import gated
from .masked import Masked
from .registry import function, method, op
from .yielding import digits, weakened, yielding


@gated
def converted(
    input: Tensor, dtype: DType, format: formats.memory_format | None, device: str | None = None
) -> Tensor:
    if isinstance(input, Masked):
        return input.like(converted(input.whole, dtype, format, device))
    value, order = promotion.value_of(input, dtype), formats.order_for(format, state_of(input).layout)
    return wrap(memory.copy(value) if dtype is input.dtype else value, order, device)


@op()
@yielding
def clone(input: Tensor, *, memory_format: formats.memory_format | None = None) -> Tensor:
    """A copy in memory of its own. Gradients flow back through it."""
    return converted(input, input.dtype, memory_format)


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
    """Convert or move, if need be.

    Takes a dtype, a device, both, or a tensor to match, and after those `non_blocking` and `copy`.
    """
    flags = [item for item in targets if isinstance(item, bool)]
    place, dtype = check_device(device), promotion.as_dtype(dtype)
    for item in targets:
        if isinstance(item, Tensor):
            dtype, place = item.dtype, device_name(item)
        elif hasattr(item, "__dlpack__"):
            raise not_a_tensor(item)
        elif isinstance(item, type) or hasattr(item, "is_floating_point"):  # a dtype, of either library
            dtype = promotion.as_dtype(item)
        elif not isinstance(item, bool):
            place = check_device(item) or place
    keeps_format = memory_format in (None, formats.PRESERVE)
    placed = keeps_format or memory_format is formats.format_of(any_state(self).elements)
    stays = place is None or place == device_name(self)
    unchanged = placed and stays and dtype in (None, self.dtype) and not (copy or any(flags[1:]))
    if unchanged:
        return ordinary(self) if dtype else self
    if dtype is None and is_weak(self):
        return weakened(converted(exact := digits(self), exact.dtype, memory_format, place))
    return converted(self, dtype or self.dtype, memory_format, place)


def device_name(input: Tensor) -> str:
    return any_state(input.whole if isinstance(input, Masked) else input).device


@method()
def type_as(self: Tensor, other: Tensor) -> Tensor:
    """The tensor in the dtype, and on the device, of another."""
    return to(self, other)


@method()
def cpu(self: Tensor, memory_format: formats.memory_format | None = None) -> Tensor:
    """The tensor on the CPU: itself, if it is there."""
    return to(self, HOST, memory_format=memory_format)


@method()
def cuda(self: Tensor, device: Any = None, non_blocking: bool = False) -> Tensor:
    """The tensor on the GPU: itself, if it is there."""
    return to(self, "cuda" if device is None else device)


@function()
def result_type(tensor1: Any, tensor2: Any) -> DType:
    """The dtype that arithmetic on these tensors or numbers would give."""
    return promotion.result_type(tensor1, tensor2)


function()(promotion.promote_types)
function()(promotion.can_cast)


DTYPE_ALIASES = {
    "bool": types.bool_,
    "short": types.int16,
    "int": types.int32,
    "long": types.int64,
    "half": types.float16,
    "bfloat16": types.bfloat16,
    "float": types.float32,
    "double": types.float64,
    "cfloat": types.complex64,
    "cdouble": types.complex128,
}

CASTS = DTYPE_ALIASES | {"byte": types.uint8, "char": types.int8}


def _cast_to(name: str, dtype: types.DType) -> None:
    def cast(self: Tensor, **options: Any) -> Tensor:
        return to(self, dtype, **options)

    cast.__name__, cast.__doc__ = name, f"The tensor as {dtype.name}: itself, if it is that already."
    setattr(Tensor, name, watched(cast, name))


for _name, _dtype in CASTS.items():
    _cast_to(_name, _dtype)


@method()
def pin_memory(self: Tensor) -> Tensor:
    """The tensor itself: no memory is pinned."""
    return self
