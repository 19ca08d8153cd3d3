"""One graph, compiled for one variant as far as IREE's HAL dialect, and made fit to share a module.

Variants differ in their host code as well as their kernels, since the passes know the vector width. So each
is compiled alone, as for `compile`. Its initializers become functions, which the module calls only for the
variant that it picks.
"""

import re
from typing import NamedTuple

from ..ir.graph import Graph
from ..ir.types import Array
from ..passes.emit.module import Module, constants, emit
from ..passes.pipeline import lower
from ..runtime.compiler import Backend, compile_mlir
from ..runtime.editing import unexpected

_STRING_OR_SYMBOL = re.compile(r'"[^"]*"|@([\w$.]+)')


class Piece(NamedTuple):
    variant: int
    text: str
    main: str
    initializers: list[str]
    constants: list[Array]
    emitted: Module
    stack_bytes: int


def compile_piece(graph: Graph, backend: Backend, name: str, variant: int) -> Piece:
    prefix = f"_{variant}.{name.encode().hex()}."
    kernels = lower(graph, backend.machine)
    emitted = emit(kernels, backend.machine, backend.device)
    hal, stack_bytes = compile_mlir(emitted.text, backend, until="hal")
    lines = hal.decode().strip().splitlines()
    ours = {found[1] for line in lines if (found := re.match(r"  [\w.]+ (?:\w+ )+@([\w$.]+)", line))}
    initializers: list[str] = []

    def rename(found: re.Match[str]) -> str:
        return f"@{prefix}{found[1]}" if found[1] in ours else found[0]

    def adapt(line: str) -> str:
        if line.startswith("  util.initializer"):
            initializers.append(f"@{prefix}initialize{len(initializers)}")
            return f"  util.func private {initializers[-1]}() {{"
        line = _STRING_OR_SYMBOL.sub(rename, line)
        line = line.replace("util.global private @", "util.global private mutable @", 1)
        line = line.replace("util.global.load immutable @", "util.global.load @", 1)
        return line.replace("util.func public @", "util.func private @", 1)

    text = "\n".join(map(adapt, lines[1:-1]))
    if f"util.func private @{prefix}main(" not in text or (emitted.has_kernels and not initializers):
        raise unexpected("lacks a main function or an initializer")
    values = [node.attrs["value"] for node in constants(kernels)]
    return Piece(variant, text, f"@{prefix}main", initializers, values, emitted, stack_bytes)
