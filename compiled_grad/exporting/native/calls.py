"""Write host code that touches memory itself, and calls kernels itself."""

from ...ir.context import Location
from ...ir.sizes import Size
from ...ir.types import int64
from ...passes.emit.commands import Commands, Range
from ...passes.emit.mlir import Register, Writer
from ...passes.target import Limits

POINTER = "!llvm.ptr"
JOB = f"!llvm.struct<(ptr, array<{Limits().buffers} x ptr>, array<{Limits().constants} x i32>)>"


class Calls(Commands):
    """Each kernel runs where it is dispatched: see `launch.mlir`. A resource is a pointer, or a slot."""

    def __init__(self, writer: Writer) -> None:
        super().__init__(writer, is_gpu=False, queued=False)
        self._slots: dict[str, int] = {}

    def element(self, base: str, position: Size, type: str) -> str:
        """The address of an array's element."""
        offset = self.writer.integer(position).name
        return self.writer.pure(
            f"llvm.getelementptr {base}[{offset}] : ({POINTER}, i64) -> {POINTER}, {type}"
        )

    def pointer(self, base: str, position: int) -> str:
        return self.writer.effect(
            f"llvm.load {self.element(base, position, POINTER)} : {POINTER} -> {POINTER}"
        )

    def load(self, base: str, position: int = 0) -> Register:
        name = self.writer.effect(f"llvm.load {self.element(base, position, 'i64')} : {POINTER} -> i64")
        return Register(self.writer, name, int64, 1)

    def store(self, base: str, position: int, value: Register) -> None:
        self.writer.line(f"llvm.store {value.name}, {self.element(base, position, 'i64')} : i64, {POINTER}")

    def slot(self, number: int) -> str:
        """A resource whose address is loaded at each use: a model has too many to keep in registers."""
        self._slots[resource := f"slot {number}"] = number
        return resource

    def address(self, buffer: Range) -> str:
        resource, offset, _ = buffer
        base = self.pointer("%slots", self._slots[resource]) if resource in self._slots else resource
        return self.element(base, offset, "i8")

    def dispatch(
        self, kernel: str, indices: list[str], buffers: list[tuple[Range, bool]], location: Location
    ) -> None:
        writer = self.writer
        bindings = [self.address(buffer) for buffer, _ in buffers]
        numbers = [writer.pure(f"arith.index_cast {x} : index to i32") for x in indices]
        for field, values, type in ((1, bindings, POINTER), (2, numbers, "i32")):
            for position, value in enumerate(values):
                place = f"llvm.getelementptr %job[0, {field}, {position}] : ({POINTER}) -> {POINTER}, {JOB}"
                writer.line(f"llvm.store {value}, {writer.pure(place)} : {type}, {POINTER}")
        record = writer.pure(f"llvm.mlir.addressof {kernel.partition('::')[2]}.record : {POINTER}")
        writer.line(f"llvm.call @launch(%frame, %job, {record}) : ({POINTER}, {POINTER}, {POINTER}) -> ()")

    def read(self, buffer: Range) -> Register:
        return self.load(self.address(buffer))
