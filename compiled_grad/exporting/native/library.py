"""What C and WebAssembly libraries have in common: compiled objects, tables, and a folder."""

import errno
import hashlib
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ...files import safetensors
from ...files.atomic import PathLike, replacing, write_whole
from ...ir.errors import ArgumentError, ArgumentTypeError
from ...runtime.compiler import Backend
from ..build import require_room
from ..bundle import Bundle, ModuleFunction, Ports, ports
from ..rules import Rules
from .entries import Entries
from .memory import Memory
from .sizes import size_names

MARK = "Written by compiled_grad."  # in the first line of each file of text
_LITTLE_WORK = 1_000_000  # cycles, for a call of each function


class Signature(NamedTuple):
    """A function, as its caller sees it. Its ports are the arguments, the results, and those it writes."""

    name: str
    sizes: list[str]
    arguments: Ports
    results: Ports
    written: list[int]  # among the arguments
    forward: int  # the function whose saved values it makes or reads, or -1


def runtime_file(name: str) -> str:
    return (Path(__file__).parent / "runtime" / name).read_text(encoding="utf-8")


def spell(name: str) -> str:
    """In ASCII's letters, digits and `_`."""
    return re.sub(r"\W", lambda x: "_" if x[0].isascii() else f"u{ord(x[0]):04x}", name, flags=re.ASCII)


def library_name(name: str) -> str:
    if not isinstance(name, str):
        raise ArgumentTypeError(f"a library's name is a string, not {name!r}")
    if not spell(name)[:1].isalpha():
        raise misnamed(name, "it does not begin with a letter")
    return spell(name)


def misnamed(name: str, reason: str) -> ArgumentError:
    return ArgumentError(
        f"{name!r} cannot name a library: {reason}", help="choose another with --name, or `name` in Python"
    )


def signatures(bundle: Bundle) -> list[Signature]:
    forwards = {x.forward for x in bundle.functions}
    numbers = {x.name: number for number, x in enumerate(bundle.functions) if x.name in forwards}

    def signature(function: ModuleFunction) -> Signature:
        arguments, outputs = ports(function)
        sizes, results = size_names(function, bundle), outputs[: len(function.results)]
        forward = numbers.get(function.forward or function.name, -1)
        return Signature(function.name, sizes, arguments, results, function.written, forward)

    return list(map(signature, bundle.functions))


def describe(function: Signature, parameters: Sequence[str]) -> list[str]:
    """A line for each tensor, for a comment. `parameters` spell the sizes, the arguments and the results."""
    sizes = dict(zip(function.sizes, parameters))
    roles = ["in, out" if n in function.written else "in" for n in range(len(function.arguments))]
    roles += ["out"] * len(function.results)
    lines = []
    for name, role, (_, type) in zip(
        parameters[len(sizes) :], roles, [*function.arguments, *function.results]
    ):
        shape = re.sub(r"[^\W\d]\w*", lambda x: sizes[x[0]], ", ".join(map(str, type.shape)))
        lines.append(f"{name} ({role}): {type.dtype.name}[{shape.replace('+ -', '- ')}]")
    return lines


class Library:
    """A bundle, compiled for some kinds of machine. `objects` has the code for each, and last the data.

    The `backends` come best first. For little work only the last two are worth their bytes.
    """

    def __init__(
        self, folder: Path, name: str, bundle: Bundle, weights: PathLike | None, backends: Sequence[Backend]
    ) -> None:
        require_room(folder, bundle, weights)
        if folder.exists() and not folder.is_dir():
            raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), os.fspath(folder))
        self._folder, self._bundle, self._weights = folder, bundle, weights
        rules, self.memory = Rules(bundle), Memory(bundle, embed=weights is None)
        plainest = Entries(backends[-1], bundle, rules, self.memory)
        if plainest.is_bounded and plainest.cycles < _LITTLE_WORK:
            backends = backends[-2:]
        entries = [*(Entries(x, bundle, rules, self.memory) for x in backends[:-1]), plainest]
        # The files of two exports must not work together, as when a browser has cached one of them.
        layout = plainest.writer.lines, self.memory.slots, self.memory.trainable, signatures(bundle)
        suffix = f"{name}_{hashlib.sha256(repr(layout).encode()).hexdigest()[:8]}"
        self.tables = [f"cg_code{number}_{suffix}" for number in range(len(backends))]
        self.data = f"cg_data_{suffix}"
        code = [x.compile(table) for x, table in zip(entries, self.tables)]
        self.objects = [*(x.data for x in code), self.memory.compile_data(self.data, backends[-1])]
        self.stack_bytes = max(x.stack_bytes for x in code)  # of the largest frame
        self.failures = rules.failures
        counts = (sum(map(len, ports(function))) for function in bundle.functions)
        self.report_words = 3 + 2 * max(counts)

    def write(self, texts: Mapping[str, str], binaries: Mapping[str, bytes]) -> None:
        """Sources that someone else wrote are never replaced: the folder may be the user's project."""
        for path in (self._folder / name for name in texts):
            if path.exists() and MARK.encode() not in path.read_bytes().partition(b"\n")[0]:
                raise ArgumentError(
                    f"{path} was not written by compiled_grad, and would be replaced",
                    help="give the library a folder of its own",
                )
        self._folder.mkdir(parents=True, exist_ok=True)
        if self._weights is not None:
            with replacing(self._weights) as file:
                safetensors.write(file, self._bundle.weights)
        for name, data in {**binaries, **{name: text.encode() for name, text in texts.items()}}.items():
            write_whole(self._folder / name, data)
