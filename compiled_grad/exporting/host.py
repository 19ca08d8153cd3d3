"""The module's own code: it picks a variant, holds the state, and checks each call."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

from ..files import safetensors
from ..ir.sizes import symbols
from ..ir.types import Type, bool_, int64, uint8
from ..passes.emit.mlir import Register, quoted
from ..runtime import vulkan
from .bundle import Bundle, ModuleFunction, Ports, Saved, Slot, ports
from .hal import BUFFER, LIST, VIEW, HalWriter, reference, tensor_type
from .manifest import FORMAT, with_detail
from .pieces import Piece
from .rules import Rules, Trips
from .variants import Variant

_STATUS_CODES = {"value": 3, "runtime": 9, "assertion": 9, "index": 11}  # IREE's
_STATUS_BYTES = 16
_SLOTS_IN_A_FUNCTION = 16  # IREE's register allocation takes more than the square of a function's length
# IREE moves the stores to globals that it can see: past a failure, and out of an initializer's branches.
_OPAQUE = "attributes {inlining_policy = #util.inline.never}"


def _saved(value: Saved) -> str:
    return reference(f"_saved.{value.forward}.{value.number}")


def _guard(forward: str | None) -> str:
    return reference(f"_guard.{forward}")


class Host:
    """The writer of a module's entry points. `pieces` has the code of each function for each variant."""

    def __init__(
        self,
        bundle: Bundle,
        variants: Sequence[Variant],
        pieces: dict[ModuleFunction, list[Piece]],
        self_tests: dict[int, ModuleFunction],
        embed: bool,
    ) -> None:
        self._variants, self._pieces, self._embed = variants, pieces, embed
        self._writer = HalWriter()
        self._globals = {slot: f"@_slot{number}" for number, slot in enumerate(bundle.slots)}
        self._state = [slot for slot in bundle.slots if slot.role]
        self._rules = Rules(bundle._replace(functions=[*bundle.functions, *self_tests.values()]))
        self._failure = self._rules.failure
        self._header, self._starts = safetensors.arrange(bundle.state)
        self._file = Type((len(self._header) + sum(x.nbytes for x in bundle.state.values()),), uint8)
        self._initializer(self_tests)
        self._get_state()
        self._set_state()
        for function in bundle.functions:
            self._function(function)
            if bundle.state and not function.forward:
                self._with_state(function)
        self._last_failure()
        if self_tests:
            self._set_buffer_range()

    @property
    def failures(self) -> list[tuple[str, str]]:
        """The kind and the text of each failure, numbered from 1."""
        return self._rules.failures

    @property
    def text(self) -> str:
        declared = (
            f"  util.global private mutable {name} : {type}" for name, type in self._writer.globals.items()
        )
        code = (piece.text for pieces in self._pieces.values() for piece in pieces)
        return "\n".join(["module {", *declared, *code, *self._writer.lines, "}"])

    def _fail_if(self, condition: str, number: int, detail: str | None = None) -> None:
        writer, (kind, text) = self._writer, self.failures[number - 1]
        with writer.block(f"scf.if {condition}"):
            values = writer.number(number, "i64"), detail or writer.number(0, "i64")
            writer.call("@_note_failure", [(value, "i64") for value in values])
            # IREE's messages are fixed. The loader asks for the detail, and puts it in.
            message = quoted(with_detail(text, "?"))
            writer.line(f"util.status.check_ok {writer.number(_STATUS_CODES[kind])}, {message}")

    def _last_failure(self) -> None:
        writer = self._writer
        with writer.function(f"util.func private @_note_failure(%number: i64, %detail: i64) {_OPAQUE}"):
            writer.store("@_failure", "%number", "i64")
            writer.store("@_detail", "%detail", "i64")
            writer.finish()
        with writer.function("util.func public @_last_failure() -> (i64, i64)"):
            found = [writer.load("@_failure", "i64"), writer.load("@_detail", "i64")]
            writer.store("@_failure", writer.number(0, "i64"), "i64")
            writer.finish(found, "i64")

    def _set_buffer_range(self) -> None:
        """No query gives Vulkan's largest buffer, so the loader sets it. Until then nothing is checked."""
        with self._writer.function("util.func public @_set_buffer_range(%bytes: i64)"):
            self._writer.store("@_buffer_range", "%bytes", "i64")
            self._writer.finish()

    def _require_buffer_range(self, piece: Piece) -> None:
        writer, sizes = self._writer, piece.emitted.buffers
        limit = Register(writer, writer.load("@_buffer_range", "i64"), int64, 1)
        static = max((size for size in sizes if isinstance(size, int)), default=0)
        dynamic = sorted((size for size in sizes if not isinstance(size, int)), key=str)
        for size in (limit.like(static), *(writer.integer(size) & 0xFFFFFFFF for size in dynamic)):
            too_large = self._failure("runtime", vulkan.too_large("{detail}"))
            self._fail_if(((limit > 0) & (size > limit)).name, too_large, size.name)

    @contextlib.contextmanager
    def _public(self, name: str, arguments: Ports, results: Ports) -> Iterator[list[str]]:
        views = [self._writer.fresh() for _ in arguments]
        listed = (
            ", ".join(f"%{x}: {tensor_type(type)}" for x, type in side) for side in (arguments, results)
        )
        declaration = quoted("sync func @{}({}) -> ({})".format(name, *listed))
        reflection = f'{{iree.abi.declaration = {declaration}, compiled_grad.format = "{FORMAT}"}}'
        signature = f"({', '.join(f'{x}: {VIEW}' for x in views)}) -> ({', '.join([VIEW] * len(results))})"
        attributes = f"attributes {{iree.abi.stub, iree.reflection = {reflection}}}"
        with self._writer.function(f"util.func public {reference(name)}{signature} {attributes}"):
            yield views

    def _initializer(self, self_tests: dict[int, ModuleFunction]) -> None:
        writer, load_slots = self._writer, self._in_parts("_load", list(self._globals), self._load_slot)
        with writer.function("util.initializer"):
            writer.call("@_load")
            writer.finish()
        with writer.function(f"util.func private @_load() {_OPAQUE}"):
            self._choose_variant()
            writer.store("@_status", writer.allocate(_STATUS_BYTES, mapped=True))
            writer.store("@_scratch", writer.allocate(0))
            load_slots()
            self._trip(self._rules.at_start)
            for number, test in self_tests.items():
                with writer.block(f"scf.if {writer.equals(writer.load('@_variant', 'i32'), number)}"):
                    self._run(test, [])
            writer.finish()

    def _in_parts(
        self, name: str, slots: Sequence[Slot], emit: Callable[..., None], *parameters: str
    ) -> Callable[..., None]:
        """Write functions that each `emit` a few slots, given some buffers. Returns what calls them all."""
        writer, starts = self._writer, range(0, len(slots), _SLOTS_IN_A_FUNCTION)
        declared = ", ".join(f"{parameter}: {BUFFER}" for parameter in parameters)
        for start in starts:
            with writer.function(f"util.func private @{name}.{start}({declared}) {_OPAQUE}"):
                for slot in slots[start : start + _SLOTS_IN_A_FUNCTION]:
                    emit(slot, *parameters)
                writer.finish()

        def call(*buffers: str) -> None:
            for start in starts:
                writer.call(f"@{name}.{start}", [(buffer, BUFFER) for buffer in buffers])

        return call

    def _load_slot(self, slot: Slot) -> None:
        writer, nbytes = self._writer, slot.value.nbytes
        writer.store(self._globals[slot], buffer := writer.allocate(nbytes))
        if slot.is_empty_cache:
            writer.clear(buffer, nbytes)
        elif self._embed or not slot.role:
            writer.upload(slot.value.tobytes(), buffer)
        else:
            writer.read_parameter(slot.name, buffer, nbytes)

    def _choose_variant(self) -> None:
        writer, variants = self._writer, self._variants
        device = writer.device()
        formats = {v.format: writer.query(device, "hal.executable.format", v.format) for v in variants}
        # IREE looks at the CPU only when it loads code. So load the plainest first, and then ask.
        plainest = {variant.format: number for number, variant in enumerate(variants)}
        for format, number in plainest.items():
            self._load_variant(number, formats[format])
        device = writer.effect(f"util.optimization_barrier {device} : !hal.device")
        chosen = writer.number(-1)
        for number, variant in reversed(list(enumerate(variants))):
            fits = formats[variant.format]
            has_kernels = any(piece.emitted.has_kernels for piece in self._pieces_of(number))
            for feature in variant.features if has_kernels else ():
                present = writer.query(device, "hal.cpu", feature)
                fits = writer.effect(f"arith.andi {fits}, {present} : i1")
            chosen = writer.effect(f"arith.select {fits}, {writer.number(number)}, {chosen} : i32")
        names = ", ".join(variant.name for variant in variants)
        unfit = self._failure(
            "runtime", f"this device can run none of the module's code, which is for {names}"
        )
        self._fail_if(writer.equals(chosen, -1), unfit)
        writer.store("@_variant", chosen, "i32")
        for number in range(len(variants)):
            if number not in plainest.values():
                self._load_variant(number, writer.equals(chosen, number))

    def _pieces_of(self, variant: int) -> list[Piece]:
        return [piece for pieces in self._pieces.values() for piece in pieces if piece.variant == variant]

    def _load_variant(self, number: int, condition: str) -> None:
        writer = self._writer
        with writer.block(f"scf.if {condition}"):
            if self._variants[number].backend.name == "vulkan":
                types = {type for piece in self._pieces_of(number) for type in piece.emitted.types}
                for feature, why in vulkan.needs(types).items():
                    present = Register(
                        writer, writer.query(writer.device(), vulkan.FEATURES, feature), bool_, 1
                    )
                    self._fail_if((present ^ True).name, self._failure("runtime", why))
            for piece in self._pieces_of(number):
                for initializer in piece.initializers:
                    writer.call(initializer)
                for position, value in enumerate(piece.constants):
                    writer.store(f"{piece.main}.constant{position}", buffer := writer.allocate(value.nbytes))
                    writer.upload(value.tobytes(), buffer)

    def _copy_out(self, slot: Slot, file: str) -> None:
        buffer = self._writer.load(self._globals[slot])
        self._writer.copy(buffer, 0, file, self._starts[slot.name], slot.value.nbytes)

    def _copy_in(self, slot: Slot, file: str) -> None:
        buffer = self._writer.load(self._globals[slot])
        self._writer.copy(file, self._starts[slot.name], buffer, 0, slot.value.nbytes)

    def _get_state(self) -> None:
        writer, copy_out = self._writer, self._in_parts("_get", self._state, self._copy_out, "%file")
        with self._public("get_state", [], [("state", self._file)]):
            writer.upload(self._header, file := writer.allocate(self._file.nbytes))
            copy_out(file)
            writer.finish([writer.wrap(file, self._file)])

    def _set_state(self) -> None:
        writer, length = self._writer, len(self._header)
        copy_in = self._in_parts("_set", self._state, self._copy_in, "%file")
        with self._public("set_state", [("state", self._file)], []) as (view,):
            file, header = writer.unwrap(view, self._file, "state"), writer.allocate(length, mapped=True)
            writer.copy(file, 0, header, 0, length)
            expected, at = writer.data(self._header), writer.fresh()
            start, stop, step = map(writer.index, (0, length, 4))
            with writer.block(f"scf.for {at} = {start} to {stop} step {step}"):
                ours = writer.effect(
                    f"util.buffer.load {expected}[{at} for {step}] : !util.buffer{{{stop}}} -> i32"
                )
                theirs = writer.effect(f"hal.buffer.load<{header} : {BUFFER}>[{at}] : i32")
                foreign = self._failure("value", "this state has other names or types than the module's")
                self._fail_if(writer.effect(f"arith.cmpi ne, {ours}, {theirs} : i32"), foreign)
            self._trip(self._rules.on_new_state)
            copy_in(file)
            writer.finish()

    def _trip(self, trips: Trips) -> None:
        writer = self._writer
        for guard, number in trips.items():
            old, new = writer.load(_guard(guard), "i32"), writer.number(number)
            first = writer.effect(f"arith.select {writer.equals(old, 0)}, {new}, {old} : i32")
            writer.store(_guard(guard), first, "i32")

    def _function(self, function: ModuleFunction) -> None:
        if function.cases:
            return self._function_with_cases(function)
        with self._public(function.name, *ports(function)) as arguments:
            self._writer.finish(self._follow_rules(function, arguments))

    def _function_with_cases(self, function: ModuleFunction) -> None:
        """Its bodies are numbered from 0. A backward takes the number that its forward left."""
        writer, (arguments, results) = self._writer, ports(function)
        names = [reference(f"_case.{function.name}.{n}") for n in range(len(function.bodies))]
        last, returns = reference(f"_last_case.{function.forward or function.name}"), [VIEW] * len(results)
        for number, (name, body) in enumerate(zip(names, function.bodies)):
            views = [writer.fresh() for _ in arguments]
            signature = f"({', '.join(f'{x}: {VIEW}' for x in views)}) -> ({', '.join(returns)})"
            with writer.function(f"util.func private {name}{signature} {_OPAQUE}"):
                outputs = self._follow_rules(body, views)
                writer.store(last, writer.number(number), "i32")
                writer.finish(outputs)
        with self._public(function.name, arguments, results) as views:
            chosen = writer.load(last, "i32") if function.forward else self._choose_case(function, views)
            operands = [(view, VIEW) for view in views]
            for number, name in enumerate(names[1:], 1):
                writer.line(f"cf.cond_br {writer.equals(chosen, number)}, ^case{number}, ^next{number}")
                writer.line(f"^case{number}:")
                writer.finish(writer.call(name, operands, returns))
                writer.line(f"^next{number}:")
            writer.finish(writer.call(names[0], operands, returns))

    def _choose_case(self, function: ModuleFunction, views: Sequence[str]) -> str:
        writer = self._writer
        for view, (_, type) in zip(views, ports(function)[0]):
            writer.read_symbols(view, type, symbols(type.shape))
        sizes, chosen = {str(name): size for name, size in writer.symbols.items()}, writer.number(0)
        for number, case in reversed(list(enumerate(function.cases, 1))):
            fitting = writer.number(number)
            for name, size in case.fixed.items():
                fits = writer.equals(sizes[name], size, "index")
                fitting = writer.effect(f"arith.select {fits}, {fitting}, {chosen} : i32")
            chosen = fitting
        return chosen

    def _follow_rules(self, function: ModuleFunction, arguments: Sequence[str]) -> list[str]:
        """Write the function's steps, as its `CallRules` list them, and return what the caller gets."""
        writer, rules = self._writer, self._rules.of[function]
        if function.forward:
            verdict = writer.load(_guard(function.forward), "i32")
            for number in rules.verdicts:
                self._fail_if(writer.equals(verdict, number), number)
        outputs = self._run(function, arguments)
        self._trip(rules.trips)
        count = len(function.results)
        for number in range(function.saves):
            writer.store(_saved(Saved(function.name, number)), outputs.pop(count), VIEW)
        if rules.clears:
            writer.store(_guard(function.name), writer.number(0), "i32")
        return outputs

    def _with_state(self, function: ModuleFunction) -> None:
        """For tools that make one call and exit: the state comes in first, and goes out first."""
        writer, (arguments, results), state = self._writer, ports(function), ("state", self._file)
        with self._public(f"{function.name}_with_state", [state, *arguments], [state, *results]) as views:
            operands = [(view, VIEW) for view in views]
            writer.call("@set_state", operands[:1])
            outputs = writer.call(reference(function.name), operands[1:], [VIEW] * len(results))
            writer.finish([*writer.call("@get_state", [], [VIEW]), *outputs])

    def _run(self, function: ModuleFunction, arguments: Sequence[str]) -> list[str]:
        """Run the graph, fail if one of its checks does, and return a view of each output."""
        writer, graph, pieces = self._writer, function.graph, self._pieces[function]
        inputs, rules = self._inputs(function, arguments), self._rules.of[function]
        for size, predicate, failure in rules.limits:
            broken = writer.effect(f"arith.cmpi {predicate}, {writer.index(size)}, {writer.index(0)} : index")
            self._fail_if(broken, failure)
        outputs = [writer.allocate(node.type.nbytes) for node in graph.outputs]
        status = [writer.load("@_status")] if function.checks else []
        buffers, variant = [*inputs, *outputs, *status], writer.load("@_variant", "i32")
        kept = writer.list_of(buffers)
        for piece in pieces:
            with writer.block(f"scf.if {writer.equals(variant, piece.variant)}"):
                if self._variants[piece.variant].backend.name == "vulkan":
                    self._require_buffer_range(piece)
                constants = [writer.load(f"{piece.main}.constant{n}") for n in range(len(piece.constants))]
                writer.extend(kept, len(buffers), constants)
                fresh = writer.list_of([self._scratch(piece)])
                sizes = [
                    (writer.pure(f"arith.index_cast {writer.symbols[name]} : index to i64"), "i64")
                    for name in piece.emitted.symbols
                ]
                writer.call(piece.main, [(kept, LIST), (fresh, LIST), *sizes])
        for buffer in status:
            failed, detail = (
                writer.effect(f"hal.buffer.load<{buffer} : {BUFFER}>[{writer.index(at)}] : i64")
                for at in (0, 8)
            )
            for number, failure in enumerate(rules.checks, 1):
                self._fail_if(writer.equals(failed, number, "i64"), failure, detail)
        return [writer.wrap(buffer, node.type) for buffer, node in zip(outputs, graph.outputs)]

    def _inputs(self, function: ModuleFunction, arguments: Sequence[str]) -> list[str]:
        writer, given = self._writer, iter(arguments)
        feeds = list(zip(function.inputs, function.graph.inputs))
        views = {}
        for feed, node in feeds:
            if not isinstance(feed, Slot):
                views[node] = writer.load(_saved(feed), VIEW) if isinstance(feed, Saved) else next(given)
                writer.read_symbols(views[node], node.type, self._pieces[function][0].emitted.symbols)
        return [
            writer.load(self._globals[feed])
            if isinstance(feed, Slot)
            else writer.unwrap(views[node], node.type, str(feed))
            for feed, node in feeds
        ]

    def _scratch(self, piece: Piece) -> str:
        """The memory for temporaries, which all functions share, grown if need be."""
        writer, needed = self._writer, piece.emitted.scratch_size(self._writer)
        length = writer.effect(f"hal.buffer.length<{writer.load('@_scratch')} : {BUFFER}> : index")
        too_short = writer.effect(f"arith.cmpi ult, {length}, {writer.index(needed)} : index")
        with writer.block(f"scf.if {too_short}"):
            writer.store("@_scratch", writer.allocate(needed))
        return writer.load("@_scratch")
