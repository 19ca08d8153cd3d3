from ..ops.creation import zeros
from ..tensors import Tensor, state_of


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
