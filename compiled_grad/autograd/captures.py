"""The traced tensors that the code of a backward can reach."""

from collections.abc import Sequence
from typing import Any

from ..core.state import State
from ..core.tensor import current_trace
from ..guards.reach import tensors_of, walk
from ..ir.context import setting
from ..ir.eager.history import Step
from ..ir.eager.value import Value
from .rerun import Forward


def reached_by(code: Sequence[Any]) -> list[State]:
    """Of the tensors that hooks or custom derivatives can reach, those that belong to the current trace."""
    trace = current_trace()
    states = [found.item._state for found in tensors_of(walk([code, Forward.run]))] if code else ()
    return [x for x in states if x.variable.storage.graph is trace.graph or x in trace.provided]


def captured_by(step: Step) -> dict[Any, Value]:
    """What those hold, for the code of one step."""
    trace = current_trace()
    with setting(recording=True):
        proxies = {state: trace.proxy(state) for state in reached_by(step.callbacks())}
        return {proxy if trace.is_dynamic(x) else x: proxy.read() for x, proxy in proxies.items()}
