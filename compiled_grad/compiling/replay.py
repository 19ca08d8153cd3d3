"""The short way to finish a call whose only outcome is new tensors, each with memory of its own.

The steps of training and inference are such calls, once their binding has set the gradients that it recycles.
"""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from ..core import tree
from ..core.state import State
from ..core.tensor import tensor_of
from ..ir.eager.history import Step
from ..ir.eager.storage import Storage
from ..ir.layout import Layout
from .backward import CompiledStep
from .callbacks import CallCode
from .outcome import Outcome, given_leaf
from .program import Program

_USED = operator.attrgetter("layout", "step", "route", "is_complex", "cls")


class Replay:
    """The part of a recipe that such a call needs, worked out once."""

    def __init__(self, program: Program, last: Outcome) -> None:
        """`last` has just finished. All its history but the call's own step serves later calls too."""
        recipe, history, leaves = program.recipe, program.history, program.result.leaves
        self._program, self._leaves = program, [which for _, which in leaves]
        self._steps = {inner: outer for inner, outer in last.steps.items() if inner not in history.results}
        self._ends = history.joined_ends(self._steps)
        self._code = last.step and last.step.code
        self._tensors: list[tuple[Any, ...]] = []
        for position, (kind, number) in enumerate(leaves):
            if kind == "tensor":
                spec, grad = recipe.tensors[number], last.tensors[number]._state.grad
                memory, _, trail, _ = recipe.variables[spec.variable]
                self._tensors.append((position, ~memory, trail, grad, *_USED(spec)))

    def __call__(
        self, states: Sequence[State], outputs: Mapping[int, Storage], objects: Sequence[Any]
    ) -> Any:
        program, leaves = self._program, self._leaves.copy()
        made: dict[Step, Step] = {}
        for n, storage in outputs.items():
            storage.owned, storage.device = True, program.recipe.devices[n]
        if program.history.results:
            call = CompiledStep(
                program, self._steps, partial(self._locate, states, outputs), self._ends, made
            )
            if (callbacks := program.history.callbacks) and self._code:
                parts = [given_leaf(*leaf, states, objects) for leaf in callbacks.leaves]
                is_same = all(map(operator.is_, parts, self._code.leaves))
                call.code = self._code if is_same else CallCode(callbacks, parts)
        for position, n, trail, grad, layout, inner, route, is_complex, cls in self._tensors:
            state = State.over(outputs[n], layout, inner and (made.get(inner) or self._steps[inner]), trail)
            state.route, state.grad, state.is_complex = route, grad, is_complex
            leaves[position] = tensor_of(state, cls)
        structure = program.result.structure
        return leaves[0] if structure is None else tree.unflatten(structure, leaves)

    def _locate(
        self, states: Sequence[State], outputs: Mapping[int, Storage], memory: int, layout: Layout
    ) -> tuple[Storage, Layout]:
        storage, shift = (outputs[~memory], 0) if memory < 0 else self._program.buffers[memory].locate(states)
        return storage, layout.shift(shift)
