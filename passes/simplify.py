"""Local rewrites that keep every value, NaN and infinity included, and the merging of equal nodes.

Afterwards broadcasts are explicit views, taken as late as possible, and no kernel would be empty.
"""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from compiled_grad.ir.alias import RegionIndex, may_overlap
from compiled_grad.ir.graph import Graph, Node, attribute_key
from compiled_grad.ir.layout import Layout, contiguous, invert, merged_axes
from compiled_grad.ir.primitives.memory import indexed_shape
from compiled_grad.ir.sizes import Shape, Symbolic, at_most, product
from compiled_grad.ir.types import Scalar, Type, broadcast_shapes
from compiled_grad.ir.verifier import NormalForm

from .declare import FUNCTIONAL, graph_pass
from .rewrite import Rewriter, bodies_first, is_carried, layout_of


def _is_simplified(node: Node) -> bool:
    kind, shapes = node.kind, [arg.type.shape for arg in node.args]
    if kind == "elementwise":
        return 0 not in node.type.shape and shapes.count(node.type.shape) == len(shapes)
    if kind == "reduction":
        return bool(node.attrs["axes"]) and all(0 not in shape for shape in shapes)
    if node.op == "update":
        return 0 not in shapes[1] and shapes[1] == indexed_shape(node.attrs["layout"].shape, shapes[2:])
    return node.op != "gather" or 0 not in shapes[0]


SIMPLIFIED = NormalForm(
    "a graph whose broadcasts are views, and whose ops have elements", "simplify", _is_simplified
)


@graph_pass("simplify", needs=[FUNCTIONAL], leaves=[FUNCTIONAL, SIMPLIFIED])
@bodies_first
def simplify(graph: Graph) -> Graph:
    simplifier = _Simplifier()
    return simplifier.run(graph, simplifier.replace)


def _number(node: Node) -> Scalar | None:
    value = node.attrs["value"] if node.op == "full" else None
    return None if isinstance(value, Symbolic) else value


class _Chain:
    """The successive updates of one buffer."""

    def __init__(self, root: Node) -> None:
        self.versions = [root]
        self.regions: RegionIndex[int] = RegionIndex(root.type.size)


