"""Whether kernels on the CPU keep denormals, and a warning for the constants that they would lose.

IREE makes a thread flush them before it calls a kernel, so only the kernel's own code can undo that.
"""

import ctypes
import warnings
from pathlib import Path
from string import Template
from typing import Literal, NamedTuple

import numpy as np

from ..ir.context import Location
from ..ir.errors import render
from ..ir.graph import Graph, Node
from ..ir.types import as_element, bfloat16, float32, float64
from .editing import fill, kernel_names, wrap_kernels
from .lifetimes import retain

Mode = Literal["flushed", "kept", "as set"]  # only code that this process links can see the setting


class _Control(NamedTuple):
    """An architecture's floating-point control register, and the MLIR that reads and writes it."""

    flushing_bits: int
    read: str
    write: str


_CONTROLS = {  # IREE flushes on no other 64-bit architecture
    "x86_64": _Control(
        0x8040,
        'llvm.call_intrinsic "llvm.x86.sse.stmxcsr"(%control) : (!llvm.ptr) -> ()',
        'llvm.call_intrinsic "llvm.x86.sse.ldmxcsr"(%control) : (!llvm.ptr) -> ()',
    ),
    "aarch64": _Control(
        0x1080000,
        """%wide = llvm.call_intrinsic "llvm.aarch64.get.fpcr"() : () -> i64
        %word = llvm.trunc %wide : i64 to i32
        llvm.store %word, %control : i32, !llvm.ptr""",
        """%word = llvm.load %control : !llvm.ptr -> i32
        %wide = llvm.zext %word : i32 to i64
        llvm.call_intrinsic "llvm.aarch64.set.fpcr"(%wide) : (i64) -> ()""",
    ),
}
_DECISIONS = {
    "kept": "%keeps = llvm.mlir.constant(true) : i1",
    "as set": """%holder = llvm.mlir.addressof @setting : !llvm.ptr
    %address = llvm.load volatile %holder : !llvm.ptr -> !llvm.ptr
    %byte = llvm.load %address : !llvm.ptr -> i8
    %keeps = llvm.trunc %byte : i8 to i1""",
}
_CODE = Template(Path(__file__).with_suffix(".mlir").read_text())
_PLACEHOLDER = "the address of the setting for denormals is put here on loading"
# Float16 is computed in float32, where its denormals are normal.
_LEAST_NORMAL = {bfloat16: 2.0**-126, float32: 2.0**-126, float64: 2.0**-1022}

kept = retain(ctypes.c_bool(False))  # the setting


def keep_denormals(mlir: str, architecture: str, mode: Mode) -> str:
    if mode == "flushed" or architecture not in _CONTROLS:
        return mlir
    bits, read, write = _CONTROLS[architecture]
    code = _CODE.substitute(
        placeholder=_PLACEHOLDER, decide=_DECISIONS[mode], other_bits=~bits, read=read, write=write
    )
    return wrap_kernels(mlir, kernel_names(mlir), "keep_denormals", code)


def may_flush(target: str, keeps_on_cpu: bool) -> bool:
    """Vulkan's and Metal's drivers do as they like, and our code for CUDA and HIP never flushes."""
    return not keeps_on_cpu if target == "cpu" else target in ("vulkan", "metal")


def link(code: bytes, architecture: str, mode: Mode) -> bytes:
    """Point compiled code, which must have kernels, at this process's setting."""
    if mode != "as set" or architecture not in _CONTROLS:
        return code
    return fill(code, _PLACEHOLDER.encode(), ctypes.addressof(kept))


def denormal_constants(graph: Graph) -> dict[Location, str]:
    """For each line that has denormal constants, a description of the first."""
    found: dict[Location, str] = {}
    for node in graph.all_nodes():
        if node.op in ("full", "constant") and (value := _denormal(node)):
            found.setdefault(node.location, f"{value:.3g} is a denormal {node.type.dtype.name}")
    return found


def _denormal(node: Node) -> float:
    """The node's first denormal element, or 0."""
    value, dtype = node.attrs["value"], node.type.dtype
    if dtype not in _LEAST_NORMAL or not isinstance(value, float | np.ndarray):
        return 0
    if isinstance(value, float):  # most nodes, so NumPy is kept for the few that are this small
        return float(as_element(value, dtype)) if abs(value) < _LEAST_NORMAL[dtype] else 0
    return float(next(iter(value[(abs(value) < _LEAST_NORMAL[dtype]) & (value != 0)]), 0))


def warn(constants: dict[Location, str], target: str) -> None:
    fix = ", or call set_flush_denormal(False) first" * (target == "cpu")
    for location, what in constants.items():
        message = f"{what}, which compiled code may flush to zero on {target}"
        text = render(message, [(location, "")], f"use a larger number or a wider dtype{fix}")
        warnings.warn_explicit(text, UserWarning, *location)
