"""Evaluate a kernel's nodes at one point of its loops: one element, or one vector along an axis."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from compiled_grad.ir.graph import Node
from compiled_grad.ir.sizes import Size, Symbolic, divide, symbol
from compiled_grad.ir.types import DTYPES, DType, bool_, int32, int64, uint8

from .elementwise import ELEMENTWISE, cast
from .math import maximum, minimum
from .mlir import Register, Writer, element_type
from .nest import Nest

Index = dict[int, Size]  # by axis; an axis that is left out is at 0


class Memory(NamedTuple):
    name: str
    type: str


@dataclass
class Frame:
    """What stays the same throughout a kernel."""

    writer: Writer
    nest: Nest
    memories: Mapping[Node, Memory]
    offsets: Mapping[Node, Size]
    axis: int | None  # along which vectors lie
    lanes: int
    hidden_zero: Size = 0  # on a target with fast math: an operand, which no compiler can see through

    def opaque(self, x: Register) -> Register:
        """Hide where a float came from, or Vulkan's drivers would make 0 of `x * 0`, `x / 0` and `x - x`."""
        if self.hidden_zero == 0 or not x.dtype.is_floating_point:
            return x
        bits = DTYPES[f"int{8 * x.dtype.itemsize}"]
        zero = cast(self.integer(self.hidden_zero), dtype=bits)
        return (x.convert("bitcast", bits) + zero).convert("bitcast", x.dtype)

    def address(self, view: Node, index: Index) -> Size:
        strides = self.nest.strides[view]
        return self.offsets[view] + sum(strides[axis] * position for axis, position in index.items())

    def regions(self) -> list[Node]:
        """One view for each region of memory that the kernel touches."""
        views = (view for view in self.nest.strides if view.args[0] in self.memories)
        return list({(v.args[0], self.offsets[v], *self.nest.strides[v]): v for v in views}.values())

    def allocate(self, count: int, dtype: DType) -> Memory:
        """On the stack. Call it outside every loop."""
        type = f"memref<{count}x{element_type(dtype, in_memory=True)}>"
        return Memory(self.writer.effect(f"memref.alloca() alignment = 64 : {type}"), type)

    def integer(self, size: Size) -> Register:
        return Register(
            self.writer,
            self.writer.pure(f"arith.index_cast {self.writer.index(size)} : index to i64"),
            int64,
            1,
        )

    def lane_numbers(self, dtype: DType, stride: Size) -> Register:
        numbers = Register(self.writer, "", dtype, self.lanes)
        name = self.writer.pure(f"arith.constant dense<{list(range(self.lanes))}> : {numbers.type}")
        step = (
            cast(self.integer(stride), dtype=dtype).broadcast(self.lanes)
            if isinstance(stride, Symbolic)
            else stride
        )
        return numbers.named(name) * step

    def inside(self, position: Size) -> Register:
        """Which lanes of the vector at a position lie before the end of the axis."""
        assert self.axis is not None
        left = cast(self.integer(self.nest.shape[self.axis] - position), dtype=int32)
        return self.lane_numbers(int32, 1) < left.broadcast(self.lanes)

    def load(
        self, memory: Memory, address: Size, dtype: DType, stride: Size = 1, mask: Register | None = None
    ) -> Register:
        if dtype is bool_:
            return self.load(memory, address, uint8, stride, mask).differs(0)
        writer, place = self.writer, f"{memory.name}[{self.writer.index(address)}]"
        if self.lanes == 1 or stride == 0:
            return Register(
                writer, writer.effect(f"memref.load {place} : {memory.type}"), dtype, 1
            ).broadcast(self.lanes)
        zeros = writer.constant(0, dtype, self.lanes)
        if stride == 1 and mask is None:
            return zeros.named(writer.effect(f"vector.load {place} : {memory.type}, {zeros.type}"))
        op, place, types = self._masked("maskedload", "gather", memory, place, stride, mask)
        return zeros.named(
            writer.effect(f"{op} {place}, {zeros.name} : {types}, {zeros.type} into {zeros.type}")
        )

    def store(
        self, memory: Memory, address: Size, x: Register, stride: Size = 1, mask: Register | None = None
    ) -> None:
        if x.dtype is bool_:
            x = cast(x, dtype=uint8)
        writer, place = self.writer, f"{memory.name}[{self.writer.index(address)}]"
        if x.lanes == 1 or stride == 0:
            name = (
                x.name
                if x.lanes == 1
                else writer.pure(f"vector.extract {x.name}[0] : {x.type.split('x')[1][:-1]} from {x.type}")
            )
            writer.line(f"memref.store {name}, {place} : {memory.type}")
        elif stride == 1 and mask is None:
            writer.line(f"vector.store {x.name}, {place} : {memory.type}, {x.type}")
        else:
            op, place, types = self._masked("maskedstore", "scatter", memory, place, stride, mask)
            writer.line(f"{op} {place}, {x.name} : {types}, {x.type}")

    def _masked(
        self, contiguous: str, strided: str, memory: Memory, place: str, stride: Size, mask: Register | None
    ) -> tuple[str, str, str]:
        mask = mask or self.writer.constant(True, bool_, self.lanes)
        if stride == 1:
            return f"vector.{contiguous}", f"{place}, {mask.name}", f"{memory.type}, {mask.type}"
        steps = self.lane_numbers(
            int32 if isinstance(stride, int) and abs(stride) * self.lanes < 2**31 else int64, stride
        )
        return (
            f"vector.{strided}",
            f"{place}[{steps.name}], {mask.name}",
            f"{memory.type}, {steps.type}, {mask.type}",
        )


class Point:
    def __init__(self, frame: Frame, index: Index, known: Mapping[Node, Register] = {}) -> None:
        self.frame, self.index, self.values = frame, index, dict(known)
        self.mask: Register | None = None  # the lanes inside the axis, if the last vector sticks out
        self._is_whole: Register | None = None
        if frame.axis in index and frame.lanes > 1:
            size = frame.nest.shape[frame.axis]
            if divide(size, frame.lanes)[1] != 0:
                self.mask = frame.inside(index[frame.axis])
                self._is_whole = frame.integer(size - index[frame.axis]) >= frame.lanes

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
        values = [self[write.args[1]] for write in writes]
        stores = []
        for write, value in zip(writes, values):
            view = write.args[0]
            value = value + self[view] if write.attrs.get("accumulate") else value
            stores.append((self.frame.memories[view.args[0]], self._address(view), value, self._stride(view)))

        def store(mask: Register | None) -> None:
            for operands in stores:
                self.frame.store(*operands, mask)

        if self._is_whole and stores:  # without AVX-512, a masked store costs as much as ten plain ones
            self.frame.writer.branch(self._is_whole, lambda: store(None), lambda: store(self.mask))
        else:
            store(None)

    def _stride(self, view: Node) -> Size:
        return 0 if self.frame.axis is None else self.frame.nest.strides[view][self.frame.axis]

    def _address(self, view: Node) -> Size:
        frame, layout = self.frame, view.attrs["layout"]
        address = frame.address(view, self.index)
        if indices := frame.nest.indices.get(view):
            scalar = Point(replace(frame, axis=None, lanes=1), self.index)
            for index, size, stride in zip(indices, layout.shape, layout.strides):
                clamped = maximum(minimum(scalar[index], frame.integer(size - 1)), 0)
                address += stride * symbol(
                    frame.writer.pure(f"arith.index_cast {clamped.name} : i64 to index")
                )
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
