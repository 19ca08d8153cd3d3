"""`export`: from Python functions to a module."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ..compiling.dynamic import Axes, parameters_of
from ..core.dimensions import Sizes
from ..files.atomic import PathLike
from ..ir.context import context, here, setting
from ..ir.errors import ArgumentError, ArgumentTypeError, ProgramError
from ..ir.graph import Graph, Node
from ..ir.layout import Layout, contiguous
from ..ir.types import Type, dtype_of, float64
from ..runtime import denormals
from . import nesting
from .build import require_names
from .bundle import Bundle, ModuleFunction, Slot, find_spoilers, pair
from .cases import SpecialSizes, add_case, choices, require_special_sizes, require_used, resized
from .joint import Joint, trace_joint
from .naming import Labels
from .output import Emit, Output
from .refusals import require_repeatable
from .sizes import limits, named_sizes
from .slots import Slots
from .traces import NamedSizes, TracedFunction, name_arguments, trace

Entries = Mapping[str, tuple[Callable[..., Any], Sequence[Any]]]


def export(
    path: PathLike,
    functions: Entries,
    *,
    targets: Sequence[str] = ("cpu",),
    cpu: str = "portable",
    weights: PathLike | None = None,
    grad: Collection[str] = (),
    dynamic: Axes | None = None,
    special_sizes: SpecialSizes | None = None,
    emit: Emit = "vmfb",
    system: str | None = None,
    name: str | None = None,
) -> None:
    """Compile functions, each given with example arguments, into a module for IREE's runtime.

    The tensors that they capture become the module's state. It is embedded, unless `weights` names a
    safetensors file to write it to. `cpu` is "portable", "host" or the name of a CPU. The targets "hip" and
    "metal" are compiled only: their code has never run. Each function named in `grad` also
    gets a `NAME_backward`. `dynamic` is as for `compile`, and applies to each function that has such an
    argument. `special_sizes`, such as `{"batch": [0, 1]}`, lists values of those sizes that get a trace of
    their own, as they would under `compile`. No function is run, and no tensor changes.

    With `emit="c"` or `"wasm"`, `path` is a folder, which gets a library that needs no runtime. That is named
    `name`, or else after the folder. A C library is for the operating `system`, or else for this one.
    """
    if isinstance(targets, str) or isinstance(grad, str):
        raise ArgumentTypeError("`targets` and `grad` are lists of names, not single names")
    output = Output(path, emit, targets, cpu, weights, system, name).checked()
    output.write(capture(functions, grad, dynamic, special_sizes))


class _Traced(NamedTuple):
    """A function or one of its cases, with its backward if it is to have one."""

    trace: TracedFunction
    joint: Joint | None
    fixed: Sizes


def capture(
    entries: Entries,
    grad: Collection[str] = (),
    dynamic: Axes | None = None,
    special: SpecialSizes | None = None,
) -> Bundle:
    _require_entries(entries, grad)
    require_special_sizes(special := {} if special is None else special)
    dynamic = _require_axes(entries, dynamic or {})
    labels = Labels(function for function, _ in entries.values())
    with setting(is_exporting=True):
        traced = [list(_traces(x, *entries[x], x in grad, dynamic, special, labels)) for x in entries]
    traces = [x.trace for each in traced for x in each]
    require_used(special, [type for x in traces for type in x.types])
    require_repeatable(traces, labels)
    slots, functions = Slots(traces, labels), []
    for general, *cases in traced:
        functions += (made := _functions(general, slots))
        for case in cases:
            for function, body in zip(made, _functions(case, slots)):
                add_case(function, body, case.fixed)
    if rates := [slot for slot in slots.all if slot.role == "learning rate"]:
        functions.append(_set_learning_rate(rates))
    find_spoilers(functions)
    return Bundle(functions, slots.all, denormals.kept.value, slots.unused)


def _traces(
    name: str,
    function: Callable[..., Any],
    args: Sequence[Any],
    has_backward: bool,
    dynamic: Axes,
    special: SpecialSizes,
    labels: Labels,
) -> Iterator[_Traced]:
    """The function's trace for any sizes, and then one for each case of special sizes."""

    def traced(examples: dict[str, Any], named: NamedSizes | None, fixed: Sizes) -> _Traced:
        joint = trace_joint(name, function, examples, labels, named) if has_backward else None
        return _Traced(joint.trace if joint else trace(name, function, examples, named), joint, fixed)

    examples = name_arguments(function, args)
    named = named_sizes(name, function, examples, dynamic)
    yield (general := traced(examples, named, {}))
    if named:
        for fixed in choices(special, types := general.trace.types):
            try:
                yield traced(*resized(name, examples, named, types, fixed), fixed)
            except Exception as error:
                error.add_note(f"`{name}` was being traced at the special sizes {fixed}")
                raise


