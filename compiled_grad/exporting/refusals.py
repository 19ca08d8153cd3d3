"""What a compiled call does in Python after its graph has run. A module cannot, so these are refused."""

from collections.abc import Sequence
from typing import Any

from ..compiling.recipe import Template
from ..core.tensor import Tensor
from ..guards.snapshot import Edit
from ..ir.errors import Place, UnsupportedError
from .naming import Labels
from .traces import TracedFunction


def refuse(trace: TracedFunction, reason: str, help: str, *places: Place) -> UnsupportedError:
    return UnsupportedError(f"`{trace.name}` cannot be exported: it {reason}", *places, help=help)


def require_repeatable(traces: Sequence[TracedFunction], labels: Labels) -> None:
    for trace in traces:
        _require_no_effects(trace, traces, labels)
        _require_free_floats(trace, labels)
        _require_no_carried_grad(trace, traces, labels)
        _require_fixed_conditions(trace, traces, labels)


def _name(trace: TracedFunction, index: int, labels: Labels) -> str:
    return f"`{trace.arguments[index] if index < trace.program.fresh else labels[trace.states[index]].name}`"


def _require_no_effects(trace: TracedFunction, traces: Sequence[TracedFunction], labels: Labels) -> None:
    program, recipe = trace.program, trace.program.recipe
    for edit in (x for x in program.edits if not (_changes_nothing(x) or _is_recomputed(x, trace, traces))):
        places = [(edit.line, "")] if edit.line else []
        if edit.name == "training":
            help = "call train() or eval() again before returning"
            raise refuse(trace, "leaves a module in another mode", help, *places)
        what = (
            f"assigns `{edit.name}`"
            if edit.name.isidentifier()
            else f"changes a list or a dict, `{edit.name}`"
        )
        help = (
            "write into an existing tensor with copy_(), or return the value. "
            "If only the model's first call does this, make that call before exporting"
        )
        raise refuse(trace, what, help, *places)
    if program.hooks:
        raise refuse(trace, "leaves a hook on a tensor outside it", "register the hook before exporting")
    if program.finishers:
        raise refuse(trace, "trains a DistributedDataParallel model", "export a copy.deepcopy of its .module")
    if program.prints:
        raise refuse(trace, "calls compiled_grad.print", "return the value")
    for location in [x.location for x, *_ in program.crossings] + [x.location for x in program.hazards]:
        reason = "differentiates through a tensor that was computed outside it"
        raise refuse(trace, reason, "compute that tensor inside, or detach() it", (location, ""))
    for index in recipe.moved:
        reason = f"gives {_name(trace, index, labels)} other memory or another shape"
        raise refuse(trace, reason, "write into it with copy_()")
    # A function that asks for an argument's gradient, as for a PDE's residual, wants it for its own use.
    asked = {index for index, required in recipe.flags if required and index < program.fresh}
    for index in (index for index, _ in recipe.flags if index not in asked):
        raise refuse(
            trace, f"changes requires_grad of {_name(trace, index, labels)}", "set it before exporting"
        )
    for index, step in recipe.rewritten:
        if step and index >= program.fresh and recipe.grads:
            reason = f"leaves history on {_name(trace, index, labels)}, which a later backward would follow"
            raise refuse(
                trace, reason, "write a detach()ed value, or write under no_grad", (step.location, "")
            )
    for index, grad in _gradients_set(trace):
        is_lost = not _is_none(grad) and grad.leaves[0] not in program.result.leaves
        if index < program.fresh and index not in asked and is_lost:
            help = (
                "return that .grad, or call requires_grad_() on the argument inside, and not on its example"
            )
            raise refuse(trace, f"sets the .grad of its argument {_name(trace, index, labels)}", help)


def _changes_nothing(edit: Edit) -> bool:
    """A grad mode that a function leaves behind concerns only Python."""
    return edit.is_incidental or edit.name == "a mode"


def _is_recomputed(edit: Edit, trace: TracedFunction, traces: Sequence[TracedFunction]) -> bool:
    """Whether it is a weight under `weight_norm` or `spectral_norm`, which nothing reads before its hook."""
    holder = trace.objects[edit.holder] if edit.holder < len(trace.objects) else None
    if not (type(holder) is dict and f"{edit.name}_v" in holder):
        return False
    old = holder.get(edit.name)
    return isinstance(old, Tensor) and not any(old._state in other.captured for other in traces)


class _Watched(list[Any]):
    """States that note which of them are asked for."""

    def __init__(self, states: Sequence[Any]) -> None:
        super().__init__(states)
        self.asked: set[int] = set()

    def __getitem__(self, index: Any) -> Any:
        self.asked.add(index)
        return super().__getitem__(index)


def _require_free_floats(trace: TracedFunction, labels: Labels) -> None:
    """The other conditions concern memory and an optimizer's settings, which are fixed in a module."""
    states = _Watched(trace.states)
    for condition in trace.program.conditions:
        condition(states)
    for index in sorted(states.asked):
        state = trace.states[index]
        is_rate = state and index >= trace.program.fresh and labels[state].role == "learning rate"
        if is_rate or state in trace.floats:
            reason = f"needs the value of the float {_name(trace, index, labels)} in Python"
            raise refuse(trace, reason, "use it only in arithmetic, or make it a constant of the function")


def _require_fixed_conditions(
    trace: TracedFunction, traces: Sequence[TracedFunction], labels: Labels
) -> None:
    """A module checks the values that Python saw. It would soon fail on one that it changes itself."""
    for source in (x for x in trace.program.value_guard.sources.values() if not x.is_argument):
        storage = trace.states[source.state].variable.storage
        for writer in traces:
            for position, regions in writer.program.writes.items():
                if writer.program.buffers[position].locate(writer.states)[0] is storage:
                    what = _name(trace, source.state, labels)
                    reason = f"needs the value of {what} in Python, and `{writer.name}` changes that"
                    places = [(location, "written here") for location in regions.values()][:1]
                    raise refuse(trace, reason, "choose with where(condition, a, b) or cond", *places)


def _gradients_set(trace: TracedFunction) -> list[tuple[int, Template]]:
    return [(index, grad) for (kind, index), grad in trace.program.recipe.grads if kind == "state"]


def _is_none(grad: Template) -> bool:
    return grad.leaves == [("constant", None)]


def _require_no_carried_grad(trace: TracedFunction, traces: Sequence[TracedFunction], labels: Labels) -> None:
    """A module keeps no `.grad`. That cannot be seen unless a call would read one that another has set."""
    found = {
        trace.states[source]: expected
        for source, expected in trace.program.sources
        if isinstance(source, int) and source >= trace.program.fresh
    }
    for setter in traces:
        for index, grad in _gradients_set(setter):
            state = setter.states[index]
            if state in found and not (found[state] is None and _is_none(grad)):
                reason = (
                    f"reads the .grad of `{labels[state].name}` that a call of `{setter.name}` leaves behind"
                )
                help = "call zero_grad() before the first backward() that reaches it, or add into a buffer"
                raise refuse(trace, reason, help)
