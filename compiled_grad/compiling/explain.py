"""`explain`: watch a trace save values and write near them."""

import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ..autograd.missing import Report
from ..ir.alias import Alias, alias
from ..ir.context import Location, context, setting
from ..ir.eager.history import Step
from ..ir.eager.storage import Storage
from ..ir.eager.value import Value
from ..ir.graph import Graph
from ..ir.layout import Layout, coordinates
from ..ir.sizes import Size
from ..ir.text.subscripts import Slice
from ..passes.autodiff.loop import LoopStep
from ..passes.autodiff.tape import Tape
from .arguments import Arguments
from .compiled import trace_afresh
from .findings import Finding, Findings
from .program import Program


@dataclass
class _Saved:
    """A value that an op saved for backward."""

    op: str
    location: Location
    storage: Storage
    layout: Layout
    value: weakref.ref[Value]
    writes: list[tuple[Location, Layout, Alias]] = field(default_factory=list)
    is_in_loop: bool = False

    @property
    def nbytes(self) -> Size:
        return self.layout.unexpand().size * self.storage.type.dtype.itemsize

    def __str__(self) -> str:
        text = f"{_region(self.storage, self.layout)}, {self.nbytes} bytes"
        return f"{text} an iteration" if self.is_in_loop else text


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
    return str(span.start if len(span) == 1 else Slice(span.start, span.stop, span.step))


def _kept_by(loop: LoopStep) -> Finding | None:
    """All the memory that a loop takes for its backward, beyond its operands."""
    if loop.replay and (slots := loop.iterations.checkpoints):
        each = sum(x.nbytes for x in loop.replay.state_types)
        total, how = slots * each, f"{slots} checkpoints of {each} bytes"
    else:
        tape = {x.storage for x in loop.saved.values() if not x.storage.owned}
        total, how = sum(x.type.nbytes for x in tape), f"rows for {loop.iterations.times} iterations"
    is_reported = (
        total != 0 and loop.iterations.times != 1 and (loop.iterations.checkpoints or not loop.replay)
    )
    return (
        Finding(loop.location, f"`{loop.name}` keeps {total} bytes in all: {how}", total)
        if is_reported
        else None
    )


class _Observer:
    """Notes each save and each write while a function is traced."""

    def __init__(self) -> None:
        self.saved: dict[Storage, list[_Saved]] = {}
        self.loops: dict[Graph, Finding | None] = {}  # by their bodies
        self._outer: dict[Graph, Graph | None] = {}  # of each loop's body

    def is_part(self, graph: Graph | None, whole: Graph) -> bool:
        return graph is not None and (graph is whole or self.is_part(self._outer.get(graph), whole))

    def looping(self, step: LoopStep, body: Graph, tape: Tape) -> None:
        """A value that outlasts its iteration meets the writes of later ones, and those after the loop."""
        self._outer[body] = context.graph
        self.loops[body] = _kept_by(step)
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


def _findings(saved: list[_Saved], program: Program) -> Findings:
    lent = dict(enumerate(buffer.storage for buffer in program.buffers)) | program.recipe.visible()
    borrowed = {(lent[memory], layout) for memory, layout, *_ in program.history.residuals if memory in lent}
    found = Findings([], [], [], [])
    for x in saved:
        line, region = f"line {x.location.line}", _region(x.storage, x.layout)
        found.saved.append(Finding(x.location, f"`{x.op}` saves {x}", x.nbytes))
        for writer, layout, verdict in x.writes:
            text = f"writes {_region(x.storage, layout)}; {line} saved {region}: {verdict.value}"
            found.aliases.append(Finding(writer, text))
            if verdict is not Alias.DISJOINT:
                found.copies.append(Finding(writer, f"first copies {x}, which {line} saved", x.nbytes))
        if (x.storage, x.layout) in borrowed:
            found.guards.append(Finding(x.location, f"borrows {x}", x.nbytes))
    return found


def examine(function: Callable[..., Any], /, *args: Any, **keywords: Any) -> Findings:
    with setting(observer=(observer := _Observer())):
        program, _, _ = trace_afresh(function, Arguments(args, keywords))
    saved = [
        entry
        for storage, entries in observer.saved.items()
        if observer.is_part(storage.graph, program.traced)
        for entry in entries
    ]
    found = _findings(sorted(saved, key=lambda entry: entry.location), program)
    found.saved.extend(
        x for body, x in observer.loops.items() if x and observer.is_part(body, program.traced)
    )
    return found


def explain(function: Callable[..., Any], /, *args: Any, **keywords: Any) -> Report:
    """Report the values that `function(*args)` saves, the writes near them, and the copies and guards."""
    return Report(examine(function, *args, **keywords))
