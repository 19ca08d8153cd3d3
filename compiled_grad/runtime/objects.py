"""Object files, for a linker: kernels together with code of ours that calls them.

IREE translates the kernels to MLIR's LLVM dialect. Our code joins them there, and IREE's LLVM compiles both.
"""

import re
import tempfile
from pathlib import Path

from . import disk_cache
from .compiler import FIRST_RUN, Backend, Output, cached, flags_for, run_compiler, run_tool, settings
from .editing import unexpected
from .rounding import round_each_op

_STATIC = "--iree-llvmcpu-link-embedded=false", "--iree-llvmcpu-link-static"
_LOWERING = "builtin.module(convert-scf-to-cf,iree-convert-to-llvm,reconcile-unrealized-casts)"
DISPATCH_STATE = "(i32, i32, i16, i16, i32, i32, i16, i8, i8, ptr, ptr, ptr)"  # what IREE hands a kernel


def lower_functions(declarations: str, functions: str) -> str:
    """From `arith`, `scf` and `cf` to the LLVM dialect. `declarations` stand in for what is linked later."""
    lowered = run_tool(
        "iree-opt", f"--pass-pipeline={_LOWERING}", mlir=f"{declarations}\n{functions}"
    ).decode()
    return _find(r"^  llvm\.func internal .*(?=^\})", lowered, "lacks the host's functions")


def compile_object(name: str, executable: str, code: str, backend: Backend) -> Output:
    """Compile a `stream.executable` with more `code` in the LLVM dialect. A linker sees only its aliases.

    IREE adds a symbol that begins with `name`.
    """
    key = disk_cache.key(name, executable, code, *_STATIC, *settings(backend))
    return cached(key, lambda: _compile_object(name, executable, code, backend))


def _compile_object(name: str, executable: str, code: str, backend: Backend) -> Output:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "code.o")
        flags = *flags_for(backend), *_STATIC, f"--iree-llvmcpu-static-library-output-path={path}"
        device, kernels = _translate(executable, backend, flags)
        target = _find(r"(?<=#hal\.executable\.target)<.*>(?=\]>)", device, "names no target")
        variant = f"hal.executable.variant public @static target({target})"
        mlir = f"{device}\nhal.executable public @{name} {{ {variant} {{ builtin.module {{\n"
        mlir += f"{kernels}\n{code}\n}} }} }}"
        _, stack_bytes = run_compiler(mlir, [*flags, "--compile-from=executable-targets", "--compile-to=hal"])
        return Output(path.read_bytes(), stack_bytes)


def trimmed(data: bytes, symbol: str) -> bytes:
    """Without the tables and builtins of IREE's that the symbol does not need. Only ELF can be trimmed."""
    if not data.startswith(b"\x7fELF"):
        return data
    with tempfile.TemporaryDirectory() as folder:
        whole, part = Path(folder, "whole.o"), Path(folder, "part.o")
        whole.write_bytes(data)
        options = "--relocatable", "--gc-sections", "--discard-all", f"--undefined={symbol}"
        run_tool("iree-lld", "-flavor", "gnu", *options, str(whole), "-o", str(part))
        return part.read_bytes()


def _translate(executable: str, backend: Backend, flags: tuple[str, ...]) -> tuple[str, str]:
    """The global that describes the device, and the kernels."""
    mlir = "module attributes {stream.affinity.default = #hal.device.affinity<@device>} {\n"
    mlir += f"util.global private @device = {backend.device} : !hal.device\n{executable}\n}}"
    mlir = run_compiler(mlir, [*flags, *FIRST_RUN]).data.decode()
    device = _find(r"^  util\.global private @device [^\n]*", mlir, "names no device")
    if "func.func" not in executable:
        return device, ""
    if DISPATCH_STATE not in mlir:
        raise unexpected("passes a kernel its buffers in another way")
    module = _find(r"^( +)builtin\.module .*?(?=^\1\})", round_each_op(mlir, "cpu"), "lacks the kernels")
    return device, module.partition("\n")[2]


def _find(pattern: str, mlir: str, problem: str) -> str:
    if found := re.search(pattern, mlir, re.MULTILINE | re.DOTALL):
        return found[0]
    raise unexpected(problem)
