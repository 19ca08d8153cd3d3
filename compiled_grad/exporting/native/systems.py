"""The operating systems that a C library can be for."""

import sys

from ...ir.errors import ArgumentError
from ...runtime.targets import backend
from ..variants import PORTABLE, Variant, variants

_TRIPLES = {
    "linux": {"x86_64": "x86_64-unknown-linux-gnu", "aarch64": "aarch64-unknown-linux-gnu"},
    "android": {"x86_64": "x86_64-unknown-linux-android", "aarch64": "aarch64-unknown-linux-android"},
    "macos": {"x86_64": "x86_64-apple-macos11", "aarch64": "arm64-apple-macos11"},
    # LLVM probes the stack in large frames, by a function that each of Windows' toolchains names its own way.
    "windows": {"x86_64": "x86_64-pc-windows-msvc"},
    "mingw": {"x86_64": "x86_64-w64-windows-gnu"},
}
_TRIPLE_FLAG = "--iree-llvmcpu-target-triple="


def this_system() -> str:
    return {"darwin": "macos", "win32": "windows"}.get(sys.platform, sys.platform)


def variants_for(system: str, cpu: str) -> list[Variant]:
    """Best first, and all of one architecture, since a linker takes no other."""
    if system not in _TRIPLES:
        raise ArgumentError(f"there is no system {system!r}", help=f"use one of {', '.join(_TRIPLES)}")
    architecture, _, model = cpu.rpartition(":")
    architecture = architecture or backend("cpu").architecture
    if architecture not in _TRIPLES[system]:
        raise ArgumentError(
            f"there is no architecture {architecture!r} for {system}",
            help=f"for `cpu`, use {' or '.join(f'{x}:portable' for x in _TRIPLES[system])}",
        )
    names = [x for x in PORTABLE if x.startswith(architecture)] if model == "portable" else [cpu]

    def retargeted(variant: Variant) -> Variant:
        flags = [flag for flag in variant.backend.flags if not flag.startswith(_TRIPLE_FLAG)]
        triple = _TRIPLE_FLAG + _TRIPLES[system][architecture]
        return variant._replace(backend=variant.backend._replace(flags=(*flags, triple)))

    # The library sets the mode for denormals itself, so its kernels need no wrappers.
    return [retargeted(variant) for name in names for variant in variants(["cpu"], name, False)]
