"""Give each stored value a buffer, and add the copies that writing in place makes necessary.

An update writes into its base's buffer. Loads that are still to come, and that alias analysis cannot
show to be disjoint from it, are first pointed at a copy of just what they read.
"""

from collections import defaultdict

from compiled_grad.ir.alias import RegionIndex, may_overlap
from compiled_grad.ir.graph import Node
from compiled_grad.ir.layout import Layout, contiguous
from compiled_grad.ir.sizes import Shape, estimate
from compiled_grad.ir.types import Type

from .schedule import Kernel, Schedule, Term, reachable


def place_writes(schedule: Schedule) -> Schedule:
    placer = _Placer(schedule)
    for kernel in schedule.kernels:
        placer.place(kernel)
    return Schedule(
        schedule.inputs, placer.kernels, [placer.buffers.get(node, node) for node in schedule.outputs]
    )


def _temporary(like: Node, shape: Shape) -> Node:
    type = Type(shape, like.type.dtype)
    return Node("empty", (), {"type": type}, type, like.location)


class _Placer:
    """Goes through the kernels in order, and gives their loads and stores buffers."""

    def __init__(self, schedule: Schedule) -> None:
        self.kernels: list[Kernel] = []
        self.buffers: dict[Node, Node] = {}
        self._bases = {update: base for base, update in schedule.heirs.items()}
        self._loads: dict[Node, list[Term]] = defaultdict(list)
        self._waiting: set[Term] = set()
        self._pending: dict[Node, RegionIndex[Term]] = {}
        for kernel in schedule.kernels:
            for load in kernel.loads:
                self._loads[load.source].append(load)
                self._waiting.add(load)

    def place(self, kernel: Kernel) -> None:
        # A loop goes on reading its other operands while it writes, so those still wait.
        is_loop = kernel.kind == "host"
        self._waiting.difference_update([x.args[0] for x in kernel.stores] if is_loop else kernel.loads)
        for load in kernel.loads:
            load.source = self.buffers.get(load.source, load.source)
        for store in kernel.stores:
            if base := self._bases.get(store.source):
                buffer = self.buffers[store.source] = self.buffers.get(base, base)
                store.source = buffer
                kernel = kernel if is_loop else self._without_races(kernel, store)
                self._move_aside(base, buffer, store.layout)
        self._waiting.difference_update(kernel.loads)
        self.kernels.append(kernel)

    def _without_races(self, kernel: Kernel, store: Term) -> Kernel:
        """A statement may read the very element that it writes, but no other: else it takes two kernels."""
        if not any(
            load.source is store.source
            and (kernel.kind != "map" or load.layout.canonical() != store.layout.canonical())
            and may_overlap(load.layout, store.layout)
            for load in kernel.loads
        ):
            return kernel
        loads = []
        for operand in store.args:
            terms = reachable([operand], kernel.terms)
            shapes = (term.layout.shape for term in terms if term.layout)
            whole = contiguous(kernel.shape if operand is store.args[0] else next(shapes))
            temporary = _temporary(operand.origin, whole.shape)
            clones: dict[Term, Term] = {}
            for term in terms:  # operands may share terms, and a term belongs to one kernel
                clones[term] = Term(
                    term.op, [clones[arg] for arg in term.args], term.origin, term.source, term.layout
                )
            result = Term("store", [clones[operand]], temporary, temporary, whole)
            self.kernels.append(Kernel(whole.shape, [*clones.values(), result]))
            loads.append(Term("load", (), temporary, temporary, whole))
        store.args = loads
        return Kernel(kernel.shape, [*loads, store], kind=kernel.kind)

    def _move_aside(self, base: Node, buffer: Node, region: Layout) -> None:
        pending = self._pending.setdefault(buffer, RegionIndex(buffer.type.size))
        for load in self._loads.pop(base, ()):
            if load in self._waiting:
                pending.add(load.layout, load)
        copies: dict[Layout, Node] = {}
        for bucket in pending.near(region):
            waiting = [load for load in bucket if load in self._waiting]
            bucket[:] = [load for load in waiting if not may_overlap(load.layout, region)]
            for load in (load for load in waiting if may_overlap(load.layout, region)):
                kept = load.layout.unexpand()
                if estimate(kept.size) >= estimate(buffer.type.size):
                    kept = contiguous(buffer.type.shape)
                else:
                    load.layout = contiguous(kept.shape).expand(load.layout.shape)
                if kept not in copies:
                    copy = copies[kept] = _temporary(base, kept.shape)
                    read = Term("load", (), copy, buffer, kept)
                    self.kernels.append(
                        Kernel(kept.shape, [read, Term("store", [read], copy, copy, contiguous(kept.shape))])
                    )
                load.source = copies[kept]
