"""The wrapper that tensors needed before they had histories of their own."""

from ..options import refuse
from ..tensors import Tensor, state_of, tensor_of


class _EveryTensor(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, Tensor)

    def __call__(cls, data: Tensor, requires_grad: bool = False, volatile: bool = False) -> Tensor:
        refuse(volatile=volatile)
        return tensor_of(state_of(data).detached("a Variable starts a new history")).requires_grad_(
            requires_grad
        )


class Variable(metaclass=_EveryTensor):
    """Gives a tensor with the same memory and a new history."""
