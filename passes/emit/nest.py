"""A kernel's body, seen as a nest of loops in which every address is linear."""

from __future__ import annotations

import math

from compiled_grad.ir.graph import Graph, Node
from compiled_grad.ir.layout import Layout
from compiled_grad.ir.sizes import Size, at_most, estimate
from compiled_grad.ir.types import broadcast_shapes


class Nest:
    """A kernel's loops. `shape` has no axis of size 1, nor two that could be one. Each view has `strides`."""

    def __init__(self, body: Graph) -> None:
        self.body = body
        self.writes = [node for node in body.nodes if node.op == "write"]
        self.reductions = [node for node in body.nodes if node.is_reduction]
        self.indices: dict[Node, tuple[Node, ...]] = {}  # of the view that is gathered from or scattered to
        layouts = {node: node.attrs["layout"] for node in body.nodes if node.op == "view"}
        for node in body.nodes:
            if indices := {"gather": node.args[1:], "write": node.args[2:]}.get(node.op):
                self.indices[node.args[0]] = indices
                outer = broadcast_shapes(*(index.type.shape for index in indices))
                layouts[node.args[0]] = layouts[node.args[0]].splice(
                    0, len(indices), outer, (0,) * len(outer)
                )
        rank = max(len(layout.shape) for layout in layouts.values())
        layouts = {node: _padded(layout, rank) for node, layout in layouts.items()}
        full = [node.args[0].type.shape for node in self.reductions]
        shape = broadcast_shapes(*(layout.shape for layout in layouts.values()), *full)
        targets = [layouts[write.args[0]] for write in self.writes]
        # Iterations that differ only on a serial axis may reach one element: one thread runs them in order.
        serial = [any(target.strides[a] == 0 for target in targets) for a in range(rank)]
        for axis in self._distinct_axes(layouts):
            serial[axis] = False
        for node in self.reductions:
            serial = [is_serial or a in node.attrs["axes"] for a, is_serial in enumerate(serial)]

        self.shape: list[Size] = []
        self.serial: list[int] = []
        self.strides: dict[Node, list[Size]] = {node: [] for node in layouts}
        for axis, size in ((a, size) for a, size in enumerate(shape) if size != 1):
            steps = [(self.strides[node], layout.strides[axis]) for node, layout in layouts.items()]
            same_kind = self.shape and serial[axis] == (len(self.shape) - 1 in self.serial)
            if same_kind and all(row[-1] == stride * size for row, stride in steps):
                self.shape[-1] *= size
                for row, stride in steps:
                    row[-1] = stride
            else:
                self.serial += [len(self.shape)] * serial[axis]
                self.shape.append(size)
                for row, stride in steps:
                    row.append(stride)
        self.parallel = [a for a in range(len(self.shape)) if a not in self.serial]

    def _distinct_axes(self, layouts: dict[Node, Layout]) -> list[int]:
        """Axes of a scatter along which an index just counts, as all but one of `scatter_add`'s do."""
        axes: list[int] = []
        for write in self.writes:
            axes += range(len(layouts[write.args[0]].shape)) if write.attrs.get("distinct") else ()
            for index, size in zip(write.args[2:], write.args[0].type.shape):
                if (
                    index.op == "view"
                    and index.args[0].op == "iota"
                    and at_most(index.args[0].type.size, size)
                ):
                    moving = [a for a, stride in enumerate(layouts[index].strides) if stride != 0]
                    axes += moving * (len(moving) == 1)
        return axes

    @property
    def points(self) -> int:
        return math.prod(map(estimate, self.shape))

    @property
    def ops(self) -> int:
        """A rough count of the instructions at one point."""
        return sum(node.primitive.cost for node in self.body.nodes)

    def footprint(self, axis: int) -> int:
        """The points of the largest view that moves along an axis. Its loop should go outside the others."""
        return max((self.points_of(view) for view, row in self.strides.items() if row[axis] != 0), default=0)

    def points_of(self, view: Node) -> int:
        return math.prod(estimate(n) for n, stride in zip(self.shape, self.strides[view]) if stride != 0)

    def spans_serial_axes(self, write: Node) -> bool:
        return len(write.args) > 2 or any(self.strides[write.args[0]][a] != 0 for a in self.serial)


def _padded(layout: Layout, rank: int) -> Layout:
    """Indices have only the leading axes of an indexed kernel."""
    missing = rank - len(layout.shape)
    return Layout(layout.shape + (1,) * missing, layout.strides + (0,) * missing).canonical()
