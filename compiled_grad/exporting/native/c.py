"""A library as C: a header, one source file, objects, and a file for CMake."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from string import Template

from ...files.atomic import PathLike
from ...ir.types import DType
from ...runtime import denormals
from ...runtime.objects import trimmed
from ..bundle import Bundle
from ..variants import Variant
from .c_names import c_library_name, function_names, literal, parameter_names
from .library import Library, Signature, describe, runtime_file, signatures
from .memory import FileRecord
from .systems import this_system, variants_for

_RUNTIME = "system.c", "cpu.c", "team.c", "instance.c", "reader.c", "state.c"  # each uses those before it
_HOST_STACK = 32 << 10  # bytes, for the frames above a kernel's


def write_library(
    folder: Path, name: str, bundle: Bundle, weights: PathLike | None, cpu: str, system: str | None
) -> None:
    name, system = c_library_name(name), this_system() if system is None else system
    chosen, functions = variants_for(system, cpu), signatures(bundle)
    names = function_names(name, (function.name for function in functions))
    for function in bundle.bodies if not bundle.keeps_denormals else ():
        denormals.warn(denormals.denormal_constants(function.graph), "cpu")
    library = Library(folder, name, bundle, weights, [variant.backend for variant in chosen])
    chosen = chosen[-len(library.tables) :]
    parts = [*(f"code{number}" for number in range(len(chosen))), "data"]
    contents = map(trimmed, library.objects, [*library.tables, library.data])
    objects = {f"{name}.{part}.o": data for part, data in zip(parts, contents)}
    fields = {
        "name": name,
        "NAME": name.upper(),
        "machines": f"{system}, on {', '.join(variant.name for variant in chosen)}",
        "objects": " ".join(objects),
        "stack_bytes": library.stack_bytes + _HOST_STACK,
        "declarations": "\n\n".join(_declaration(name, *pair) for pair in zip(names, functions)),
        "records": runtime_file("records.c"),
        "runtime": "\n".join(map(runtime_file, _RUNTIME)),
        "tables": _tables(library, chosen, functions, bundle.unused),
        "keeps_denormals": int(bundle.keeps_denormals),
        "definitions": "\n\n".join(_definition(name, n, *x) for n, x in enumerate(zip(names, functions))),
    }
    templates = {f"{name}.h": "library.h", f"{name}.c": "library.c", "CMakeLists.txt": "library.cmake"}
    library.write({x: Template(runtime_file(y)).substitute(fields) for x, y in templates.items()}, objects)
    for path in folder.glob(f"{name}.code[0-9].o"):  # of an earlier library, which a wildcard would link too
        if path.name not in objects:
            path.unlink()


def _type(dtype: DType) -> str:
    special = {"bool": "bool", "float32": "float", "float64": "double"}
    return "uint16_t" if dtype.is_half else special.get(dtype.name, f"{dtype.name}_t")


def _prototype(library: str, name: str, function: Signature, parameters: Sequence[str]) -> str:
    types = [f"{library} *", *["int64_t "] * len(function.sizes)]
    types += [
        f"{'const ' * (n < len(function.arguments) and n not in function.written)}{_type(type.dtype)} *"
        for n, (_, type) in enumerate([*function.arguments, *function.results])
    ]
    return f"int {name}({', '.join(map(str.__add__, types, parameters))})"


def _declaration(library: str, name: str, function: Signature) -> str:
    tensors = (port for port, _ in (*function.arguments, *function.results))
    parameters = parameter_names(["self", *function.sizes, *tensors])
    comment = "".join(f"// {line}\n" for line in describe(function, parameters[1:]))
    return f"{comment}{_prototype(library, name, function, parameters)};"


def _definition(library: str, number: int, name: str, function: Signature) -> str:
    sizes = [f"cg_size{n}" for n in range(len(function.sizes))]
    tensors = [f"cg_tensor{n}" for n in range(len(function.arguments) + len(function.results))]
    return f"""{_prototype(library, name, function, ["cg_self", *sizes, *tensors])} {{
  const int64_t cg_sizes[] = {_braces(sizes)};
  const void *const cg_tensors[] = {_braces(tensors)};
  return cg_call((struct cg_instance *)cg_self, {number}, cg_sizes, cg_tensors);
}}"""


def _braces(items: Iterable[object]) -> str:
    """C has no empty arrays."""
    return "{" + (", ".join(map(str, items)) or "0") + "}"


def _array(type: str, items: Iterable[object]) -> str:
    return f"(const {type}[]){_braces(items)}"


def _table(struct: str, rows: Iterable[Iterable[object]]) -> str:
    lines = [f"  {_braces(row)},\n" for row in rows] or ["  {0},\n"]
    return f"static const struct cg_{struct} cg_{struct}s[] = {{\n{''.join(lines)}}};"


def _tables(
    library: Library, variants: Sequence[Variant], functions: Sequence[Signature], unused: Sequence[str]
) -> str:
    """The fields are in the order of the structs in `records.c`."""
    memory = library.memory

    def function(x: Signature) -> list[object]:
        names = _array("char *const", (literal(name) for name, _ in (*x.arguments, *x.results)))
        counts = map(len, (x.sizes, x.arguments, x.results, x.written))
        return [literal(x.name), names, _array("int", x.written), *counts, x.forward]

    def file(x: FileRecord) -> list[object]:
        return [x.start, x.nbytes, _array("int", x.slots), len(x.slots)]

    machines = ([literal(x.name), literal(" ".join(x.features)), y] for x, y in zip(variants, library.tables))
    slots = ([*map(literal, x[:3]), *map(int, x[3:])] for x in memory.slots)
    counts = {
        "variant": len(variants),
        "function": len(functions),
        "slot": len(memory.slots),
        "word": len(memory.words),
        "report": library.report_words,
    }
    failures = [(kind, literal(text)) for kind, text in library.failures]
    longest = max((len(text) for _, text in failures), default=0)
    names = [*(x.name for x in memory.slots), *unused]
    return "\n".join(
        [
            *(f"extern const cg_entry {table}[];" for table in library.tables),
            f"extern const unsigned char {library.data}[];",
            f"#define CG_DATA {library.data}",
            f"#define CG_LONGEST_FAILURE {longest}",
            f"#define CG_LONGEST_NAME {max((len(name.encode()) for name in names), default=0)}",
            *(f"#define CG_{what.upper()}_COUNT {count}" for what, count in counts.items()),
            _table("variant", machines),
            _table("function", map(function, functions)),
            _table("slot", slots),
            f"static const char *const cg_unused[] = {_braces([*map(literal, unused), 0])};",
            _table("layout", map(file, (memory.state, memory.trainable))),
            _table("failure", ([f"CG_{kind.upper()}_ERROR", text] for kind, text in failures)),
        ]
    )
