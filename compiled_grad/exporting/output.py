"""What a bundle is made into: a module for IREE's runtime, or a library that needs none."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple, get_args

from ..files.atomic import PathLike
from ..ir.errors import ArgumentError
from .build import write_module
from .bundle import Bundle

Emit = Literal["vmfb", "c", "wasm"]


class Output(NamedTuple):
    """The options of `export` and of the command line."""

    path: PathLike
    emit: Emit
    targets: Sequence[str]
    cpu: str
    weights: PathLike | None
    system: str | None
    name: str | None

    def checked(self) -> "Output":
        """Refuse options that do not go together."""
        if self.emit not in get_args(Emit):
            raise ArgumentError(f"`emit` cannot be {self.emit!r}", help='use "vmfb", "c" or "wasm"')
        if self.emit != "c" and self.system is not None:
            raise ArgumentError("only a C library is built for one `system`", help="leave it out")
        if self.emit == "vmfb" and self.name is not None:
            raise ArgumentError("only a library takes a `name`", help="leave it out")
        if self.emit != "vmfb" and set(self.targets) != {"cpu"}:
            raise ArgumentError("a library runs on the CPU alone", help="for a GPU, write a .vmfb module")
        if self.emit == "wasm" and self.cpu != "portable":
            raise ArgumentError("WebAssembly is the same for every `cpu`", help="leave it out")
        return self

    def write(self, bundle: Bundle) -> None:
        if self.emit == "vmfb":
            return write_module(self.path, bundle, self.targets, self.cpu, self.weights)
        from .native import c, wasm  # here, so that `import compiled_grad` stays light

        folder = Path(self.path)
        name = Path(os.path.abspath(folder)).name if self.name is None else self.name
        if self.emit == "c":
            c.write_library(folder, name, bundle, self.weights, self.cpu, self.system)
        else:
            wasm.write_library(folder, name, bundle, self.weights)
