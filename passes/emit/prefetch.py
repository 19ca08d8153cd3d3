"""Ask for memory before it is needed. A hint may name any address, inside a buffer or not."""

import math
from collections.abc import Mapping

from compiled_grad.ir.graph import Node
from compiled_grad.ir.sizes import Size

from .loops import Loop, unravel
from .mlir import Writer
from .point import Frame, Index
from .vectors import Memory

LINE_BYTES = 64
_PAGE_BYTES, _PAGES = 4096, 8


def prefetch(frame: Frame, view: Node, index: Index, ahead: Size = 0, level: int = 2) -> None:
    """Bring the line that lies `ahead` elements after a point into the cache of that level."""
    prefetch_line(frame.writer, frame.memories[view.args[0]], frame.address(view, index) + ahead, level)


def prefetch_line(writer: Writer, memory: Memory, address: Size, level: int = 2) -> None:
    place = f"{memory.name}[{writer.index(address)}]"
    writer.line(f"memref.prefetch {place}, read, locality<{4 - level}>, data : {memory.type}")


def prefetch_box(
    frame: Frame, view: Node, corner: Index, extents: Mapping[int, int], part: Size = 0, parts: int = 1
) -> None:
    """One of `parts` shares of a box that is made of whole lines. Too many hints at once would stall."""
    writer, line = frame.writer, LINE_BYTES // view.type.dtype.itemsize
    along = next((a for a in extents if frame.nest.strides[view][a] == 1 and extents[a] >= line), None)
    if along is None:
        return
    loops = [Loop(axis, extent, 1) for axis, extent in extents.items() if axis != along]
    runs = math.prod(loop.trips for loop in loops)
    share = math.ceil(runs / parts)

    def run(number: Size) -> None:
        steps = unravel(writer, writer.index_op("minsi", number, runs - 1), loops, [x.size for x in loops])
        start = corner | {axis: corner[axis] + step for axis, step in steps.items()}
        for ahead in range(0, extents[along], line):
            prefetch(frame, view, start, ahead)

    writer.repeat(part * share, (part + 1) * share, 1, run)


def prefetch_pages(frame: Frame, view: Node, index: Index) -> None:
    """In a loop that reads a view in order, fetch the next few pages side by side, which is faster."""
    writer, itemsize = frame.writer, view.type.dtype.itemsize
    page = _PAGE_BYTES // itemsize
    position = writer.index_op("remui", frame.address(view, index), _PAGES * page)
    line = writer.index_op("divui", position, frame.lanes)
    wanted = (
        writer.index_op("remui", line, _PAGES) * page + writer.index_op("divui", line, _PAGES) * frame.lanes
    )
    for lane in range(0, frame.lanes, LINE_BYTES // itemsize):
        prefetch(frame, view, index, _PAGES * page - position + wanted + lane, level=1)
