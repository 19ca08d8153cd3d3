"""Make each op round by itself, or `a * a - a * a` would not be 0. Kernels fuse only by `math.fma`."""

import re

from .editing import edit, kernel_names, unexpected


def round_each_op(mlir: str, target: str) -> str:
    """Takes kernels that IREE has translated, and not yet serialized."""
    dialect = "spirv" if target in ("vulkan", "metal") else "llvm"
    if any(f"{dialect}.func @{name}(" not in mlir for name in kernel_names(mlir)):
        raise unexpected(f"has a kernel that is no function of the dialect {dialect}")
    if target != "hip":  # whose code is right as it is
        mlir = {"cpu": _on_cpu, "vulkan": _on_vulkan, "metal": _on_vulkan, "cuda": _on_cuda}[target](mlir)
    if "fastmath" in mlir:
        raise unexpected("has fast-math flags")
    return mlir


def _on_cpu(mlir: str) -> str:
    """IREE lets LLVM fuse any multiply and add, and has no option to stop that."""
    return edit(mlir, " fastmath<contract>", "", len(re.findall(r"\bllvm\.f(add|sub|mul|neg)\b", mlir)))


def _on_vulkan(mlir: str) -> str:
    """A driver may fuse and reorder whatever is not marked."""
    ops = r"\bspirv\.(?:FAdd|FSub|FMul|FDiv|GL\.Fma)\b"
    mlir = edit(mlir, rf"({ops} [%\w, ]+) :", r"\1 {no_contraction} :", len(re.findall(ops, mlir)))
    harmless = r"spirv\.F(?:Ord|Unord)|arith\.|util\."  # comparisons, and the host's code
    if other := re.search(rf"= (?!{harmless})(\S+) %\w+(?:, %\w+)+ : f\d+$", mlir, re.MULTILINE):
        raise unexpected(f"combines floats by `{other[1]}`")
    return mlir


def _on_cuda(mlir: str) -> str:
    """Multiplies and adds get `.rn`, which `ptxas` leaves apart. But IREE's float32 root is approximate."""
    roots = len(re.findall(r"= .*sqrt.*f32", mlir))
    return edit(mlir, r"llvm\.call @__nv_sqrtf\(", "llvm.intr.sqrt(", roots)
