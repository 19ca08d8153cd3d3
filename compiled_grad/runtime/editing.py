"""Edit the MLIR that IREE prints between two runs of its compiler."""

import re
import struct
from collections.abc import Callable, Collection

from ..ir.errors import CompilerError

_WRAPPER = """llvm.func @{0}(%environment: !llvm.ptr, %dispatch: !llvm.ptr, %workgroup: !llvm.ptr) -> i32 {{
  %kernel = llvm.mlir.addressof @{0}_{1} : !llvm.ptr
  llvm.call @{1}(%kernel, %environment, %dispatch, %workgroup)
    : (!llvm.ptr, !llvm.ptr, !llvm.ptr, !llvm.ptr) -> ()
  %success = llvm.mlir.constant(0 : i32) : i32
  llvm.return %success : i32
}}
llvm.func internal @{0}_{1}("""


def edit(mlir: str, pattern: str, replacement: str | Callable[[re.Match[str]], str], count: int) -> str:
    """`count` is known by other means, so that a new spelling of IREE's cannot go unnoticed."""
    edited, found = re.subn(pattern, replacement, mlir, flags=re.MULTILINE)
    if found != count:
        raise unexpected(f"has {found} matches of `{pattern}`, and should have {count}")
    return edited


def unexpected(what: str) -> CompilerError:
    return CompilerError(
        f"IREE's output {what}", help="this version of iree-base-compiler is not one that compiled_grad knows"
    )


def kernel_names(mlir: str) -> list[str]:
    names = re.findall(r"hal\.executable\.export public @(\w+)", mlir)
    if "stream.cmd.dispatch" in mlir and not names:
        raise unexpected("names no kernel")
    return names


def wrap_kernels(mlir: str, kernels: Collection[str], wrapper: str, code: str) -> str:
    """IREE will call `wrapper`, which `code` defines, with a kernel's address and then its arguments.

    The kernels are in the LLVM dialect already: IREE refuses to translate an indirect call.
    """
    if not kernels:
        return mlir
    entry, executables = rf"^ *llvm\.func @({'|'.join(kernels)})\(", mlir.count("hal.executable.variant ")
    mlir = edit(mlir, entry, lambda found: _WRAPPER.format(found[1], wrapper), len(kernels))
    return edit(mlir, r"^ *builtin\.module .*\{$", lambda found: f"{found[0]}\n{code}", executables)


def fill(code: bytes, placeholder: bytes, address: int) -> bytes:
    """Put an address of this process where compiled code has a string to make room for it."""
    if placeholder not in code:
        raise unexpected(f"lacks the string {placeholder!r}")
    return code.replace(placeholder, struct.pack("P", address).ljust(len(placeholder)))
