"""Compile a bundle into one file."""

import importlib.metadata
import itertools
import os
from collections.abc import Sequence
from pathlib import Path

from ..files import safetensors
from ..files.atomic import PathLike, write_whole
from ..ir.errors import ArgumentError
from ..ir.types import Type, dtype_of
from ..runtime import denormals
from ..runtime.compiler import run_compiler
from ..runtime.self_test import long_loop
from . import manifest
from .bundle import Bundle, ModuleFunction, ports
from .host import Host
from .loader import ExportedModule
from .pieces import compile_piece
from .source import with_source
from .variants import variants

MAX_EMBEDDED = 1 << 30  # bytes: IREE's compiler is given them as text
_WORTH_SHARING = 200_000  # cycles: below this, waking IREE's pool costs more than it saves
_POOL_STACK = 108 << 10  # bytes that a kernel may take of the 128 KiB that each of that pool's threads has
_RESERVED = {*dir(ExportedModule), "get_state", "set_state", "set_learning_rate_with_state"}


def is_free_name(name: str) -> bool:
    """Whether it can be a method of the loaded module."""
    return name.isidentifier() and not name.startswith("_") and name not in _RESERVED


def require_names(names: Sequence[str]) -> None:
    taken = {*_RESERVED, *(f"{name}_with_state" for name in names)}
    for name in names:
        if name in taken:
            raise ArgumentError(f"the module has another use for the name `{name}`")
        if not isinstance(name, str) or not is_free_name(name):
            raise ArgumentError(
                f"{name!r} cannot name an exported function", help="use a letter, then letters, digits or _"
            )
        taken.add(name)


def require_room(path: PathLike, bundle: Bundle, weights: PathLike | None) -> None:
    """Refuse state that fits neither in the module nor in a file of weights beside it."""
    if weights is not None and (Path(weights).suffix != ".safetensors" or Path(weights) == Path(path)):
        raise ArgumentError(f"the weights need a .safetensors file of their own, not {os.fspath(weights)}")
    embedded = (x for x in bundle.slots if (weights is None or not x.role) and not x.is_empty_cache)
    if (nbytes := sum(slot.value.nbytes for slot in embedded)) > MAX_EMBEDDED:
        raise ArgumentError(
            f"a module holds at most {MAX_EMBEDDED:,} bytes of state, and this has {nbytes:,}",
            help="name a .safetensors file for the weights",
        )


def write_module(
    path: PathLike, bundle: Bundle, targets: Sequence[str], cpu: str, weights: PathLike | None = None
) -> None:
    require_room(path, bundle, weights)
    chosen = variants(targets, cpu, bundle.keeps_denormals)
    for target, function in itertools.product(dict.fromkeys(targets), bundle.bodies):
        if denormals.may_flush(target, bundle.keeps_denormals):
            denormals.warn(denormals.denormal_constants(function.graph), target)
    pieces = {
        body: [compile_piece(body.graph, v.backend, f"{body.name}.{case}", n) for n, v in enumerate(chosen)]
        for function in bundle.functions
        for case, body in enumerate(function.bodies)
    }
    self_tests = {}
    for number, variant in enumerate(chosen):
        if variant.backend.name == "vulkan":
            test = self_tests[number] = ModuleFunction.of("_test", long_loop(), [], {}, ["tuple", []])
            pieces[test] = [compile_piece(test.graph, variant.backend, test.name, number)]
    host = Host(bundle, chosen, pieces, self_tests, embed=weights is None)
    code = run_compiler(host.text, ["--compile-from=hal", "--iree-vm-bytecode-module-strip-source-map"]).data
    stacks = {x: max(piece.stack_bytes for body in x.bodies for piece in pieces[body]) for x in pieces}
    cycles = max((each[0].emitted.parallel_cycles for each in pieces.values()), default=0)
    code, source = with_source(code, bundle, embed=weights is None)
    description = manifest.Manifest(
        format=manifest.FORMAT,
        iree=importlib.metadata.version("iree-base-compiler"),
        targets={
            v.backend.name: [x.name for x in chosen if x.backend.name == v.backend.name] for v in chosen
        },
        parallel=cycles > _WORTH_SHARING and max(stacks.values()) <= _POOL_STACK,
        functions={function.name: _signature(function, stacks[function]) for function in bundle.functions},
        state=[
            {**_tensor(x.name, Type(x.value.shape, dtype_of(x.value.dtype)), x.is_complex), "role": x.role}
            for x in bundle.slots
            if x.role
        ],
        weights=None if weights is None else _path_from(Path(path).parent, weights),
        caches=[slot.name for slot in bundle.slots if slot.is_empty_cache],
        unused=list(bundle.unused),
        failures=host.failures,
        source=source,
    )
    if weights is not None:
        write_whole(weights, safetensors.encode(bundle.weights))
    write_whole(path, manifest.seal(code, description))


def _path_from(folder: Path, file: PathLike) -> str:
    try:
        return Path(os.path.relpath(file, folder)).as_posix()
    except ValueError:  # it is on another of Windows' drives
        return Path(file).absolute().as_posix()


def _tensor(name: str, type: Type, is_complex: bool) -> manifest.TensorInfo:
    shape = [size if isinstance(size, int) else str(size) for size in type.shape]
    info: manifest.TensorInfo = {"name": name, "dtype": type.dtype.name, "shape": shape}
    return {**info, "is_complex": True} if is_complex else info


def _signature(function: ModuleFunction, stack: int) -> manifest.FunctionInfo:
    sides = zip(ports(function), (function.complex_arguments, function.complex_results))
    arguments, results = ([_tensor(*x, n in paired) for n, x in enumerate(side)] for side, paired in sides)
    return {
        "arguments": arguments,
        "results": results[: len(function.results)],
        "written": function.written,
        "takes": function.takes,
        "returns": function.returns,
        "forward": function.forward,
        "stack": stack,
    }
