"""One rank's copy of a model, kept equal to the others."""

from typing import Any

import numpy as np

from ..autograd.engine import Finisher
from ..core.tensor import Tensor, any_state, peek_grad
from ..ir.errors import ProgramError
from .collectives import ReduceOp, broadcast_each, reduce_each
from .group import meet, mpi


class Replica(Finisher):
    """A hook on each parameter, so a backward that reaches any of them ends by averaging all."""

    def __init__(self, module: Any, broadcast_buffers: bool) -> None:
        super().__init__()
        named = [*module.named_parameters(), *module.named_buffers()]
        world = meet(
            "wraps a model", *(_describe(*x) for x in named), problem="the ranks have different models"
        )
        broadcast_each(world, [tensor for _, tensor in named], 0)
        self.is_paused = False
        self._module, self._broadcast_buffers = module, broadcast_buffers
        self._parameters = [x for x in module.parameters() if x.dtype.part.is_floating_point]
        for state in map(any_state, self._parameters):
            leaf = state.ensure_leaf()
            leaf.hooks = leaf.hooks or []
            leaf.hooks.append(self)
            state.changed()

    def require_hooked(self, name: str, parameter: Tensor) -> None:
        leaf = parameter._state.leaf  # its own, and not that of its proxy in a trace
        if parameter.requires_grad and leaf and self not in (leaf.hooks or ()):
            raise ProgramError(
                f"`{name}` was replaced, converted or copied, and its gradient would not be averaged",
                help="change the model first, and then wrap it in DistributedDataParallel",
            )

    def finish(self) -> None:
        if self.is_paused:
            return
        world = meet(f"averages the gradients of {len(self._parameters)} parameters")
        reduce_each(world, self._gradients(world), ReduceOp.AVG)
        if self._broadcast_buffers and (buffers := list(self._module.buffers())):
            types = (f"has a buffer of {any_state(buffer).tensor_type}" for buffer in buffers)
            broadcast_each(meet(*types, problem="the ranks have different buffers"), buffers, 0)

    def _gradients(self, world: Any) -> list[Tensor]:
        """Those that any rank has. Only peeked at, so that compiled calls go on reusing their memory."""
        states = list(map(any_state, self._parameters))
        reached = np.array([peek_grad(state) is not None for state in states], np.uint8)
        world.Allreduce(mpi().IN_PLACE, reached, mpi().MAX)
        for parameter, state, anywhere in zip(self._parameters, states, reached):
            if anywhere and state.grad is None:
                parameter.grad = parameter.new_zeros(parameter.shape)
        return [state.grad for state in states if state.grad is not None]


def _describe(name: str, tensor: Tensor) -> str:
    return f"has `{name}` of {any_state(tensor).tensor_type}" + ", which requires grad" * tensor.requires_grad
