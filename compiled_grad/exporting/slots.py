"""Give each stretch of captured memory one slot, so that tensors which overlap go on doing so."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..compiling.trace import Buffer
from ..core.state import State
from ..ir.eager.storage import Storage
from ..ir.graph import Graph, Node
from ..ir.layout import Layout, contiguous, inverse_order, invert
from .bundle import Slot
from .naming import Labels
from .traces import TracedFunction


class _Span(NamedTuple):
    """The elements of a storage that are one input of a trace."""

    start: int
    stop: int
    buffer: Buffer
    states: list[State]


class _Home(NamedTuple):
    """Where in a slot a traced buffer lies."""

    slot: Slot
    in_memory_order: Layout  # a view of the slot
    offset: int  # of the buffer in that view


class Slots:
    """The slots of all of a module's functions. `unused` names the models' tensors that lie in none."""

    def __init__(self, traces: Sequence[TracedFunction], labels: Labels) -> None:
        self._homes: dict[Buffer, _Home] = {}
        spans: dict[Storage, list[_Span]] = defaultdict(list)
        for trace in traces:
            for buffer in trace.program.buffers:
                if buffer.members[0].index >= trace.program.fresh:
                    states = [trace.states[member.index] for member in buffer.members]
                    home, start = buffer.locate(trace.states)
                    stop = start + int(buffer.storage.type.size)
                    spans[home].append(_Span(start, stop, buffer, states))
        made = dict(self._add(group, labels) for found in spans.values() for group in _overlapping(found))
        self.all = [made[state] for state in labels.in_order(made)]
        self.unused = [name for name, x in labels.of_models.items() if x.variable.storage not in spans]

    def _add(self, spans: list[_Span], labels: Labels) -> tuple[State, Slot]:
        """The slot is one of the tensors if that holds the others, and otherwise the bare memory."""
        start, stop = spans[0].start, max(span.stop for span in spans)
        states = labels.in_order(state for span in spans for state in span.states)
        owners = [state for state in states if state.layout.shift(-start).covers(stop - start)]
        state = (owners or states)[0]
        layout = state.layout.shift(-start) if owners else contiguous((stop - start,))
        name, role = labels[state]
        if any(labels[other].role == "parameter" for other in states):
            role = "parameter"
        memory = state.variable.storage.data.reshape(-1)[start:stop]
        value = memory.reshape(invert(layout).shape).transpose(inverse_order(layout.order)).copy()
        slot = Slot(name if owners else f"{name}.storage", value, role, bool(owners) and state.is_complex)
        self._homes |= {span.buffer: _Home(slot, invert(layout), span.start - start) for span in spans}
        return state, slot

    def of(self, buffer: Buffer) -> Slot:
        return self._homes[buffer].slot

    def view(self, graph: Graph, slot: Node, buffer: Buffer) -> Node:
        """The buffer, in the node that stands for its slot."""
        _, in_memory_order, offset = self._homes[buffer]
        memory = graph.view(slot, in_memory_order, slot.location)
        return graph.view(memory, contiguous(buffer.storage.type.shape).shift(offset), slot.location)


def _overlapping(spans: list[_Span]) -> Iterator[list[_Span]]:
    group: list[_Span] = []
    stop = 0
    for span in sorted(spans, key=lambda span: span[:2]):
        if group and span.start >= stop and span[:2] != group[-1][:2]:
            yield group
            group = []
        group.append(span)
        stop = max(stop, span.stop)
    yield group
