"""Turn a graph for one example into a graph for a batch of them.

A node is *batched* if it depends on a batched input. It then has one more axis, in front. The others are
computed once. Writes are removed first, so a buffer becomes batched at the first write that needs it to be.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any

from compiled_grad.ir.errors import UnsupportedError
from compiled_grad.ir.graph import PRIMITIVES, Graph, Node
from compiled_grad.ir.layout import Layout
from compiled_grad.ir.primitives.memory import indexed_shape
from compiled_grad.ir.sizes import Size, loop_index
from compiled_grad.ir.types import Type, int64

from .functionalize import functionalize
from .loops.masks import masked
from .rewrite import Rewriter


def vmap(graph: Graph, inputs: Collection[int], size: Size) -> Graph:
    """The inputs at these positions, and all outputs, get a first axis of `size` examples."""
    graph, batcher = functionalize(graph), _Batcher(size)
    new: dict[Node, Node] = {}
    for position, node in enumerate(graph.inputs):
        shape = (size, *node.type.shape) if position in inputs else node.type.shape
        new[node] = batcher.graph.input(Type(shape, node.type.dtype), node.location)
    batcher.batched = batched_nodes(graph, [graph.inputs[position] for position in inputs])
    batcher.new = new
    for node in graph.nodes:
        batcher.location = node.location
        if node not in batcher.batched and node.op != "carried":
            new[node] = batcher.add(node.op, *(new[arg] for arg in node.args), **node.attrs)
        elif node.op in REFUSALS:
            raise UnsupportedError(f"vmap cannot batch {REFUSALS[node.op]}", (node.location, ""))
        else:
            new[node] = RULES[node.op](batcher, node)
    batcher.graph.outputs = [batcher.spread(node) for node in graph.outputs]
    for target, final in graph.updates.items():
        if target not in batcher.batched and final in batcher.batched:
            raise shared_write(final)
        batcher.graph.updates[new[target]] = (
            batcher.spread(final) if target in batcher.batched else new[final]
        )
    return batcher.graph.without_dead_nodes()


def batched_nodes(graph: Graph, inputs: Collection[Node]) -> set[Node]:
    batched = set(inputs)
    loops: dict[Node, set[int]] = {}
    for node in graph.nodes:
        if batched.isdisjoint(node.args):
            continue
        if node.op == "iterate":
            loops[node] = _batched_operands(node, batched)
        if node.op != "carried" or node.attrs["position"] in loops[node.args[0]]:
            batched.add(node)
    return batched


def _batched_operands(loop: Node, batched: Collection[Node]) -> set[int]:
    """The positions of those that differ between examples, from the start or after some turns."""
    body, grown = loop.attrs["body"], {i for i, arg in enumerate(loop.args) if arg in batched}
    found: set[int] = set()
    while grown != found:
        found = grown
        inner = batched_nodes(body, [body.inputs[i] for i in found])
        ends_differ = loop.attrs.get("limited") and 0 in found
        changed = (x for x, final in body.updates.items() if ends_differ or final in inner)
        grown = found | set(map(body.inputs.index, changed))
    return found


def shared_write(write: Node) -> UnsupportedError:
    return UnsupportedError(
        "vmap cannot write values that differ between examples into a tensor that all of them share",
        (write.location, "written here"),
        help="pass the tensor as a mapped argument, or make it inside the function",
    )


class _Batcher(Rewriter):
    """Its methods take nodes of the graph for one example, and return nodes of the graph for the batch."""

    def __init__(self, size: Size) -> None:
        super().__init__()
        self.size = size
        self.batched: set[Node] = set()
        self.new: dict[Node, Node] = {}

    def aligned(self, node: Node, rank: int) -> Node:
        """Ready to broadcast against a batch of examples that have `rank` axes."""
        shape = node.type.shape
        examples = self.size if node in self.batched else 1
        return self.reshape(self.new[node], (examples, *(1,) * (rank - len(shape)), *shape))

    def spread(self, node: Node) -> Node:
        """With the batch axis, whether or not the examples differ."""
        return self.expand(self.new[node], (self.size, *node.type.shape))

    def layout(self, node: Node) -> Layout:
        """The same region in each example of the node's first operand."""
        layout: Layout = node.attrs["layout"]
        return layout.splice(0, 0, (self.size,), (node.args[0].type.size,))

    def indices(self, indices: Sequence[Node]) -> list[Node]:
        """An index that picks each example's own part, followed by the given ones."""
        rank = max((len(index.type.shape) for index in indices), default=0)
        example = self.reshape(self.add("iota", size=self.size), (self.size, *(1,) * rank))
        return [example, *(self.aligned(index, rank) for index in indices)]

    def broadcasting(self, node: Node, **attrs: Any) -> Node:
        operands = (self.aligned(arg, len(node.type.shape)) for arg in node.args)
        return self.add(node.op, *operands, **node.attrs | attrs)

    def over_axes(self, node: Node) -> Node:
        return self.broadcasting(node, axes=tuple(axis + 1 for axis in node.attrs["axes"]))

    def along_axis(self, node: Node) -> Node:
        return self.broadcasting(node, axis=node.attrs["axis"] + 1)

    def viewing(self, node: Node) -> Node:
        return self.view(self.new[node.args[0]], self.layout(node))

    def gather(self, node: Node) -> Node:
        table, (example, *indices) = node.args[0], self.indices(node.args[1:])
        return self.add("gather", self.new[table], *[example] * (table in self.batched), *indices)

    def update(self, node: Node) -> Node:
        base, value, *indices = node.args
        region = indexed_shape(node.attrs["layout"].shape, [index.type.shape for index in indices])
        operands = [self.spread(base), self.aligned(value, len(region))]
        operands += self.indices(indices) if indices else []
        return self.add("update", *operands, **node.attrs | {"layout": self.layout(node)})

    def loop(self, node: Node) -> Node:
        attrs, positions = dict(node.attrs), _batched_operands(node, self.batched)
        operands = [self.spread(x) if i in positions else self.new[x] for i, x in enumerate(node.args)]
        if not (attrs.get("limited") and 0 in positions):
            return self.add(
                "iterate", *operands, **attrs | {"body": vmap(attrs["body"], positions, self.size)}
            )
        # Each example keeps its limit, and the loop gets the highest as a new first operand.
        attrs.setdefault("index", loop_index(attrs["times"]))
        body = vmap(masked(attrs["body"], attrs["index"]), positions, self.size)
        limits, inner = body.inputs[0], Rewriter(body, node.location)
        body.inputs = [Node("input", (), {}, node.args[0].type, node.location), *body.inputs]
        if limits in body.updates:
            body.updates[body.inputs[0]] = _highest(inner, body.updates[limits])
        return self.add("iterate", _highest(self, operands[0]), *operands, **attrs | {"body": body})

    def carried(self, node: Node) -> Node:
        loop = self.new[node.args[0]]
        position = node.attrs["position"] + len(loop.args) - len(node.args[0].args)
        return self.add("carried", loop, position=position, type=loop.args[position].type)

    def check(self, node: Node) -> Node:
        """Holds if it does for every example, and shows the detail of the first for which it does not."""
        holds, detail = map(self.spread, node.args)
        beyond, examples = self.full(self.size, Type((), int64)), self.add("iota", size=self.size)
        first = self.add("amin", self.add("where", holds, beyond, examples), axes=(0,))
        operands = self.add("amin", holds, axes=(0,)), self.add("gather", detail, first)
        return self.add("check", *(self.reshape(x, ()) for x in operands), **node.attrs)


def _highest(rewriter: Rewriter, limits: Node) -> Node:
    return rewriter.reshape(rewriter.add("amax", limits, axes=(0,)), ())


RULES: dict[str, Callable[[_Batcher, Node], Node]] = {
    **{op: _Batcher.broadcasting for op, primitive in PRIMITIVES.items() if primitive.elementwise},
    **dict.fromkeys(("sum", "prod", "amax", "amin", "contract"), _Batcher.over_axes),
    **dict.fromkeys(("cumsum", "argsort"), _Batcher.along_axis),
    "view": _Batcher.viewing,
    "gather": _Batcher.gather,
    "update": _Batcher.update,
    "check": _Batcher.check,
    "iterate": _Batcher.loop,
    "carried": _Batcher.carried,
}
REFUSALS = {"halt": "a graph whose checks have been merged"}
# These have no operands, or do not outlast `functionalize`.
NEVER_BATCHED = ("full", "empty", "constant", "iota", "copy", "write", "loop", "kernel")
