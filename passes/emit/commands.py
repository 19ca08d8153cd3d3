"""Gather dispatches into command buffers, and read a number back."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from compiled_grad.ir.context import Location
from compiled_grad.ir.sizes import Size, at_most
from compiled_grad.ir.types import int64

from .mlir import Register, Writer, located
from .scratch import padded_size

RESOURCE = "!stream.resource<external>"
SCRATCH, QUEUE = "%scratch", "%queue"
MAILBOX_BYTES = 16
_WIDEST_WAVE = 8


class Range(NamedTuple):
    """The bytes of a resource that a buffer takes."""

    resource: str
    offset: Size
    size: Size

    def meets(self, other: "Range") -> bool:
        if self.resource != other.resource or self.resource != SCRATCH:
            return self.resource == other.resource
        return not (
            at_most(self.offset + self.size, other.offset) or at_most(other.offset + other.size, self.offset)
        )


class Staged(NamedTuple):
    """A range's copy in memory that the host can see on any device."""

    name: str
    type: str
    offset: int


class _Dispatch(NamedTuple):
    """The MLIR that launches one kernel, and the memory that it touches."""

    text: str
    reads: list[Range]
    writes: list[Range]

    def must_follow(self, other: "_Dispatch") -> bool:
        pairs = itertools.chain(
            itertools.product(self.writes, other.reads + other.writes),
            itertools.product(self.reads, other.writes),
        )
        return any(mine.meets(theirs) for mine, theirs in pairs)


