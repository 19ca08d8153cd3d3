"""Write host code in IREE's HAL dialect: buffers, copies, globals and calls."""

import contextlib
from collections.abc import Iterator, Sequence

from ..ir.sizes import Size, symbol
from ..ir.types import DType, Type
from ..passes.emit.mlir import Writer, quoted
from ..passes.emit.scratch import ALIGNMENT

BUFFER, VIEW, LIST = "!hal.buffer", "!hal.buffer_view", "!util.list<?>"


def element_type(dtype: DType) -> str:
    special = {"bool": "i1", "uint8": "ui8", "bfloat16": "bf16"}
    return special.get(dtype.name, f"{dtype.name[0]}{8 * dtype.itemsize}")


def tensor_type(type: Type) -> str:
    sizes = (f"{size}x" if isinstance(size, int) else "?x" for size in type.shape)
    return f"tensor<{''.join(sizes)}{element_type(type.dtype)}>"


def reference(name: str) -> str:
    """The symbol of a function or a global, whatever the letters of its name."""
    return f"@{quoted(name)}"


class HalWriter(Writer):
    """A writer of MLIR that knows the HAL's ops."""

    def __init__(self) -> None:
        super().__init__()
        self.globals: dict[str, str] = {}

    @contextlib.contextmanager
    def function(self, header: str) -> Iterator[None]:
        self.symbols = {}
        with self.block(header):
            yield

    def number(self, value: int, type: str = "i32") -> str:
        return self.pure(f"arith.constant {value} : {type}")

    def equals(self, x: str, value: int, type: str = "i32") -> str:
        return self.pure(f"arith.cmpi eq, {x}, {self.number(value, type)} : {type}")

    def load(self, name: str, type: str = BUFFER) -> str:
        self.globals[name] = type
        return self.effect(f"util.global.load {name} : {type}")

    def store(self, name: str, value: str, type: str = BUFFER) -> None:
        self.globals[name] = type
        self.line(f"util.global.store {value}, {name} : {type}")

    def call(
        self, name: str, operands: Sequence[tuple[str, str]] = (), results: Sequence[str] = ()
    ) -> list[str]:
        """Each operand comes with its type."""
        names = [self.fresh() for _ in results]
        values, types = (", ".join(operand[i] for operand in operands) for i in (0, 1))
        call = f"util.call {name}({values}) : ({types}) -> ({', '.join(results)})"
        self.line(f"{', '.join(names)} = {call}" if names else call)
        return names

    def finish(self, values: Sequence[str] = (), type: str = VIEW) -> None:
        types = f" : {', '.join([type] * len(values))}" if values else ""
        self.line(f"util.return {', '.join(values)}{types}")

    def device(self) -> str:
        return self.pure(f"hal.devices.get {self.index(0)} : !hal.device")

    def allocate(self, nbytes: Size, mapped: bool = False) -> str:
        """A new buffer with some bytes to spare, so that none is empty."""
        memory, usage = ("HostLocal|DeviceVisible", "|Mapping") if mapped else ("DeviceLocal", "")
        type = self.pure(f'hal.memory_type<"{memory}"> : i32')
        usage = self.pure(f'hal.buffer_usage<"Transfer|DispatchStorage{usage}"> : i32')
        allocator = self.pure(f"hal.device.allocator<{self.device()} : !hal.device> : !hal.allocator")
        options = f"affinity({self.number(-1, 'i64')}) type({type}) usage({usage})"
        size = self.index(nbytes + ALIGNMENT)
        return self.effect(
            f"hal.allocator.allocate<{allocator} : !hal.allocator> {options} : {BUFFER}{{{size}}}"
        )

    def _transfer(self, op: str, operands: str) -> None:
        """Queue an op, and wait until it is done."""
        device, now = f"{self.device()} : !hal.device", self.pure("util.null : !hal.fence")
        done = self.effect(f'hal.fence.create device({device}) flags("None") : !hal.fence')
        self.line(f"{op}<{device}> affinity({self.number(-1, 'i64')}) wait({now}) signal({done}) {operands}")
        status = self.effect(
            f'hal.fence.await until([{done}]) timeout_millis({self.number(-1)}) flags("None") : i32'
        )
        self.line(f'util.status.check_ok {status}, "a transfer failed"')

    def _target(self, buffer: str, start: int, nbytes: int) -> str:
        return f'target({buffer} : {BUFFER})[{self.index(start)}] length({self.index(nbytes)}) flags("None")'

    def copy(self, source: str, start: int, target: str, to: int, nbytes: int) -> None:
        if nbytes:
            operands = f"source({source} : {BUFFER})[{self.index(start)}] {self._target(target, to, nbytes)}"
            self._transfer("hal.device.queue.copy", operands)

    def clear(self, buffer: str, nbytes: int) -> None:
        """Vulkan fills whole words, for which the buffer has room."""
        span = f"target({buffer} : {BUFFER})[{self.index(0)}] length({self.index(nbytes + 4 - nbytes % 4)})"
        self._transfer("hal.device.queue.fill", f'{span} pattern({self.number(0)} : i32) flags("None")')

    def data(self, data: bytes) -> str:
        elements = f'dense<"0x{data.hex()}"> : vector<{len(data)}xi8>'
        return self.effect(f"util.buffer.constant <alignment = 64> : !util.buffer = {elements}")

    def upload(self, data: bytes, target: str) -> None:
        if data:
            where = f"device({self.device()} : !hal.device) affinity({self.number(-1, 'i64')}) access(Read)"
            what = f"buffer({self.data(data)} : !util.buffer)[{self.index(0)} for {self.index(len(data))}]"
            file = self.effect(f"hal.ex.file.from_memory {where} {what} flags({self.number(0)}) : !hal.file")
            source = f"source({file} : !hal.file)[{self.number(0, 'i64')}]"
            self._transfer("hal.device.queue.read", f"{source} {self._target(target, 0, len(data))}")

    def read_parameter(self, key: str, target: str, nbytes: int) -> None:
        """Fill a buffer from the file that the runtime was given for the scope `model`."""
        if nbytes:
            scope, name = (
                self.pure(f"util.buffer.constant : !util.buffer = {quoted(x)}") for x in ("model", key)
            )
            span = f"{target}[{self.index(0)} for {self.index(nbytes)}] : {BUFFER}"
            self._transfer(
                "io_parameters.gather", f"{{ {scope}::{name}[{self.number(0, 'i64')}] -> {span} }}"
            )

    def _metadata(self, type: Type) -> str:
        element = self.pure(f"hal.element_type<{element_type(type.dtype)}> : i32")
        encoding = self.pure("hal.encoding_type<dense_row_major> : i32")
        return f"shape([{', '.join(map(self.index, type.shape))}]) type({element}) encoding({encoding})"

    def wrap(self, buffer: str, type: Type) -> str:
        source = f"buffer({buffer} : {BUFFER})[{self.index(0)}, {self.index(type.nbytes)}]"
        return self.effect(f"hal.buffer_view.create {source} {self._metadata(type)} : {VIEW}")

    def read_symbols(self, view: str, type: Type, names: Sequence[str]) -> None:
        """Take each symbol that has no value yet from an axis of that size."""
        for name in names:
            if name not in self.symbols and symbol(name) in type.shape:
                axis = type.shape.index(symbol(name))
                self.symbols[name] = self.effect(f"hal.buffer_view.dim<{view} : {VIEW}>[{axis}] : index")

    def unwrap(self, view: str, type: Type, name: str) -> str:
        """The view's buffer, once it is known to have this type."""
        self.line(f"hal.buffer_view.assert<{view} : {VIEW}> message({quoted(name)}) {self._metadata(type)}")
        buffer = self.effect(f"hal.buffer_view.buffer<{view} : {VIEW}> : {BUFFER}")
        if isinstance(type.nbytes, int) and type.nbytes:
            return buffer
        # A binding has at least one byte.
        empty = self.equals(self.index(type.nbytes), 0, "index")
        return self.effect(f"arith.select {empty}, {self.allocate(0)}, {buffer} : {BUFFER}")

    def list_of(self, buffers: Sequence[str]) -> str:
        result = self.effect(f"util.list.create {self.index(len(buffers))} : {LIST}")
        self.extend(result, 0, buffers)
        return result

    def extend(self, target: str, length: int, buffers: Sequence[str]) -> None:
        self.line(f"util.list.resize {target}, {self.index(length + len(buffers))} : {LIST}")
        for position, buffer in enumerate(buffers, length):
            self.line(f"util.list.set {target}[{self.index(position)}], {buffer} : {BUFFER} -> {LIST}")

    def query(self, device: str, category: str, key: str) -> str:
        answer = self.fresh()
        question = f"key({quoted(category)} :: {quoted(key)}) : i1, i1 = false"
        self.line(f"{self.fresh()}, {answer} = hal.device.query<{device} : !hal.device> {question}")
        return answer
