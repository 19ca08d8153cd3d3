"""Choose the order of each value's axes in memory.

A node is always stored row-major, so another order is a transposed node under a view that undoes it.
A contraction wants one axis contiguous, both in its result and in one operand; everything else follows
its operands. That is all it takes to keep a convolutional network channels-last.
A contraction that has a kernel of its own also reads past the casts that widen its operands.
"""

import math
from collections import Counter, defaultdict
from functools import cache, lru_cache
from itertools import starmap
from typing import Any, NamedTuple

from compiled_grad.ir.alias import overlaps_itself
from compiled_grad.ir.graph import PRIMITIVES, Graph, Node, ancestors
from compiled_grad.ir.layout import (
    Layout,
    compose,
    contiguous,
    coordinates,
    dense,
    inverse_order,
    invert,
    merged_axes,
)
from compiled_grad.ir.primitives.reductions import widens
from compiled_grad.ir.sizes import Shape, estimate
from compiled_grad.ir.types import Type, broadcast_shapes

from .declare import FUNCTIONAL, graph_pass
from .emit.dots import suits_dots
from .loops.invariants import mentioned
from .rewrite import Rewriter, layout_of, with_loop_bodies
from .simplify import SIMPLIFIED
from .target import Target

# Rough costs, in cycles.
_TRANSPOSE = 1.5  # an element
_HORIZONTAL_SUM = 8
_UNTILED = 3  # times the multiplications, if each loads a vector of its own
_BLOCK_ROWS = 192  # that share a panel which a product has transposed
_FEW_POSITIONS, _MOST_TAPS = 512, 9  # of a convolution
_SHORT, _CACHED = 16, 1 << 16  # elements
_DEEPEST_SPREAD, _MANY_READS = 32, 3

_FEW_PACKED_BYTES, _MOST_PACKED_BYTES, _LAYER_WEIGHTS = 8 << 20, 48 << 20, 4


class _Form(NamedTuple):
    """One way to compute a contraction: vectors along `axis`, from the operand `side`."""

    cycles: float
    side: int
    axis: int
    # "dots": the result has its vectors there, but the operands along the depth.
    # "sum": both operands have them there.
    kind: str = "tiles"


@graph_pass("layouts", needs=[FUNCTIONAL, SIMPLIFIED], leaves=[FUNCTIONAL, SIMPLIFIED])
def choose_layouts(graph: Graph, target: Target, is_repeated: bool = False) -> Graph:
    """In a repeated graph, to copy an input that it leaves alone is free: that moves out of the loop."""
    graph = with_loop_bodies(
        graph, lambda x: choose_layouts.run(x.attrs["body"], target, x.attrs["times"] != 1)
    )
    fixed = {node for node in graph.inputs if is_repeated and node not in graph.updates}
    chooser = _Chooser(target, _main_regions(graph), fixed if _may_be_packed(graph, fixed) else set())
    return chooser.run(graph, chooser.replace)


def _may_be_packed(body: Graph, fixed: set[Node]) -> bool:
    """A loop can afford a second copy of a layer's weights, but not of a whole model's."""
    operands = [arg for node in body.nodes if node.op == "contract" for arg in node.args]
    read = ancestors(operands, lambda x: x.op not in ("view", "cast") or bool(mentioned(x)))
    sizes = [estimate(weight.type.nbytes) for weight in read & fixed]
    return sum(sizes) <= (_MOST_PACKED_BYTES if len(sizes) <= _LAYER_WEIGHTS else _FEW_PACKED_BYTES)


