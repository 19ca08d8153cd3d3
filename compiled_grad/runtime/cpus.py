"""What LLVM takes a CPU to be. The compiler is given that in full, so the cache's keys hold it too."""

import itertools
import platform
import re
from pathlib import Path
from typing import NamedTuple

from ..ir.errors import CompilerError
from ..ir.types import bfloat16
from ..passes import target as machines
from ..passes.emit.cpu import with_kernels
from ..passes.target import Target
from . import disk_cache
from .compiler import Backend, describe_device, version

_DEVICE = '#hal.device.alias<"local">'
_LLVM = "--iree-hal-local-target-device-backends=llvm-cpu"
_LASTING = ("vendor_id", "cpu family", "model", "stepping", "flags", "Features", "CPU ")  # in /proc/cpuinfo


class Cpu(NamedTuple):
    """A processor, as LLVM describes it."""

    architecture: str
    name: str
    features: dict[str, bool]  # those that the name implies and this CPU lacks are there too

    def has(self, *features: str) -> bool:
        return all(map(self.features.get, features))

    @property
    def machine(self) -> Target:
        if self.architecture == "aarch64":
            return machines.NEON
        if self.has("avx512bf16") and self.name.startswith("znver"):  # Intel's are slower than float32
            return machines.AVX512._replace(tensor_cores=(bfloat16,))
        if self.has("avx512vl"):
            return machines.AVX512
        return machines.AVX2 if self.has("avx2", "fma", "f16c") else machines.SSE

    @property
    def backend(self) -> Backend:
        features = ",".join("-+"[present] + feature for feature, present in self.features.items())
        flags = *_flags(self.name, self.architecture), f"--iree-llvmcpu-target-cpu-features={features}"
        return Backend("cpu", with_kernels(self.machine), _DEVICE, flags, self.architecture)


def find_cpu(name: str, architecture: str = "") -> Cpu:
    """Look a CPU up by LLVM's name for it, or by "host"."""
    flags = _flags(name, architecture)
    fingerprint = _fingerprint() if name == "host" else name
    # An emulator shows its program the fingerprint of the real CPU.
    key = disk_cache.key(fingerprint, platform.machine(), version(), *flags)
    if not (answer := fingerprint and disk_cache.load(key)):
        answer = describe_device(_DEVICE, flags)
        disk_cache.save(key, answer)
    found = re.search(r'cpu = "(.*?)", cpu_features = "(.*?)".*target_triple = "(\w+)', answer.decode())
    if found is None:
        raise CompilerError(f"IREE did not say what the CPU {name!r} is: {answer.decode()[:500]}")
    features = {feature[1:]: feature[0] == "+" for feature in found[2].split(",") if feature}  # the last wins
    return Cpu(found[3].replace("arm64", "aarch64"), found[1], features)


def _flags(name: str, architecture: str) -> tuple[str, ...]:
    triple = [f"--iree-llvmcpu-target-triple={architecture}-unknown-linux"] if architecture else []
    return _LLVM, *triple, f"--iree-llvmcpu-target-cpu={name}"


def _fingerprint() -> str:
    """Tells this CPU from any other, without starting the compiler. Empty if the system does not say."""
    try:
        with Path("/proc/cpuinfo").open() as file:
            return "".join(line for line in itertools.takewhile(str.strip, file) if line.startswith(_LASTING))
    except OSError:
        return ""
