"""The tensors that a module lists."""

from ..core.tensor import Tensor, state_of
from ..ops.creation import zeros


class Parameter(Tensor):
    """A leaf that a module lists among its `parameters()`. It shares the memory of `data`."""

    __slots__ = ()

    def __init__(self, data: Tensor | None = None, requires_grad: bool = True) -> None:
        self._state = state_of(zeros(0) if data is None else data).detached(
            "a Parameter starts a new history"
        )
        self.requires_grad = requires_grad

    def __repr__(self) -> str:
        return f"Parameter containing:\n{super().__repr__()}"


class Buffer(Tensor):
    """A tensor that a module lists among its `buffers()`. It shares the memory of `data`."""

    __slots__ = ()

    def __init__(self, data: Tensor | None = None, *, persistent: bool = True) -> None:
        self._state = state_of(zeros(0) if data is None else data).detached("a Buffer starts a new history")
        self.persistent = persistent


def clear_gradient(parameter: Tensor, set_to_none: bool) -> None:
    parameter.grad = None if set_to_none or parameter.grad is None else parameter.grad.detach().zero_()
