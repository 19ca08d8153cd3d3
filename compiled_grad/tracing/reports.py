"""Look at what a function would do, without running it."""

import math
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from ..autograd.missing import Report
from ..ir.alias import Alias, alias
from ..ir.context import Location, context, setting
from ..ir.errors import Place, render
from ..ir.graph import Graph
from ..ir.history import Step
from ..ir.layout import Layout, coordinates
from ..ir.storage import Storage
from ..ir.types import Type
from ..ir.value import Value
from ..passes.autodiff.tape import Tape
from ..tensors import Tensor
from .arguments import Arguments
from .compiled import dynamic_axes, trace_afresh
from .program import Program


def trace(function: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
    """The graph of `function(*args)`, with views and writes as nodes. `str` gives its text form.

    Given a matrix, this is PyTorch's `trace`: the sum of the diagonal.
    """
    if isinstance(function, Tensor):
        return function.trace()
    axes, arguments = dynamic_axes(function), Arguments(args, keywords)
    return trace_afresh(function, arguments, axes.read(args, keywords, arguments) if axes else None)[0].graph


@dataclass
class _Saved:
    op: str
    location: Location
    storage: Storage
    layout: Layout
    value: weakref.ref[Value]
    writes: list[tuple[Location, Layout, Alias]] = field(default_factory=list)
    is_in_loop: bool = False

    def __str__(self) -> str:
        type = Type(self.layout.unexpand().shape, self.storage.type.dtype)
        return f"{_region(self.storage, self.layout)}, {type.nbytes} bytes" + " a turn" * self.is_in_loop


def _region(storage: Storage, layout: Layout) -> str:
    """As the user would index the tensor, if its elements are a slice."""
    base, core = storage.type, layout.unexpand()
    if core.size == base.size:
        return f"all of a {base._replace(shape=tuple(size for size in base.shape if size != 1))}"
    indices = coordinates(core, base.shape) if core.size and isinstance(core.offset, int) else None
    spans = [
        range(int(x.bounds[0]), int(x.bounds[1]) + 1, math.gcd(*map(int, x.strides)) or 1)
        for x in indices or ()
    ]
    if not spans or math.prod(map(len, spans)) != core.size:
        return f"{core.size} elements of a {base}"
    return f"[{', '.join(map(_subscript, spans, base.shape))}] of a {base}"


def _subscript(span: range, size: Any) -> str:
    if len(span) == size:
        return ":"
    return (
        str(span.start) if len(span) == 1 else f"{span.start}:{span.stop}" + f":{span.step}" * (span.step > 1)
    )


class _Observer:
    def __init__(self) -> None:
        self.saved: dict[Storage, list[_Saved]] = {}
        self._outer: dict[Graph, Graph | None] = {}  # of each loop's body

    def is_part(self, graph: Graph | None, whole: Graph) -> bool:
        return graph is not None and (graph is whole or self.is_part(self._outer.get(graph), whole))

    def looping(self, step: Step, body: Graph, tape: Tape) -> None:
        """A value that outlasts its own turn meets the writes of the later ones, and those after the loop."""
        self._outer[body] = context.graph
        for entry in (x for storage, saved in self.saved.items() if storage.graph is body for x in saved):
            entry.is_in_loop = True
            if (value := entry.value()) and value.storage is entry.storage:
                verdicts = dict(tape.overwrites(value))
                writes = tape.writes[value.storage.data]
                entry.writes = [(x.location, x.layout, verdicts.get(x, Alias.DISJOINT)) for x in writes]
        for value in step.saved.values():
            if value.storage.owned:
                self.saving(step, value)

    def saving(self, step: Step, value: Value) -> None:
        entry = _Saved(step.name, step.location, value.storage, value.layout, weakref.ref(value))
        self.saved.setdefault(value.storage, []).append(entry)

    def writing(self, storage: Storage, layout: Layout, writer: Location, exact: bool) -> None:
        for entry in self.saved.get(storage, ()):
            if (value := entry.value()) and value.storage is storage:
                verdict = alias(entry.layout, layout)
                entry.writes.append(
                    (writer, layout, verdict if exact or verdict is Alias.DISJOINT else Alias.MAYBE)
                )


def _sections(saved: list[_Saved], program: Program) -> Iterator[tuple[str, list[Place]]]:
    yield "saved for backward", [(x.location, f"`{x.op}` saves {x}") for x in saved]
    writes = [(x, *write) for x in saved for write in x.writes]
    yield (
        "aliases",
        [
            (
                writer,
                f"writes {_region(x.storage, layout)}; "
                f"line {x.location.line} saved {_region(x.storage, x.layout)}: {verdict.value}",
            )
            for x, writer, layout, verdict in writes
        ],
    )
    yield (
        "copies",
        [
            (writer, f"first copies {x}, which line {x.location.line} saved")
            for x, writer, _, verdict in writes
            if verdict is not Alias.DISJOINT
        ],
    )
    borrowed = {(memory, layout) for memory, layout, _ in program.history.residuals}
    lent = {
        position: buffer.storage for position, buffer in enumerate(program.buffers)
    } | program.exports.visible()
    regions = {(lent[memory], layout) for memory, layout in borrowed if memory in lent}
    yield (
        "guards for a backward after the call",
        [(x.location, f"borrows {x}") for x in saved if (x.storage, x.layout) in regions],
    )


def sections(function: Callable[..., Any], /, *args: Any, **keywords: Any) -> list[tuple[str, list[Place]]]:
    """What `explain` finds, under each title."""
    with setting(observer=(observer := _Observer())):
        program, _, _ = trace_afresh(function, Arguments(args, keywords))
    saved = [
        x
        for entries in observer.saved.values()
        for x in entries
        if observer.is_part(x.storage.graph, program.traced)
    ]
    return list(_sections(sorted(saved, key=lambda x: x.location), program))


def explain(function: Callable[..., Any], /, *args: Any, **keywords: Any) -> Report:
    """Report the values that `function(*args)` saves, the writes near them, and the copies and guards."""
    found = sections(function, *args, **keywords)
    return Report(
        "\n\n".join(
            render(f"{title}:" + " none" * (not places), dict.fromkeys(places)) for title, places in found
        )
    )
