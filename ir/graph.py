"""Primitives, nodes and graphs.

Every node that is not a view has storage of its own. A `view` shares its operand's, a `write` changes
it, and any other node reads its operands as they are at its place in the list. A graph without writes
is *functional*: there, a node stands for one value.

A node with several results is the operand of one `result` node for each that is used, and of nothing else.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, Literal, NamedTuple

import numpy as np

from .context import Location, here
from .layout import Layout, compose, contiguous
from .types import NOTHING, DType, Scalar, Type

# How a primitive's result follows from its operands. Python 3.11 is slow to look up an enum.
OpKind = Literal[
    "buffer",  # no operands: memory that is given, or left as it is
    "generator",  # no operands: each element follows from its position, so none need be stored
    "view",
    "elementwise",
    "reduction",  # over `axes`, by its monoid
    "region",  # by a `body`, whose inputs are the operands
    "other",
]
# What it does in place of having a result. A region writes the operands that its body does.
Effect = Literal["raises", "writes first", "writes in body"]


class Monoid(NamedTuple):
    """The elementwise primitive by which a reduction combines elements, and what it gives for none."""

    op: str
    identity: Callable[[DType], Scalar]


COSTLY = 16  # the cost of a division or a math function


@dataclass(frozen=True)
class Primitive:
    """All that is known of an op, but for the code of its kernel."""

    infer: Callable[..., Type]  # from the operands' types and the attributes
    evaluate: Callable[..., Any]  # from NumPy arrays and the attributes
    derivatives: tuple[Callable[..., Any] | None, ...] = ()  # one per operand: see history.RuleStep
    kind: OpKind = "other"
    batch: Callable[[Any, Node], Node] | None = None  # see `batching`
    effect: Effect | None = None
    monoid: Monoid | None = None
    cost: int = 1  # of an element, in additions
    is_exact: bool = True  # whether a kernel rounds it as NumPy does
    takes_halves: bool = False  # whether its kernel works on half types as they are
    first_checked: int | None = None  # from here on, integer operands are indices or divisors


PRIMITIVES: dict[str, Primitive] = {}
_INPUT = Primitive(NotImplemented, NotImplemented, kind="buffer")  # which no graph adds or evaluates
type_of = attrgetter("type")


@dataclass(eq=False, slots=True, repr=False)
class Node:
    """One use of a primitive, with its operands, its result's type and the user's line."""

    op: str
    args: tuple[Node, ...]
    attrs: dict[str, Any]
    type: Type
    location: Location

    @property
    def primitive(self) -> Primitive:
        return PRIMITIVES.get(self.op, _INPUT)

    @property
    def kind(self) -> OpKind:
        return PRIMITIVES.get(self.op, _INPUT).kind

    @property
    def is_elementwise(self) -> bool:
        return PRIMITIVES.get(self.op, _INPUT).kind == "elementwise"

    @property
    def is_reduction(self) -> bool:
        return PRIMITIVES.get(self.op, _INPUT).kind == "reduction"

    @property
    def is_effect(self) -> bool:
        return self.type is NOTHING

    @property
    def is_writer(self) -> bool:
        return PRIMITIVES.get(self.op, _INPUT).effect in ("writes first", "writes in body")

    @property
    def monoid(self) -> Monoid:
        """How this node, which must be a reduction, combines its elements."""
        assert self.primitive.monoid
        return self.primitive.monoid

    def as_view(self) -> tuple[Node, Layout]:
        """A base and a layout over it: for a node that is no view, itself and the whole of it."""
        return (
            (self.args[0], self.attrs["layout"]) if self.op == "view" else (self, contiguous(self.type.shape))
        )

    def as_composed_view(self) -> tuple[Node, Layout]:
        """The same, through as many views of views as one layout can express."""
        base, layout = self.as_view()
        while base.op == "view" and (composed := compose(layout, base.attrs["layout"])):
            base, layout = base.args[0], composed
        return base, layout

    def as_region(self) -> tuple[Node, Layout]:
        """The node behind a chain of views, and a layout over it that holds all their elements."""
        base, layout = self.as_composed_view()
        return base.as_region() if base.op == "view" else (base, layout)

    def view_chain(self) -> tuple[Node, list[Node]]:
        """The node whose storage this one has, and the views that lead from there to it."""
        node, views = self, []
        while node.op == "view":
            views.append(node)
            node = node.args[0]
        return node, views[::-1]

    def __repr__(self) -> str:
        return f"<{self.op} {self.type} at {self.location}>"


@dataclass(eq=False, repr=False)
class Graph:
    """Nodes in the order in which they run, with inputs and outputs. `str` gives the text form."""

    inputs: list[Node] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    outputs: list[Node] = field(default_factory=list)
    updates: dict[Node, Node] = field(default_factory=dict)  # functional form: what an input ends up holding

    def input(self, type: Type, location: Location | None = None) -> Node:
        self.inputs.append(Node("input", (), {}, type, location or here()))
        return self.inputs[-1]

    def add(self, op: str, args: Iterable[Node], attrs: dict[str, Any], location: Location) -> Node:
        args = tuple(args)
        type = PRIMITIVES[op].infer(*map(type_of, args), **attrs)
        self.nodes.append(Node(op, args, attrs, type, location))
        return self.nodes[-1]

    def view(self, base: Node, layout: Layout, location: Location) -> Node:
        if layout.is_identity(base.type.shape):
            return base
        return self.add("view", [base], {"layout": layout.canonical()}, location)

    def finish(self, like: Graph, new: Mapping[Node, Node]) -> Graph:
        """Take over the outputs and updates of the graph that this one was rewritten from."""
        self.outputs = [new[node] for node in like.outputs]
        self.updates |= {target: new[value] for target, value in like.updates.items()}
        return self

    @property
    def has_loops(self) -> bool:
        """Whether it has an `iterate`, which is what a loop is in a functional graph."""
        return any(node.op == "iterate" for node in self.nodes)

    @property
    def live_out(self) -> list[Node]:
        """The values that outlive the graph: its outputs, and the new contents of its inputs."""
        return [*self.outputs, *self.updates.values()]

    def all_nodes(self) -> Iterator[Node]:
        """Its nodes and those of its bodies, each body right after the node that holds it."""
        for node in self.nodes:
            yield node
            if "body" in node.attrs:
                yield from node.attrs["body"].all_nodes()

    def results(self) -> dict[Node, dict[int, Node]]:
        """For each node with several results, those that are taken, by position."""
        found: dict[Node, dict[int, Node]] = defaultdict(dict)
        for node in self.nodes:
            if node.op == "result":
                found[node.args[0]][node.attrs["position"]] = node
        return found

    def with_results(self, nodes: set[Node]) -> set[Node]:
        """The nodes, and every `result` of those among them that have several."""
        return nodes | {node for node in self.nodes if node.op == "result" and node.args[0] in nodes}

    def outline(self, describe: Callable[[dict[str, Any]], Any]) -> tuple[Any, ...]:
        """All that decides what the graph computes, with numbers for nodes and attributes as described."""
        number = {node: n for n, node in enumerate([*self.inputs, *self.nodes])}.__getitem__
        return (
            tuple(map(type_of, self.inputs)),
            tuple((node.op, describe(node.attrs), *map(number, node.args)) for node in self.nodes),
            tuple(map(number, self.outputs)),
            tuple(tuple(map(number, update)) for update in self.updates.items()),
        )

    def without_dead_nodes(self) -> Graph:
        effects = [node for node in self.nodes if node.is_effect]
        live = ancestors([*self.live_out, *effects])
        nodes = [node for node in self.nodes if node in live]
        return Graph(list(self.inputs), nodes, list(self.outputs), dict(self.updates))

    def __str__(self) -> str:
        from .printer import format_graph

        return format_graph(self)


def attribute_key(attrs: dict[str, Any]) -> Hashable:
    """A hashable key, which is equal only for attributes that mean the same."""
    return *attrs, *map(_hashable, attrs.values())


def _hashable(value: Any) -> Hashable:
    if isinstance(value, np.ndarray):
        return id(value)  # contents are no part of a compiled module, so equal ones may differ next time
    if isinstance(value, Graph):
        return value.outline(attribute_key)
    return repr(value) if isinstance(value, float) else value  # tells -0.0 from 0.0, and NaN equals NaN


def ancestors(roots: Iterable[Node], stop: Callable[[Node], bool] = lambda node: False) -> set[Node]:
    """The roots and all that they are computed from, not looking behind nodes where `stop` holds."""
    found, stack = set(), list(roots)
    while stack:
        node = stack.pop()
        if node not in found:
            found.add(node)
            if not stop(node):
                stack += node.args
    return found
