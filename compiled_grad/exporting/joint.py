"""Trace a function together with its backward, so that hooks and custom derivatives are part of it."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ..autograd.engine import grad
from ..autograd.modes import enable_grad
from ..core import tree
from ..core.state import State
from ..core.tensor import Tensor, paired, tensor_for
from ..ir.effects import writes
from ..ir.layout import contiguous
from ..ir.sizes import Size, symbol
from ..ir.specialize import specialize
from ..ops.creation import zeros
from . import nesting
from .naming import Labels, unique
from .refusals import refuse
from .traces import NamedSizes, TracedFunction, trace


class Joint(NamedTuple):
    """A function's trace, and that of the function with its backward."""

    forward: TracedFunction
    trace: TracedFunction  # of forward and backward together
    cotangents: list[str]
    gradients: list[str]


def trace_joint(
    name: str,
    function: Callable[..., Any],
    examples: dict[str, Any],
    labels: Labels,
    named: NamedSizes | None = None,
) -> Joint:
    with enable_grad():
        forward = trace(name, function, examples, named)
    results = list(zip(nesting.names(forward.returns, "result"), forward.results()))
    dimensions = forward.program.dimensions
    by_name: dict[str, Size] = {x: symbol(str(x)) for x in dimensions.all} if dimensions else {}
    types = {
        f"grad_{result}": specialize(node.type._replace(shape=layout.shape), by_name)
        for result, (node, layout, has_gradient) in results
        if has_gradient
    }
    sizes = named.examples if named else {}
    seeds = {key: zeros(specialize(type, sizes).shape, dtype=type.dtype) for key, type in types.items()}
    for (result, (*_, has_gradient)), is_complex in zip(results, forward.are_complex[1]):
        if has_gradient:
            paired(seeds[f"grad_{result}"], is_complex)
    named = named and NamedSizes([*named.layouts, *(contiguous(x.shape) for x in types.values())], sizes)
    if not seeds or forward.program.history.released:
        reason = "calls backward() itself" if seeds else "returns nothing that requires grad"
        raise refuse(forward, reason, "leave it out of `grad`")
    for state in forward.captured:
        if state.history() not in (None, state.leaf):
            reason = f"captures `{labels[state].name}`, which was computed outside it"
            raise refuse(forward, reason, "compute that tensor inside, or detach() it")
    parameters = labels.in_order(state for state in forward.captured if state.history())
    tensors = [tensor_for(state) for state in parameters]

    def joint(args: tuple[Any, ...], cotangents: list[Tensor]) -> Any:
        targets = [*_requiring_grad(args), *tensors]
        result = function(*args)
        return result, grad(_requiring_grad(result), targets, cotangents, allow_unused=True)

    with enable_grad():
        both = trace(
            name, joint, {"args": tuple(examples.values()), "cotangents": list(seeds.values())}, named
        )
    if _count_writes(both) != _count_writes(forward):
        raise refuse(forward, "writes to a tensor outside it during backward", "do that in the forward")
    arguments: list[tuple[str, State]] = list(zip(forward.arguments, forward.states))
    taken = {labels[state].name for state in parameters}
    names = [unique(argument, taken) for argument, state in arguments if state.history()]
    names += [labels[state].name for state in parameters]
    reached = [
        name
        for name, (kind, _) in zip(names, both.program.result.leaves[-len(names) :])
        if kind != "constant"
    ]
    both = both._replace(takes=forward.takes | dict.fromkeys(seeds, nesting.TENSOR))
    return Joint(forward, both, list(seeds), reached)


def _requiring_grad(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree.flatten(value)[0] if isinstance(leaf, Tensor) and leaf.requires_grad]


def _count_writes(traced: TracedFunction) -> int:
    return sum(write.storage.op == "input" for node in traced.program.graph.nodes for write in writes(node))
