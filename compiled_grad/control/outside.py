"""Walk a history that was made outside the current trace."""

from collections.abc import Sequence

from ..core.state import State
from ..core.tensor import read, tensor_of
from ..ir.context import context, setting
from ..ir.eager.history import Step
from ..ir.eager.value import Value
from ..ir.eager.variable import Variable
from ..passes.autodiff.backward import Plan, Seeds, backpropagate, plan
from ..passes.autodiff.saved import renew_literals


def backpropagate_outside(seeds: Seeds, targets: Sequence[Step], create_graph: bool) -> dict[Step, Value]:
    """The steps are from outside, and the cotangents and gradients inside. Nothing is released."""
    with setting(recording=create_graph):
        copies = _copies(plan((root for root, _ in seeds), set(targets)))
    seeds = [(copies[root], seed) for root, seed in seeds if root in copies]
    inner = {copies.get(target, target): target for target in targets}
    found = backpropagate(seeds, inner.keys(), retain=True, create_graph=create_graph)
    return {inner[step]: gradient for step, gradient in found.items()}


def _copies(steps: Plan) -> dict[Step, Step]:
    """With their saved values as inputs of this trace."""
    copies: dict[Step, Step] = {}
    for step, wanted in reversed(steps.items()):
        copy = copies[step] = step.with_parents([parent and copies.get(parent) for parent in step.parents])
        copy.hooks = step.hooks
        for name in step.needs(wanted) if any(wanted) else ():
            if step.saved[name] is not None:
                copy.saved[name] = _captured(step.recall(name), name in step.shown())
        renew_literals(copy)
    return copies


def _captured(value: Value, is_shown: bool) -> Value:
    with setting(recording=context.recording or is_shown):
        step = value.step if context.recording else None
        return read(tensor_of(State(Variable(value.storage), value.layout, step)))
