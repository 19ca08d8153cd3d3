"""After a call has run: make its tensors and their history, and repeat its effects."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

from ..autograd.engine import resume
from ..autograd.hooks import attach
from ..control.printing import emit
from ..core import tree
from ..core.state import Region, State, place, rewrite_history
from ..core.tensor import Tensor, read, set_grad, tensor_for, tensor_of, wrap
from ..guards import holders
from ..ir.context import setting
from ..ir.eager.history import Leaf, Step
from ..ir.eager.storage import Storage
from ..ir.eager.value import full
from ..ir.eager.variable import Variable
from ..ir.errors import UnsupportedError
from ..ir.layout import Layout
from .backward import CompiledStep, Released
from .callbacks import CallCode
from .program import Program
from .recipe import Filled, Template, TensorSpec

Steps = dict[Step, Step]  # outside, for each end of the trace's history


class Outcome:
    """One call's tensors, made from its output buffers by the program's recipe."""

    def __init__(
        self, program: Program, states: list[Any], outputs: dict[int, Storage], lasting: Steps | None
    ) -> None:
        """`lasting` comes from the binding's first call, whose recycled gradients this one also keeps."""
        self._program, self._states, self._outputs, self._lasting = program, states, outputs, lasting
        self.steps: Steps = {}
        self._variables: dict[int, Variable] = {}
        self._bases: dict[int, State] = {}
        self.tensors: dict[int, Tensor] = {}
        # Where inputs lay during the call, if its effects will move them.
        self._homes = [buffer.locate(states) for buffer in program.buffers] if program.recipe.moved else []
        self.step: CompiledStep | None = None
        self.is_settled = not program.crossings  # whether every `.grad` that the call read is as it was

    def finish(self, objects: Sequence[Any]) -> Any:
        """`objects` are those that the function could reach, then the other holders of its snapshot."""
        program, recipe, states, self._objects = self._program, self._program.recipe, self._states, objects
        crossed = [[states[i].uncut_history() for i in indices] for _, indices, _ in program.crossings]
        for index, required in recipe.flags:
            states[index].require_grad(required)
        if self._lasting is not None and program.has_fixed_history:
            self.steps = self._lasting
        else:
            self._connect()
        for index, step in recipe.rewritten:
            if step:
                rewrite_history(states[index], self.steps[step])
            else:
                states[index].cut.clear()
        tensors, grads = (
            (enumerate(recipe.tensors), recipe.grads) if self._lasting is None else program.unrecycled
        )
        for number, spec in tensors:
            self._make(number, spec)
        for tensor in self.tensors.values():
            tensor._state.head = tensor._state.variable.head
        for (kind, index), template in grads:
            state = states[index] if kind == "state" else self.tensors[index]._state
            grad = self._fill(template)
            self.is_settled &= kind != "state" or index not in program.read_grads or grad is state.grad
            set_grad(state, grad)
        for (crossing, _, gradients), steps in zip(program.crossings, crossed):
            with setting(recording=True):
                resume(crossing, list(zip(steps, map(read, self._fill(gradients)))))
        if self.step and (callbacks := program.history.callbacks):
            self.step.code = CallCode(callbacks, [self._leaf(*leaf) for leaf in callbacks.leaves])
        for index, template in program.hooks:
            attach(states[index], self._fill(template))
        for edit in program.edits:
            holders.put(objects[edit.holder], self._fill(edit.key), self._fill(edit.value))
        emit(list(map(self._fill, program.prints)))
        return self._fill(program.result)

    def lasting(self) -> Steps:
        """The steps that later calls of the same binding can share."""
        program = self._program
        if program.has_fixed_history:
            return self.steps
        return {end: self.steps[end] for end in program.history.inputs if end not in program.varying_ends}

    def _locate(self, memory: int, layout: Layout) -> tuple[Storage, Layout]:
        if memory < 0:
            storage = self._outputs[~memory]
            storage.owned, storage.device = True, self._program.recipe.devices[~memory]
            return storage, layout
        storage, shift = (
            self._homes[memory] if self._homes else self._program.buffers[memory].locate(self._states)
        )
        return storage, layout.shift(shift)

    def _connect(self) -> None:
        """Give the call its place in the history outside."""
        history, concrete, steps = self._program.history, self._program.concrete, self.steps
        steps |= self._lasting or {}
        for inner, index in (history.inputs if self._lasting is None else self._program.varying_ends).items():
            state = self._states[index]
            steps[inner] = state.ensure_leaf() if isinstance(inner, Leaf) else state.uncut_history()
        steps |= {leaf: Leaf(concrete(leaf.type)) for leaf in history.leaves}
        for inner, culprit in history.released.items():
            ends = [steps[end] for end in history.ends_behind(inner)]
            steps[inner] = Released(culprit, ends, concrete(inner.type))
        if history.results:
            self.step = CompiledStep(self._program, steps, self._locate, history.joined_ends(steps), steps)

    def _make(self, number: int, spec: TensorSpec) -> None:
        memory, input, trail, is_tied = self._program.recipe.variables[spec.variable]
        storage, layout = self._locate(memory, spec.layout)
        step = spec.step and self.steps[spec.step]
        replaced: State | None = None if spec.input is None else self._states[spec.input]
        if replaced:
            replaced.is_complex = spec.is_complex
        if replaced and input is not None and self._states[input] is replaced:
            return replaced.move(layout)
        if replaced and input is None and spec.is_leaf:
            return replaced.rebind(storage, layout)
        if input is not None:
            variable, base = self._states[input].variable, self._states[input].base or self._states[input]
        else:
            base = self._bases.get(spec.variable)
            variable = self._variables.setdefault(spec.variable, Variable(storage, None, trail))
            if step and not variable.is_leaf:
                place(variable, layout, step)
            variable.is_leaf |= spec.is_leaf
            variable.links = _UNTRACKABLE if is_tied else ()
        if replaced:
            return replaced.restart(variable, layout, step)
        state = State(variable, layout, step).paired(spec.is_complex)
        state.base, state.cut, state.leaf = base, list(spec.cut), step if isinstance(step, Leaf) else None
        state.route = spec.route
        self._bases.setdefault(spec.variable, state)
        self.tensors[number] = tensor_of(state, spec.cls)

    def _fill(self, template: Template) -> Any:
        return tree.unflatten(template.structure, [self._leaf(*leaf) for leaf in template.leaves])

    def _leaf(self, kind: str, which: Any) -> Any:
        match kind:
            case "tensor":
                return self.tensors[which]
            case "filled":
                return partial(_make_filled, which)
            case "array":
                return self._leaf(*which).numpy(force=True)
            case "item":
                return self._leaf(*which).item()
            case "made":
                return self._made[which]
        return given_leaf(kind, which, self._states, self._objects)

    @cached_property
    def _made(self) -> dict[int, Any]:
        program = self._program
        return program.recipe.blueprint.build([self._leaf(*leaf) for leaf in program.parts.leaves])[1]


def given_leaf(kind: str, which: Any, states: Sequence[State], objects: Sequence[Any]) -> Any:
    """One that does not depend on what the call computes."""
    match kind:
        case "state":
            return tensor_for(states[which])
        case "object":
            return objects[which]
        case "number":
            return which(states)
    return which


def _make_filled(filled: Filled) -> Tensor:
    return wrap(full(filled.value, filled.type.dtype, filled.type.shape), None, filled.device)


class _Untrackable:
    """The link of a Function's output to its input is part of the trace, and does not outlive it."""

    def other(self, variable: Variable) -> None:
        return None

    def require_writable(self, variable: Variable, region: Region) -> None:
        raise UnsupportedError(
            "this result of a compiled function aliases another tensor through an autograd.Function "
            "or a run-time index, and a write to it cannot be tracked outside",
            help="return a clone() of it, or write inside the function",
        )


_UNTRACKABLE = (_Untrackable(),)
