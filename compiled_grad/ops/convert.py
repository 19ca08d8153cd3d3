"""Copies, and changes of dtype and of device."""

from functools import partial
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
    """A copy in memory of its own. Gradients flow back through it."""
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
    """Convert or move, if need be.

    Takes a dtype, a device, both, or a tensor to match, and after those `non_blocking` and `copy`.
    """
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


@op("conj", "resolve_conj")
def real(input: Tensor) -> Tensor:
    """There are no complex numbers, so this is the tensor itself."""
    return input


@op()
def is_complex(input: Tensor) -> bool:
    """Always False."""
    return False


@method()
def get_device(self: Tensor) -> int:
    """The index of the tensor's device, or -1 for the CPU."""
    return -1 if device_name(self) == HOST else 0


@method()
def element_size(self: Tensor) -> int:
    """The bytes of one element."""
    return self.dtype.itemsize


@function()
def result_type(tensor1: Any, tensor2: Any) -> DType:
    """The dtype that arithmetic on these tensors or numbers would give."""
    return promotion.result_type(tensor1, tensor2)


function()(promotion.promote_types)
function()(promotion.can_cast)


@op()
def is_floating_point(input: Tensor) -> bool:
    """Whether the dtype is one of the four kinds of float."""
    return input.dtype.is_floating_point


@function()
def is_tensor(obj: Any) -> bool:
    """Whether this is one of this library's tensors."""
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


def _cast_to(name: str, dtype: types.DType) -> None:
    def cast(self: Tensor, **options: Any) -> Tensor:
        return to(self, dtype, **options)

    cast.__name__, cast.__doc__ = name, f"The tensor as {dtype.name}: itself, if it is that already."
    setattr(Tensor, name, cast)


for _name, _dtype in CASTS.items():
    _cast_to(_name, _dtype)
for _name, _attribute in {
    "device": property(lambda self: DEVICES[device_name(self)], doc="Where the tensor lives."),
    "layout": formats.layout.strided,
    **{f"is_{name}": property(partial(_is_on, name), doc=f"Whether it is on {name}.") for name in DEVICES},
    "is_sparse": False,
    "real": property(real),
    "itemsize": property(element_size),
    "nbytes": property(lambda self: self.numel() * self.dtype.itemsize, doc="The bytes of its elements."),
}.items():
    setattr(Tensor, _name, _attribute)
