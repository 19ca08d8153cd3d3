"""Evaluate a kernel's nodes at one point of its loops: one element, or one vector along an axis."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from compiled_grad.ir.graph import Node
from compiled_grad.ir.sizes import Size, Symbolic, divide
from compiled_grad.ir.types import DType, int64

from .elementwise import ELEMENTWISE, cast
from .math import maximum, minimum
from .mlir import Register
from .nest import Nest
from .vectors import Memory, Vectors

Index = dict[int, Size]  # by axis; an axis that is left out is at 0
_WORTH_PEELING = 1 << 15  # points


@dataclass
class Frame(Vectors):
    """What stays the same throughout a kernel that is a nest of loops."""

    nest: Nest
    memories: Mapping[Node, Memory]
    offsets: Mapping[Node, Size]
    axis: int | None  # along which vectors lie
    is_whole: bool | None = None  # within `peeled`: whether the vector ends inside its axis

    def address(self, view: Node, index: Index) -> Size:
        strides = self.nest.strides[view]
        return self.offsets[view] + sum(strides[axis] * position for axis, position in index.items())

    def read(
        self, view: Node, index: Index, dtype: DType, stride: Size = 1, mask: Register | None = None
    ) -> Register:
        """An operand of a contraction, widened to that dtype."""
        x = self.load(self.memories[view.args[0]], self.address(view, index), view.type.dtype, stride, mask)
        return cast(x, dtype=dtype)

    def regions(self) -> list[Node]:
        """One view for each region of memory that the kernel touches."""
        views = (view for view in self.nest.strides if view.args[0] in self.memories)
        return list({(v.args[0], self.offsets[v], *self.nest.strides[v]): v for v in views}.values())

    def inside(self, position: Size) -> Register:
        """Which lanes of the vector at a position lie before the end of the axis."""
        assert self.axis is not None
        known = self.is_whole is False and self.rest
        return self.first_lanes(known or self.nest.shape[self.axis] - position)

    @property
    def rest(self) -> int | None:
        """The lanes that count in an axis's last vector, if that is known and masks are worth avoiding."""
        assert self.axis is not None
        size = self.nest.shape[self.axis]
        return size % self.lanes if isinstance(size, int) and not self.writer.target.has_cheap_masks else None

    def may_stick_out(self, index: Index) -> bool:
        if self.is_whole or self.axis not in index:
            return False
        return self.lanes > 1 and divide(self.nest.shape[self.axis], self.lanes)[1] != 0

    def fits(self, index: Index) -> Register:
        """Whether the vector at a point ends inside its axis."""
        assert self.axis is not None
        return self.integer(self.nest.shape[self.axis] - index[self.axis]) >= self.lanes

    def peeled(
        self, index: Index, body: Callable[[Frame], Sequence[Register] | None], like: Sequence[Register] = ()
    ) -> Sequence[Register]:
        """In a large kernel the body is written twice: an axis's last vector is shorter, or has a mask."""
        is_large = self.nest.points >= _WORTH_PEELING and not self.writer.target.has_cheap_masks
        if not (is_large and self.is_whole is None and self.may_stick_out(index)):
            return body(self) or ()
        whole, last = (replace(self, is_whole=is_whole) for is_whole in (True, False))
        if self.axis in self.nest.parallel and (rest := self.rest):
            lanes = 1 << (rest - 1).bit_length()  # LLVM takes other lengths through a loop lane by lane
            last = replace(self, lanes=lanes, is_whole=lanes == rest)
        return self.writer.branch(self.fits(index), lambda: body(whole), lambda: body(last), like)


class Point:
    """The values of a kernel's nodes at one index, each computed when it is first asked for."""

    def __init__(self, frame: Frame, index: Index, known: Mapping[Node, Register] = {}) -> None:
        self.frame, self.index, self.values = frame, index, dict(known)
        self.mask: Register | None = None  # the lanes inside the axis, if the last vector sticks out
        if frame.axis is not None and frame.may_stick_out(index):
            self.mask = frame.inside(index[frame.axis])

    def __getitem__(self, node: Node) -> Register:
        stack = [node]
        while stack:
            top = stack[-1]
            inputs = () if top in self.values or top.op in ("view", "gather") else top.args
            if missing := [arg for arg in inputs if arg not in self.values]:
                stack += reversed(missing)
            elif stack.pop() not in self.values:
                self.values[top] = self._compute(top)
        return self.values[node]

    def write(self, writes: Sequence[Node]) -> None:
        """All values first: a store may change what another's loads would read."""
        frame, values = self.frame, [self[write.args[1]] for write in writes]
        stores = []
        for write, value in zip(writes, values):
            view = write.args[0]
            value = value + self[view] if write.attrs.get("accumulate") else value
            stores.append((frame.memories[view.args[0]], self._address(view), value, self._stride(view)))

        def store(mask: Register | None) -> None:
            for memory, address, value, stride in stores:
                if mask and (rest := frame.rest):
                    frame.store_first(rest, memory, address, value, stride)
                else:
                    frame.store(memory, address, value, stride, mask)

        if self.mask and stores and frame.is_whole is None:  # a masked store costs the most
            frame.writer.branch(frame.fits(self.index), lambda: store(None), lambda: store(self.mask))
        else:
            store(self.mask)

    def _stride(self, view: Node) -> Size:
        return 0 if self.frame.axis is None else self.frame.nest.strides[view][self.frame.axis]

    def positions(self, view: Node) -> list[Size]:
        """What the indices choose on the view's first axes."""
        if not (indices := self.frame.nest.indices.get(view)):
            return []
        frame, scalar = self.frame, Point(replace(self.frame, axis=None, lanes=1), self.index)
        pairs = zip(indices, view.attrs["layout"].shape)
        return [frame.writer.position(maximum(minimum(scalar[x], frame.integer(n - 1)), 0)) for x, n in pairs]

    def _address(self, view: Node) -> Size:
        address = self.frame.address(view, self.index)
        for position, stride in zip(self.positions(view), view.attrs["layout"].strides):
            address += stride * position
        return address

    def _compute(self, node: Node) -> Register:
        frame, dtype = self.frame, node.type.dtype
        if node.op == "full" and isinstance(node.attrs["value"], Symbolic):
            return cast(frame.integer(node.attrs["value"]), dtype=dtype).broadcast(frame.lanes)
        if node.op == "full":
            return frame.opaque(frame.writer.constant(node.attrs["value"], dtype, frame.lanes))
        if node.op == "gather":
            return self[node.args[0]]
        if node.op != "view":
            operands = [self.values[arg] for arg in node.args]
            if node.op in ("sub", "div"):  # both may be one value
                operands[1] = frame.opaque(operands[1])
            return frame.opaque(ELEMENTWISE[node.op](*operands, **node.attrs))
        if node.args[0].op == "iota":
            first = frame.integer(self._address(node)).broadcast(frame.lanes)
            return first if frame.lanes == 1 else first + frame.lane_numbers(int64, self._stride(node))
        return frame.load(
            frame.memories[node.args[0]], self._address(node), dtype, self._stride(node), self.mask
        )
