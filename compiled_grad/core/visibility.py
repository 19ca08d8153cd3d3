"""Copies that are views at some sizes: `x.T.contiguous()` is `x.T` itself when `x` has one row.

A trace makes the copy at every size. That is right unless a write to one could be seen in the other.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from ..ir import effects
from ..ir.alias import may_overlap
from ..ir.context import Location, context, here
from ..ir.errors import ProgramError
from ..ir.graph import Graph, Node
from ..ir.layout import Layout
from ..ir.sizes import Size
from .dimensions import Dimensions, Sizes, dimensions_of
from .tensor import Tensor, state_of


class Copy(NamedTuple):
    """A copy in the graph, and the sizes at which PyTorch would give a view instead."""

    graph: Graph
    source: Node
    region: Layout
    result: Node
    is_view: Callable[[Sizes], bool]
    sizes: tuple[Size, ...]  # that the test looks at
    location: Location


def _dimensions(layout: Layout) -> Dimensions | None:
    return dimensions_of([*layout.shape, *layout.strides]) if context.graph else None


def copied(source: Tensor, result: Tensor, is_view: Callable[[Layout, tuple[Size, ...]], object]) -> Tensor:
    """Note that `result` would be a view at the sizes where `is_view` holds for a layout and a new shape."""
    state, made = state_of(source), state_of(result)
    if context.graph and (dimensions := _dimensions(state.layout)):
        old, new = state.layout, made.layout

        def test(sizes: Sizes) -> bool:
            return bool(is_view(old.substitute(sizes), new.substitute(sizes).shape))

        nodes = state.variable.storage.data, made.variable.storage.data
        sizes = *old.shape, *old.strides, *new.shape
        dimensions.copies.append(Copy(context.graph, nodes[0], old, nodes[1], test, sizes, here()))
    return result


def assume_not(test: Callable[[Layout], bool], layout: Layout) -> None:
    """The test fails for most sizes. Those at which it holds get a trace of their own."""

    def holds(sizes: Sizes) -> bool:
        return test(layout.substitute(sizes))

    if (dimensions := _dimensions(layout)) and dimensions.may_hold(holds, [*layout.shape, *layout.strides]):
        dimensions.assume_never(holds, "whether it is contiguous")


def require_unseen_copies(dimensions: Dimensions, graph: Graph, visible: Collection[Node]) -> None:
    """`visible` are the outputs of `graph` that the caller gets. A transform's body is a graph of its own."""
    copies, dimensions.copies = dimensions.copies, []
    families: dict[Node, list[Copy]] = defaultdict(list)  # by the storage that all of them may be views of
    made_by: dict[Node, Copy] = {}
    for copy in copies:
        if dimensions.may_hold(copy.is_view, copy.sizes):
            parent = made_by.get(copy.source, copy)
            made_by[copy.result] = copy._replace(source=parent.source, region=parent.region)
            families[parent.source].append(made_by[copy.result])
    bodies = {copy.graph for copy in made_by.values()}
    uses = {body: _Uses(body, visible if body is graph else body.outputs) for body in bodies}
    for source, family in families.items():
        used = uses[family[0].graph]
        _require_unseen(source, family, used)
        kept = used.outliving.intersection([source, *(copy.result for copy in family)])
        if len(kept) > 1 and not dimensions.is_settled:  # the caller may write to one, and read another
            dimensions.exceptions += (copy.is_view for copy in family)


def _require_unseen(source: Node, family: Sequence[Copy], used: _Uses) -> None:
    writes: list[tuple[Node, Layout, Copy | None]] = [
        *((write, region, None) for write, region in used.writes[source]),
        *((write, copy.region, copy) for copy in family for write, _ in used.writes[copy.result]),
    ]
    for write, region, written in writes:
        now = used.position[write]
        reads_from = now if write.op == "loop" else now + 1  # a loop may read after its own write
        others = (x for x in family if x is not written)
        live = (x for x in others if used.position[x.result] < now and reads_from <= used.last[x.result])
        seen = written if written and reads_from <= used.last[source] else None
        if copy := seen or next((x for x in live if may_overlap(region, x.region)), None):
            raise ProgramError(
                "whether this write shows in another tensor depends on a dynamic size",
                (copy.location, "a view at some sizes, and a copy at others"),
                (write.location, "written here"),
                help="clone() the result of reshape(), flatten() or contiguous(), to be sure of a copy",
            )


class _Uses:
    """Where each storage of a graph is read and written, and whether it outlives the call."""

    def __init__(self, graph: Graph, outputs: Collection[Node]) -> None:
        self.position = {node: position for position, node in enumerate(graph.nodes)}
        self.outliving = {node.as_view()[0] for node in (*graph.inputs, *outputs)}
        self.writes: dict[Node, list[tuple[Node, Layout]]] = defaultdict(list)
        self.last: dict[Node, int] = defaultdict(int)  # where each storage is last read
        for position, node in enumerate(graph.nodes):
            self.last |= dict.fromkeys((arg.as_view()[0] for arg in node.args), position)
            for write in effects.writes(node):
                self.writes[write.storage].append((node, write.layout))
        self.last |= dict.fromkeys(self.outliving, len(graph.nodes))
