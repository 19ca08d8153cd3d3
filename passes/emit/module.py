"""The module around the kernels: their executables, and the host function that dispatches them.

`main(kept, fresh, *symbols)` takes two lists of buffers and returns nothing. Joined, they hold the graph's
inputs, outputs and constants and then the scratch block, except that `fresh` has those that `emit` was told
change from call to call. A caller builds `kept` once, so a call costs the same for any number of parameters.
"""

import contextlib
import itertools
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from compiled_grad.ir.errors import UnsupportedError
from compiled_grad.ir.graph import Graph, Node
from compiled_grad.ir.primitives.control import UNBOUNDED
from compiled_grad.ir.sizes import (
    Size,
    Symbolic,
    at_most,
    estimate,
    loop_indices,
    substitute,
    symbol,
    symbols,
)
from compiled_grad.ir.types import int64

from ..target import Target
from .kernel import Code, emit_kernel, shifted_views, signature
from .math import maximum, minimum
from .mlir import Register, Writer, located, select
from .scratch import ALIGNMENT, Scratch, padded_size

MAX_ELEMENTS = 2**31 - 1  # offsets reach a kernel as 32-bit constants
_KERNELS_PER_EXECUTABLE = 16  # each executable has a fixed cost, but they compile in parallel
STEP = "the kernel to run"  # no symbol of a graph has a space in its name
_WIDEST_WAVE = 8
_TYPICAL_LIMIT = 16  # turns
_RESOURCE = "!stream.resource<external>"


@dataclass
class Module:
    text: str
    symbols: list[str]
    parallel_cycles: int  # a rough estimate of the work that several cores can share
    _scratch_end: Size
    _padded: dict[str, Size]  # see `Scratch`

    def scratch_bytes(self, sizes: Mapping[str, int]) -> int:
        padded = {name: padded_size(int(substitute(n, sizes))) for name, n in self._padded.items()}
        return int(substitute(self._scratch_end, padded))

    def scratch_size(self, writer: Writer) -> Size:
        """The same, computed by a caller in MLIR."""
        lines = {name: writer.index_op("divui", n, ALIGNMENT) for name, n in self._padded.items()}
        return substitute(self._scratch_end, {name: (n + 1) * ALIGNMENT for name, n in lines.items()})


class _Range(NamedTuple):
    resource: str
    offset: Size
    size: Size

    def meets(self, other: "_Range") -> bool:
        apart = at_most(self.offset + self.size, other.offset) or at_most(
            other.offset + other.size, self.offset
        )
        return self.resource == other.resource and (self.resource != "%scratch" or not apart)


class _Dispatch(NamedTuple):
    text: str
    reads: list[_Range]
    writes: list[_Range]

    def must_follow(self, other: "_Dispatch") -> bool:
        pairs = itertools.chain(
            itertools.product(self.writes, other.reads + other.writes),
            itertools.product(self.reads, other.writes),
        )
        return any(mine.meets(theirs) for mine, theirs in pairs)


def _waves(dispatches: list[_Dispatch]) -> list[list[_Dispatch]]:
    """Neighbours that share no memory that either writes. They run together, with no barrier between them."""
    waves: list[list[_Dispatch]] = []
    for dispatch in dispatches:
        if not waves or len(waves[-1]) == _WIDEST_WAVE or any(map(dispatch.must_follow, waves[-1])):
            waves.append([])
        waves[-1].append(dispatch)
    return waves


def constants(graph: Graph) -> list[Node]:
    found = [constants(node.attrs["body"]) if node.op == "loop" else [node] for node in graph.nodes]
    return [node for nodes in found for node in nodes if node.op == "constant"]


def emit(
    graph: Graph, target: Target, device: str, fresh: Collection[int] = (), stepwise: bool = False
) -> Module:
    """`device` is the MLIR attribute that names IREE's target.

    With `stepwise`, a last symbol, `STEP`, says which one kernel to run, so that each can be timed.
    """
    host = _Host(
        target, symbols(size for node in graph.inputs for size in node.type.shape) + [STEP] * stepwise
    )
    host.main(graph, fresh)
    executables = []
    kernels = list(host.kernels.values())
    for start in range(0, len(kernels), host.batch):
        batch = kernels[start : start + host.batch]
        executables += [f"stream.executable private @e{start // host.batch} {{"]
        executables += [_export(f"k{number}", code.workgroups) for number, code in batch]
        executables += ["builtin.module {", *(code.text for _, code in batch), "}", "}"]
    header = "module attributes {stream.affinity.default = #hal.device.affinity<@device>} {"
    lines = [
        header,
        f"util.global private @device = {device} : !hal.device",
        *executables,
        *host.writer.lines,
        "}",
        "",
    ]
    return Module("\n".join(lines), host.symbols, host.parallel_cycles, host.scratch.end, host.scratch.padded)


