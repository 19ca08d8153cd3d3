"""Kernels while they are being formed, and their final form as a graph."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from compiled_grad.ir.graph import Graph, Node
from compiled_grad.ir.sizes import Shape
from compiled_grad.ir.types import Type


@dataclass(eq=False, slots=True)
class Term:
    """One op of a kernel. A `load` or a `store` has a `source`, and a `layout` over the kernel's space.

    The source is a value until writes are placed, and from then on the node that names a buffer.
    """

    op: str
    args: Sequence[Term]
    origin: Node  # gives the attributes, the dtype and the source line
    source: Any = None
    layout: Any = None


@dataclass(eq=False)
class Kernel:
    """Runs its terms at each point of `shape`. A reduction among them is over `axes`."""

    shape: Shape
    terms: list[Term]
    axes: tuple[int, ...] = ()
    # "contract" takes only an epilogue. "indexed" and "call" take nothing.
    # "host" is no kernel, but a `halt` or a loop.
    kind: str = "map"

    def __post_init__(self) -> None:
        if any(term.op == "gather" for term in self.terms):
            self.kind = "indexed"

    @property
    def outer_shape(self) -> Shape:
        return tuple(1 if a in self.axes else size for a, size in enumerate(self.shape))

    @property
    def loads(self) -> list[Term]:
        return [term for term in self.terms if term.op == "load"]

    @property
    def stores(self) -> list[Term]:
        return [term for term in self.terms if term.op == "store"]


@dataclass
class Schedule:
    """A graph as a list of kernels, in the order in which they run."""

    inputs: list[Node]
    kernels: list[Kernel]
    outputs: list[Node]
    heirs: dict[Node, Node] = field(default_factory=dict)  # the update that takes over a value's buffer


def reachable(roots: Iterable[Term], terms: Sequence[Term]) -> list[Term]:
    """Those of `terms`, which are in order, that the roots need."""
    needed = set(roots)
    for term in reversed(terms):
        if term in needed:
            needed.update(term.args)
    return [term for term in terms if term in needed]


def to_graph(schedule: Schedule) -> Graph:
    graph = Graph(list(schedule.inputs))
    buffers = {node: node for node in graph.inputs}

    def buffer(name: Node) -> Node:
        if name not in buffers:
            op, attrs = ("constant", name.attrs) if name.op == "constant" else ("empty", {"type": name.type})
            buffers[name] = graph.add(op, (), attrs, name.location)
        return buffers[name]

    for kernel in schedule.kernels:
        origin = kernel.terms[-1].origin
        if kernel.kind == "host":
            op = "loop" if origin.op == "iterate" else origin.op
            graph.add(
                op, [buffer(term.source) for term in kernel.terms[-1].args], origin.attrs, origin.location
            )
        else:
            names = list(dict.fromkeys(term.source for term in kernel.loads + kernel.stores))
            main = next((term for term in kernel.terms if term.op == "contract"), kernel.stores[0])
            graph.add("kernel", map(buffer, names), {"body": _body(kernel, names)}, main.origin.location)
    graph.outputs = [buffer(name) for name in schedule.outputs]
    return graph


def _body(kernel: Kernel, names: list[Node]) -> Graph:
    body = Graph()
    buffers = {name: body.input(name.type, name.location) for name in names}
    nodes: dict[Term, Node] = {}
    attrs: dict[str, Any]
    written = {store.source for store in kernel.stores}

    def view(term: Term) -> Node:
        base = (
            buffers[term.source]
            if term.source
            else body.add("iota", (), term.origin.attrs, term.origin.location)
        )
        return body.add("view", [base], {"layout": term.layout.canonical()}, term.origin.location)

    # Stores come last: every load sees the buffers as they were before the kernel.
    for term in sorted(kernel.terms, key=lambda term: term.op == "store"):
        origin, args = term.origin, [nodes[arg] for arg in term.args]
        if term.op in ("load", "position"):
            nodes[term] = view(term)
            if term.source in written and any(term in store.args for store in kernel.stores[1:]):
                # A view would see the earlier stores.
                nodes[term] = body.add("copy", [nodes[term]], {}, origin.location)
        elif term.op == "store":
            attrs = {x: True for x in ("accumulate", "distinct") if len(args) > 1 and origin.attrs.get(x)}
            body.add("write", [view(term), *args], attrs, origin.location)
        elif term.op == "full":
            attrs = origin.attrs | {"type": Type(term.layout.shape, origin.type.dtype)}
            nodes[term] = body.add("full", (), attrs, origin.location)
        else:
            attrs = origin.attrs | {"axes": kernel.axes} if origin.is_reduction else origin.attrs
            nodes[term] = body.add(term.op, args, attrs, origin.location)
    return body
