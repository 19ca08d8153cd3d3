"""What a primitive's batching rule works with, and the rules that whole families share.

A rule gets a `Batcher` and a node for one example, and adds the node for a batch: one more axis, in front.
"""

from typing import Any

from .builder import Builder
from .graph import Node
from .sizes import Size


class Batcher(Builder):
    """Its methods take nodes of the graph for one example, and return nodes of the graph for the batch."""

    def __init__(self, size: Size, batched: set[Node]) -> None:
        super().__init__()
        self.size, self.batched = size, batched  # the nodes that differ between examples
        self.new: dict[Node, Node] = {}

    def aligned(self, node: Node, rank: int) -> Node:
        """The new node, reshaped to broadcast against a batch of examples that have `rank` axes."""
        shape = node.type.shape
        examples = self.size if node in self.batched else 1
        return self.reshape(self.new[node], (examples, *(1,) * (rank - len(shape)), *shape))

    def spread(self, node: Node) -> Node:
        """The new node with the batch axis in front, whether or not the examples differ."""
        return self.expand(self.new[node], (self.size, *node.type.shape))


def broadcasting(batcher: Batcher, node: Node, **attrs: Any) -> Node:
    operands = (batcher.aligned(arg, len(node.type.shape)) for arg in node.args)
    return batcher.add(node.op, *operands, **node.attrs | attrs)


def over_axes(batcher: Batcher, node: Node) -> Node:
    return broadcasting(batcher, node, axes=tuple(axis + 1 for axis in node.attrs["axes"]))


def along_axis(batcher: Batcher, node: Node) -> Node:
    return broadcasting(batcher, node, axis=node.attrs["axis"] + 1)
