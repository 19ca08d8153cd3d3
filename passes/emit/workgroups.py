"""A GPU's workgroup: the memory that its threads share, and how they divide a kernel's axes."""

from collections.abc import Sequence

from compiled_grad.ir.graph import Node
from compiled_grad.ir.sizes import Size, estimate, product
from compiled_grad.ir.types import DType

from .loops import Loop, unravel
from .mlir import Writer
from .nest import Nest
from .point import Index
from .vectors import Memory

WARP = 32  # threads, whose loads go to memory together


def barrier(writer: Writer) -> None:
    """Every thread of the workgroup must reach it."""
    writer.line("gpu.barrier")


def allocate_shared(writer: Writer, count: int, dtype: DType) -> Memory:
    """Call it outside every loop."""
    writer.workgroup_bytes += count * dtype.itemsize
    type = f"memref<{count}x{writer.element_type(dtype, in_memory=True)}, #gpu.address_space<workgroup>>"
    return Memory(writer.effect(f"memref.alloc() alignment = 16 : {type}"), type)


class Span:
    """Several axes, counted as one. The last is the one along which a view moves the least."""

    def __init__(self, nest: Nest, axes: Sequence[int], view: Node) -> None:
        strides = [abs(estimate(stride)) for stride in nest.strides[view]]
        self.axes = sorted(axes, key=lambda axis: (strides[axis] != 0, -strides[axis]))
        self.loops = [Loop(axis, nest.shape[axis], 1) for axis in self.axes]
        self.size = product(loop.size for loop in self.loops)

    def at(self, writer: Writer, position: Size) -> Index:
        return unravel(writer, position, self.loops, [loop.size for loop in self.loops])

    def clamped(self, writer: Writer, position: Size) -> Index:
        return self.at(writer, writer.index_op("minsi", position, self.size - 1))


def least_stride(nest: Nest, view: Node, axes: Sequence[int]) -> float:
    """Of the axes along which the view moves."""
    strides = (abs(estimate(nest.strides[view][axis])) for axis in axes)
    return min(filter(None, strides), default=float("inf"))
