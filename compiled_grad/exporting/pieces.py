"""One graph, compiled for one variant as far as IREE's HAL dialect, and made fit to share a module.

Variants differ in their host code as well as their kernels, since the passes know the vector width. So each
is compiled alone, as for `compile`. Its initializers become functions, which the module calls only for the
variant that it picks.
"""

import itertools
import re
from typing import NamedTuple

from ..ir.graph import Graph
from ..ir.types import Array
from ..passes.emit.module import EmittedModule, constants, emit
from ..passes.functionalize import functionalize
from ..passes.pipeline import lower
from ..runtime.compiler import Backend, compile_mlir
from ..runtime.editing import edit, unexpected
from ..runtime.targets import with_precision, without_64_bits

_STRING_OR_SYMBOL = re.compile(r'"[^"]*"|@([\w$.]+)')


class Piece(NamedTuple):
    """The MLIR of one graph for one variant, and the names of its functions."""

    variant: int
    text: str
    main: str
    initializers: list[str]
    constants: list[Array]
    emitted: EmittedModule
    stack_bytes: int


def compile_piece(graph: Graph, backend: Backend, name: str, variant: int) -> Piece:
    prefix = f"_{variant}.{name.encode().hex()}."
    backend = with_precision(backend, graph)
    if backend.name in ("vulkan", "metal"):
        backend = without_64_bits(backend, graph := functionalize(graph))
    kernels = lower(graph, backend.machine)
    emitted = emit(kernels, backend.machine, backend.device)
    hal, stack_bytes = compile_mlir(emitted.text, backend, emitted.shared, until="hal")
    text, initializers = adapt(hal.decode(), prefix)
    if emitted.has_kernels and not initializers:
        raise unexpected("lacks an initializer")
    values = [node.attrs["value"] for node in constants(kernels)]
    return Piece(variant, text, f"@{prefix}main", initializers, values, emitted, stack_bytes)


def adapt(module: str, prefix: str) -> tuple[str, list[str]]:
    """What the module holds, all private and under new names, and the functions that were initializers."""
    text = edit(module.strip(), r"\Amodule .*\n|\n}\Z", "", 2)
    count, numbers = text.count("util.initializer"), itertools.count()
    text = edit(
        text,
        r"^  util\.initializer.*",
        lambda _: f"  util.func private @initialize{next(numbers)}() {{",
        count,
    )
    text = edit(text, r"^  util\.func public @main\(", "  util.func private @main(", 1)
    # Only an initializer may store to a global that is not mutable.
    stored = len(set(re.findall(r"\.store .*(@[\w$.]+)", text)))
    text = edit(text, r"^  util\.global private (?:mutable )?@", "  util.global private mutable @", stored)
    text = edit(text, r"util\.global\.load immutable @", "util.global.load @", text.count("immutable"))
    ours = re.findall(r"^  [\w.]+ private (?:\w+ )*@([\w$.]+)", text, re.MULTILINE)
    if len(ours) != len(re.findall(r"^  \w", text, re.MULTILINE)):
        raise unexpected("defines something that is not a private symbol")
    renamed = {name: f"@{prefix}{name}" for name in ours}
    text = _STRING_OR_SYMBOL.sub(lambda found: renamed.get(found[1], found[0]), text)
    return text, [renamed[f"initialize{number}"] for number in range(count)]
