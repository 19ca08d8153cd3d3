"""IREE's devices and buffers. On the CPU, NumPy and compiled code share one copy of a tensor.

A buffer owns its memory, and IREE counts who holds the buffer: an array that maps it, a list, or a call.
"""

import contextlib
import ctypes
import os
import threading
from collections.abc import Sequence
from functools import cache, lru_cache, partial
from typing import Any

import iree.runtime as iree
import numpy as np

from ..ir.eager import stamps
from ..ir.eager.storage import Storage
from ..ir.errors import ProgramError
from ..ir.locks import new_lock
from ..ir.types import Array, Type
from ..passes.emit.prefetch import LINE_BYTES
from ..passes.emit.scratch import padded_size
from . import cuda
from .lifetimes import retain
from .pool import Pool
from .queue import Queue, Resident, drop_host_copy
from .stack import require_stack

_MEMORY = int(iree.MemoryType.DEVICE_LOCAL | iree.MemoryType.HOST_VISIBLE)
_USAGE = int(iree.BufferUsage.DEFAULT | iree.BufferUsage.MAPPING)
_ON_DEVICE = int(iree.MemoryType.DEVICE_LOCAL), int(iree.BufferUsage.DEFAULT)
_BYTES = np.dtype(np.uint8)
_LARGE_BYTES = 64 << 10
_DRIVER_STACK = 84 << 10  # bytes, to start IREE's pool or to load a shader
_SIGNS_OF_MPI = ("MPIEXEC_HOSTNAME", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
_creating = new_lock()
_started_in: dict[str, int] = {}  # the process that made each driver's device


@cache
def instance() -> Any:
    # Tensors that are alive when Python exits are no leak, and the bindings would print a list of them.
    iree._binding.disable_leak_checker()
    return retain(iree.VmInstance())


@cache
def _device(driver: str) -> Any:
    """Never freed: a buffer does not keep its device alive, and a forked process lacks the threads to end."""
    instance()
    # Under mpirun, IREE would start an MPI of its own, and fail where it finds no `libmpi.so`.
    hidden = {name: os.environ.pop(name) for name in _SIGNS_OF_MPI if name in os.environ}
    try:
        return retain(iree.get_device(f"cuda://{cuda.choose_gpu()}" if driver == "cuda" else driver))
    except (OSError, RuntimeError, ValueError) as error:
        raise ProgramError(
            f"there is no {driver} device: {str(error).split(';', 1)[-1].strip()}",
            help='install its driver, or use "cpu"; `compiled-grad devices` shows what this machine can run',
        ) from None
    finally:
        os.environ.update(hidden)


def device(driver: str) -> Any:
    require_stack(0 if driver == "local-sync" else _DRIVER_STACK)
    with _creating:
        found = _device(driver)
        _started_in.setdefault(driver, os.getpid())
        return found


@cache
def has_feature(driver: str, category: str, key: str) -> bool:
    """IREE's Python API cannot ask a device, but the functions that it gives to modules can."""
    hal = iree.create_hal_module(instance(), device(driver))
    context = iree.VmContext(instance(), [hal])
    first, question, answer = (iree.VmVariantList(3) for _ in range(3))
    first.push_int(0)
    context.invoke(hal.lookup_function("devices.get"), first, question)
    for text in (category, key):
        memoryview(buffer := iree.VmBuffer(len(text)))[:] = text.encode()
        question.push_ref(buffer)
    context.invoke(hal.lookup_function("device.query.i64"), question, answer)
    return bool(answer.get_variant(1))


def usable_driver(driver: str) -> str:
    """Call it before each use of a device.

    A forked process inherits a device without its threads, and would wait for them forever.
    """
    if driver == "local-sync" or _started_in.get(driver) in (None, os.getpid()):
        if driver == "cuda" and driver in _started_in:
            cuda.bind_thread()
        return driver
    if driver == "local-task":
        return "local-sync"
    raise ProgramError(
        f"the {driver} device cannot be used in a forked process", help='use the "spawn" start method'
    )


@lru_cache(maxsize=1 << 10)
def _padded_bytes(type: Type) -> int:
    return padded_size(int(type.nbytes))


def _uninitialized(count: int) -> Array:
    """IREE's allocator would fill it with zeros, on one core. NumPy's also asks for huge pages."""
    memory = np.empty(count + LINE_BYTES, _BYTES)
    start = -ctypes.addressof(ctypes.c_char.from_buffer(memory.data)) % LINE_BYTES
    return memory[start : start + count]


def _out_of_memory(count: int) -> ProgramError:
    return ProgramError(f"out of memory: could not allocate {count:,} bytes")


class Memory:
    """The buffers of the CPU."""

    queue: Queue | None = None

    def __init__(self, target: str) -> None:
        self.device = device("local-sync" if target == "cpu" else target)
        self._allocator = self.device.allocator
        self._scratch = threading.local()

    def allocate_bytes(self, count: int) -> Any:
        try:
            if count >= _LARGE_BYTES:
                return self.buffer_over(_uninitialized(count))
            return self._allocator.allocate_buffer(_MEMORY, _USAGE, count)
        except (RuntimeError, MemoryError):
            raise _out_of_memory(count) from None

    def buffer_over(self, memory: Array) -> Any:
        """A buffer that shares these bytes of the host, which must start a cache line."""
        # DLPack hands the array over. With `import_host_allocation`, only Python would keep it alive.
        return self.device.from_dlpack_capsule(memory.__dlpack__()).get_buffer()

    def allocate(self, type: Type) -> Storage:
        """A storage whose contents are undefined."""
        buffer = self.allocate_bytes(_padded_bytes(type))
        storage = Storage(np.ndarray(type.shape, type.dtype.numpy, buffer.map()), type)
        storage.buffer = self, buffer
        return storage

    def copy_of(self, array: Array, type: Type) -> Storage:
        storage = self.allocate(type)
        storage.data[...] = array
        return storage

    def can_hold(self, storage: Storage) -> bool:
        """Whether the storage may move here. If NumPy must go on seeing it, each call works on a copy."""
        return not storage.shared or (storage.buffer is not None and storage.buffer[0] is self)

    def copy_part(self, source: Storage, start: int, target: Storage) -> bool:
        """Fill `target` from an element of `source` on, if that spares a trip to the host."""
        return False

    def buffer_list(self, storages: Sequence[Storage]) -> Any:
        """Their buffers, as IREE takes them. On first use a storage's contents move into one, for good."""
        buffers = iree.VmVariantList(len(storages) + 1)  # with room for the scratch block
        for storage in storages:
            if storage.buffer is None or storage.buffer[0] is not self:
                self._move_in(storage)
            buffers.push_ref(storage.buffer[1])
        return buffers

    def _move_in(self, storage: Storage) -> None:
        with _creating:
            if storage.buffer is None or storage.buffer[0] is not self:
                if storage.buffer is not None:
                    stamps.structure.renew()  # it leaves the buffer that other bindings hold
                self._adopt(storage)

    def _adopt(self, storage: Storage) -> None:
        moved = self.copy_of(storage.data, storage.type)
        storage.data, storage.buffer = moved.data, moved.buffer

    def scratch(self, count: int) -> Any:
        """Memory for temporaries, which all of a thread's calls share. It is replaced when it must grow."""
        mine = self._scratch  # which a GPU's `empty_cache` replaces
        if getattr(mine, "count", -1) < count:
            mine.buffer, mine.count = None, -1
            mine.buffer, mine.count = self.allocate_bytes(padded_size(count)), count
        return mine.buffer


class GpuMemory(Memory):
    """The buffers of a GPU, which the host cannot map."""

    queue: Queue

    def __init__(self, target: str) -> None:
        super().__init__(target)
        self._enter = partial(usable_driver, target)
        self._pool = Pool(self.allocate_bytes)
        self.queue = Queue(self.device, self._allocate, self._enter)

    def _allocate(self, kind: int, usage: int, count: int) -> Any:
        self._enter()
        for _ in range(2):
            with contextlib.suppress(RuntimeError):
                return self._allocator.allocate_buffer(kind, usage, count)
            self.empty_cache()
        raise _out_of_memory(count)

    def empty_cache(self) -> None:
        """Hand the buffers that nothing holds back to the driver."""
        self.queue.synchronize()
        self.queue.drop_staging()
        self._pool.clear()
        self._scratch = threading.local()

    def allocate_bytes(self, count: int) -> Any:
        return self._allocate(*_ON_DEVICE, count)

    def _handle(self, type: Type) -> tuple[Memory, Any, object]:
        lease = self._pool.lend(int(type.nbytes))
        return self, lease.buffer, lease

    def allocate(self, type: Type) -> Storage:
        storage = Storage(None, type)
        storage.buffer = self._handle(type)
        drop_host_copy(storage)
        return storage

    def copy_of(self, array: Array, type: Type) -> Storage:
        storage = Storage(np.array(array, order="C"), type)
        self._adopt(storage)
        return storage

    def can_hold(self, storage: Storage) -> bool:
        return not storage.shared and type(storage) in (Storage, Resident)

    def copy_part(self, source: Storage, start: int, target: Storage) -> bool:
        is_here = isinstance(source, Resident) and source.buffer[0] is self
        if not is_here or not 0 <= start <= int(source.type.size - target.type.size):
            return False
        offset, nbytes = start * source.type.dtype.itemsize, int(target.type.nbytes)
        self.queue.copy(source.buffer[1], offset, target.buffer[1], nbytes)
        drop_host_copy(target)
        return True

    def _adopt(self, storage: Storage) -> None:
        """A small tensor stays on the host too, which may well set it before each call."""
        storage.data, storage.buffer = storage.data, self._handle(storage.type)
        self.queue.upload(storage)
        if int(storage.type.nbytes) >= _LARGE_BYTES:
            drop_host_copy(storage)


_memories: dict[str, Memory] = {}


def memory(target: str) -> Memory:
    kind = Memory if target == "cpu" else GpuMemory
    return _memories.get(target) or _memories.setdefault(target, kind(target))


def gpu_memories() -> list[GpuMemory]:
    """The memories of the GPUs that this process has used."""
    return [x for x in _memories.values() if isinstance(x, GpuMemory)]
