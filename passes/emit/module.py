"""The module around the kernels: their executables, and the host function that dispatches them.

`main(kept, fresh, *symbols)` takes two lists of buffers and returns nothing. `kept` holds the graph's
inputs, outputs and constants, except that `fresh` has those that `emit` was told change from call to call,
then the scratch block. A caller builds `kept` once, so a call costs the same for any number of parameters.
"""

import contextlib
import itertools
import re
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass

from compiled_grad.ir.context import Location
from compiled_grad.ir.errors import UnsupportedError
from compiled_grad.ir.graph import Graph, Node
from compiled_grad.ir.primitives.control import RANGE, UNBOUNDED
from compiled_grad.ir.sizes import (
    Size,
    Symbolic,
    estimate,
    loop_indices,
    substitute,
    symbols,
)
from compiled_grad.ir.types import int64

from ..doubles import uses_doubles
from ..kernels import KERNELS, within_limits
from ..target import Target
from .callbacks import Site, callback_in, declarations, emit_callback, needs_python
from .commands import QUEUE, RESOURCE, SCRATCH, Commands, Range
from .kernel import Code, emit_kernel, shifted_views, signature
from .math import maximum, minimum
from .mlir import Register, Writer, select
from .on_host import HostWriter, run_on_host
from .scratch import ALIGNMENT, Scratch, padded_size
from .whole_loops import WholeLoop

MAX_ELEMENTS = 2**31 - 1  # offsets reach a kernel as 32-bit constants
_KERNELS_PER_EXECUTABLE = 16  # each executable has a fixed cost, but they compile in parallel
STEP = "the kernel to run"  # no symbol of a graph has a space in its name
_TYPICAL_LIMIT = 16  # iterations
_BATCH = 64  # dispatches: short iterations of a loop share a command buffer
_OPTIONAL_TYPE = re.compile(r"(?:: |to |\dx|\?x)(i8|i16|f16|i64|f64)\b")
_SUBMISSION = 100_000  # cycles that it takes to hand one to other cores


@dataclass
class EmittedModule:
    """A graph's MLIR, and what its caller must know."""

    text: str
    symbols: list[str]
    has_kernels: bool
    shared: set[str]  # the kernels that a CPU's cores can share
    parallel_cycles: int  # a rough estimate of their work, less what IREE's pool takes to share it
    types: set[str]  # those of MLIR that a GPU's kernels use, and that a device may lack
    buffers: set[Size]  # each size in bytes that a GPU's kernels bind
    callbacks: list[Site]
    _scratch_end: Size
    _padded: dict[str, Size]  # see `Scratch`

    def scratch_bytes(self, sizes: Mapping[str, int]) -> int:
        padded = {name: padded_size(int(substitute(n, sizes))) for name, n in self._padded.items()}
        return int(substitute(self._scratch_end, padded))

    def scratch_size(self, writer: Writer) -> Size:
        """The same, computed by a caller in MLIR."""
        lines = {name: writer.index_op("divui", n, ALIGNMENT) for name, n in self._padded.items()}
        return substitute(self._scratch_end, {name: (n + 1) * ALIGNMENT for name, n in lines.items()})


def constants(graph: Graph) -> list[Node]:
    found = [constants(node.attrs["body"]) if node.op == "loop" else [node] for node in graph.nodes]
    return [node for nodes in found for node in nodes if node.op == "constant"]


def emit(
    graph: Graph,
    target: Target,
    device: str,
    fresh: Collection[int] = (),
    stepwise: bool = False,
    queued: bool = False,
) -> EmittedModule:
    """`device` is the MLIR attribute that names IREE's target.

    With `stepwise`, a last symbol, `STEP`, says which one kernel to run, so that each can be timed.
    With `queued`, `main` also takes the `QUEUE` of `Commands`, and returns before its work is done: with the
    number of the check that failed, or 0.
    """
    KERNELS.require(graph, "emit")
    within_limits(target).require(graph, "emit")
    host = Dispatcher(
        target, symbols(size for node in graph.inputs for size in node.type.shape) + [STEP] * stepwise, queued
    )
    host.main(graph, fresh)
    executables = []
    kernels = list(host.kernels.values())
    for start in range(0, len(kernels), host.batch):
        batch = kernels[start : start + host.batch]
        executables += executable(f"private @e{start // host.batch}", batch)
    header = "module attributes {stream.affinity.default = #hal.device.affinity<@device>} {"
    lines = [
        header,
        f"util.global private @device = {device} : !hal.device",
        *executables,
        *declarations(host.callbacks),
        *host.writer.lines,
        "}",
        "",
    ]
    shared = {f"k{number}" for number, code in kernels if code.workgroups > 1 and not target.is_gpu}
    text, scratch = "\n".join(lines), host.scratch
    types = {x for _, code in kernels if target.is_gpu for x in _OPTIONAL_TYPE.findall(code.text)}
    work = bool(kernels), shared, host.parallel_cycles
    return EmittedModule(
        text, host.symbols, *work, types, host.buffers, host.callbacks, scratch.end, scratch.padded
    )


