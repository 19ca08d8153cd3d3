"""A library as WebAssembly, with an ES module and its types."""

import json
import os
import tempfile
import urllib.parse
from pathlib import Path
from string import Template

from ...files.atomic import PathLike
from ...ir.errors import ArgumentError
from ...ir.types import DType
from ...passes.emit.cpu import with_kernels
from ...passes.target import SSE, Limits
from ...runtime.compiler import Backend, run_tool
from ..bundle import Bundle
from ..naming import unique
from .library import Library, Signature, describe, library_name, runtime_file, signatures, spell

_BACKEND = Backend(
    "cpu",
    with_kernels(SSE._replace(limits=Limits(workgroups=1))),  # it has SSE's vectors, and one thread
    '#hal.device.alias<"local">',
    (
        "--iree-hal-local-target-device-backends=llvm-cpu",
        "--iree-llvmcpu-target-triple=wasm32-unknown-unknown",
        "--iree-llvmcpu-target-cpu=generic",
        "--iree-llvmcpu-target-cpu-features=+simd128,+bulk-memory,+nontrapping-fptoint",
    ),
)
_KEYWORDS = """
    arguments await break case catch class const continue debugger default delete do else enum eval export
    extends false finally for function if implements import in instanceof interface let new null package
    private protected public return static super switch this throw true try typeof var void while with yield
""".split()  # noqa: SIM905
_STACK_BYTES = 1 << 20  # it lies lowest, so an overflow would trap


def write_library(folder: Path, name: str, bundle: Bundle, weights: PathLike | None) -> None:
    name, functions = library_name(name), signatures(bundle)
    if any(function.name == "then" for function in functions):
        raise ArgumentError(
            "JavaScript would take a module with a function `then` for a promise",
            help="export the function under another name",
        )
    library = Library(folder, name, bundle, weights, [_BACKEND])
    memory = library.memory
    tables = {
        "wasm": f"{name}.wasm",
        "weights": weights and urllib.parse.quote(Path(os.path.relpath(weights, folder)).as_posix()),
        "symbols": {"table": library.tables[0], "data": library.data},
        "words": len(memory.words),
        "report": library.report_words,
        "functions": list(map(_record, functions)),
        "slots": [slot._asdict() for slot in memory.slots],
        "state": memory.state._asdict(),
        "trainable": memory.trainable._asdict(),
        "unused": bundle.unused,
        "failures": library.failures,
    }
    script = f"{runtime_file('library.mjs')}\nconst MODULE = {json.dumps(tables)};\n"
    types = Template(runtime_file("library.d.mts")).substitute(methods="\n".join(map(_method, functions)))
    library.write({f"{name}.mjs": script, f"{name}.d.mts": types}, {f"{name}.wasm": _link(library)})


def _link(library: Library) -> bytes:
    exports = (f"--export={symbol}" for symbol in (*library.tables, library.data, "__heap_base"))
    options = (
        "--no-entry",
        "--export-table",
        "--strip-all",
        "--stack-first",
        "-z",
        f"stack-size={_STACK_BYTES}",
    )
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"{number}.o") for number in range(len(library.objects))]
        for path, data in zip(paths, library.objects):
            path.write_bytes(data)
        linked = Path(folder, "linked.wasm")
        run_tool("iree-lld", "-flavor", "wasm", *options, *exports, *map(str, paths), "-o", str(linked))
        return linked.read_bytes()


def _record(function: Signature) -> dict[str, object]:
    sides = {"arguments": function.arguments, "results": function.results}
    return function._asdict() | {
        side: [{"name": name, "dtype": type.dtype.name, "array": _array(type.dtype)} for name, type in ports]
        for side, ports in sides.items()
    }


def _array(dtype: DType) -> str:
    special = {"bool": "Uint8", "int64": "BigInt64"}
    return ("Uint16" if dtype.is_half else special.get(dtype.name, dtype.name.capitalize())) + "Array"


def _method(function: Signature) -> str:
    """Its declaration in TypeScript."""
    taken: set[str] = set()
    names = [*function.sizes, *(name for name, _ in (*function.arguments, *function.results))]
    names = [
        unique(x if x[:1].isalpha() and x not in _KEYWORDS else f"_{x}", taken) for x in map(spell, names)
    ]
    types = ["number"] * len(function.sizes)
    for number, (_, type) in enumerate(function.arguments):
        is_exact = number in function.written or type.dtype.is_half
        types.append(_array(type.dtype) + " | Numbers" * (not is_exact))
    results = [_array(type.dtype) for _, type in function.results]
    returns = f"[{', '.join(results)}]" if len(results) > 1 else "".join(results) or "void"
    parameters = ", ".join(f"{name}: {type}" for name, type in zip(names, types))
    comment = "".join(f"   * - {line}\n" for line in describe(function, names))
    return f"  /**\n{comment}   */\n  {json.dumps(function.name)}({parameters}): {returns};"