class _Chooser(Rewriter):
    """Rewrites each node with its axes in the order that suits it."""

    def __init__(self, target: Target, main_regions: dict[Node, Layout], fixed: set[Node]) -> None:
        super().__init__()
        self.target, self.main_regions, self.fixed = target, main_regions, fixed
        # Values made of broadcasts and positions alone, whose order is an accident, and their depth in ops.
        self.spread: dict[Node, int] = {}
        self.respread = cache(self._respread)

    def replace(self, node: Node, args: list[Node]) -> Node | None:
        if node.op == "contract":
            return self._contraction([self.cast(arg, node.type.dtype) for arg in args], node.attrs["axes"])
        if node.op == "call" and not self.target.is_gpu:  # its kernel loads vectors along the last axes
            return self.add("call", *(self._pack(x) if _has_gaps(x) else x for x in args), **node.attrs)
        if node.op == "update":
            return self._update(node, *args)
        if node.op == "gather":
            return self._gather(node, *args)
        if node.is_elementwise or node.is_reduction:
            return self._following(node, args)
        return None

    def _following(self, node: Node, args: list[Node]) -> Node:
        """In the order of its operands."""
        bases = [x.as_view()[0] for x in args]
        voters = [x for x, base in zip(args, bases) if base not in self.spread and base.op != "iota"]
        if any(layout_of(x).unexpand().size == x.type.size for x in voters):
            order = _common_order(voters)
            args = [self._along(self.respread(x, order), order) for x in args]
            return self._in_order(order, node.op, args, node.attrs)
        result = self._in_order(_common_order(args), node.op, args, node.attrs)
        if node.is_elementwise and (depth := max(self.spread.get(x, 0) for x in bases)) < _DEEPEST_SPREAD:
            self.spread[result.as_view()[0]] = depth + 1
        return result

    def _along(self, operand: Node, order: tuple[int, ...]) -> Node:
        """An operand that is read again and again, such as a bias, is copied so that vectors can load it."""
        layout = layout_of(operand).canonical()
        last = next((a for a in reversed(order) if layout.shape[a] != 1), None)
        size, own = estimate(layout.size), estimate(layout.unexpand().size)
        if self.target.is_gpu or last is None or size <= max(_CACHED, _MANY_READS * own):
            return operand
        is_strided = layout.strides[last] not in (0, 1) and 1 in layout.strides
        return self._copy(operand, order) if is_strided and operand.as_view()[0].op != "iota" else operand

    def _respread(self, value: Node, order: tuple[int, ...]) -> Node:
        """Such a value, a dropout's mask say, is computed anew in the order of its reader."""
        base, layout = value.as_view()
        if base not in self.spread or not layout.is_dense or layout.permute(order).is_contiguous:
            return value
        if layout.size != base.type.size or not all(compose(layout, layout_of(x)) for x in base.args):
            return value
        args = [self.respread(self.view(x, layout), order) for x in base.args]
        return self._in_order(order, base.op, args, base.attrs)

    def view(self, node: Node, layout: Layout) -> Node:
        """A view that strides cannot express needs a copy. That should keep the innermost axis innermost."""
        result = super().view(node, layout)
        if result.op == "view" and (inner := result.args[0]).op == "view":
            shape, layout = inner.type.shape, inner.attrs["layout"]
            innermost = max(reversed(layout.order), key=lambda a: layout.strides[a] != 0)
            order = (*(a for a in range(len(shape)) if a != innermost), innermost)
            composed = compose(result.attrs["layout"], dense(shape, order))
            if composed and innermost != len(shape) - 1:
                return super().view(self.add("copy", self.permute(inner, order)), composed)
        return result

    def _in_order(self, order: tuple[int, ...], op: str, args: list[Node], attrs: dict[str, Any]) -> Node:
        if order == tuple(range(len(order))):
            return self.add(op, *args, **attrs)
        if PRIMITIVES[op].kind == "reduction":
            attrs = attrs | {"axes": tuple(sorted(map(order.index, attrs["axes"])))}
        result = self.add(op, *(self.permute(arg, order) for arg in args), **attrs)
        return self.permute(result, inverse_order(order))

    def _gather(self, node: Node, table: Node, *indices: Node) -> Node:
        """The axes that no index chooses from keep their order in memory."""
        order = _rest_in_order(layout_of(table), len(indices), len(indices))
        result = self.add("gather", self.permute(table, order), *indices, **node.attrs)
        outer = len(node.type.shape) - len(order) + len(indices)
        return self.permute(result, inverse_order(_rest_in_order(layout_of(table), len(indices), outer)))

    def _update(self, node: Node, base: Node, value: Node, *indices: Node) -> Node | None:
        """Update a transposed buffer in its own order. A new buffer takes the order of the value written."""
        layout = node.attrs["layout"]
        outer = len(value.type.shape) - len(layout.shape) + len(indices)
        if base.op in ("full", "empty") and (
            not indices or 1 in layout_of(value).canonical().strides[outer:]
        ):
            main = self.main_regions.get(node, layout)
            like = (
                _rest_in_order(layout_of(value), outer, len(indices)) if indices else _common_order([value])
            )
            like = like if _are_alike(layout, main) else main.order
            order = _order_for(main, like, base.type.shape)
            type = Type(tuple(base.type.shape[a] for a in order), base.type.dtype)
            stored, placing = self.add(base.op, **base.attrs | {"type": type}), dense(base.type.shape, order)
        else:
            stored, placing = base.as_view()
        region = compose(layout, placing) if placing.covers(stored.type.size) else None
        if region is None:
            return None
        return self.view(
            self.add("update", stored, value, *indices, **node.attrs | {"layout": region}), placing
        )

    def _narrow(self, operand: Node) -> Node:
        """The same numbers, as they were before any casts widened them."""
        base, layout = operand.as_view()
        if (
            base.op == "cast"
            and base.type.dtype.itemsize <= 4
            and widens(base.args[0].type.dtype, base.type.dtype)
        ):
            source = self.view(base.args[0], layout)
            if source.as_view()[0].op == "view":  # no strides lead there, so it needs a copy in either dtype
                source = self.view(self.add("copy", base.args[0]), layout)
            return self._narrow(source)
        return operand

    def _contraction(self, wide: list[Node], axes: tuple[int, ...]) -> Node:
        dtype = wide[0].type.dtype
        args = list(map(self._narrow, wide))
        widening = {"dtype": dtype} if args != wide else {}
        shape = broadcast_shapes(*(arg.type.shape for arg in args))
        layouts = tuple(layout_of(arg).expand(shape).canonical()._replace(offset=0) for arg in args)
        repeats = [a for a in range(len(shape)) if a not in axes and all(x.strides[a] == 0 for x in layouts)]
        core = tuple(1 if a in repeats else n for a, n in enumerate(shape))
        if core != shape and estimate(layouts[0].size) > _CACHED:  # as after a loss that is a plain sum
            parts = (contiguous(x.type.shape).expand(shape)._replace(shape=core).unexpand() for x in wide)
            once = self._contraction(list(map(self.view, wide, parts)), axes)
            return self.expand(once, tuple(1 if a in axes else n for a, n in enumerate(shape)))
        is_fixed = tuple(
            base in self.fixed and isinstance(x.offset, int) for base, x in map(Node.as_view, args)
        )
        form = _best_form(layouts, axes, self.target.lanes(dtype), is_fixed)
        if form is None or form.axis in axes or any(arg.op == "full" for arg in args):
            args = [self.expand(arg, shape) for arg in wide]
            order = _common_order(args)
            return self._in_order(order, "sum", [self._in_order(order, "mul", args, {})], {"axes": axes})
        if self.target.is_gpu:  # its kernel takes any strides
            return self.add("contract", *self._with_one_depth(args, axes), axes=axes, **widening)
        if form.kind == "sum":
            return self._sum_of_vectors([self.expand(arg, shape) for arg in wide], axes, form.axis)
        vectors, scalars = layouts[form.side], layouts[1 - form.side]
        free = [a for a in range(len(shape)) if a not in axes and a != form.axis]
        order = (
            *sorted(free, key=lambda a: vectors.strides[a] == 0),
            *(a for a in scalars.order if a in axes),
            form.axis,
        )
        left, right = (self.permute(args[side], order) for side in (1 - form.side, form.side))
        axes = tuple(sorted(map(order.index, axes)))
        if form.kind == "dots":
            if layout_of(right).strides[axes[-1]] != 1:
                right = self._copy(right, (*range(axes[0]), len(shape) - 1, *axes))
        else:
            transposes = not is_fixed[form.side] and _transposes(
                vectors.permute(order), scalars.permute(order), axes
            )
            if not (widening or is_fixed[form.side] or dtype in self.target.tensor_cores):
                transposes |= _is_seldom_read(vectors.permute(order), axes)
            if vectors.strides[form.axis] != 1 and not transposes:
                right = self._pack(right)
            if _crowds_the_cache(layout_of(left), axes, estimate(shape[form.axis])):
                left = self._copy(left, tuple(range(len(shape))))
        return self.permute(self.add("contract", left, right, axes=axes, **widening), inverse_order(order))

    def _with_one_depth(self, args: list[Node], axes: tuple[int, ...]) -> list[Node]:
        """Copy a much smaller operand, such as a convolution's weight, in the order of the other's depth."""
        small, large = sorted(args, key=lambda x: estimate(layout_of(x).unexpand().size))
        layout, other = layout_of(small).unexpand(), layout_of(large).unexpand()
        depth, rest = ([a for a in other.order if (a in axes) is inside] for inside in (True, False))
        is_dense = len(merged_axes(layout.permute(depth))) <= 1
        is_dense |= any(layout.strides[a] == 1 != layout.shape[a] for a in rest)
        if is_dense or overlaps_itself(layout) or 4 * estimate(layout.size) > estimate(other.size):
            return args
        return [self._copy(x, (*rest, *depth)) if x is small else x for x in args]

    def _sum_of_vectors(self, args: list[Node], axes: tuple[int, ...], axis: int) -> Node:
        """As for a depthwise convolution, whose channels both operands have."""
        order = (
            *sorted((a for a in range(len(args[0].type.shape)) if a != axis), key=axes.__contains__),
            axis,
        )
        args = [self.permute(arg, order) for arg in args]
        args = [x if layout_of(x).strides[-1] == 1 else self._pack(x) for x in args]
        axes = tuple(sorted(map(order.index, axes)))
        if any(overlaps_itself(layout_of(x).unexpand()) for x in args):  # windows are worth a register tile
            total = self.add("contract", *args, axes=axes)
        else:  # which fuses with what computes its operands
            total = self.add("sum", self.add("mul", *args), axes=axes)
        return self.permute(total, inverse_order(order))

    def _pack(self, operand: Node) -> Node:
        """A copy whose last axis is contiguous. Overlapping windows stay windows, of a transposed base."""
        base, layout = operand.as_view()
        if overlaps_itself(layout.unexpand()) and (indices := coordinates(layout, base.type.shape)):
            order = tuple(sorted(range(len(indices)), key=lambda a: indices[a].strides[-1] != 0))
            placing = dense(base.type.shape, order)
            if (windows := compose(layout, placing)) and windows.strides[-1] == 1:
                return self.view(self.add("copy", self.view(base, invert(placing))), windows)
        # A large copy moves only that axis, and so goes through memory in order.
        last = len(layout.shape) - 1
        others = layout.order if estimate(layout.unexpand().size) > _CACHED else range(last)
        return self._copy(operand, (*(a for a in others if a != last), last))

    def _copy(self, operand: Node, order: tuple[int, ...]) -> Node:
        base, layout = operand.as_view()
        return self.expand(
            self._in_order(order, "copy", [self.view(base, layout.unexpand())], {}), layout.shape
        )


