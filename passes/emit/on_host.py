"""Run a small kernel in IREE's virtual machine, for a GPU that has no float64.

Such kernels work out an optimizer's rates and the like, which PyTorch too leaves to the host.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from compiled_grad.ir.graph import Graph, Node
from compiled_grad.ir.sizes import Size
from compiled_grad.ir.types import DTYPES, DType, bool_, float32, float64, int32, int64

from .commands import Staged
from .elementwise import cast
from .math import maximum, minimum
from .mlir import Register, Writer, select
from .nest import Nest
from .point import Frame, Index
from .sweeps import sweep
from .vectors import Memory


def run_on_host(writer: HostWriter, body: Graph, memories: Mapping[Node, Staged]) -> None:
    nest = Nest(body)
    offsets = {view: view.attrs["layout"].offset for view in nest.strides}
    names = {node: Memory(staged.name, staged.type) for node, staged in memories.items()}
    offsets |= {
        view: offset + memories[view.args[0]].offset // view.type.dtype.itemsize
        for view, offset in offsets.items()
        if view.args[0] in memories
    }
    frame = _HostFrame(writer, 1, 0, nest, names, offsets, None)

    def descend(index: Index, axes: list[int]) -> None:
        if not axes:
            return sweep(frame, {}, index)
        writer.repeat(0, nest.shape[axes[0]], 1, lambda i: descend(index | {axes[0]: i}, axes[1:]))

    descend({}, nest.parallel)


@dataclass
class _HostFrame(Frame):
    """Its memories are staging buffers, which hold integers."""

    def load(
        self, memory: Memory, address: Size, dtype: DType, stride: Size = 1, mask: Register | None = None
    ) -> Register:
        place = f"{memory.name}[{self.writer.index(address * dtype.itemsize)}]"
        bits = Register(self.writer, "", DTYPES[f"int{8 * dtype.itemsize}"], 1)
        bits = bits.named(self.writer.effect(f"stream.resource.load {place} : {memory.type} -> {bits.type}"))
        return bits.differs(0) if dtype is bool_ else bits if bits.dtype is dtype else _bitcast(bits, dtype)

    def store(
        self, memory: Memory, address: Size, x: Register, stride: Size = 1, mask: Register | None = None
    ) -> None:
        writer, bits = self.writer, DTYPES[f"int{8 * x.dtype.itemsize}"]
        place = f"{memory.name}[{writer.index(address * bits.itemsize)}]"
        if x.dtype is not bits:
            x = select(x, writer.constant(1, bits, 1), 0) if x.dtype is bool_ else _bitcast(x, bits)
        writer.line(f"stream.resource.store {x.name}, {place} : {x.type} -> {memory.type}")


class HostWriter(Writer):
    """A writer for the virtual machine, which lacks most conversions, and folds `x != x`."""

    def binary(self, op: str, x: Register, y: Register) -> Register:
        if x.dtype.is_floating_point:
            x, y = _hidden(x), _hidden(y)
        return super().binary(op, x, y)

    def convert(self, op: str, x: Register, dtype: DType) -> Register:
        if op == "sitofp":
            x = _hidden(cast(x, dtype=int64))
        if op == "fptosi":
            return _whole(x) if dtype is int64 else _whole(x).convert("trunci", dtype)
        if op in ("extf", "truncf"):
            return _widened(x) if op == "extf" else _rounded(x)
        return super().convert(op, x, dtype)


def _hidden(x: Register) -> Register:
    return x.named(x.writer.effect(f"util.optimization_barrier {x.name} : {x.type}"))


def _bitcast(x: Register, dtype: DType) -> Register:
    return x.convert("bitcast", dtype)


def _whole(x: Register) -> Register:
    bits = _bitcast(abs(x), int64)
    digits, shift = bits & (1 << 52) - 1 | 1 << 52, (bits >> 52) - 1075
    size = digits << minimum(maximum(shift, 0), 63) >> minimum(maximum(-shift, 0), 63)
    return select(x < 0, -size, size)


def _widened(x: Register) -> Register:
    bits = _bitcast(x, int32).convert("extsi", int64)
    moved, exponent = (bits & 0x7FFFFFFF) << 29, bits >> 23 & 255
    normal = moved + select(exponent.equals(255), bits.like(2047 - 255 << 52), 1023 - 127 << 52)
    denormal = (bits & 0x7FFFFF).convert("sitofp", float64) * 2.0**-149
    return _bitcast(
        select(exponent.equals(0), _bitcast(denormal, int64), normal) | bits & -(1 << 63), float64
    )


def _rounded(x: Register) -> Register:
    """Adding a number whose last place is the result's leaves the rounded digits in the low bits."""
    size = minimum(abs(x), 2.0**128)
    exponent = maximum(_bitcast(size, int64) >> 52, 1023 - 126)
    large = exponent + 29 << 52
    bits = _bitcast(size + _bitcast(large, float64), int64) - large + (exponent - (1023 - 126) << 23)
    signed = select(x.differs(x), 0x7FC00000, bits) | _bitcast(x, int64) >> 63 << 31
    return _bitcast(signed.convert("trunci", int32), float32)
