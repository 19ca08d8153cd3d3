"""A function that was traced once, applied to values, and differentiated by going on with its trace."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ..core.contents import Contents
from ..core.state import State
from ..ir.context import context
from ..ir.eager.history import Step
from ..ir.eager.value import Value, full
from ..ir.graph import Graph, Node, ancestors
from ..ir.layout import Layout
from ..ir.primitives.elementwise import eq, ne, where
from ..ir.sizes import Size
from ..ir.types import bool_
from ..passes.inline import inline
from ..passes.vmap import batched_nodes, vmap


class Body(Contents):
    """The graph of `checkpoint`'s function, or with a `batch_size`, of `vmap`'s for one example.

    Each backward adds to it. Its inputs are known by their positions.
    """

    def __init__(self, name: str, batch_size: Size | None = None) -> None:
        super().__init__()
        self.name, self.batch_size = name, batch_size
        self.mapped: set[int] = set()
        self.ends: dict[int, Step] = {}  # where the history ends, for the inputs that have one outside
        self.provided: dict[State, State] = {}  # see `Trace`
        self._applied = 0  # the nodes whose checks have run

    def varying(self) -> set[Node]:
        """The functional nodes that differ between examples."""
        self.catch_up()
        graph = self.result
        return batched_nodes(graph, [graph.inputs[position] for position in self.mapped])

    def apply(
        self, outputs: Sequence[Node], given: Mapping[int, Value], after: Sequence[Value] = ()
    ) -> list[Value]:
        """Compute functional nodes from the inputs, not before the values `after` are known."""
        self.catch_up()
        whole = self.result
        checks = [node for node in whole.nodes[self._applied :] if node.is_effect]
        self._applied = len(whole.nodes)
        live = ancestors([*outputs, *checks])
        used = [position for position, node in enumerate(whole.inputs) if node in live]
        graph = Graph([whole.inputs[i] for i in used], [n for n in whole.nodes if n in live], list(outputs))
        arguments = [given[position].with_step(None) for position in used]
        if self.batch_size is not None:
            graph = vmap(
                graph, {i for i, position in enumerate(used) if position in self.mapped}, self.batch_size
            )
        elif after and context.graph is not None:
            arguments = _delayed(arguments, after)
        return inline(graph, arguments)


def _delayed(values: Sequence[Value], after: Sequence[Value]) -> list[Value]:
    """The same values, chosen by a condition that always holds, but that the compiler must wait for.

    So what is computed from them is neither merged with the forward nor moved up into it. The condition
    reads one of the values too, since those in `after` may be constants.
    """
    ready = full(True, bool_)
    for x in [*after, *values[:1]]:
        if x.layout.size != 0:
            first = x.with_step(None).view(Layout((), ()))
            ready &= eq(first, first) | ne(first, first)
    return [where(ready, x, 0) for x in values]
