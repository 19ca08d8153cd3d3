"""Cut a differentiated graph into a forward, and a backward that runs in a later call."""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from compiled_grad.ir.alias import may_overlap
from compiled_grad.ir.context import Location
from compiled_grad.ir.effects import updates
from compiled_grad.ir.errors import UnsupportedError
from compiled_grad.ir.graph import Graph, Node, ancestors
from compiled_grad.ir.layout import Layout, contiguous
from compiled_grad.ir.sizes import estimate, symbol, symbols
from compiled_grad.ir.types import Type, bool_

from ..functionalize import functionalize


class Borrowed(NamedTuple):
    """A part of an input that the backward borrows, and the line that needs it."""

    input: int
    layout: Layout
    location: Location


class Pair(NamedTuple):
    """The forward returns its results, then the saved values.

    The backward takes the saved values, the borrowed inputs and the cotangents, and returns the gradients.
    It is right only while nothing has written to the regions in `guards`.
    """

    forward: Graph
    backward: Graph
    saved: list[Node]
    borrowed: list[int]
    guards: list[Borrowed]


def split(joint: Graph, cotangents: int, results: int, lenders: Collection[int] = ()) -> Pair:
    """The last inputs of `joint` are cotangents, and its outputs after the results are gradients.

    What the backward needs of the inputs in `lenders` is borrowed. Anything else is saved.
    """
    joint = functionalize(joint)
    joint.updates = {target: _stored(final) for target, final in joint.updates.items()}
    count = len(joint.inputs) - cotangents
    inputs, seeds = joint.inputs[:count], joint.inputs[count:]
    late = set(seeds)
    for node in joint.nodes:
        if not late.isdisjoint(node.args):
            late.add(node)
    for final in late.intersection(joint.updates.values()):
        raise UnsupportedError(
            "a separate backward cannot write to a tensor outside it", (final.location, "")
        )
    checks = [node for node in joint.nodes if node.is_effect]
    early_checks = [node for node in checks if node not in late]
    early = ancestors([*inputs, *joint.outputs[:results], *joint.updates.values(), *early_checks])
    early = joint.with_results(early)
    positions, written = {node: i for i, node in enumerate(inputs)}, updates(joint)

    def borrowable(node: Node, reader: Node) -> Borrowed | None:
        base, layout = node.as_region()
        if base not in positions or positions[base] not in lenders:
            return None
        if any(w.storage is base and may_overlap(w.layout, layout) for w in written):
            return None
        return Borrowed(positions[base], layout, reader.location)

    saved: dict[Node, None] = {}
    guards: dict[Borrowed, None] = {}
    repeated: set[Node] = set()  # the nodes that the backward computes itself
    wanted = [(node, node) for node in (*joint.outputs[results:], *filter(late.__contains__, checks))]
    while wanted:
        node, reader = wanted.pop()
        if region := borrowable(node, reader):
            guards[region] = None
            repeated |= ancestors([node])
        elif node.as_region()[0] in early and not _is_free(node):
            saved[node] = None
        elif node not in repeated:
            repeated.add(node)
            wanted += [(arg, reader if node.op == "view" else node) for arg in node.args]
    # An input that is saved whole serves for its other regions too.
    guarded = [guard for guard in guards if inputs[guard.input] not in saved]
    borrowed = sorted({guard.input for guard in guarded})
    order = {node: i for i, node in enumerate(joint.inputs + joint.nodes)}
    kept = sorted(saved, key=order.__getitem__)
    forward = Graph(inputs, [n for n in joint.nodes if n not in late], joint.outputs[:results], joint.updates)
    lent = [inputs[position] for position in borrowed]
    kept += _size_carriers(forward, [*kept, *lent])
    forward.outputs += kept
    nodes = [node for node in joint.nodes if node in repeated and node not in saved]
    backward = _extract([*kept, *lent, *seeds], nodes, joint.outputs[results:])
    return Pair(forward.without_dead_nodes(), backward, kept, borrowed, guarded)


def _stored(node: Node) -> Node:
    """Look through a write that replaces everything, to the finer writes that made its value."""
    if node.op != "update" or len(node.args) > 2 or node.attrs.get("accumulate"):
        return node
    is_whole = node.attrs["layout"].canonical() == contiguous(node.type.shape).canonical()
    return (
        node.args[1] if is_whole and node.args[1].op == "update" and node.args[1].type == node.type else node
    )


def _is_free(node: Node) -> bool:
    """Whether making it again costs less than keeping it."""
    if node.op == "view":
        return estimate(node.type.size) >= estimate(node.args[0].type.size) or _is_free(node.as_region()[0])
    return node.kind == "generator" or node.op == "constant"


def _size_carriers(forward: Graph, passed: Sequence[Node]) -> list[Node]:
    """Empty tensors that tell the backward the sizes which no other value of the forward shows."""
    shown = [size for node in passed for size in node.type.shape]
    return [
        forward.add("full", (), {"value": False, "type": Type((size, 0), bool_)}, forward.inputs[0].location)
        for size in map(symbol, symbols(size for node in forward.inputs for size in node.type.shape))
        if size not in shown
    ]


def _extract(inputs: Sequence[Node], nodes: Iterable[Node], outputs: Iterable[Node]) -> Graph:
    graph = Graph()
    new = {node: graph.input(node.type, node.location) for node in inputs}
    for node in nodes:
        new[node] = graph.add(node.op, (new[arg] for arg in node.args), node.attrs, node.location)
    graph.outputs = [new[node] for node in outputs]
    return graph.without_dead_nodes()
