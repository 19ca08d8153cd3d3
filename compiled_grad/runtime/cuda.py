"""What IREE's CUDA driver leaves to its caller: NVIDIA's library, the choice of GPU, and threads."""

import ctypes
import os
import struct
import sys
import tempfile
from functools import cache
from typing import Any

OLDEST = 8, 0  # the compute capability that our PTX is for
_API_VERSION = 12000
_CAPABILITY = 75, 76  # the attributes that hold its two numbers
_RANKS = ("OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID", "PMI_RANK")
_context, _gpu = ctypes.c_void_p(), ctypes.c_int()


def choose_gpu() -> int:
    """The number of this process's GPU. The ranks on a machine take its visible ones in turn."""
    _call("cuInit", 0)
    count = ctypes.c_int()
    _call("cuDeviceGetCount", ctypes.byref(count))
    number = next((int(os.environ[name]) for name in _RANKS if name in os.environ), 0) % max(count.value, 1)
    _call("cuDeviceGet", ctypes.byref(_gpu), number)
    if (found := capability()) < OLDEST:
        raise RuntimeError(
            f"this GPU has compute capability {found[0]}.{found[1]}, and the code needs "
            f"{OLDEST[0]}.{OLDEST[1]} or later"
        )
    _call("cuDevicePrimaryCtxRetain", ctypes.byref(_context), _gpu)
    return number


def capability() -> tuple[int, int]:
    """The compute capability of the chosen GPU."""
    major, minor = ctypes.c_int(), ctypes.c_int()
    for part, attribute in zip((major, minor), _CAPABILITY):
        _call("cuDeviceGetAttribute", ctypes.byref(part), attribute, _gpu)
    return major.value, minor.value


def gpu_name() -> str:
    text = ctypes.create_string_buffer(256)
    _call("cuDeviceGetName", text, len(text), _gpu)
    return text.value.decode()


def bind_thread() -> None:
    """IREE binds only the thread that opens the device. Another library may bind any to another GPU."""
    _call("cuCtxSetCurrent", _context)


def _call(name: str, *arguments: Any) -> None:
    if code := _function(name)(*arguments):
        raise RuntimeError(f"NVIDIA's driver answers {name} with error {code}")


@cache
def _function(name: str) -> Any:
    address = ctypes.c_void_p()
    if _library().cuGetProcAddress(name.encode(), ctypes.byref(address), _API_VERSION, ctypes.c_uint64(0)):
        raise RuntimeError("NVIDIA's driver is older than CUDA 12")
    return ctypes.CFUNCTYPE(ctypes.c_int)(address.value or 0)


@cache
def _library() -> ctypes.CDLL:
    """IREE asks for `libcuda.so`, a link that many containers lack. It takes any library loaded as that."""
    try:
        return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so")
    except OSError:
        if sys.platform != "linux":
            raise
    library = ctypes.CDLL("libcuda.so.1")
    with tempfile.NamedTemporaryFile(buffering=0) as file:
        file.write(_alias(b"libcuda.so", b"libcuda.so.1"))
        ctypes.CDLL(file.name)
    return library


def _alias(name: bytes, real: bytes) -> bytes:
    """A 64-bit ELF library that has nothing but its name and its need of another."""
    with open("/proc/self/exe", "rb") as program:
        identity, machine = struct.unpack("16s2xH", program.read(20))
    strings = b"\0" + name + b"\0" + real + b"\0"
    dynamic, symbols, text = 64 + 3 * 56, 64 + 3 * 56 + 5 * 16, 64 + 3 * 56 + 5 * 16 + 24  # where each starts
    needed, string_table, symbol_table, soname = 1, 5, 6, 14
    tags = soname, 1, needed, len(name) + 2, string_table, text, symbol_table, symbols, 0, 0
    loaded, linking, stack, read_and_write = 1, 2, 0x6474E551, 6
    segments = [(loaded, 0, text + len(strings)), (linking, dynamic, symbols - dynamic), (stack, 0, 0)]
    parts = [struct.pack("16sHHIQQQIHHHHHH", identity, 3, machine, 1, 0, 64, 0, 0, 64, 56, 3, 0, 0, 0)]
    parts += [
        struct.pack("II6Q", kind, read_and_write, at, at, at, n, n, 1 << 16) for kind, at, n in segments
    ]
    return b"".join([*parts, struct.pack("10Q", *tags), bytes(24), strings])
