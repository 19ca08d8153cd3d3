"""Named sizes in a module: which arguments have them, and which of their values a function accepts."""

from collections.abc import Callable, Iterator
from typing import Any

from ..compiling.arguments import Arguments
from ..compiling.compiled import dynamic_axes
from ..compiling.dynamic import Axes, DynamicAxes, parameters_of
from ..ir.errors import ArgumentError, render
from ..ir.sizes import terms
from ..passes.emit.module import MAX_ELEMENTS
from .bundle import Limit
from .refusals import refuse
from .traces import NamedSizes, TracedFunction, placeholders

_HELP = "if the function works at this size, list it in `special_sizes` when exporting"


def named_sizes(
    name: str, function: Callable[..., Any], examples: dict[str, Any], shared: Axes
) -> NamedSizes | None:
    """`shared` is the `dynamic` of the whole module. A compiled function's own comes first."""
    parameters, own = parameters_of(function).parameters, dynamic_axes(function)
    axes = own or DynamicAxes(function, {key: named for key, named in shared.items() if key in parameters})
    if not axes.axes:
        return None
    _, args = placeholders(name, examples)
    arguments = Arguments(args, {})
    if not (call := axes.read(arguments)):
        raise ArgumentError(f"the dynamic arguments of `{name}` need examples that are tensors with elements")
    return NamedSizes([call.layouts.get(i, x.layout) for i, x in enumerate(arguments.states)], call.sizes)


def limits(traced: TracedFunction) -> Iterator[Limit]:
    """A module cannot trace again, so it refuses the sizes that the trace does not hold for."""
    if not (dimensions := traced.program.dimensions):
        return
    if dimensions.exceptions:
        reason = (
            "depends on whether a tensor is contiguous, or on how a scale rounds, and that on a dynamic size"
        )
        raise refuse(traced, reason, "clone() that tensor, or give interpolate its `size`")
    needs = f"`{traced.name}` needs"
    for dimension in dimensions.all:
        if (size := dimensions.given[str(dimension)]) != dimension.size:
            continue  # an equation has removed it, and the arguments' shapes say how
        message = render(f"{needs} `{size}` to be at least {dimension.least}", [], _HELP)
        yield Limit(size - dimension.least, "slt", message)
        if dimension.most:
            yield Limit(dimension.most - size, "slt", f"{needs} `{size}` to be at most {dimension.most}")
    for size in dimensions.facts:
        yield Limit(size, "slt", f"{needs} `{size}` not to be negative")
    for name, size in dimensions.symbols.items():
        if size != dimensions.given[name]:
            yield Limit(size - dimensions.given[name], "slt", f"{needs} `{name}` to equal `{size}`")
    for size in dimensions.nonzero:
        value = -dict(terms(size)).get((), 0)
        yield Limit(size, "eq", render(f"{needs} `{size + value}` not to be {value}", [], _HELP))
    for size in dict.fromkeys(type.size for type in traced.program.types):
        if not isinstance(size, int):
            yield Limit(MAX_ELEMENTS - size, "slt", f"{needs} at most {MAX_ELEMENTS:,} elements in a tensor")
