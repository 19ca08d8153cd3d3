"""Copies that are views at some sizes: `x.T.contiguous()` is `x.T` itself when `x` has one row.

A trace makes the copy at every size. That is right unless a write to one could be seen in the other.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import NamedTuple

from ..ir.alias import may_overlap
from ..ir.context import Location, context, here
from ..ir.errors import ProgramError
from ..ir.graph import Graph, Node
from ..ir.layout import Layout
from ..ir.sizes import Size
from ..tensors import Tensor, state_of
from .dimensions import Dimensions, Sizes, dimensions_of


class Copy(NamedTuple):
    graph: Graph
    source: Node
    region: Layout
    result: Node
    is_view: Callable[[Sizes], bool]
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
        dimensions.copies.append(Copy(context.graph, nodes[0], old, nodes[1], test, here()))
    return result


def assume_not(test: Callable[[Layout], bool], layout: Layout) -> None:
    """The test fails for most sizes. Those at which it holds get a trace of their own."""
    if dimensions := _dimensions(layout):
        dimensions.assume_never(lambda sizes: test(layout.substitute(sizes)), "whether it is contiguous")


def require_unseen_copies(dimensions: Dimensions, graph: Graph, visible: Collection[Node]) -> None:
    """`visible` are the outputs of `graph` that the caller gets. A transform's body is a graph of its own."""
    copies, dimensions.copies = dimensions.copies, []
    uses = {
        body: _Uses(body, visible if body is graph else body.outputs) for body in {x.graph for x in copies}
    }
    for copy in copies:
        if not any(map(copy.is_view, dimensions.extremes())):
            continue
        used = uses[copy.graph]
        made = used.position[copy.result]
        for target, other in itertools.permutations((copy.source, copy.result)):
            for write in used.writes[target]:
                hits = target is copy.result or may_overlap(write.args[0].as_view()[1], copy.region)
                if hits and made < used.position[write] < used.last[other]:
                    raise ProgramError(
                        "whether this write shows in another tensor depends on a dynamic size",
                        (copy.location, "a view at some sizes, and a copy at others"),
                        (write.location, "written here"),
                        help="clone() before reshape(), flatten() or contiguous(), so that it always copies",
                    )
        if {copy.source, copy.result} <= used.outliving and not dimensions.is_settled:
            dimensions.exceptions.append(copy.is_view)  # the caller may write to either


class _Uses:
    def __init__(self, graph: Graph, outputs: Collection[Node]) -> None:
        self.position = {node: position for position, node in enumerate(graph.nodes)}
        self.outliving = {node.as_view()[0] for node in (*graph.inputs, *outputs)}
        self.writes: dict[Node, list[Node]] = defaultdict(list)
        self.last: dict[Node, int] = defaultdict(int)  # where each storage is last read
        for position, node in enumerate(graph.nodes):
            self.last |= dict.fromkeys((arg.as_view()[0] for arg in node.args), position)
            if node.op == "write":
                self.writes[node.args[0].as_view()[0]].append(node)
        self.last |= dict.fromkeys(self.outliving, len(graph.nodes))