def executable(declaration: str, kernels: Collection[tuple[int, Code]]) -> list[str]:
    """Its lines. Each kernel comes with its number."""
    exports = (_export(f"k{number}", code.workgroups) for number, code in kernels)
    functions = (code.text for _, code in kernels)
    return [f"stream.executable {declaration} {{", *exports, "builtin.module {", *functions, "}", "}"]


def _export(name: str, workgroups: int) -> str:
    return f"""  stream.executable.export public @{name} workgroups() -> (index, index, index) {{
    %x = arith.constant {workgroups} : index
    %one = arith.constant 1 : index
    stream.return %x, %one, %one : index, index, index
  }}"""


def _iterations_per_batch(body: Graph, times: int) -> int:
    """A divisor of `times` if one is near, so that no iterations are left over."""
    if any(node.op == "loop" for node in body.nodes):
        return 1
    most = max(1, min(times, 8, _BATCH // (1 + sum(node.op == "kernel" for node in body.nodes))))
    return next((count for count in range(most, most // 2, -1) if times % count == 0), most)


class Dispatcher:
    """Writes the function that dispatches the kernels, and collects their code."""

    def __init__(self, target: Target, symbols: list[str], queued: bool) -> None:
        self.target, self.symbols, self._queued = target, symbols, queued
        self._verdict: Callable[[], Register] = lambda: self.writer.constant(0, int64, 1)
        # IREE cannot compile a SPIR-V executable in which several kernels take push constants.
        self.batch = 1 if target.is_gpu else _KERNELS_PER_EXECUTABLE
        self.unrolls = STEP not in symbols
        self.writer = HostWriter()
        self.scratch = Scratch(self.writer)
        self.kernels: dict[Hashable, tuple[int, Code]] = {}
        self.cycles = self.parallel_cycles = 0
        self.buffers: set[Size] = set()
        self.callbacks: list[Site] = []
        self._steps = itertools.count()
        self._ranges: dict[Node, Range] = {}
        self._commands = Commands(self.writer, target.is_gpu, queued)

    def main(self, graph: Graph, fresh: Collection[int]) -> None:
        writer = self.writer
        numbers = [writer.fresh() for _ in self.symbols]
        parameters = ["%kept: !util.list<?>", "%fresh: !util.list<?>", *(f"{x}: i64" for x in numbers)]
        parameters += [f"{QUEUE}: !util.list<?>"] * self._queued
        signature = f"({', '.join(parameters)})" + " -> i64" * self._queued
        with writer.block(f"util.func public @main{signature} attributes {{iree.abi.stub}}"):
            writer.symbols = {
                s: writer.pure(f"arith.index_cast {x} : i64 to index") for s, x in zip(self.symbols, numbers)
            }
            self._place(graph)
            taken = {"%kept": itertools.count(), "%fresh": itertools.count()}
            buffers = [*graph.inputs, *graph.outputs, *constants(graph)]
            for position, node in enumerate([*buffers, None]):
                name = f"%r{position}" if node else SCRATCH
                # Vulkan refuses a binding of no bytes.
                size = writer.index_op("maxsi", node.type.nbytes if node else self.scratch.end, 1)
                self._commands.sizes[name] = size
                source = "%fresh" if position in fresh or not node else "%kept"
                item = f"{source}[{writer.index(next(taken[source]))}]"
                # Importing a `!hal.buffer` would check its size and kind again on every call.
                writer.line(f"{name} = util.list.get {item} : !util.list<?> -> {RESOURCE}")
                if node:
                    self._ranges[node] = Range(name, 0, size)
            self._run(graph, 1)
            self._commands.submit()
            writer.line(f"util.return {self._verdict().name} : i64" if self._queued else "util.return")

    def _place(self, graph: Graph) -> None:
        for node, offset in self.scratch.place(graph).items():
            self._ranges[node] = Range(SCRATCH, offset, self.scratch.size(node.type))
        for node in graph.inputs + graph.nodes:
            if node.op == "loop":
                self._place(node.attrs["body"])
            elif isinstance(node.type.size, int) and node.type.size > MAX_ELEMENTS:
                limit = f"a compiled tensor has at most {MAX_ELEMENTS:,} elements"
                raise UnsupportedError(f"{limit}, and this is {node.type}", (node.location, ""))

    def _run(self, graph: Graph, repeats: int, status: Node | None = None) -> None:
        for node in graph.nodes:
            if node.op == "halt" and STEP not in self.symbols:  # a kernel that runs alone sees wrong values
                status = node.args[0]
                if self._queued:
                    self._commands.submit()
                    self._verdict = self._commands.fetch(self._ranges[status], 1)
            elif node.op == "kernel" and STEP in self.symbols:
                number = self.writer.index(next(self._steps))
                chosen = self.writer.pure(f"arith.cmpi eq, {self.writer.symbols[STEP]}, {number} : index")
                with self.writer.block(f"scf.if {chosen}"):
                    self._dispatch(node, repeats, status)
                    self._commands.submit()
            elif node.op == "kernel":
                self._dispatch(node, repeats, status)
            elif node.op == "loop" and (whole := self._whole(node)):
                self._dispatch_whole(whole, node.location, status)
            elif node.op == "loop":
                self._submit(repeats)
                self._loop(node, repeats, status)

    def _submit(self, repeats: int, waits: bool = False) -> None:
        self.parallel_cycles -= self._commands.submit(waits) * repeats * _SUBMISSION

    def _loop(self, node: Node, repeats: int, status: Node | None) -> None:
        writer, body, times = self.writer, node.attrs["body"], node.attrs["times"]
        self._ranges |= {inner: self._ranges[outer] for inner, outer in zip(body.inputs, node.args)}
        limited, reverse = node.attrs.get("limited"), node.attrs.get("reverse")
        start: Size = 0
        if limited and STEP in self.symbols:  # the kernels that would end the loop do not run
            times, limited = 1, False
        elif limited and node.args[0].type == RANGE:
            start, end = (self._limit(node.args[0], status, position) for position in (0, 1))
            times, limited = writer.index_op("maxsi", writer.index_op("minsi", end, times) - start, 0), False

        def count() -> Size:
            return writer.index_op("minsi", self._limit(node.args[0], status), times) if limited else times

        def iterations(first: Size, together: int, repeats: int) -> None:
            for number in (first + later for later in range(together)):
                index = writer.index(start + (stop - 1 - number if reverse else number))
                writer.symbols |= dict.fromkeys(symbols([node.attrs.get("index", 0)]), index)
                self._run(body, repeats, status)
            self._submit(repeats, waits=True)  # or a long loop would fill the queue

        typical = min(estimate(times), _TYPICAL_LIMIT) if limited else estimate(times)
        if limited and not reverse and times != 1:
            return writer.loop_while(count, lambda first: iterations(first, 1, repeats * typical))
        stop, together = count(), _iterations_per_batch(body, typical) if self.unrolls else 1
        rest = writer.index_op("remui", stop, together) if together > 1 else 0
        if stop != rest:
            writer.repeat(
                0, stop - rest, together, lambda x: iterations(x, together, repeats * typical // together)
            )
        if rest != 0:
            writer.repeat(
                stop - rest, stop, 1, lambda first: iterations(first, 1, repeats * (typical % together))
            )

    def _limit(self, limit: Node, status: Node | None, position: int = 0) -> Size:
        """After a failed check no kernel runs, so none would set the limit or lower it."""
        writer, whole = self.writer, self._ranges[limit]
        number = self._commands.read(whole._replace(offset=whole.offset + 8 * position))
        if status:
            number = select(self._commands.read(self._ranges[status]).equals(0), number, 0)
        clamped = maximum(minimum(number, UNBOUNDED), 0)  # the host's index has 32 bits
        return writer.position(clamped)

    def _dispatch(self, node: Node, repeats: int, status: Node | None) -> None:
        writer, body = self.writer, node.attrs["body"]
        if callback := callback_in(body):
            if self.target.is_gpu:
                raise needs_python(callback, "a function on a GPU")
            return self._call_back(node, status)
        written = {write.args[0].args[0] for write in body.nodes if write.op == "write"}
        buffers = [(self._ranges[outer], inner in written) for inner, outer in zip(body.inputs, node.args)]
        buffers += [(self._ranges[status], False)] if status else []
        if not self.target.has_64_bits and any(map(uses_doubles, body.nodes)):
            return self._run_on_host(body, buffers, status is not None)
        if self.target.is_gpu:
            self.buffers |= {outer.type.nbytes for outer in node.args}
        indices = [writer.index(view.attrs["layout"].offset) for view in shifted_views(body)]
        indices += [writer.symbols[name] for name in self._symbols_of(body)]
        indices += [writer.index(0)] * self.target.fast_math
        self._commands.dispatch(
            self._kernel(node, status is not None, repeats), indices, buffers, node.location
        )

    def _whole(self, loop: Node) -> WholeLoop | None:
        if self.target.is_gpu or STEP in self.symbols:
            return None
        return whole if (whole := WholeLoop(loop, self._ranges, self.symbols, self.target)).is_small else None

    def _dispatch_whole(self, loop: WholeLoop, location: Location, status: Node | None) -> None:
        buffers = loop.bindings + ([(self._ranges[status], False)] if status else [])
        code = loop.emit(f"k{len(self.kernels)}", status is not None)
        key = len(buffers), len(loop.symbols), *code.text.splitlines()[1:-1]  # without its name and line
        number, _ = self.kernels.setdefault(key, (len(self.kernels), code))
        indices = [self.writer.symbols[name] for name in loop.symbols]
        self._commands.dispatch(f"@e{number // self.batch}::@k{number}", indices, buffers, location)

    def _call_back(self, node: Node, status: Node | None) -> None:
        writer, body = self.writer, node.attrs["body"]
        self._commands.submit()
        ranges = {inner: self._ranges[outer] for inner, outer in zip(body.inputs, node.args)}
        goes_on = status and self._commands.read(self._ranges[status]).equals(0)
        with writer.block(f"scf.if {goes_on.name}") if goes_on else contextlib.nullcontext():
            self.callbacks.append(emit_callback(writer, len(self.callbacks), body, ranges))

    def _run_on_host(self, body: Graph, buffers: list[tuple[Range, bool]], gated: bool) -> None:
        writer = self.writer
        self._commands.submit()
        sizes = [node.type.nbytes for node in body.inputs] + [int64.itemsize] * gated
        exact = [(x._replace(size=size), written) for (x, written), size in zip(buffers, sizes)]
        with self._commands.staged(exact) as memories, contextlib.ExitStack() as blocks:
            if gated:
                name, type, offset = memories[-1]
                failed = writer.effect(f"stream.resource.load {name}[{writer.index(offset)}] : {type} -> i64")
                blocks.enter_context(
                    writer.block(f"scf.if {Register(writer, failed, int64, 1).equals(0).name}")
                )
            run_on_host(writer, body, dict(zip(body.inputs, memories)))

    def _symbols_of(self, kernel: Graph) -> list[str]:
        values = (node.attrs["value"] for node in kernel.nodes if node.op == "full")
        return [*self.symbols, *loop_indices(value for value in values if isinstance(value, Symbolic))]

    def _kernel(self, node: Node, gated: bool, repeats: int) -> str:
        key = signature(node.attrs["body"]), node.attrs.get("starts"), gated, *self.symbols
        if key not in self.kernels:
            number = len(self.kernels)
            body = node.attrs["body"]
            code = emit_kernel(f"k{number}", node, self._symbols_of(body), gated, self.target)
            self.kernels[key] = number, code
        number, code = self.kernels[key]
        self.cycles += code.cycles * repeats
        self.parallel_cycles += code.cycles * repeats * (code.workgroups > 1)
        return f"@e{number // self.batch}::@k{number}"
