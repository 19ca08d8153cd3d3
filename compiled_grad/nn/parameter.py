"""The tensors that a module lists."""

from collections.abc import Sequence
from typing import Any, NoReturn, Self, TypeGuard

from ..core.tensor import Tensor, any_state
from ..ir.errors import Error, ProgramError
from ..ir.types import DType
from ..ops.creation import zeros

_UNINITIALIZED = "this tensor belongs to a lazy layer, and has no shape before that layer's first call"


class Parameter(Tensor):
    """A leaf that a module lists among its `parameters()`. It shares the memory of `data`."""

    __slots__ = ()

    def __new__(cls, data: Any = None, requires_grad: Any = True, *args: Any, **keywords: Any) -> Self:
        self = super().__new__(cls)
        try:
            self._hold(data, requires_grad)
        except Error:  # the arguments of a subclass's own `__init__` may mean anything
            if cls.__new__ is not Parameter.__new__:
                raise
        return self

    def __init__(self, *args: Any, **keywords: Any) -> None:
        """A subclass that leaves `__new__` alone may pass its data here."""
        if (args or keywords) and type(self).__new__ is Parameter.__new__:
            self._hold(*args, **keywords)

    def _hold(self, data: Tensor | None = None, requires_grad: bool = True) -> None:
        self._state = any_state(zeros(0) if data is None else data).detached(
            "a Parameter starts a new history"
        )
        self.requires_grad = requires_grad

    def __repr__(self) -> str:
        return f"Parameter containing:\n{super().__repr__()}"


class Buffer(Tensor):
    """A tensor that a module lists among its `buffers()`. It shares the memory of `data`."""

    __slots__ = ()

    def __init__(self, data: Tensor | None = None, *, persistent: bool = True) -> None:
        self._state = any_state(zeros(0) if data is None else data).detached("a Buffer starts a new history")
        self.persistent = persistent


class UninitializedTensorMixin(Tensor):
    """A tensor with only a dtype and a device. Any other use raises until `materialize`."""

    __slots__ = ()
    __deepcopy__: Any = None  # so that `copy` goes by `__reduce_ex__`
    cls_to_become: type[Tensor]

    def __new__(cls, *args: Any, **keywords: Any) -> Self:
        return object.__new__(cls)

    def __init__(self, requires_grad: bool = True, device: Any = None, dtype: DType | None = None) -> None:
        self._state = zeros(0, device=device, dtype=dtype, requires_grad=requires_grad)._state
        self._state.variable.storage.damage = _UNINITIALIZED

    def materialize(self, shape: Sequence[int], device: Any = None, dtype: DType | None = None) -> None:
        """Become an ordinary tensor of zeros. It stays the same object, so an optimizer still finds it."""
        self.data = zeros(shape, device=device or self.device, dtype=dtype or self.dtype)
        self.__class__ = self.cls_to_become  # type: ignore[assignment]

    def _refuse(self) -> NoReturn:
        """Raises: there is no shape yet."""
        raise ProgramError(_UNINITIALIZED, help="call the model once first")

    shape = property(_refuse)
    numel = nelement = _refuse

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return type(self), (self.requires_grad, self.device, self.dtype)

    def __repr__(self) -> str:
        return f"<{type(self).__name__}>"


class UninitializedParameter(UninitializedTensorMixin, Parameter):
    """A parameter whose shape is not known yet."""

    __slots__ = ()
    cls_to_become = Parameter


class UninitializedBuffer(UninitializedTensorMixin):
    """A buffer whose shape is not known yet."""

    __slots__ = ()
    cls_to_become = Tensor

    def __init__(self, requires_grad: bool = False, device: Any = None, dtype: DType | None = None) -> None:
        super().__init__(requires_grad, device, dtype)


def is_lazy(param: Any) -> TypeGuard[UninitializedTensorMixin]:
    """Whether it is a parameter or a buffer that has no shape yet."""
    return issubclass(type(param), UninitializedTensorMixin)


def replace_data(tensor: Tensor, data: Tensor) -> None:
    gradient = tensor.grad
    tensor.data = data
    if is_lazy(tensor):
        any_state(tensor).variable.storage.damage = _UNINITIALIZED
    elif gradient is not None:
        tensor.grad = gradient.to(data)


def clear_gradient(parameter: Tensor, set_to_none: bool) -> None:
    parameter.grad = None if set_to_none or parameter.grad is None else parameter.grad.detach().zero_()
