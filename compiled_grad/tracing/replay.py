"""The short way to finish a call whose only outcome is new tensors, each with memory of its own.

The steps of training and inference are such calls, once their binding has set the gradients that it
recycles. The tensors of each call are then those of the first, over other buffers.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from .. import tree
from ..ir.history import Step
from ..ir.layout import Layout
from ..ir.storage import Storage
from ..ir.trail import Trail
from ..passes.autodiff.variable import Variable
from ..state import State
from ..tensors import Tensor, tensor_of
from .program import Program


class _Model(NamedTuple):
    """A tensor as the first call made it, without its memory."""

    position: int  # among the leaves of the result
    output: int
    device: str
    head: Step | None
    trail: Trail
    layout: Layout
    step: Step | None
    route: Trail
    grad: Any
    cls: type[Tensor]


class Replay:
    def __init__(self, program: Program, made: Mapping[int, Tensor]) -> None:
        """`made` has the tensors of a call that has just finished, by their numbers in the recipe."""
        self._structure, self._leaves = (
            program.result.structure,
            [which for _, which in program.result.leaves],
        )
        self._models = []
        for position, (kind, number) in enumerate(program.result.leaves):
            if kind == "tensor":
                state, spec = made[number]._state, program.exports.tensors[number]
                output, variable = ~program.exports.variables[spec.variable].memory, state.variable
                history = variable.head, variable.trail, state.layout, state.step, state.route, state.grad
                self._models.append(_Model(position, output, state.device, *history, spec.cls))

    def __call__(self, outputs: Mapping[int, Storage]) -> Any:
        leaves = self._leaves.copy()
        for position, output, device, head, trail, layout, step, route, grad, cls in self._models:
            storage = outputs[output]
            storage.owned, storage.device = True, device
            state = State(Variable(storage, head, trail), layout, step)
            state.route, state.grad = route, grad
            leaves[position] = tensor_of(state, cls)
        return leaves[0] if self._structure is None else tree.unflatten(self._structure, leaves)
