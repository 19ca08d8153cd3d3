"""The trace of a function that runs within the user's program, compiled or not."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from typing import NoReturn

import numpy as np

from ..autograd.engine import finish, resume
from ..autograd.hooks import Hook, attach_to
from ..core.state import State
from ..core.trace import Crossing, NoValue, Sources, Trace
from ..ir.context import here
from ..ir.eager.history import Step
from ..ir.eager.storage import Storage
from ..ir.eager.value import Value
from ..ir.errors import UnsupportedError
from ..ir.sizes import Size, loop_indices, symbol
from ..ir.types import Array
from ..passes.autodiff.backward import Ancestry, Seeds
from ..passes.inline import inline
from ..passes.loops.invariants import mentioned
from .positions import position_of
from .printing import Line, emit


class BodyTrace(Trace):
    """A trace that sees the history outside, and so decides at once what `compile` checks in each call."""

    def refuse(self, what: str, help: str) -> NoReturn:
        raise UnsupportedError(f"the body of {self.name} cannot {what}", (here(), ""), help=help)

    def consulting_grad(self, state: State) -> None:
        if state in self.captures and self.captures[state].step in self.crossed():
            self.refuse("use a `.grad` that its backward fills only afterwards", "use autograd.grad")
        super().consulting_grad(state)

    def propagate(
        self, seeds: Seeds, targets: Sequence[Step] | None, retain: bool, create_graph: bool
    ) -> dict[Step, Value]:
        gradients = super().propagate(seeds, targets, retain, create_graph)
        crossed = set(self.crossed() if targets is None else ())  # the backward outside fills their `.grad`
        return {step: gradient for step, gradient in gradients.items() if step not in crossed}

    def _require_apart(self, targets: Sequence[Step], reached: Sequence[Step]) -> None:
        outer = self.outer_steps
        ancestry = Ancestry(map(outer.get, reached))
        for target in targets:
            others = (outer[end] for end in reached if end is not target)
            if outer[target] in ancestry or outer[target] in others:
                self.refuse("use a gradient that comes partly through ops outside it", "do those ops inside")
        if self.parent:
            self.parent.require_apart([outer[end] for end in targets], [outer[end] for end in reached])

    def has_hooks_outside(self, step: Step) -> bool:
        if step in self.leaves or not (outer := self.outer_steps.get(step)):
            return False
        return bool(outer.hooks or (self.parent and self.parent.has_hooks_outside(outer)))

    def is_same_history(self, first: Step, second: Step) -> bool:
        a, b = self.outer_steps.get(first), self.outer_steps.get(second)
        return bool(a and b and (a is b or (self.parent and self.parent.is_same_history(a, b))))

    def is_excerpt(self, storage: Storage) -> bool:
        for proxy, outer in self.originals.items():
            if self.captures[proxy].variable.storage is storage:
                whole = outer.variable.storage
                differs = self.captures[proxy].layout != outer.layout or storage.type.size != whole.type.size
                return differs or bool(self.parent and self.parent.is_excerpt(whole))
        return False

    def position(self, value: Value) -> Size | None:
        return position_of(self.contents.current(value.data), self.contents.result.inputs, self._position)

    @abstractmethod
    def _position(self, input: int) -> Size | None:
        """That of one of the graph's inputs."""

    def _outer_position(self, value: Value) -> Size | None:
        with self.outside():
            return self.parent.position(value) if self.parent else None

    def _outer_example(self, value: Value) -> Array:
        with self.outside():
            return self.parent.examples([value])[0] if self.parent else np.array(value.data)

    def evaluate(self, value: Value, sources: Sources) -> Array:
        """Compute it outside too, and ask there."""
        graph = self.contents.graph_of(value)
        if loop_indices(symbol(name) for node in graph.nodes for name in mentioned(node)):
            raise NoValue("may differ between the iterations of a loop")
        given = [self._shared_input(self.contents.result.inputs.index(node)) for node in graph.inputs]
        with self.outside():
            (value,) = inline(graph, given)
            return self.parent.evaluate(value, sources) if self.parent else np.array(value.data)

    @abstractmethod
    def _shared_input(self, input: int) -> Value:
        """What one of the graph's inputs is outside, provided that each run of the body gets the same."""

    def require_unmoved(self) -> None:
        for proxy, capture in self.captures.items():
            if capture.has_moved or capture.variable.is_leaf != self.originals[proxy].variable.is_leaf:
                self.refuse(
                    "change the shape, memory or `requires_grad` of a tensor outside it",
                    "do that outside, or to a detach() of it",
                )

    def new_hooks(self) -> list[tuple[Step, Hook]]:
        """Those that the body left on tensors from outside, with their steps there."""
        return [(outer, hook) for end, outer in self.outer_steps.items() for hook in self.take_hooks(end)]

    def hand_over(
        self, crossings: Iterable[Crossing], hooks: Iterable[tuple[Step, Hook]], prints: Sequence[Line]
    ) -> None:
        """Outside, once the body has run, do what it left to do. The values in these are outside too."""
        for crossing in crossings:
            resume(crossing, [(self.outer_steps[end], x) for end, x in crossing.gradients.items()])
        for step, hook in hooks:
            attach_to(step, hook)
        finish(self.finishers)
        emit(prints)
