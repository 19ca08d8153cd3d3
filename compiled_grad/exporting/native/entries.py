"""A library's code for one kind of machine: a table of entries, and their kernels.

An entry is `int32 entry(frame, sizes, report, int32 runs)`, and returns the number of a failure, or 0. The
frame holds the pointers in `FRAME`. The entry follows its function's `CallRules`, and writes int64s to
`report`: a failure's detail, the bytes that it needs of `work` and of `saved`, and where each port starts in
`work` and how long it is. Unless `runs`, it stops there. So the caller asks first, makes room, copies the
arguments in, and enters again.

The table begins with two entries that only trip guards: at the start, and when the state is replaced.
"""

import contextlib
import functools
import itertools
import operator
from collections.abc import Iterator
from pathlib import Path
from string import Template

from ...ir.graph import Graph, Node
from ...ir.sizes import Size, symbols
from ...passes.emit.commands import SCRATCH, Range
from ...passes.emit.mlir import Register, select
from ...passes.emit.module import MAX_ELEMENTS, Dispatcher, constants, executable
from ...passes.emit.scratch import Scratch
from ...passes.pipeline import lower
from ...runtime.compiler import Backend, Output
from ...runtime.objects import DISPATCH_STATE, compile_object, lower_functions
from ..bundle import Bundle, ModuleFunction, Saved, Slot
from ..rules import Rules, Trips
from .calls import JOB, POINTER, Calls
from .memory import Memory, alias
from .sizes import safe_limits, size_names

FRAME = "slots", "data", "words", "work", "saved", "share", "team"
_LAUNCH = Template((Path(__file__).parent / "runtime/launch.mlir").read_text()).substitute(
    {name: position for position, name in enumerate(FRAME)},
    dispatch=f"!llvm.struct<{DISPATCH_STATE}>",
    job_type=JOB,
)


def _address(name: str) -> str:
    return f"llvm.mlir.addressof @{name} : {POINTER}"


def _record(name: str, fields: list[tuple[str, str]]) -> str:
    """A constant struct. Each field is an op, and its type."""
    struct = f"!llvm.struct<({', '.join(type for _, type in fields)})>"
    lines = [f"llvm.mlir.global internal constant @{name}() : {struct} {{", f"%0 = llvm.mlir.zero : {struct}"]
    for n, (op, _) in enumerate(fields):
        lines += [f"%field{n} = {op}", f"%{n + 1} = llvm.insertvalue %field{n}, %{n}[{n}] : {struct}"]
    return "\n".join([*lines, f"llvm.return %{len(fields)} : {struct}", "}"])


