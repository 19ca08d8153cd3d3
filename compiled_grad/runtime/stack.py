"""Refuse a call on a thread whose stack it would overflow. Kernels keep tiles and spill registers there."""

import ctypes
import math
import sys
import threading

from ..ir.errors import ProgramError
from .editing import edit, kernel_names

_RESERVE = 32 << 10  # for Python's frames and IREE's
_Attributes = ctypes.c_uint64 * 16  # room for any system's `pthread_attr_t`


def _size() -> float:
    """Of this thread's stack, or infinity if the system does not say."""
    if sys.platform == "win32":
        low, high = ctypes.c_size_t(), ctypes.c_size_t()
        ctypes.CDLL("kernel32.dll").GetCurrentThreadStackLimits(ctypes.byref(low), ctypes.byref(high))
        return high.value - low.value
    if sys.platform not in ("linux", "darwin"):
        return math.inf
    libc, attributes, size = ctypes.CDLL(None), _Attributes(), ctypes.c_size_t()
    thread = ctypes.c_void_p(threading.get_ident())
    if hasattr(libc, "pthread_get_stacksize_np"):
        libc.pthread_get_stacksize_np.restype = ctypes.c_size_t
        return int(libc.pthread_get_stacksize_np(thread))
    if libc.pthread_getattr_np(thread, attributes):
        return math.inf
    libc.pthread_attr_getstacksize(attributes, ctypes.byref(size))
    libc.pthread_attr_destroy(attributes)
    return size.value


class _Stack(threading.local):
    """The room on each thread's stack."""

    def __init__(self) -> None:
        self.room = _size() - _RESERVE


_stack = _Stack()


def require_stack(frame_bytes: int) -> None:
    if _stack.room <= frame_bytes:
        has, needs = (int(count + _RESERVE) >> 10 for count in (_stack.room, frame_bytes))
        raise ProgramError(
            f"this thread's stack has {has} KiB, and the compiled code needs more than {needs} KiB",
            help="call threading.stack_size(1 << 20) before starting the thread, or raise `ulimit -s`",
        )


def probe_frames(mlir: str, architecture: str) -> str:
    """Make each kernel touch the pages of its frame in order. Windows grows a stack one page at a time.

    A module's code is the same on every system, and LLVM would add no probes to what it takes for Linux's.
    """
    if architecture != "x86_64":
        return mlir
    names, probes = kernel_names(mlir), 'attributes {passthrough = [["probe-stack", "inline-asm"]]}'
    return edit(
        mlir, rf"^( *llvm\.func @(?:{'|'.join(names)})\(.*-> i32) \{{$", rf"\1 {probes} {{", len(names)
    )
