"""A whole update as one op, since uncompiled each op costs more than a small parameter's arithmetic."""

from collections.abc import Callable, Sequence
from typing import Any

from ..core.interrupts import HeldInterrupts
from ..core.state import State
from ..core.tensor import Tensor, read, state_of, wrap
from ..ir.context import here
from ..ir.eager.blocks import evaluate_into, runs_on_arrays
from ..ir.eager.value import Value
from ..ops.promotion import value_of, working
from ..ops.registry import assign


def update(formula: Callable[..., Sequence[Value]], targets: Sequence[Tensor], *operands: Any) -> None:
    """Under `no_grad`, set the targets to `formula(*targets, *operands)`, in the dtype of the first.

    The formula may apply `+=` and its kin to a target, or to a result of its own that has the targets' shape.
    """
    states = [state_of(target) for target in targets]
    for state in states:
        state.prepare_write()
    if _fit_for_arrays(states, operands):
        return _update_arrays(formula, states, [read(x) if isinstance(x, Tensor) else x for x in operands])
    dtype = working(targets[0].dtype)
    results = [wrap(result) for result in formula(*(value_of(x, dtype) for x in (*targets, *operands)))]
    for target, result in zip(targets, results):
        assign(target, result)


def _fit_for_arrays(states: Sequence[State], operands: Sequence[Any]) -> bool:
    type = states[0].type
    return all(
        runs_on_arrays(state.variable.storage) and state.type == type and not state.variable.links
        for state in states
    ) and all(state_of(x).layout.shape in (type.shape, ()) for x in operands if isinstance(x, Tensor))


def _update_arrays(formula: Callable[..., Any], states: Sequence[State], operands: Sequence[Any]) -> None:
    arrays = [state.variable.storage.view(state.layout) for state in states]
    writer = here()
    for state in states:
        state.variable.storage.evict(state.layout, writer)
    with HeldInterrupts():
        evaluate_into(arrays, formula, [*arrays, *(x.data if isinstance(x, Value) else x for x in operands)])