def _rest_in_order(layout: Layout, skipped: int, leading: int) -> tuple[int, ...]:
    """An order of `leading` axes that stay in front, and then of the layout's after the `skipped` first."""
    return (*range(leading), *(a - skipped + leading for a in layout.order if a >= skipped))


def _has_gaps(node: Node) -> bool:
    return any(stride not in (0, 1) for stride in layout_of(node).canonical().strides[-1:])


def _transposes(vectors: Layout, scalars: Layout, axes: tuple[int, ...]) -> bool:
    """Whether a product on the CPU can transpose the vectors by itself: its depth is one long run of them."""
    depth, other = (merged_axes(layout.permute(axes)) for layout in (vectors, scalars))
    if len(depth) != 1 or len(other) != 1:
        return False
    ((size, stride),) = depth
    return stride == 1 and isinstance(size, int) and size >= _SHORT


def _is_seldom_read(weight: Layout, axes: tuple[int, ...]) -> bool:
    """A large filter for few positions is not worth a copy: a product can transpose each output's, too."""
    depth = merged_axes(weight.permute(a for a in weight.order if a in axes))
    if len(depth) != 1 or depth[0][1] != 1 or not isinstance(weight.size, int):
        return False
    size, taps = int(weight.unexpand().size), math.prod(weight.shape[a] for a in axes[:-1])
    is_large = size > _CACHED and int(depth[0][0]) >= _SHORT * int(taps)
    return is_large and weight.size <= _FEW_POSITIONS * size and int(taps) <= _MOST_TAPS


