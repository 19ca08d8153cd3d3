"""A whole update as one op, since uncompiled each op costs more than a small parameter's arithmetic."""

from collections.abc import Callable, Sequence
from typing import Any

from ..core.interrupts import HeldInterrupts
from ..core.state import State
from ..core.tensor import Tensor, read, state_of, wrap
from ..ir.context import context, here
from ..ir.eager.blocks import evaluate_into, runs_on_arrays
from ..ir.eager.value import Value
from ..ops.promotion import value_of, working
from ..ops.registry import assign


def update(formula: Callable[..., Sequence[Value]], targets: Sequence[Tensor], *operands: Any) -> None:
    """Under `no_grad`, set the targets to `formula(*targets, *operands)`, in the dtype of the first.

    The formula may apply `+=` and its kin to a target, or to a result of its own that has the targets' shape.
    """
    states = list(map(state_of, targets))
    for state in states:
        state.prepare_write()
    if context.graph is None and _update_arrays(formula, states, operands):
        return
    dtype = working(targets[0].dtype)
    results = [wrap(result) for result in formula(*(value_of(x, dtype) for x in (*targets, *operands)))]
    for target, result in zip(targets, results):
        assign(target, result)


def _update_arrays(formula: Callable[..., Any], states: Sequence[State], operands: Sequence[Any]) -> bool:
    """Whether NumPy could do it, in the targets' own memory."""
    shape, dtype = states[0].type
    for state in states:
        variable = state.variable
        is_alike = state.layout.shape == shape and variable.storage.type.dtype is dtype
        if not is_alike or variable.links or not runs_on_arrays(variable.storage):
            return False
    values = {n: read(x) for n, x in enumerate(operands) if type(x) is not float and isinstance(x, Tensor)}
    if not {x.shape for x in values.values()} <= {shape, ()}:
        return False
    targets, others, writer = [], list(operands), here()
    for state in states:
        storage = state.variable.storage
        targets.append(storage.view(state.layout))
        storage.evict(state.layout, writer)
    for n, value in values.items():
        others[n] = value.data if value.dtype is dtype else value.cast(dtype).data
    with HeldInterrupts():
        evaluate_into(targets, formula, [*targets, *others])
    return True