class _Simplifier(Rewriter):
    """A rewriter that simplifies each node as it is added, and adds none twice."""

    def __init__(self) -> None:
        super().__init__()
        self._known: dict[Hashable, Node] = {}
        self._chains: dict[Node, tuple[_Chain, int]] = {}

    def add(self, op: str, *args: Node, **attrs: Any) -> Node:
        key = op, args, attribute_key(attrs)
        if (node := self._known.get(key)) is None:
            node = self._known[key] = self.graph.add(op, args, attrs, self.location)
        return node

    def replace(self, node: Node, args: list[Node]) -> Node | None:
        if node.is_effect or node.kind == "region" or node.type.results:
            return None
        if is_carried(node) and at_most(args[0].attrs["times"], 0):
            return args[0].args[node.attrs["position"]]  # type: ignore[no-any-return]
        if node.type.size == 0:
            return self.full(0, node.type)
        if node.is_elementwise:
            return self._elementwise(node, [self.expand(arg, node.type.shape) for arg in args])
        if node.is_reduction:
            return self._reduction(node, args)
        if node.op == "update":
            return self._update(node, *args)
        if node.op == "gather" and (args[0].op == "full" or args[0].type.size == 0):
            return self.full(args[0].attrs.get("value", 0), node.type)
        if node.op == "gather":
            return self.add("gather", args[0], *self._by_rows(args[0].type.shape, args[1:]), **node.attrs)
        return None

    def view(self, node: Node, layout: Layout) -> Node:
        """Look through updates that do not touch the region, and take the value of one that fills it."""
        if layout.size == 0:
            return self.full(0, Type(layout.shape, node.type.dtype))
        result = super().view(node, layout)
        if result.op != "view" or result.args[0] not in self._chains:
            return result
        version, layout = self._last_write(*result.as_view()), result.attrs["layout"]
        if version.op == "update" and len(version.args) == 2:
            written = version.attrs["layout"]
            if written.offset == layout.offset and merged_axes(written) == merged_axes(layout):
                return self.reshape(version.args[1], layout.shape)
        return result if version is result.args[0] else super().view(version, layout)

    def _last_write(self, version: Node, region: Layout) -> Node:
        chain, position = self._chains[version]
        latest = 0
        for bucket in chain.regions.near(region):
            for i in reversed(bucket):
                if i <= latest:
                    break
                if i <= position and may_overlap(chain.versions[i].attrs["layout"], region):
                    latest = i
        return chain.versions[latest]

    def _update(self, node: Node, base: Node, value: Node, *indices: Node) -> Node:
        layout = node.attrs["layout"].canonical()
        shape = indexed_shape(layout.shape, [index.type.shape for index in indices])
        if layout.size == 0 or product(shape) == 0:
            return base
        value = self.expand(value, shape)
        if not indices and layout.covers(base.type.size):
            return self.reshape(self.view(value, invert(layout)), base.type.shape)
        if not indices and value is self.view(base, layout):
            return base
        rows = self._by_rows(layout.shape, indices)
        result = self.add("update", base, value, *rows, **node.attrs | {"layout": layout})
        if result not in self._chains:
            chain, position = self._chains.get(base, (None, 0))
            if chain is None or position != len(chain.versions) - 1:
                chain = _Chain(base)
            chain.regions.add(layout, len(chain.versions))
            self._chains[result] = chain, len(chain.versions)
            chain.versions.append(result)
        return result

    def _by_rows(self, shape: Shape, indices: Sequence[Node]) -> Sequence[Node]:
        """Leave out a last index that only counts along rows which the others choose, as vectors can move."""
        outer = broadcast_shapes(*(index.type.shape for index in indices))
        if len(indices) < 2 or outer[-1:] != (shape[len(indices) - 1],):
            return indices
        *others, last = (layout_of(index).expand(outer).canonical() for index in indices)
        counts = indices[-1].as_view()[0].op == "iota" and last == contiguous(outer[-1:]).expand(outer)
        if not counts or any(layout.strides[-1] != 0 for layout in others):
            return indices
        rows = [
            self.view(x, contiguous(x.type.shape).expand(outer).select(len(outer) - 1, 0)) for x in indices
        ]
        return self._by_rows(shape, rows[:-1])

    def _elementwise(self, node: Node, args: list[Node]) -> Node:
        op, numbers = node.op, [_number(arg) for arg in args]
        if None not in numbers and node.primitive.is_exact:  # or it would differ from the same op at run time
            with np.errstate(all="ignore"):
                elements = (np.asarray(n, arg.type.dtype.numpy) for n, arg in zip(numbers, args))
                return self.full(node.primitive.evaluate(*elements, **node.attrs), node.type)
        match op, *numbers:
            case ("mul" | "scale" | "div", _, 1) | ("scale", 0, _):
                return args[0]
            case "mul" | "scale", 1, _:
                return args[1]
            case "where", bool(condition), _, _:
                return args[1 if condition else 2]
            case "cast", _ if args[0].type == node.type:
                return args[0]
            case "scale", g, factor if g or (isinstance(factor, float) and math.isfinite(factor)):
                op = "mul"
        # Compute once what would be the same all along an axis.
        core = broadcast_shapes(*[layout_of(arg).unexpand().shape for arg in args])
        args = [self._narrow(arg, core) for arg in args]
        return self.expand(self.add(op, *args, **node.attrs), node.type.shape)

    def _narrow(self, node: Node, shape: tuple[Any, ...]) -> Node:
        if shape == node.type.shape:
            return node
        return self.view(node, contiguous(node.type.shape)._replace(shape=shape))

    def _reduction(self, node: Node, args: list[Node]) -> Node:
        axes = tuple(a for a in node.attrs["axes"] if any(arg.type.shape[a] != 1 for arg in args))
        if any(arg.type.size == 0 for arg in args):
            return self.full(node.monoid.identity(node.type.dtype), node.type)
        if node.op == "contract":
            if axes:
                return self.add("contract", *args, **node.attrs | {"axes": axes})
            args = [self.cast(arg, node.type.dtype) for arg in args]
            return self.add("mul", *(self.expand(arg, node.type.shape) for arg in args))
        (x,) = args
        can_skip_repeats = node.monoid.op in ("add", "maximum", "minimum")
        repeated = [a for a in axes if layout_of(x).strides[a] == 0 and can_skip_repeats]
        count = product(x.type.shape[a] for a in repeated)
        x = self._narrow(x, tuple(1 if a in repeated else size for a, size in enumerate(x.type.shape)))
        if axes := tuple(a for a in axes if a not in repeated):
            x = self.add(node.op, x, axes=axes)
        return self.add("mul", x, self.full(count, x.type)) if node.monoid.op == "add" and repeated else x
