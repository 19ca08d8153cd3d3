"""The threads that run a kernel on the CPU: its caller, and helpers that stay awake between kernels.

IREE's own pool leaves the caller idle and falls asleep at barriers, and each waking costs tens of
microseconds. So IREE runs a module on the calling thread, and its kernels hand their workgroups to the code
in `team.mlir`. The caller waits only for workgroups that a helper has begun, never for a helper to come.
Where nobody has linked that code to a team, as in IREE's own runner, it leaves each workgroup to IREE.
"""

import ctypes
import hashlib
import os
import re
import sysconfig
import weakref
from collections.abc import Collection
from functools import cache
from pathlib import Path
from string import Template
from typing import Any

from ..passes.emit.prefetch import LINE_BYTES
from ..passes.target import Limits
from .cores import usable_cores
from .editing import fill, wrap_kernels
from .lifetimes import release, retain

_LIBC = (
    "pthread_create",
    "pthread_mutex_lock",
    "pthread_mutex_unlock",
    "pthread_cond_wait",
    "pthread_cond_broadcast",
    "sched_yield",
)
_KERNEL32 = (  # see `team_windows.mlir`
    "CreateThread",
    "AcquireSRWLockExclusive",
    "ReleaseSRWLockExclusive",
    "SleepConditionVariableSRW",
    "WakeAllConditionVariable",
    "SwitchToThread",
)
_STACK_BYTES = 2 << 20  # of a helper. The default follows `ulimit -s`, and may be too little for a kernel.
_Word = ctypes.c_uint64


class _Team(ctypes.Structure):
    """What every claim touches fills one cache line."""

    _fields_ = (
        ("unclaimed", _Word),  # a bit for each workgroup
        ("unfinished", _Word),
        ("workgroups", _Word),
        ("kernel", _Word),
        ("kernel_environment", _Word),
        ("kernel_dispatch", _Word),
        ("threads", _Word),
        ("needs_rousing", _Word),
        ("mutex", _Word * 16),
        ("condition", _Word * 16),
        ("attributes", _Word * 16),  # of a helper's thread
        ("busy", _Word),
        ("helpers", _Word),  # that have been started
        ("helper_code", _Word),
        *((name, ctypes.c_void_p) for name in _LIBC + _KERNEL32),
    )


# Helpers outlive the interpreter.
_memory = retain(ctypes.create_string_buffer(ctypes.sizeof(_Team) + LINE_BYTES))
_team = _Team.from_buffer(_memory, -ctypes.addressof(_memory) % LINE_BYTES)


def size() -> int:
    return int(_team.threads)


def resize(threads: int) -> None:
    _team.threads, _team.needs_rousing = min(threads, Limits().workgroups), 1


def _default_size() -> int:
    wanted = os.environ.get("OMP_NUM_THREADS", "")
    if wanted.isdecimal() and int(wanted):
        return int(wanted)
    return usable_cores()


def _reset() -> None:
    """At the start, and in a forked process, which has none of its parent's helpers."""
    libc = ctypes.CDLL(None)
    for name in _LIBC:
        setattr(_team, name, ctypes.cast(libc[name], ctypes.c_void_p))
    libc.pthread_mutex_init(_team.mutex, None)
    libc.pthread_cond_init(_team.condition, None)
    libc.pthread_attr_init(_team.attributes)
    libc.pthread_attr_setstacksize(_team.attributes, ctypes.c_size_t(_STACK_BYTES))
    _team.unclaimed = _team.busy = _team.helpers = 0
    _team.needs_rousing = 1


def _link_windows() -> None:
    """Its locks and conditions start as zeros."""
    kernel32 = ctypes.CDLL("kernel32.dll")
    for name in _KERNEL32:
        setattr(_team, name, ctypes.cast(kernel32[name], ctypes.c_void_p))


@cache
def _template(for_windows: bool) -> Template:
    lines = [f"%{n} = llvm.mlir.constant({n} : i64) : i64" for n in (0, 1, 64)]
    lines += ["%holder = llvm.mlir.addressof @address : !llvm.ptr"]
    lines += ["%team = llvm.load volatile %holder : !llvm.ptr -> !llvm.ptr"]
    for name, *_ in _Team._fields_:
        address = f"llvm.getelementptr %team[{getattr(_Team, name).offset}] : (!llvm.ptr) -> !llvm.ptr, i8"
        if name in (_KERNEL32 if for_windows else _LIBC):
            lines += [f"%{name}_ = {address}", f"%{name} = llvm.load %{name}_ : !llvm.ptr -> !llvm.ptr"]
        elif name in _LIBC:
            lines += [f"%{name} = llvm.mlir.addressof @{name} : !llvm.ptr"]
        elif name not in _KERNEL32:
            lines += [f"%{name} = {address}"]
    files = ["team.mlir", "team_windows.mlir"] if for_windows else ["team.mlir"]
    text = Template("".join(Path(__file__).with_name(file).read_text() for file in files))
    help = "@help_on_windows" if for_windows else "@help"
    return Template(text.safe_substitute(prologue="\n".join(lines), help=help, stack_bytes=_STACK_BYTES))


def _placeholder(code: Template) -> bytes:
    """Stands for the team's address. No text holds it by chance, and neither does code for another team."""
    return hashlib.sha256(code.template.encode()).digest()


_ON_WINDOWS = os.name == "nt" and sysconfig.get_platform() == "win-amd64"
_PLACEHOLDER = _placeholder(_template(_ON_WINDOWS))
IS_AVAILABLE = os.name == "posix" or _ON_WINDOWS
resize(_default_size() if IS_AVAILABLE else 1)
if _ON_WINDOWS:
    _link_windows()
elif IS_AVAILABLE:
    _reset()
    os.register_at_fork(after_in_child=_reset)


def share_kernels(mlir: str, kernels: Collection[str], architecture: str) -> str:
    template = _template(_ON_WINDOWS and architecture == "x86_64")
    placeholder = _placeholder(template)
    code = template.substitute(
        placeholder="".join(f"\\{byte:02X}" for byte in placeholder),
        unlinked=int.from_bytes(placeholder[:8], "little", signed=True),
        relax='llvm.call_intrinsic "llvm.x86.sse2.pause"() : () -> ()' * (architecture == "x86_64"),
    )
    return wrap_kernels(mlir, sorted(kernels), "share", code)


def link(code: bytes, kernels: Collection[str]) -> bytes:
    return fill(code, _PLACEHOLDER, ctypes.addressof(_team)) if kernels and IS_AVAILABLE else code


def link_in_place(module: memoryview) -> bool:
    """For an exported module, which may be large. Whether it has kernels that this team can share."""
    places = [found.span() for found in re.finditer(re.escape(_PLACEHOLDER), module)] if IS_AVAILABLE else []
    for start, stop in places:
        module[start:stop] = fill(_PLACEHOLDER, _PLACEHOLDER, ctypes.addressof(_team))
    return bool(places)


def admit(context: Any, owner: object) -> None:
    """Helpers live in the code of the first module that starts one, so any that may be it stays loaded."""
    if not _team.helper_code:
        weakref.finalize(owner, _dismiss, retain(context)).atexit = False


def _dismiss(context: Any) -> None:
    if not _team.helper_code:
        release(context)
