"""Load and store vectors, whatever their stride and however many of their lanes count."""

from dataclasses import dataclass
from typing import NamedTuple

from compiled_grad.ir.sizes import Size, Symbolic
from compiled_grad.ir.types import DTYPES, DType, bool_, int32, int64, uint8

from .elementwise import cast
from .mlir import Register, Writer


class Memory(NamedTuple):
    """A flat memref."""

    name: str
    type: str


@dataclass
class Vectors:
    """A kernel's access to memory, `lanes` elements at a time."""

    writer: Writer
    lanes: int
    hidden_zero: Size  # on a target with fast math: an operand, which no compiler can see through

    def opaque(self, x: Register) -> Register:
        """Hide where a float came from, or Vulkan's drivers would make 0 of `x * 0`, `x / 0` and `x - x`."""
        if self.hidden_zero == 0 or not x.dtype.is_floating_point:
            return x
        bits = DTYPES[f"int{8 * x.dtype.itemsize}"]
        zero = cast(self.integer(self.hidden_zero), dtype=bits)
        return (x.convert("bitcast", bits) + zero).convert("bitcast", x.dtype)

    def allocate(self, count: int, dtype: DType) -> Memory:
        """On the stack. Call it outside every loop."""
        type = f"memref<{count}x{self.writer.element_type(dtype, in_memory=True)}>"
        return Memory(self.writer.effect(f"memref.alloca() alignment = 64 : {type}"), type)

    def integer(self, size: Size) -> Register:
        return self.writer.integer(size)

    def lane_numbers(self, dtype: DType, stride: Size) -> Register:
        numbers = Register(self.writer, "", dtype, self.lanes)
        name = self.writer.pure(f"arith.constant dense<{list(range(self.lanes))}> : {numbers.type}")
        step = self.repeated(stride, dtype) if isinstance(stride, Symbolic) else stride
        return numbers.named(name) * step

    def repeated(self, size: Size, dtype: DType = int32) -> Register:
        """In every lane."""
        return cast(self.integer(size), dtype=dtype).broadcast(self.lanes)

    def first_lanes(self, count: Size) -> Register:
        """A mask."""
        return self.lane_numbers(int32, 1) < self.repeated(count)

    def load(
        self, memory: Memory, address: Size, dtype: DType, stride: Size = 1, mask: Register | None = None
    ) -> Register:
        if dtype is bool_:
            return self.load(memory, address, uint8, stride, mask).differs(0)
        writer, place = self.writer, f"{memory.name}[{self.writer.index(address)}]"
        if self.lanes == 1 or stride == 0:
            return Register(
                writer, writer.effect(f"memref.load {place} : {memory.type}"), dtype, 1
            ).broadcast(self.lanes)
        zeros = writer.constant(0, dtype, self.lanes)
        if stride == 1 and mask is None:
            return zeros.named(writer.effect(f"vector.load {place} : {memory.type}, {zeros.type}"))
        if stride == 2 and mask is None:  # a part of complex numbers. The halves overlap, to read no further
            low, high = (self.load(memory, address + start, dtype) for start in (0, self.lanes - 1))
            return low.shuffle(high, [2 * lane + (2 * lane >= self.lanes) for lane in range(self.lanes)])
        op, place, types = self._masked("maskedload", "gather", memory, place, stride, mask)
        return zeros.named(
            writer.effect(f"{op} {place}, {zeros.name} : {types}, {zeros.type} into {zeros.type}")
        )

    def store(
        self, memory: Memory, address: Size, x: Register, stride: Size = 1, mask: Register | None = None
    ) -> None:
        if x.dtype is bool_:
            x = cast(x, dtype=uint8)
        writer, place = self.writer, f"{memory.name}[{self.writer.index(address)}]"
        if x.lanes == 1 or stride == 0:
            writer.line(f"memref.store {x.first(1).name}, {place} : {memory.type}")
        elif stride == 1 and mask is None:
            writer.line(f"vector.store {x.name}, {place} : {memory.type}, {x.type}")
        else:
            op, place, types = self._masked("maskedstore", "scatter", memory, place, stride, mask)
            writer.line(f"{op} {place}, {x.name} : {types}, {x.type}")

    def store_first(self, lanes: int, memory: Memory, address: Size, x: Register, stride: Size) -> None:
        x = cast(x, dtype=uint8) if x.dtype is bool_ else x  # LLVM would shorten a mask lane by lane
        Vectors(self.writer, lanes, self.hidden_zero).store(memory, address, x.first(lanes), stride)

    def _masked(
        self, contiguous: str, strided: str, memory: Memory, place: str, stride: Size, mask: Register | None
    ) -> tuple[str, str, str]:
        mask = mask or self.writer.constant(True, bool_, self.lanes)
        if stride == 1:
            return f"vector.{contiguous}", f"{place}, {mask.name}", f"{memory.type}, {mask.type}"
        steps = self.lane_numbers(
            int32 if isinstance(stride, int) and abs(stride) * self.lanes < 2**31 else int64, stride
        )
        return (
            f"vector.{strided}",
            f"{place}[{steps.name}], {mask.name}",
            f"{memory.type}, {steps.type}, {mask.type}",
        )