class Commands:
    """The dispatches that wait to be submitted.

    If `queued`, `QUEUE` is a list that holds the timepoint of the device's last work, which each submission
    follows and replaces, and a mailbox: memory that the host can see.
    Otherwise the host waits for each.
    """

    def __init__(self, writer: Writer, is_gpu: bool, queued: bool) -> None:
        self.writer, self._is_gpu, self._queued = writer, is_gpu, queued
        self.sizes: dict[str, Size] = {}  # of each resource
        # Neighbours that share no memory that either writes. They run together, with no barrier between them.
        self._waves: list[list[_Dispatch]] = []

    def dispatch(
        self, kernel: str, indices: list[str], buffers: list[tuple[Range, bool]], location: Location
    ) -> None:
        """Each buffer comes with whether it is written."""
        index = self.writer.index
        numbers = [self.writer.pure(f"arith.index_cast {x} : index to i32") for x in indices]
        operands = f"({', '.join(numbers)} : {', '.join(['i32'] * len(numbers))})" if numbers else ""
        bindings = ", ".join(
            f"{'rw' if written else 'ro'} {name}_[{index(offset)} for {index(size)}] : {self._type(name)}"
            for (name, offset, size), written in buffers
        )
        reads, writes = ([x for x, written in buffers if written is kind] for kind in (False, True))
        dispatch = _Dispatch(
            f"stream.cmd.dispatch {kernel}{operands} {{ {bindings} }} {located(location)}", reads, writes
        )
        waves = self._waves
        if not waves or len(waves[-1]) == _WIDEST_WAVE or any(map(dispatch.must_follow, waves[-1])):
            waves.append([])
        waves[-1].append(dispatch)

    def submit(self, waits: bool = False) -> bool:
        """Run the dispatches so far, if there are any. Only with a queue can the host go on meanwhile."""
        writer, waves, self._waves = self.writer, self._waves, []
        if not waves:
            return False
        used = {
            x.resource: self._type(x.resource) for wave in waves for d in wave for x in d.reads + d.writes
        }
        with self._executing(used) as done:
            for wave in waves:
                with writer.block("stream.cmd.concurrent") if len(wave) > 1 else contextlib.nullcontext():
                    for dispatch in wave:
                        writer.line(dispatch.text)
        if waits or not self._queued:
            # Waiting has no effect in MLIR's eyes unless something uses what it yields.
            resource, type = next(iter(used.items()))
            ready = writer.effect(f"stream.timepoint.await {done} => {resource} : {type}")
            writer.effect(f"util.optimization_barrier {ready} : {RESOURCE}")
        return True

    def read(self, buffer: Range) -> Register:
        return self.fetch(buffer, 0)()

    def fetch(self, buffer: Range, slot: int) -> Callable[[], Register]:
        """Copy its first int64 to a slot of the mailbox. What this returns waits for it."""
        writer, source = self.writer, self._type(buffer.resource)
        start, place, eight = map(writer.index, (buffer.offset, 8 * slot, 8))
        staging = f"!stream.resource<staging>{{{writer.index(MAILBOX_BYTES)}}}"
        memory = writer.effect(
            f"util.list.get {QUEUE}[{writer.index(1)}] : !util.list<?> -> !stream.resource<staging>"
            if self._queued
            else f"stream.resource.alloc uninitialized : {staging}"
        )
        with self._executing({buffer.resource: source, memory: staging}, copies=True, is_last=False) as done:
            places = f"{buffer.resource}_[{start}], {memory}_[{place}], {eight}"
            writer.line(f"stream.cmd.copy {places} : {source} -> {staging}")

        def arrived() -> Register:
            ready = writer.effect(f"stream.timepoint.await {done} => {memory} : {staging}")
            number = writer.effect(f"stream.resource.load {ready}[{place}] : {staging} -> i64")
            return Register(writer, number, int64, 1)

        return arrived

    @contextlib.contextmanager
    def staged(self, buffers: list[tuple[Range, bool]]) -> Iterator[list[Staged]]:
        """Copies of ranges of static sizes. Afterwards those that are written go back."""
        writer, index = self.writer, self.writer.index
        *starts, end = itertools.accumulate((padded_size(int(x.size)) for x, _ in buffers), initial=0)
        staging = f"!stream.resource<staging>{{{index(end)}}}"

        def copy(memory: str, back: bool) -> str:
            places = [
                (f"{x.resource}_[{index(x.offset)}]", self._type(x.resource), index(start), index(x.size))
                for (x, written), start in zip(buffers, starts)
                if written or not back
            ]
            types = {x.resource: self._type(x.resource) for x, _ in buffers}
            with self._executing(types | {memory: staging}, copies=True) as done:
                for place, type, start, size in places:
                    ends = [(place, type), (f"{memory}_[{start}]", staging)]
                    (source, old), (target, new) = reversed(ends) if back else ends
                    writer.line(f"stream.cmd.copy {source}, {target}, {size} : {old} -> {new}")
            ready = writer.effect(f"stream.timepoint.await {done} => {memory} : {staging}")
            return writer.effect(f"util.optimization_barrier {ready} : !stream.resource<staging>")

        memory = copy(writer.effect(f"stream.resource.alloc uninitialized : {staging}"), back=False)
        yield [Staged(memory, staging, start) for start in starts]
        copy(memory, back=True)

    @contextlib.contextmanager
    def _executing(self, types: dict[str, str], copies: bool = False, is_last: bool = True) -> Iterator[str]:
        """Inside, each resource's name ends in an underscore. Yields the name of its timepoint.

        If it `is_last`, later work follows it. The host must then wait for it at once or never: see `Queue`.
        """
        done = self.writer.fresh()
        captures = ", ".join(f"{resource} as {resource}_: {type}" for resource, type in types.items())
        # IREE's Vulkan driver would replay a command buffer of only copies with the first call's buffers.
        once = " once" * (copies and self._is_gpu)
        after = f" await({self._last()}) =>" if self._queued else ""
        with self.writer.block(
            f"{done} = stream.cmd.execute{once}{after} with({captures})", " => !stream.timepoint"
        ):
            yield done
        if self._queued and is_last:
            place = f"{QUEUE}[{self.writer.index(0)}]"
            self.writer.line(f"util.list.set {place}, {done} : !stream.timepoint -> !util.list<?>")

    def _last(self) -> str:
        place = f"{QUEUE}[{self.writer.index(0)}]"
        return self.writer.effect(f"util.list.get {place} : !util.list<?> -> !stream.timepoint")

    def _type(self, resource: str) -> str:
        return f"{RESOURCE}{{{self.writer.index(self.sizes[resource])}}}"
