"""Whether this process may use its CPU's matrix units, and what the passes and IREE are then told."""

import ctypes
import sys

from ..ir.graph import Graph
from ..ir.types import bfloat16
from . import precision
from .compiler import Backend
from .cpus import find_cpu

_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18


def has_use_for_amx(graph: Graph) -> bool:
    nodes = [*graph.inputs, *graph.all_nodes()]
    is_narrow = precision.allows_bfloat16() or any(node.type.dtype is bfloat16 for node in nodes)
    return is_narrow and any(node.op == "contract" for node in nodes)


def ask_for_amx() -> bool:
    """Ask Linux for permission, without which the first use of a tile ends the process.

    It holds for all threads, and after a fork. It is refused if any thread's stack for signals is too small.
    """
    if sys.platform != "linux" or not find_cpu("host").has("amx-tile", "amx-bf16", "avx512bw"):
        return False
    request = map(ctypes.c_long, (_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA))
    return bool(ctypes.CDLL(None).syscall(*request) == 0)


def with_amx(config: Backend) -> Backend:
    """Not for an export: the kernels need more stack than IREE's threads have, and Linux's permission."""
    flags = *config.flags, f"--iree-llvmcpu-stack-allocation-limit={1 << 20}"
    machine = config.machine._replace(tensor_cores=(bfloat16,), has_amx=True)
    return config._replace(machine=machine, flags=flags)
