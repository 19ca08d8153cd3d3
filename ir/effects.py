"""What nodes and graphs write, loops included."""

from typing import NamedTuple

from .context import Location
from .graph import Graph, Node
from .layout import Layout, contiguous
from .sizes import Size, at_most, loop_indices, slope, substitute


class Write(NamedTuple):
    """A region of a storage that a node changes."""

    storage: Node
    layout: Layout
    location: Location
    is_certain: bool  # that it changes each element of the layout, not just some


def written_operands(node: Node) -> list[Node]:
    if (effect := node.primitive.effect) == "writes in body":
        body = node.attrs["body"]
        changed = written_inputs(body) | body.updates.keys()
        return [operand for operand, inner in zip(node.args, body.inputs) if inner in changed]
    return [node.args[0]] if effect == "writes first" else []


def written_inputs(graph: Graph) -> set[Node]:
    storages = {target.view_chain()[0] for node in graph.nodes for target in written_operands(node)}
    return storages.intersection(graph.inputs)


def updates(graph: Graph) -> list[Write]:
    """The regions of its inputs that a functional graph may change."""
    found = []
    for start, node in graph.updates.items():
        while node.op == "update":
            found.append(Write(start, node.attrs["layout"], node.location, len(node.args) == 2))
            node = node.args[0]
        if node is not start:
            found.append(Write(start, contiguous(start.type.shape), node.location, False))
    return found


def writes(node: Node) -> list[Write]:
    """The regions that a node of a trace changes. A trace has no views of views."""
    if not node.is_writer:
        return []
    if node.primitive.effect == "writes first":
        return [Write(*node.args[0].as_view(), node.location, len(node.args) == 2)]
    body, found = node.attrs["body"], []
    operands = dict(zip(body.inputs, node.args))
    stored = [Write(x, contiguous(x.type.shape), node.location, False) for x in body.updates]
    for inner, layout, location, is_certain in [*stored, *(w for x in body.nodes for w in writes(x))]:
        if inner in operands:
            swept = sweep(layout, node.attrs.get("index", 0))
            region = swept.unexpand() if swept else contiguous(inner.type.shape)
            is_certain &= bool(swept) and not node.attrs.get("limited")
            found.append(Write(operands[inner], region, location, is_certain))
    return found


def sweep(layout: Layout, index: Size) -> Layout | None:
    """Where a layout lies in each iteration of a loop, along a new first axis, if strides can say that."""
    for name in loop_indices([index]):
        step = slope(layout.offset, name)
        if step is None or loop_indices([step]) or not (step == 0 or at_most(1, name.times)):
            return None
        first = layout._replace(offset=substitute(layout.offset, {name: 0}))
        return first.splice(0, 0, (rows(name.times),), (step,))
    return layout


def rows(times: Size) -> Size:
    """How many rows a tensor needs to have one for each iteration. A count may be 0, and a size may not."""
    return times if at_most(1, times) else times + 1
