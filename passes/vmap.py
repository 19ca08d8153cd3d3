"""Turn a graph for one example into a graph for a batch of them.

A node is *batched* if it depends on a batched input. It then has one more axis, in front. The others are
computed once. Writes are removed first, so a buffer becomes batched at the first write that needs it to be.
"""

from collections.abc import Collection

from compiled_grad.ir.batching import Batcher
from compiled_grad.ir.builder import Builder
from compiled_grad.ir.errors import UnsupportedError
from compiled_grad.ir.graph import Graph, Node
from compiled_grad.ir.layout import Layout
from compiled_grad.ir.sizes import Size, loop_index
from compiled_grad.ir.types import Type

from .calls import inlined
from .functionalize import functionalize
from .loops.masks import masked
from .rewrite import is_carried

# These calls take any leading axes as a batch. Another's attributes are those for one example.
_OF_BATCHES = (
    "lu",
    "solve",
    "solve_lower",
    "cholesky",
    "qr",
    "eigh",
    "svd",
    "complex_lu",
    "schur",
    "exact_product",
)


def vmap(graph: Graph, inputs: Collection[int], size: Size) -> Graph:
    """The inputs at these positions, and all outputs, get a first axis of `size` examples."""
    graph = inlined(functionalize(graph), _stays_a_call)
    batcher = Batcher(size, batched_nodes(graph, [graph.inputs[position] for position in inputs]))
    new = batcher.new
    for position, node in enumerate(graph.inputs):
        shape = (size, *node.type.shape) if position in inputs else node.type.shape
        new[node] = batcher.graph.input(Type(shape, node.type.dtype), node.location)
    for node in graph.nodes:
        batcher.location = node.location
        new[node] = _batch(batcher, node)
    batcher.graph.outputs = [batcher.spread(node) for node in graph.outputs]
    for target, final in graph.updates.items():
        if target not in batcher.batched and final in batcher.batched:
            raise shared_write(final)
        batcher.graph.updates[new[target]] = (
            batcher.spread(final) if target in batcher.batched else new[final]
        )
    return batcher.graph.without_dead_nodes()


def _stays_a_call(call: Node) -> bool:
    return call.attrs["name"] in (*_OF_BATCHES, "fft")


def _batch(batcher: Batcher, node: Node) -> Node:
    args = [batcher.new[arg] for arg in node.args]
    if node.op == "result" and node in batcher.batched and node.args[0].attrs.get("name") == "fft":
        return _swapped(batcher, batcher.result(args[0], 0))
    if node.op == "result":  # its loop may have got a new first operand
        position = node.attrs["position"] + len(args[0].args) - len(node.args[0].args)
        return batcher.result(args[0], position)
    if node not in batcher.batched:
        return batcher.add(node.op, *args, **node.attrs)
    if rule := {"iterate": _batch_loop, "call": _batch_call}.get(node.op, node.primitive.batch):
        return rule(batcher, node)
    raise UnsupportedError(f"vmap cannot batch `{node.op}`", (node.location, ""))


def batched_nodes(graph: Graph, inputs: Collection[Node]) -> set[Node]:
    batched = set(inputs)
    loops: dict[Node, set[int]] = {}
    for node in graph.nodes:
        if batched.isdisjoint(node.args):
            continue
        if node.op == "iterate":
            loops[node] = _batched_operands(node, batched)
        if not is_carried(node) or node.attrs["position"] in loops[node.args[0]]:
            batched.add(node)
    return batched


def _batched_operands(loop: Node, batched: Collection[Node]) -> set[int]:
    """The positions of those that differ between examples, from the start or after some iterations."""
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


def _batch_call(batcher: Batcher, node: Node) -> Node:
    """A matrix that all examples share is to be factored once, so then no kernel may know the name."""
    if node.attrs["name"] == "fft":
        return _batch_transform(batcher, node)
    is_shared = node.args[0] not in batcher.batched
    positions = [i for i, arg in enumerate(node.args) if arg in batcher.batched or not is_shared]
    operands = [batcher.spread(x) if i in positions else batcher.new[x] for i, x in enumerate(node.args)]
    body = vmap(node.attrs["body"], positions, batcher.size)
    name = "vmap" if is_shared else node.attrs["name"]
    return batcher.add("call", *operands, **node.attrs | {"name": name, "body": body})


def _batch_transform(batcher: Batcher, node: Node) -> Node:
    """Its first axis is that of the numbers' parts, so the examples come second."""
    operand, inner = _swapped(batcher, batcher.spread(node.args[0])), Builder(location=node.location)
    examples = _swapped(inner, inner.graph.input(operand.type, node.location))
    call = inner.add("call", examples, name="vmap", body=vmap(node.attrs["body"], [0], batcher.size))
    inner.graph.outputs = [_swapped(inner, inner.result(call, 0))]
    changes = {"axis": node.attrs["axis"] + 1, "body": inlined(inner.graph, _stays_a_call)}
    return batcher.add("call", operand, **node.attrs | changes)


def _swapped(builder: Builder, node: Node) -> Node:
    return builder.permute(node, (1, 0, *range(2, len(node.type.shape))))


def _batch_loop(batcher: Batcher, node: Node) -> Node:
    attrs, positions = dict(node.attrs), _batched_operands(node, batcher.batched)
    operands = [batcher.spread(x) if i in positions else batcher.new[x] for i, x in enumerate(node.args)]
    if not (attrs.get("limited") and 0 in positions):
        body = vmap(attrs["body"], positions, batcher.size)
        return batcher.add("iterate", *operands, **attrs | {"body": body})
    # Each example keeps its limit, and the loop gets the highest as a new first operand.
    attrs.setdefault("index", loop_index(attrs["times"]))
    body = vmap(masked(attrs["body"], attrs["index"]), positions, batcher.size)
    limits, inner = body.inputs[0], Builder(body, node.location)
    body.inputs = [Node("input", (), {}, node.args[0].type, node.location), *body.inputs]
    if limits in body.updates:
        body.updates[body.inputs[0]] = _highest(inner, body.updates[limits])
    return batcher.add("iterate", _highest(batcher, operands[0]), *operands, **attrs | {"body": body})


def _highest(builder: Builder, limits: Node) -> Node:
    """Of ranges, one that holds them all."""
    shape, ends = limits.type.shape[1:], builder.add("amax", limits, axes=(0,))
    if shape:
        lowest = builder.view(builder.add("amin", limits, axes=(0,)), Layout((), ()))
        ends = builder.add("update", ends, lowest, layout=Layout((), ()))
    return builder.reshape(ends, shape)
