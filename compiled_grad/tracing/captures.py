"""The traced tensors that the code of a backward can reach."""

from typing import Any

from ..autograd.rerun import Forward
from ..guards.reach import tensors_of, walk
from ..ir.context import context, setting
from ..ir.eager.history import Step
from ..ir.eager.value import Value


def captured_by(step: Step) -> dict[Any, Value]:
    """The tensors of the graph being traced that the step's hooks or custom derivative can reach."""
    code = step.callbacks()
    states = [found.item._state for found in tensors_of(walk([code, Forward.run]))] if code else ()
    with setting(recording=True):
        own = {state: state for state in states if state.variable.storage.graph is context.graph}
        own |= {state: context.tracer.provided[state] for state in states if state in context.tracer.provided}
        return {
            twin if context.tracer.is_dynamic(state) else state: twin.read() for state, twin in own.items()
        }