def _suits_dots(vectors: Layout, scalars: Layout, axes: tuple[int, ...], axis: int, lanes: int) -> bool:
    depth = scalars.permute(a for a in scalars.order if a in axes)
    rows = (n for a, n in enumerate(scalars.shape) if a not in axes and vectors.strides[a] == 0)
    return (
        depth.strides[-1] == 1
        and not overlaps_itself(vectors.unexpand())
        and suits_dots(math.prod(map(estimate, rows)), depth.shape, vectors.shape[axis], lanes)
    )


def _crowds_the_cache(scalars: Layout, axes: tuple[int, ...], columns: int) -> bool:
    """Going down a tall matrix whose rows lie half a page apart uses few cache sets, again and again."""
    depth, pitch = (estimate(sizes[axes[-1]]) for sizes in (scalars.shape, scalars.strides))
    return min(depth, pitch, columns) >= 512 and pitch % 512 == 0 and not overlaps_itself(scalars.unexpand())


@lru_cache(maxsize=1 << 10)
def _best_form(
    layouts: tuple[Layout, ...], axes: tuple[int, ...], lanes: int, is_fixed: tuple[bool, ...]
) -> _Form | None:
    shape = [estimate(size) for size in layouts[0].shape]
    free = [a for a, size in enumerate(shape) if a not in axes and size != 1]
    work, outputs = math.prod(shape), math.prod(shape[a] for a in free)

    def multiply_adds(axis: int) -> float:
        return work / shape[axis] * math.ceil(shape[axis] / lanes) / 2

    def packing(side: int, axis: int) -> float:
        return (
            _TRANSPOSE * _distinct(layouts[side]) * (layouts[side].strides[axis] != 1 and not is_fixed[side])
        )

    def unpacking(axis: int) -> float:
        return _TRANSPOSE * outputs * (axis != free[-1])

    forms = []
    for side, (vectors, scalars) in enumerate([layouts, layouts[::-1]]):
        has_rows = lanes == 1 or any(vectors.strides[a] == 0 for a in free)
        for axis in (a for a in free if vectors.strides[a] != 0 and scalars.strides[a] == 0):
            cycles = multiply_adds(axis) * (1 if has_rows else _UNTILED)
            cycles *= 1.3 if shape[axis] <= lanes else 1  # a narrow tile waits on loads
            cycles *= 1.3 if abs(estimate(vectors.strides[axis])) in _other_strides(vectors, axis) else 1
            if packing(side, axis) and lanes > 1 and _transposes(vectors, scalars, axes):
                turned = max(estimate(vectors.unexpand().size), work / _BLOCK_ROWS)
                cycles += turned / lanes * lanes.bit_length()  # a shuffle for each bit, and a store
            else:
                cycles += packing(side, axis)
            forms.append(_Form(cycles + unpacking(axis), side, axis))
            if _suits_dots(vectors, scalars, axes, axis, lanes):
                along = next(a for a in axes if scalars.strides[a] == 1)
                cycles = 1.2 * work / lanes / 2 + packing(side, along)
                forms.append(_Form(cycles + unpacking(axis), side, axis, "dots"))
    for axis in range(len(shape)) if lanes > 1 else ():
        if axis in axes and all(layout.strides[axis] in (0, 1) for layout in layouts):
            forms.append(_Form(4 * multiply_adds(axis) + _HORIZONTAL_SUM * outputs, 0, axis, "sum"))
        elif axis in free and all(layout.strides[axis] != 0 for layout in layouts):
            cycles = _UNTILED * multiply_adds(axis) + packing(0, axis) + packing(1, axis)
            forms.append(_Form(cycles + unpacking(axis), 0, axis, "sum"))
    return min(
        forms, key=lambda x: (x.cycles, x.side, abs(estimate(layouts[x.side].strides[x.axis]))), default=None
    )