def _functions(source: _Traced, slots: Slots) -> list[ModuleFunction]:
    """The function, and its backward if it has one."""
    traced, joint, _ = source
    graph, inputs = module_graph(traced, slots)
    if joint:
        forward, count = joint.forward, len(inputs) - len(joint.cotangents)
        names = joint.cotangents, joint.gradients
        made = pair(traced.name, graph, inputs[:count], forward.takes, forward.returns, *names)
    else:
        made = [ModuleFunction.of(traced.name, graph, inputs, traced.takes, traced.returns)]
    arguments, results = traced.are_complex
    for each in made:  # the forward's come first
        each.complex_arguments = [n for n in range(len(each.arguments)) if arguments.pop(0)]
        each.complex_results = [n for n in range(len(each.results)) if results.pop(0)]
    made[0].limits = list(limits(traced))  # a backward has the sizes of its forward
    return made


def _require_entries(entries: Entries, grad: Collection[str]) -> None:
    if context.graph is not None:
        raise ProgramError("a compiled function cannot export a module")
    example = 'write {"predict": (model, (x,))}'
    if not isinstance(entries, Mapping) or not entries:
        raise ArgumentTypeError("export takes a dict of one or more functions", help=example)
    for name, entry in entries.items():
        match entry:
            case [function, tuple() | list()] if callable(function):
                continue
        raise ArgumentTypeError(f"{name!r} must be a function and a tuple of example arguments", help=example)
    for name in grad:
        if name not in entries:
            raise ArgumentError(f"`grad` names {name!r}, which is not among the functions")
    require_names([*entries, *(f"{name}_backward" for name in set(grad))])


def _require_axes(entries: Entries, dynamic: Axes) -> Axes:
    known = {name for function, _ in entries.values() for name in parameters_of(function).parameters}
    if not isinstance(dynamic, Mapping) or not known.issuperset(dynamic):
        raise ArgumentError(
            f"`dynamic` must be a dict whose keys are among the functions' arguments, {sorted(known)}",
            help='write dynamic={"x": {0: "batch"}}',
        )
    return dynamic


def module_graph(traced: TracedFunction, slots: Slots) -> tuple[Graph, list[str | Slot]]:
    """The trace's graph over slots and then arguments, with just the result's tensors as outputs."""
    program, graph = traced.program, Graph()
    buffers = list(zip(program.graph.inputs, program.buffers))
    kept: dict[Slot, Node] = {}
    new: dict[Node, Node] = {}
    for node, buffer in buffers:
        if buffer.members[0].index >= program.fresh:
            if (slot := slots.of(buffer)) not in kept:
                kept[slot] = graph.input(Type(slot.value.shape, dtype_of(slot.value.dtype)), node.location)
            new[node] = slots.view(graph, kept[slot], buffer)
    arguments = [graph.input(type) for type in traced.types]
    for node, buffer in buffers:
        if node not in new:  # with an equation, a size may be spelled in another way
            new[node] = graph.view(
                arguments[buffer.members[0].index], contiguous(node.type.shape), node.location
            )
    for node in program.graph.nodes:
        new[node] = graph.add(node.op, (new[arg] for arg in node.args), node.attrs, node.location)
    graph.outputs = [graph.view(new[node], layout, node.location) for node, layout, _ in traced.results()]
    return graph, [*kept, *traced.arguments]


def _set_learning_rate(slots: Sequence[Slot]) -> ModuleFunction:
    graph = Graph()
    targets = [graph.input(Type((), float64)) for _ in slots]
    rates = graph.input(Type((len(slots),), float64))
    for position, target in enumerate(targets):
        graph.add("write", (target, graph.view(rates, Layout((), (), position), here())), {}, here())
    return ModuleFunction.of(
        "set_learning_rate", graph, [*slots, "rates"], {"rates": nesting.TENSOR}, ["constant", None]
    )
