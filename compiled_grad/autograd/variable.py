"""`Variable`, which older PyTorch code wraps its tensors in."""

from typing import TYPE_CHECKING

from ..core.options import refuse
from ..core.tensor import Tensor, any_state, tensor_of


class _EveryTensor(type):
    """The metaclass by which every tensor is a `Variable`."""

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, Tensor)

    def __call__(cls, data: Tensor, requires_grad: bool = False, volatile: bool = False) -> Tensor:
        refuse(volatile=volatile)
        detached = any_state(data).detached("a Variable starts a new history")
        return tensor_of(detached).requires_grad_(requires_grad)


class Variable(metaclass=_EveryTensor):
    """Gives a tensor with the same memory and a new history."""

    if TYPE_CHECKING:  # mypy does not look at the metaclass

        def __new__(cls, data: Tensor, requires_grad: bool = False, volatile: bool = False) -> Tensor: ...  # type: ignore[misc]
