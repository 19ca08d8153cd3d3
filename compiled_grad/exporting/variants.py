"""The kinds of machine that a module carries code for."""

import platform
import re
from collections.abc import Sequence
from typing import NamedTuple

from ..ir.errors import ArgumentError, CompilerError
from ..passes import target as machines
from ..runtime.compiler import compile_mlir
from ..runtime.targets import Backend, backend

PORTABLE = ("x86_64:x86-64-v4", "x86_64:x86-64-v3", "x86_64:x86-64-v2", "aarch64:generic")
_FORMATS = {
    "x86_64": "embedded-elf-x86_64",
    "aarch64": "embedded-elf-arm_64",
    "vulkan": "vulkan-spirv-fb",
    "cuda": "cuda-nvptx-fb",
}
_VECTORS = {"avx512vl": machines.AVX512, "avx2": machines.AVX2}


class Variant(NamedTuple):
    name: str
    backend: Backend
    format: str  # IREE's name for this kind of code
    features: Sequence[str] = ()  # that the CPU must have


def variants(targets: Sequence[str], cpu: str) -> list[Variant]:
    """Best first."""
    if not targets:
        raise ArgumentError("a module needs at least one target", help='use "cpu", "vulkan" or "cuda"')
    found: list[Variant] = []
    for target in map(backend, dict.fromkeys(targets)):
        if target.name == "cpu":
            found += map(_cpu, PORTABLE if cpu == "portable" else [cpu])
        else:
            found.append(Variant(_FORMATS[target.name], target, _FORMATS[target.name]))
    return found


def _cpu(name: str) -> Variant:
    ours = platform.machine().lower().replace("amd64", "x86_64").replace("arm64", "aarch64")
    architecture, _, model = name.rpartition(":")
    architecture = architecture or ours
    unknown = ArgumentError(
        f"there is no CPU {name!r}",
        help='use "portable", "host", or a name of LLVM\'s, such as "znver4" or "aarch64:neoverse-n1"',
    )
    if architecture not in ("x86_64", "aarch64") or (model == "host" and architecture != ours):
        raise unknown
    host = backend("cpu")
    flags = (
        "--iree-hal-local-target-device-backends=llvm-cpu",
        f"--iree-llvmcpu-target-triple={architecture}-unknown-linux",
        f"--iree-llvmcpu-target-cpu={model}",
    )
    config = host if model == "host" else host._replace(flags=flags, identity="")
    try:
        features = _features(config)
    except CompilerError:
        raise unknown from None
    narrow = machines.SSE if architecture == "x86_64" else machines.NEON
    machine = next((machine for feature, machine in _VECTORS.items() if feature in features), narrow)
    return Variant(
        f"{architecture}:{model}", config._replace(machine=machine), _FORMATS[architecture], features
    )


def _features(config: Backend) -> list[str]:
    """What the compiler takes this CPU to have."""
    probe = f"module {{ util.global public @device = {config.device} : !hal.device }}"
    resolved = compile_mlir(probe, config._replace(flags=(*config.flags, "--compile-to=executable-sources")))
    return re.findall(r'[",]\+([\w.-]+)', resolved.decode())
