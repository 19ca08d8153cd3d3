"""The spellings of older PyTorch code: `FloatTensor`, `x.type(...)`, `x.new(...)` and `x.add_(-lr, grad)`."""

import builtins
import functools
from typing import Any, overload

from ..core.tensor import Tensor
from ..ir.errors import ArgumentError
from ..ir.types import DType
from . import arithmetic  # noqa: F401 - it registers the methods that are wrapped below
from .convert import CASTS, to
from .creation import legacy_tensor, set_default_dtype
from .registry import FUNCTIONS, function, method


class _TensorType(builtins.type):
    """A type such as `FloatTensor`. Calling it makes a tensor, and each of its dtype is an instance."""

    dtype: DType

    def __call__(cls, *data_or_size: Any, device: Any = None) -> Tensor:
        return to(legacy_tensor(*data_or_size, dtype=cls.dtype), device)

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, Tensor) and instance.dtype is cls.dtype


def _tensor_type(cast: str, dtype: DType) -> _TensorType:
    name = f"{cast.title().replace('Bf', 'BF')}Tensor"
    doc = f"Makes a tensor of {dtype.name} from data or from sizes. Every such tensor is an instance."
    return _TensorType(name, (), {"dtype": dtype, "__module__": "compiled_grad", "__doc__": doc})


_TYPES = {dtype: _tensor_type(cast, dtype) for cast, dtype in CASTS.items() if not dtype.is_complex}
_BY_NAME = {cls.__name__: cls for cls in _TYPES.values()}
FUNCTIONS.update(_BY_NAME)


@function()
def set_default_tensor_type(t: Any) -> None:
    """Sets the default dtype to that of `FloatTensor` or one of its kin."""
    set_default_dtype(_dtype_of(t))


def _dtype_of(given: Any) -> DType:
    if isinstance(given, str):
        library, _, name = given.rpartition(".")
        given = _BY_NAME.get(name, given) if library in ("compiled_grad", "torch") else given
    if not isinstance(given, DType | _TensorType):
        raise ArgumentError(f"{given!r} is neither a dtype nor a tensor type such as FloatTensor")
    return given if isinstance(given, DType) else given.dtype


@overload
def type(self: Tensor, dtype: None = None, non_blocking: bool = False) -> str: ...
@overload
def type(self: Tensor, dtype: DType | str | builtins.type, non_blocking: bool = False) -> Tensor: ...
@method()
def type(self: Tensor, dtype: Any = None, non_blocking: bool = False) -> Any:
    """With an argument a cast, and without one the name of the tensor's class."""
    if dtype is None:
        return f"compiled_grad.{'Complex' * self.dtype.is_complex}{_TYPES[self.dtype.part].__name__}"
    return to(self, _dtype_of(dtype))


@method()
def new(self: Tensor, *data_or_size: Any, device: Any = None) -> Tensor:
    """A tensor of this one's dtype and device, from data or from sizes."""
    return to(legacy_tensor(*data_or_size, dtype=self.dtype), device or self.device)


def _taking_its_factor_first(name: str, operands: int, keyword: str) -> None:
    modern = getattr(Tensor, name)

    @functools.wraps(modern)
    def call(self: Tensor, *args: Any, **keywords: Any) -> Any:
        if len(args) > operands:
            return modern(self, *args[1:], **{keyword: args[0]}, **keywords)
        return modern(self, *args, **keywords)

    setattr(Tensor, name, call)


for _suffix in ("", "_"):
    _taking_its_factor_first(f"add{_suffix}", 1, "alpha")
    _taking_its_factor_first(f"sub{_suffix}", 1, "alpha")
    _taking_its_factor_first(f"addcmul{_suffix}", 2, "value")
    _taking_its_factor_first(f"addcdiv{_suffix}", 2, "value")
