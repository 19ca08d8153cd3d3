"""The spellings of older PyTorch code: `FloatTensor`, `x.type(...)` and `x.new(...)`."""

from typing import Any

from ..ir.errors import ArgumentError
from ..ir.types import DType
from ..tensors import Tensor
from .convert import CASTS, to
from .creation import legacy_tensor
from .registry import FUNCTIONS, method


class _TensorType(type):
    """Calling one makes a tensor of its dtype, and every such tensor is an instance."""

    dtype: DType

    def __call__(cls, *data_or_size: Any, device: Any = None) -> Tensor:
        return to(legacy_tensor(*data_or_size, dtype=cls.dtype), device)

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, Tensor) and instance.dtype is cls.dtype


def _class_name(cast: str) -> str:
    return f"{cast.title().replace('Bf', 'BF')}Tensor"


_TYPES = {
    dtype: _TensorType(_class_name(cast), (), {"dtype": dtype, "__module__": "compiled_grad"})
    for cast, dtype in CASTS.items()
}
_BY_NAME = {cls.__name__: cls for cls in _TYPES.values()}
FUNCTIONS.update(_BY_NAME)


@method()
def type(self: Tensor, dtype: Any = None, non_blocking: bool = False) -> Any:
    """With an argument a cast, and without one the name of the tensor's class."""
    if dtype is None:
        return f"compiled_grad.{_TYPES[self.dtype].__name__}"
    if isinstance(dtype, str):
        library, _, name = dtype.rpartition(".")
        dtype = _BY_NAME.get(name, dtype) if library in ("compiled_grad", "torch") else dtype
    if not isinstance(dtype, DType | _TensorType):
        raise ArgumentError(f"{dtype!r} is neither a dtype nor a tensor type such as FloatTensor")
    return to(self, dtype if isinstance(dtype, DType) else dtype.dtype)


@method()
def new(self: Tensor, *data_or_size: Any, device: Any = None) -> Tensor:
    return to(legacy_tensor(*data_or_size, dtype=self.dtype), device or self.device)