def _distinct(layout: Layout) -> int:
    """About how many elements it reads: windows that overlap count once."""
    low, high = layout.bounds
    return min(estimate(layout.unexpand().size), estimate(high - low + 1))


def _other_strides(layout: Layout, axis: int) -> list[int]:
    """If the axis's own stride is among these it is a sliding window, whose vectors are not aligned."""
    return [abs(estimate(stride)) for a, stride in enumerate(layout.strides) if a != axis]


def _common_order(operands: list[Node]) -> tuple[int, ...]:
    """The order of most of the operands' elements. On a tie row-major wins, since arguments are stored so."""
    return _elected(*[layout_of(operand)[:2] for operand in operands])


@lru_cache(maxsize=1 << 10)
def _elected(*shapes_and_strides: tuple[Shape, Shape]) -> tuple[int, ...]:
    shape = shapes_and_strides[0][0]
    votes = Counter({tuple(range(len(shape))): 0})
    for layout in starmap(Layout, shapes_and_strides):
        order = layout.order
        # A few repeats of each element are too short for a vector: the axis that moves goes inside them.
        last = max((i for i, a in enumerate(order) if layout.strides[a] != 0), default=len(order) - 1)
        repeats = [estimate(shape[a]) for a in order[last + 1 :]]
        if 1 < math.prod(repeats) < _SHORT and estimate(shape[order[last]]) >= min(_SHORT, 3 * max(repeats)):
            order = (*order[:last], *order[last + 1 :], order[last])
        votes[order] += estimate(layout.unexpand().size)
    return votes.most_common(1)[0][0]


