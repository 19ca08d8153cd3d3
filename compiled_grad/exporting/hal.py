"""Write host code in IREE's HAL dialect: buffers, copies, globals and calls."""

import contextlib
from collections.abc import Iterator, Sequence

from ..ir.sizes import Size, symbol
from ..ir.types import DType, Type
from ..passes.emit.mlir import Writer, quoted

BUFFER, VIEW, LIST = "!hal.buffer", "!hal.buffer_view", "!util.list<?>"

_DEVICE = """\
    %zero = arith.constant 0 : index
    %any = arith.constant -1 : i64
    %device = hal.devices.get %zero : !hal.device"""


def _allocator(name: str, memory: str, usage: str) -> str:
    return f"""\
  util.func private @{name}(%bytes: index) -> !hal.buffer attributes {{inlining_policy = #util.inline.never}} {{
{_DEVICE}
    %memory = hal.memory_type<"{memory}"> : i32
    %usage = hal.buffer_usage<"{usage}"> : i32
    %line = arith.constant 256 : index
    %padded = arith.addi %bytes, %line : index
    %allocator = hal.device.allocator<%device : !hal.device> : !hal.allocator
    %buffer = hal.allocator.allocate<%allocator : !hal.allocator> affinity(%any) type(%memory) usage(%usage)
        : !hal.buffer{{%padded}}
    util.return %buffer : !hal.buffer
  }}"""


def _transfer(name: str, parameters: str, submit: str) -> str:
    """A function that fills `%bytes` of `%target`, and waits until that is done."""
    return f"""\
  util.func private @{name}({parameters}, %target: !hal.buffer, %to: index, %bytes: index)
      attributes {{inlining_policy = #util.inline.never}} {{
{_DEVICE}
    %now = util.null : !hal.fence
    %done = hal.fence.create device(%device : !hal.device) flags("None") : !hal.fence
    {submit}
    %forever = arith.constant -1 : i32
    %status = hal.fence.await until([%done]) timeout_millis(%forever) flags("None") : i32
    util.status.check_ok %status, "a transfer failed"
    util.return
  }}"""


_QUEUE = "<%device : !hal.device> affinity(%any) wait(%now) signal(%done)"
_TARGET = 'target(%target : !hal.buffer)[%to] length(%bytes) flags("None")'

PRELUDE = "\n".join(
    [
        _allocator("_allocate", "DeviceLocal", "Transfer|DispatchStorage"),
        _allocator("_allocate_mapped", "HostLocal|DeviceVisible", "Transfer|DispatchStorage|Mapping"),
        _transfer(
            "_copy",
            "%source: !hal.buffer, %from: index",
            f"hal.device.queue.copy{_QUEUE} source(%source : !hal.buffer)[%from] {_TARGET}",
        ),
        _transfer(
            "_upload",
            "%data: !util.buffer",
            f"""%flags = arith.constant 0 : i32
    %start = arith.constant 0 : i64
    %file = hal.ex.file.from_memory device(%device : !hal.device) affinity(%any) access(Read)
        buffer(%data : !util.buffer)[%zero for %bytes] flags(%flags) : !hal.file
    hal.device.queue.read{_QUEUE} source(%file : !hal.file)[%start] {_TARGET}""",
        ),
    ]
)

# Only for a module with weights beside it: whoever loads this function must provide parameters.
READ_WEIGHTS = _transfer(
    "_read_weights",
    "%key: !util.buffer",
    f"""%scope = util.buffer.constant : !util.buffer = "model"
    %start = arith.constant 0 : i64
    io_parameters.gather{_QUEUE} {{
      %scope::%key[%start] -> %target[%to for %bytes] : !hal.buffer
    }}""",
)


def element_type(dtype: DType) -> str:
    special = {"bool": "i1", "uint8": "ui8", "bfloat16": "bf16"}
    return special.get(dtype.name, f"{dtype.name[0]}{8 * dtype.itemsize}")


def tensor_type(type: Type) -> str:
    sizes = (f"{size}x" if isinstance(size, int) else "?x" for size in type.shape)
    return f"tensor<{''.join(sizes)}{element_type(type.dtype)}>"


class HalWriter(Writer):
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

    def allocate(self, nbytes: Size, mapped: bool = False) -> str:
        name = "@_allocate_mapped" if mapped else "@_allocate"
        return self.call(name, [(self.index(nbytes), "index")], [BUFFER])[0]

    def _transfer(self, name: str, source: list[tuple[str, str]], target: str, to: int, nbytes: int) -> None:
        if nbytes:
            ranges = [(self.index(to), "index"), (self.index(nbytes), "index")]
            self.call(name, [*source, (target, BUFFER), *ranges])

    def copy(self, source: str, start: int, target: str, to: int, nbytes: int) -> None:
        self._transfer("@_copy", [(source, BUFFER), (self.index(start), "index")], target, to, nbytes)

    def data(self, data: bytes) -> str:
        elements = f'dense<"0x{data.hex()}"> : vector<{len(data)}xi8>'
        return self.effect(f"util.buffer.constant <alignment = 64> : !util.buffer = {elements}")

    def upload(self, data: bytes, target: str) -> None:
        if data:
            self._transfer("@_upload", [(self.data(data), "!util.buffer")], target, 0, len(data))

    def read_weights(self, key: str, target: str, nbytes: int) -> None:
        name = self.effect(f"util.buffer.constant : !util.buffer = {quoted(key)}")
        self._transfer("@_read_weights", [(name, "!util.buffer")], target, 0, nbytes)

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

    def query(self, device: str, category: str, key: str) -> tuple[str, str]:
        """Whether the device knows the key, and its answer."""
        known, answer = self.fresh(), self.fresh()
        question = f"key({quoted(category)} :: {quoted(key)}) : i1, i1 = false"
        self.line(f"{known}, {answer} = hal.device.query<{device} : !hal.device> {question}")
        return known, answer
