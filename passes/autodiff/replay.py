"""Compute the saved values of a loop's iterations again, in place of a tape."""

from collections.abc import Callable, Mapping, Sequence

from compiled_grad.ir.eager.value import Value
from compiled_grad.ir.eager.variable import Variable
from compiled_grad.ir.graph import Graph
from compiled_grad.ir.primitives.memory import copy

from ..functionalize import functionalize
from ..inline import inline
from ..loops.trim import needed_part
from .checkpoints import Schedule
from .scope import LoopScope

Replayer = Callable[[LoopScope], Mapping[int, Value]]  # in a loop's body, that iteration's saved values


class Replay:
    """The part of a body that some numbered values need. The operands that this changes are its *state*."""

    def __init__(self, scope: LoopScope, values: Mapping[int, Value]) -> None:
        with scope.inside():
            outputs = [value.data for value in values.values()]
        self.whole = functionalize(Graph(scope.graph.inputs, scope.graph.nodes, outputs))
        unchecked = [node for node in self.whole.nodes if not node.is_effect]
        self._body, self.operands = needed_part(
            Graph(self.whole.inputs, unchecked, self.whole.outputs, self.whole.updates), set()
        )
        self.state = [i for i, node in enumerate(self._body.inputs) if node in self._body.updates]
        self.state_types = [self._body.inputs[i].type for i in self.state]
        self.numbers, self._iterations = list(values), scope.iterations

    def forwards(self, operands: Sequence[Value]) -> Replayer:
        """The replayer for a loop in the same direction, given the operands as they were at first."""
        state = {i: Variable.holding(copy(operands[i])) for i in self.state}

        def replay(scope: LoopScope) -> Mapping[int, Value]:
            given = [scope.read(state[i]) if i in state else scope.value(x) for i, x in enumerate(operands)]
            saved, finals = self._iteration(given)
            for variable, final in zip(state.values(), finals):
                scope.assign(variable, final)
            return saved

        return replay

    def backwards(self, operands: Sequence[Value], stack: Sequence[Value]) -> Replayer:
        """The replayer for a loop in the other direction, given also the forward's stack of checkpoints."""
        variables = [Variable.holding(copy(x)) for x in stack]

        def replay(scope: LoopScope) -> Mapping[int, Value]:
            inner = list(map(scope.value, operands)), list(map(scope.read, variables))
            given, stack = self.schedule().restore(*inner)
            for variable, value in zip(variables, stack):
                scope.assign(variable, value)
            return self._iteration(given)[0]

        return replay

    def schedule(self, whole: bool = False) -> Schedule:
        """The schedule of checkpoints for this part of the body, or for the whole body."""
        kept = [self.operands[i] for i in self.state] if whole else self.state
        return Schedule(self.whole if whole else self._body, kept, self._iterations)

    def _iteration(self, operands: Sequence[Value]) -> tuple[dict[int, Value], list[Value]]:
        """Run one iteration, and return the numbered values and the next state."""
        body = self._body
        finals = [body.updates[body.inputs[i]] for i in self.state]
        results = inline(Graph(body.inputs, body.nodes, [*body.outputs, *finals]), operands)
        return dict(zip(self.numbers, results)), results[len(self.numbers) :]
