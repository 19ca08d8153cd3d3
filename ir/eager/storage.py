"""Memory that can be written while others still need what it held.

The same code serves both modes: `data` is a NumPy array when ops are evaluated, a node when they are traced.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..alias import RegionIndex, may_overlap
from ..context import QUIET, Location, context, here
from ..errors import ProgramError
from ..graph import PRIMITIVES, Graph
from ..layout import Layout, contiguous
from ..locks import new_lock
from ..placement import HOST
from ..types import Type

MAX_NODES = 1_000_000  # ends the trace of an endless loop before memory does
_FEW_BORROWS = 8
_compacting = new_lock()

# glibc hands a large block back to the system, so the next op's result costs a fault for each page.
# Once it has seen a block freed, it keeps those that are no larger, up to this size.
np.empty(31 << 20, np.uint8)


def run(op: str, operands: Sequence[Any], attrs: dict[str, Any], type: Type) -> Any:
    """Add a node to the graph being traced, or evaluate it at once."""
    if (graph := context.graph) is not None:
        if len(graph.nodes) >= MAX_NODES:
            raise ProgramError(
                f"a trace has at most {MAX_NODES:,} nodes",
                help="write the loop that makes them with scan or fori_loop, or compile only its body",
            )
        return graph.add(op, operands, attrs, here())
    return compute(type, PRIMITIVES[op].evaluate, operands, attrs)


def compute(type: Type, function: Callable[..., Any], arrays: Sequence[Any], attrs: dict[str, Any]) -> Any:
    """The result of a function of NumPy's, as a storage holds it."""
    quietly = QUIET.copy().run
    try:
        return quietly(np.asarray, quietly(function, *arrays, **attrs), type.dtype.numpy, "C")
    except MemoryError:
        raise ProgramError(f"out of memory: could not allocate a {type}, {type.nbytes:,} bytes") from None


class Storage:
    """A buffer, and those who borrow from it."""

    __slots__ = (
        "__weakref__",
        "_index",
        "_indexed",
        "borrows",
        "buffer",
        "damage",
        "data",
        "device",
        "graph",
        "limit",
        "owned",
        "shared",
        "type",
        "watched",
        "whole",
    )

    def __init__(self, data: Any, type: Type, graph: Graph | None = None, device: str = HOST) -> None:
        self.data, self.type, self.graph, self.device = data, type, graph, device
        self.whole = contiguous(type.shape)
        self.owned = False  # by a tensor, which may write to it
        self.shared = False  # with NumPy, which may write to it unseen
        self.watched = False  # by a compiled function, which must hear when it becomes shared
        self.damage: str | None = None  # why the contents cannot be trusted
        self.buffer: Any = None  # the runtime's handle on `data`
        self.borrows: list[weakref.ref[Borrow]] = []
        self._index: RegionIndex[weakref.ref[Borrow]] | None = None
        self._indexed, self.limit = 0, _FEW_BORROWS

    def view(self, layout: Layout) -> Any:
        """An operand for `run` that shares this memory."""
        if self.damage or self.graph is not context.graph:
            self.require_usable()
        if layout == self.whole:
            return self.data
        if self.graph is not None:
            return self.graph.view(self.data, layout, here())
        return PRIMITIVES["view"].evaluate(self.data, layout=layout)

    def take_shape(self, type: Type) -> None:
        """The same elements in the same order, so every layout keeps its meaning."""
        self.data, self.type, self.whole = self.data.reshape(type.shape), type, contiguous(type.shape)

    def require_usable(self) -> None:
        if self.graph is context.graph and not self.damage:
            return
        if self.damage or self.graph is None:
            raise ProgramError(self.damage or "a compiled function cannot reach into history made outside it")
        raise ProgramError(
            "this tensor escaped from the trace of compile, vmap or checkpoint, and has no value",
            (self.data.location, "made here, while tracing"),
            (here(), "used here"),
            help="return it from the function, or under compile assign it to an attribute of a module",
        )

    def require_writable(self) -> None:
        """A subclass may refuse."""

    def compact(self) -> None:
        """Forget the borrowers that have left. It is due when there are more than `limit`."""
        with _compacting:
            refs = self.borrows[:]
            self.borrows[: len(refs)] = [ref for ref in refs if (x := ref()) and x.storage is self]
        self._index, self._indexed, self.limit = None, 0, 2 * len(self.borrows) + _FEW_BORROWS

    def _holder(self, ref: weakref.ref[Borrow]) -> Borrow | None:
        borrow = ref()
        return borrow if borrow is not None and borrow.storage is self else None

    def borrowers(self, region: Layout) -> list[Borrow]:
        """Those who need an element of `region`."""
        if len(self.borrows) <= _FEW_BORROWS or region.size == self.type.size:
            self.compact()
            near = self.borrows[:]
        else:
            self._index = self._index or RegionIndex(self.type.size)
            for ref in self.borrows[self._indexed :]:
                if borrow := self._holder(ref):
                    self._index.add(borrow.layout, ref)
            self._indexed, near = len(self.borrows), []
            for bucket in self._index.near(region):
                bucket[:] = filter(self._holder, bucket)
                near += bucket
        return [b for b in map(self._holder, near) if b and may_overlap(b.layout, region)] if near else []

    def evict(self, region: Layout, writer: Location | None, touched: Any = None) -> None:
        """Tell the borrowers of `region` that it is about to change. See `Borrow.leave`."""
        if self.borrows:
            copies: dict[Layout, Storage] = {}
            for borrow in self.borrowers(region):
                borrow.leave(copies, writer, touched)


class Borrow:
    """A claim on the present contents of a region."""

    __slots__ = ("__weakref__", "layout", "storage")

    def __init__(self, storage: Storage, layout: Layout) -> None:
        self.storage, self.layout = storage, layout
        storage.borrows.append(weakref.ref(self))
        if len(storage.borrows) > storage.limit:
            storage.compact()

    def move(self, storage: Storage, layout: Layout) -> None:
        Borrow.__init__(self, storage, layout)

    def leave(self, copies: dict[Layout, Storage], writer: Location | None, touched: Any) -> None:
        """The region is about to be written, so take a copy, unless another borrower just made it.

        `writer` is None for the library's own writes. If only run-time values say which elements are
        written, `touched()` marks them in a mask of the whole storage.
        """
        core = self.layout.unexpand()
        if core not in copies:
            type = Type(core.shape, self.storage.type.dtype)
            data = run("copy", [self.storage.view(core)], {}, type)
            copies[core] = Storage(data, type, context.graph, self.storage.device)
        self.move(copies[core], contiguous(core.shape).expand(self.layout.shape))