class Entries(Dispatcher):
    """Writes all the entries, so that they share their kernels. Loops and dispatches are as in `compile`."""

    _commands: Calls

    def __init__(self, backend: Backend, bundle: Bundle, rules: Rules, memory: Memory) -> None:
        super().__init__(backend.machine, [], queued=False)
        self._backend = backend
        self.is_bounded = True  # whether `cycles` counts all the work: no loop or dynamic size adds to it
        self.unrolls, self._commands = False, Calls(self.writer)
        self._rules, self._memory, self._labels = rules, memory, itertools.count()
        self._table = ["at_start", "on_new_state"]
        for name, trips in zip(self._table, (rules.at_start, rules.on_new_state)):
            with self._entry(name):
                self._trip(trips)
        for number, function in enumerate(bundle.functions):
            self._table.append(name := f"entry{number}")
            names = size_names(function, bundle)
            cases = {f"{name}.case{n}": case for n, case in enumerate(function.cases)}
            for case_name, case in cases.items():
                with self._entry(case_name):
                    self._function(case, self._sizes(names))
            with self._entry(name):
                sizes = self._sizes(names)
                for case_name, case in cases.items():
                    self._hand_over(case_name, [sizes[x].equals(size) for x, size in case.fixed.items()])
                self._function(function, sizes)

    def compile(self, name: str) -> Output:
        """An object file in which the table is the symbol `name`."""
        kernels = self.kernels.values()
        stand_ins = [f"llvm.mlir.global external @k{number}.record() : i8" for number, _ in kernels]
        stand_ins += [f"llvm.func @launch(%0: {POINTER}, %1: {POINTER}, %2: {POINTER}) {{ llvm.return }}"]
        code = [_LAUNCH, lower_functions("\n".join(stand_ins), "\n".join(self.writer.lines))]
        for number, kernel in kernels:
            count = f"llvm.mlir.constant({kernel.workgroups} : i32) : i32"
            code.append(_record(f"k{number}.record", [(_address(f"k{number}"), POINTER), (count, "i32")]))
        code += [_record("table", [(_address(x), POINTER) for x in self._table]), alias(name, "table")]
        kernels_text = "\n".join(executable(f"public @{name}", kernels))
        return compile_object(name, kernels_text, "\n".join(code), self._backend)

    @contextlib.contextmanager
    def _entry(self, name: str) -> Iterator[None]:
        writer = self.writer
        parameters = f"%frame: {POINTER}, %sizes: {POINTER}, %report: {POINTER}, %runs: i32"
        with writer.block(f"llvm.func internal @{name}({parameters}) -> i32"):
            writer.line(f"%job = llvm.alloca {self._number(1)} x {JOB} : (i32) -> {POINTER}")
            for position, field in enumerate(FRAME):
                place = self._commands.element("%frame", position, POINTER)
                writer.line(f"%{field} = llvm.load {place} : {POINTER} -> {POINTER}")
            yield
            writer.line(f"cf.br ^return({self._number(0)} : i32)")
            writer.line("^return(%failure: i32): llvm.return %failure : i32")

    def _number(self, value: int) -> str:
        return self.writer.pure(f"arith.constant {value} : i32")

    def _return_if(self, condition: str, failure: int) -> None:
        label = f"^next{next(self._labels)}"
        self.writer.line(f"cf.cond_br {condition}, ^return({self._number(failure)} : i32), {label}")
        self.writer.line(f"{label}:")

    def _hand_over(self, entry: str, conditions: list[Register]) -> None:
        """Leave the call to another entry, if they all hold."""
        writer, label = self.writer, f"^next{next(self._labels)}"
        writer.line(f"cf.cond_br {functools.reduce(operator.and_, conditions).name}, ^{entry}, {label}")
        writer.line(f"^{entry}:")
        type = f"({POINTER}, {POINTER}, {POINTER}, i32) -> i32"
        failure = writer.effect(f"llvm.call @{entry}(%frame, %sizes, %report, %runs) : {type}")
        writer.line(f"cf.br ^return({failure} : i32)")
        writer.line(f"{label}:")

    def _sizes(self, names: list[str]) -> dict[str, Register]:
        return {name: self._commands.load("%sizes", position) for position, name in enumerate(names)}

    def _trip(self, trips: Trips) -> None:
        for guard, failure in trips.items():
            old = self._commands.load("%words", word := self._memory.word(guard))
            self._commands.store("%words", word, select(old.equals(0), failure, old))

    def _function(self, function: ModuleFunction, sizes: dict[str, Register]) -> None:
        writer, calls, rules = self.writer, self._commands, self._rules.of[function]
        graph = lower(function.graph, self.target)
        self.is_bounded &= not sizes and all(node.op != "loop" for node in graph.nodes)
        self.symbols = symbols(size for node in graph.inputs for size in node.type.shape)
        writer.symbols = {x: writer.index(writer.position(sizes[str(x)])) for x in self.symbols}
        self._admit(function, graph, sizes)
        self._lay_out(function, graph)
        self._return_if(writer.pure(f"arith.cmpi eq, %runs, {self._number(0)} : i32"), 0)
        self._run(graph, 1)
        if rules.checks:
            status = calls.address(self._ranges[graph.outputs[-1]])
            failed = calls.load(status)
            calls.store("%report", 0, calls.load(status, 1))
            for number, failure in enumerate(rules.checks, 1):
                self._return_if(failed.equals(number).name, failure)
        self._trip(rules.trips)
        if rules.clears:
            calls.store("%words", self._memory.word(function.name), writer.integer(0))
            for name, size in sizes.items():
                calls.store("%words", self._memory.word(function.name, name), size)

    def _admit(self, function: ModuleFunction, graph: Graph, sizes: dict[str, Register]) -> None:
        """Return early unless the call may go ahead, at these sizes."""
        writer, rules = self.writer, self._rules.of[function]

        def refuse(condition: Register, needs: str) -> None:
            self._return_if(condition.name, self._rules.failure("value", f"`{function.name}` needs {needs}"))

        if forward := function.forward:
            verdict = self._commands.load("%words", self._memory.word(forward))
            for failure in rules.verdicts:
                self._return_if(verdict.equals(failure).name, failure)
            for name, size in sizes.items():
                last = self._commands.load("%words", self._memory.word(forward, name))
                refuse(size.differs(last), f"the `{name}` of the last call of `{forward}`")
        for name, size in sizes.items():
            refuse(size < 0, f"`{name}` not to be negative")
            refuse(size > MAX_ELEMENTS, f"`{name}` to be at most {MAX_ELEMENTS:,}")
        more = [(*x[:2], self._rules.failure("value", x.message)) for x in safe_limits(function, graph)]
        for limit, predicate, failure in rules.limits + more:
            broken = writer.pure(f"arith.cmpi {predicate}, {writer.index(limit)}, {writer.index(0)} : index")
            self._return_if(broken, failure)

    def _lay_out(self, function: ModuleFunction, graph: Graph) -> None:
        """Give each of the graph's buffers its place, and report those that the caller must know."""
        writer, calls, memory = self.writer, self._commands, self._memory
        self.scratch, self._ranges = Scratch(writer), {}
        feeds, count = list(zip(function.inputs, graph.inputs)), len(function.results)
        made = graph.outputs[count : count + function.saves]
        ports = [node for feed, node in feeds if isinstance(feed, str)]
        ports += [node for node in graph.outputs[: len(function.graph.outputs)] if node not in made]
        saved = self._in_a_row("%saved", made + [node for feed, node in feeds if isinstance(feed, Saved)])
        work = self._in_a_row("%work", ports + graph.outputs[len(function.graph.outputs) :])
        for feed, node in feeds:
            if isinstance(feed, Slot):
                self._ranges[node] = Range(calls.slot(memory.numbers[feed]), 0, node.type.nbytes)
        for node in constants(graph):
            self._ranges[node] = Range("%data", memory.place(node.attrs["value"].tobytes()), node.type.nbytes)
        self._place(graph)
        start = writer.integer(work).name
        writer.line(f"{SCRATCH} = llvm.getelementptr %work[{start}] : ({POINTER}, i64) -> {POINTER}, i8")
        spans = (number for node in ports for number in self._ranges[node][1:])
        for position, number in enumerate([0, work + self.scratch.end, saved, *spans]):
            calls.store("%report", position, writer.integer(number))

    def _in_a_row(self, resource: str, nodes: list[Node]) -> Size:
        """Place the nodes' buffers one after another in a resource, and return where they end."""
        end: Size = 0
        for node in nodes:
            self._ranges[node] = Range(resource, end, node.type.nbytes)
            end += self.scratch.size(node.type)
        return end
