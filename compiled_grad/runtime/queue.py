"""A GPU's work, which runs in order while the host goes on, and the tensors that lie in its memory."""

import atexit
import contextlib
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from typing import Any

import iree.runtime as iree
import numpy as np

from ..ir.eager.storage import Storage
from ..ir.errors import ProgramError
from ..ir.types import Array, Type
from ..passes.emit.commands import MAILBOX_BYTES
from .call_lock import CallLock
from .pool import size_class

_STAGING = int(iree.MemoryType.HOST_LOCAL | iree.MemoryType.DEVICE_VISIBLE)
_MAPPED = int(iree.BufferUsage.TRANSFER | iree.BufferUsage.MAPPING)
_MOST_CALLS = 8  # that the host may be ahead by: each holds its buffers until it has run
_POLL = 1e-4  # seconds
_LARGEST_KEPT = 32 << 20  # bytes of a staging buffer: the system cannot page those out
_HOST_COPY: Any = vars(Storage)["data"]


class Resident(Storage):
    """What a storage is while its buffer on a GPU is up to date.

    Whoever takes `data` may write to it. So that makes this a plain storage again, which the next call that
    uses it uploads. Changing the class keeps `data` a plain slot for all other tensors.
    """

    __slots__ = ()

    @property
    def data(self) -> Array:
        memory, buffer, _ = self.buffer
        with memory.queue.calls.lock:
            if _HOST_COPY.__get__(self) is None:
                _HOST_COPY.__set__(self, memory.queue.download(buffer, self.type))
            self.__class__ = Storage  # type: ignore[assignment]
            return self.data

    @data.setter
    def data(self, array: Array) -> None:
        _HOST_COPY.__set__(self, array)
        self.__class__ = Storage  # type: ignore[assignment]


def drop_host_copy(storage: Storage) -> None:
    """From now on only its buffer has the contents."""
    storage.__class__ = Resident
    _HOST_COPY.__set__(storage, None)


class Queue:
    """Each piece of work waits for the one before. `last` holds the newest one's fence, and a mailbox.

    A module replaces that fence itself, so no Ctrl-C can come between its work and the record of it.
    The host may wait only for that one. IREE's CUDA driver corrupts memory if the host and queued work wait
    for the same fence, so the others are polled.
    """

    def __init__(self, device: Any, allocate: Callable[[int, int, int], Any], enter: Callable[[], object]):
        self._device, self._allocate, self._enter = device, allocate, enter
        self.calls = CallLock()  # one for all of the device's contexts
        self._mailbox = allocate(_STAGING, _MAPPED, MAILBOX_BYTES)
        self._staging = defaultdict[int, deque[tuple[Any, Any]]](deque)  # each with the fence of its last use
        self._follow(iree.HalFence(0))
        self._running = deque[Any](maxlen=_MOST_CALLS)
        atexit.register(self._finish)

    def upload(self, storage: Storage) -> None:
        """Copy the storage's array into its buffer. The array may change as soon as this returns."""
        with self._entered(), self._staged(nbytes := int(storage.type.nbytes)) as staging:
            array = storage.data
            np.ndarray(array.shape, array.dtype, staging.map())[...] = array
            self.copy(staging, 0, storage.buffer[1], nbytes)
            storage.__class__ = Resident

    def download(self, buffer: Any, type: Type) -> Array:
        with self._entered(), self._staged(int(type.nbytes)) as staging:
            self.copy(buffer, 0, staging, int(type.nbytes))
            self.synchronize()
            return np.ndarray(type.shape, type.dtype.numpy, staging.map()).copy()

    def copy(self, source: Any, start: int, target: Any, nbytes: int) -> None:
        if not nbytes:
            return
        with self._entered():
            commands = iree.HalCommandBuffer(self._device)
            commands.copy(source, target, start, 0, nbytes, end=True)
            done = iree.HalFence.create_at(self._device.create_semaphore(0), 1)
            self._device.queue_execute(commands, self._fence(), done)
            self._follow(done)

    def note_call(self) -> None:
        """Record that a module was called. This waits only if the host is too far ahead."""
        with self._entered():
            while len(self._running) == _MOST_CALLS and not self._running[0].wait(timeout=0):
                time.sleep(_POLL)
            self._running.append(self._fence())

    def synchronize(self) -> None:
        with self._entered():
            self._fence().wait()
            self._running.clear()

    def drop_staging(self) -> None:
        with self.calls.lock:
            self._staging.clear()

    @contextlib.contextmanager
    def _staged(self, nbytes: int) -> Iterator[Any]:
        """Memory that both the host and the device can reach, and that no queued work uses."""
        kept = self._staging[size := size_class(nbytes)]
        is_free = kept and kept[0][1].wait(timeout=0)
        buffer = kept.popleft()[0] if is_free else self._allocate(_STAGING, _MAPPED, size)
        yield buffer
        if size <= _LARGEST_KEPT:
            kept.append((buffer, self._fence()))

    def _follow(self, fence: Any) -> None:
        last = iree.VmVariantList(2)
        last.push_ref(fence)
        last.push_ref(self._mailbox)
        self.last = last

    def _fence(self) -> Any:
        return self.last.get_as_object(0, iree.HalFence)

    @contextlib.contextmanager
    def _entered(self) -> Iterator[None]:
        self._enter()
        with self.calls.lock:
            self.calls.stall_at_exit()
            try:
                yield
            except ProgramError:
                raise
            except (RuntimeError, ValueError) as error:
                raise ProgramError(f"the device has failed, and its tensors are lost: {error}") from None

    def _finish(self) -> None:
        with contextlib.suppress(ProgramError):
            self.synchronize()
