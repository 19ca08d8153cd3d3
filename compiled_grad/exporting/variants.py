"""The kinds of machine that a module carries code for."""

from collections.abc import Sequence
from typing import NamedTuple

from ..ir.errors import ArgumentError, CompilerError
from ..runtime.compiler import Backend
from ..runtime.cpus import Cpu, find_cpu
from ..runtime.targets import backend, export_backend

PORTABLE = ("x86_64:x86-64-v4", "x86_64:x86-64-v3", "x86_64:x86-64-v2", "aarch64:generic")
_FORMATS = {
    "x86_64": "embedded-elf-x86_64",
    "aarch64": "embedded-elf-arm_64",
    "vulkan": "vulkan-spirv-fb",
    "cuda": "cuda-nvptx-fb",
    "hip": "rocm-hsaco-fb",
    "metal": "metal-msl-fb",
}
# The features that IREE's runtime can ask a CPU for. Code that used another could not be refused at load.
CHECKED = {
    "x86_64": "sse3 ssse3 sse4.1 sse4.2 sse4a avx fma fma4 xop f16c avx2 avx512f avx512cd avx512vl avx512dq "
    "avx512bw avx512ifma avx512vbmi avx512vpopcntdq avx512vnni avx512vbmi2 avx512bitalg avx512bf16 "
    "avx512fp16 amx-tile amx-int8 amx-bf16",
    "aarch64": "lse fullfp16 fp16fml dotprod i8mm bf16 sve sve2",
}
_BASELINE = "64bit cmov cx8 fxsr mmx sse sse2 x87 fp-armv8 neon reserve-x18"
_COMPANIONS = {"sse4.2": "crc32 cx16 popcnt sahf", "avx": "xsave", "avx2": "bmi bmi2 lzcnt movbe"}


class Variant(NamedTuple):
    """A target, with the CPU features that its code needs."""

    name: str
    backend: Backend
    format: str  # IREE's name for this kind of code
    features: Sequence[str] = ()  # that the CPU must have


def variants(targets: Sequence[str], cpu: str, keeps_denormals: bool) -> list[Variant]:
    """The variants of code that a module needs for these targets, best first."""
    if not targets:
        raise ArgumentError("a module needs at least one target", help='use "cpu", "vulkan" or "cuda"')
    found: list[Variant] = []
    for target in dict.fromkeys(targets):
        if target == "cpu":
            found += (_cpu(name, keeps_denormals) for name in (PORTABLE if cpu == "portable" else [cpu]))
        else:
            config = export_backend(target)
            format = _FORMATS[config.name]
            found.append(Variant(config.architecture or format, config, format))
    if sum(variant.backend.name == "hip" for variant in found) > 1:  # IREE cannot ask which chip it has
        raise ArgumentError("a module holds code for only one of AMD's chips", help="export one for each")
    return found


def _cpu(name: str, keeps_denormals: bool) -> Variant:
    ours = backend("cpu").architecture
    architecture, _, model = name.rpartition(":")
    architecture = architecture or ours
    unknown = ArgumentError(
        f"there is no CPU {name!r}",
        help='use "portable", "host", or a name of LLVM\'s, such as "znver4" or "aarch64:neoverse-n1"',
    )
    if architecture not in CHECKED or (model == "host" and architecture != ours):
        raise unknown
    try:
        cpu = find_cpu(model) if model == "host" else find_cpu(model, architecture)
    except CompilerError:
        raise unknown from None
    required = list(filter(cpu.has, CHECKED[architecture].split()))
    config = _limited(cpu, required).backend._replace(denormals="kept" if keeps_denormals else "flushed")
    return Variant(f"{architecture}:{model}", config, _FORMATS[architecture], required)


def _limited(cpu: Cpu, required: Sequence[str]) -> Cpu:
    """The CPU, limited to the features that any CPU with the `required` ones has."""
    sure = " ".join([_BASELINE, *required, *(_COMPANIONS.get(feature, "") for feature in required)]).split()
    return cpu._replace(features={name: cpu.has(name) and name in sure for name in cpu.features})