def _main_regions(graph: Graph) -> dict[Node, Layout]:
    """For the first update of each buffer, the kind of region that takes most of the buffer's writes."""
    firsts: dict[Node, Node] = {}
    written: dict[Node, Counter[Layout]] = defaultdict(Counter)
    for node in graph.nodes:
        if node.op == "update":
            first = firsts[node] = firsts.get(node.args[0], node)
            written[first][node.attrs["layout"]._replace(offset=0)] += estimate(node.attrs["layout"].size)
    return {first: sizes.most_common(1)[0][0] for first, sizes in written.items()}


def _are_alike(region: Layout, other: Layout) -> bool:
    """As the pieces that `cat` joins are: they run along the same axes of a buffer, if not equally far."""
    return region.canonical().strides == other.canonical().strides


def _order_for(region: Layout, order: tuple[int, ...], base: Shape) -> tuple[int, ...]:
    """The order of the base's axes under which those of `region`, a slice of it, lie in `order`."""
    natural, indices = tuple(range(len(base))), coordinates(region, base) or []
    moved = [[b for b, index in enumerate(indices) if index.strides[a] != 0] for a in order]
    if any(len(axes) > 1 for axes in moved):
        return natural
    # Axes that the slice does not span go outermost, so that the slice is contiguous.
    spanned = [*dict.fromkeys(axes[0] for axes in reversed(moved) if axes)][::-1]
    # But the parts of complex numbers stay beside their neighbour if they can, so that both turn as one.
    if base[-1:] == (2,) and natural[-1] not in spanned and natural[-1] - 1 in spanned[:-1]:
        spanned.insert(spanned.index(natural[-1] - 1) + 1, natural[-1])
    return (*(a for a in natural if a not in spanned), *spanned)