def _export(name: str, workgroups: int) -> str:
    return f"""  stream.executable.export public @{name} workgroups() -> (index, index, index) {{
    %x = arith.constant {workgroups} : index
    %one = arith.constant 1 : index
    stream.return %x, %one, %one : index, index, index
  }}"""


class _Host:
    def __init__(self, target: Target, symbols: list[str]) -> None:
        self.target, self.symbols = target, symbols
        # IREE cannot compile a SPIR-V executable in which several kernels take push constants.
        self.batch = 1 if target.is_gpu else _KERNELS_PER_EXECUTABLE
        self.writer = Writer()
        self.scratch = Scratch(self.writer)
        self.kernels: dict[Hashable, tuple[int, Code]] = {}
        self.parallel_cycles = 0
        self._steps = itertools.count()
        self._ranges: dict[Node, _Range] = {}
        self._sizes: dict[str, Size] = {}  # of each resource

    def main(self, graph: Graph, fresh: Collection[int]) -> None:
        writer = self.writer
        numbers = [writer.fresh() for _ in self.symbols]
        parameters = ["%kept: !util.list<?>", "%fresh: !util.list<?>", *(f"{x}: i64" for x in numbers)]
        with writer.block(f"util.func public @main({', '.join(parameters)}) attributes {{iree.abi.stub}}"):
            writer.symbols = {
                s: writer.pure(f"arith.index_cast {x} : i64 to index") for s, x in zip(self.symbols, numbers)
            }
            self._place(graph)
            taken = {"%kept": itertools.count(), "%fresh": itertools.count()}
            buffers = [*graph.inputs, *graph.outputs, *constants(graph)]
            for position, node in enumerate([*buffers, None]):
                name = f"%r{position}" if node else "%scratch"
                # Vulkan refuses a binding of no bytes.
                size = writer.index_op("maxsi", node.type.nbytes if node else self.scratch.end, 1)
                self._sizes[name] = size
                source = "%fresh" if position in fresh else "%kept"
                item = f"{source}[{writer.index(next(taken[source]))}]"
                # Importing a `!hal.buffer` would check its size and kind again on every call.
                writer.line(f"{name} = util.list.get {item} : !util.list<?> -> {_RESOURCE}")
                if node:
                    self._ranges[node] = _Range(name, 0, size)
            self._run(graph, 1)
            writer.line("util.return")

    def _place(self, graph: Graph) -> None:
        for node, offset in self.scratch.place(graph).items():
            self._ranges[node] = _Range("%scratch", offset, self.scratch.size(node.type))
        for node in graph.inputs + graph.nodes:
            if node.op == "loop":
                self._place(node.attrs["body"])
            elif isinstance(node.type.size, int) and node.type.size > MAX_ELEMENTS:
                limit = f"a compiled tensor has at most {MAX_ELEMENTS:,} elements"
                raise UnsupportedError(f"{limit}, and this is {node.type}", (node.location, ""))

    def _run(self, graph: Graph, repeats: int, status: Node | None = None) -> None:
        """Each stretch of kernels between loops is one command buffer."""
        dispatches: list[tuple[Node, Node | None]] = []
        for node in graph.nodes:
            if node.op == "halt":
                status = node.args[0]
            elif node.op == "kernel" and STEP in self.symbols:
                number = self.writer.index(next(self._steps))
                chosen = self.writer.pure(f"arith.cmpi eq, {self.writer.symbols[STEP]}, {number} : index")
                with self.writer.block(f"scf.if {chosen}"):
                    self._execute([(node, status)], repeats)
            elif node.op == "kernel":
                dispatches.append((node, status))
            elif node.op == "loop":
                self._execute(dispatches, repeats)
                dispatches = []
                self._loop(node, repeats, status)
        self._execute(dispatches, repeats)

    def _loop(self, node: Node, repeats: int, status: Node | None) -> None:
        writer, body, times = self.writer, node.attrs["body"], node.attrs["times"]
        self._ranges |= {inner: self._ranges[outer] for inner, outer in zip(body.inputs, node.args)}
        limited, reverse = node.attrs.get("limited"), node.attrs.get("reverse")
        repeats *= min(estimate(times), _TYPICAL_LIMIT) if limited else estimate(times)
        if limited and STEP in self.symbols:  # the kernels that would end the loop do not run
            times, limited = 1, False

        def count() -> Size:
            return writer.index_op("minsi", self._limit(node.args[0], status), times) if limited else times

        def turn(number: Size) -> None:
            writer.symbols |= dict.fromkeys(symbols([node.attrs.get("index", 0)]), writer.index(number))
            self._run(body, repeats, status)

        if limited and not reverse and times != 1:
            writer.loop_while(count, turn)
        else:
            stop = count()
            writer.repeat(0, stop, 1, lambda number: turn(stop - 1 - number if reverse else number))

    def _limit(self, limit: Node, status: Node | None) -> Size:
        """After a failed check no kernel runs, so none would set the limit or lower it."""
        writer, number = self.writer, self._read(limit)
        if status:
            number = select(self._read(status).equals(0), number, 0)
        clamped = maximum(minimum(number, UNBOUNDED), 0)  # the host's index has 32 bits
        return symbol(writer.pure(f"arith.index_cast {clamped.name} : i64 to index"))

    def _read(self, buffer: Node) -> Register:
        """Its first int64, through memory that the host can see on any device."""
        writer, (resource, offset, _) = self.writer, self._ranges[buffer]
        start, zero, eight = map(writer.index, (offset, 0, 8))
        source = f"{_RESOURCE}{{{writer.index(self._sizes[resource])}}}"
        staging = f"!stream.resource<staging>{{{eight}}}"
        memory, done = writer.effect(f"stream.resource.alloc uninitialized : {staging}"), writer.fresh()
        captures = f"{resource} as %from: {source}, {memory} as %to: {staging}"
        with writer.block(f"{done} = stream.cmd.execute with({captures})", " => !stream.timepoint"):
            writer.line(f"stream.cmd.copy %from[{start}], %to[{zero}], {eight} : {source} -> {staging}")
        ready = writer.effect(f"stream.timepoint.await {done} => {memory} : {staging}")
        return Register(
            writer, writer.effect(f"stream.resource.load {ready}[{zero}] : {staging} -> i64"), int64, 1
        )

    def _execute(self, dispatches: list[tuple[Node, Node | None]], repeats: int) -> None:
        if not dispatches:
            return
        writer, commands = self.writer, []
        used: dict[str, str] = {}
        for node, status in dispatches:
            body = node.attrs["body"]
            written = {write.args[0].args[0] for write in body.nodes if write.op == "write"}
            accesses = [
                ("rw" if inner in written else "ro", outer) for inner, outer in zip(body.inputs, node.args)
            ]
            accesses += [("ro", status)] if status else []
            bindings = []
            for access, buffer in accesses:
                resource, offset, size = self._ranges[buffer]
                type = used.setdefault(resource, f"{_RESOURCE}{{{writer.index(self._sizes[resource])}}}")
                bindings.append(
                    f"{access} {resource}_[{writer.index(offset)} for {writer.index(size)}] : {type}"
                )
            sizes = [writer.index(view.attrs["layout"].offset) for view in shifted_views(body)]
            sizes += [writer.symbols[name] for name in self._symbols_of(body)]
            sizes += [writer.index(0)] * self.target.fast_math
            numbers = [writer.pure(f"arith.index_cast {x} : index to i32") for x in sizes]
            operands = f"({', '.join(numbers)} : {', '.join(['i32'] * len(numbers))})" if numbers else ""
            name = self._kernel(node, status is not None, repeats)
            text = (
                f"stream.cmd.dispatch {name}{operands} {{ {', '.join(bindings)} }} {located(node.location)}"
            )
            ranges = (
                [self._ranges[buffer] for access, buffer in accesses if access == kind]
                for kind in ("ro", "rw")
            )
            commands.append(_Dispatch(text, *ranges))
        done = writer.fresh()
        captures = ", ".join(f"{resource} as {resource}_: {type}" for resource, type in used.items())
        with writer.block(f"{done} = stream.cmd.execute with({captures})", " => !stream.timepoint"):
            for wave in _waves(commands):
                with writer.block("stream.cmd.concurrent") if len(wave) > 1 else contextlib.nullcontext():
                    for command in wave:
                        writer.line(command.text)
        # Waiting has no effect in MLIR's eyes unless something uses what it yields.
        resource, type = next(iter(used.items()))
        ready = writer.effect(f"stream.timepoint.await {done} => {resource} : {type}")
        writer.effect(f"util.optimization_barrier {ready} : {_RESOURCE}")

    def _symbols_of(self, kernel: Graph) -> list[str]:
        values = (node.attrs["value"] for node in kernel.nodes if node.op == "full")
        return [*self.symbols, *loop_indices(value for value in values if isinstance(value, Symbolic))]

    def _kernel(self, node: Node, gated: bool, repeats: int) -> str:
        key = signature(node.attrs["body"]), gated
        if key not in self.kernels:
            number = len(self.kernels)
            body = node.attrs["body"]
            code = emit_kernel(f"k{number}", body, node.location, self._symbols_of(body), gated, self.target)
            self.kernels[key] = number, code
        number, code = self.kernels[key]
        self.parallel_cycles += code.cycles * repeats * (code.workgroups > 1)
        return f"@e{number // self.batch}::@k{number}"
