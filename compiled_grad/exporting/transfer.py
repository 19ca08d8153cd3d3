"""Move arrays to a device as IREE's buffer views, and back."""

from functools import cache
from typing import Any

import iree.runtime as iree
import numpy as np

from ..ir.types import Array, DType, dtype_of

_HOST = (
    int(iree.MemoryType.HOST_LOCAL | iree.MemoryType.DEVICE_VISIBLE),
    int(iree.BufferUsage.DEFAULT | iree.BufferUsage.MAPPING),
)
_DEVICE = (int(iree.MemoryType.DEVICE_LOCAL), int(iree.BufferUsage.DEFAULT))


@cache
def _element_type(numpy: np.dtype[Any]) -> Any:
    dtype = dtype_of(numpy)
    kind = dtype.name.rstrip("0123456789").upper()
    return getattr(iree.HalElementType, f"{kind}_{8 * dtype.itemsize}")


class Transfer:
    """Copies arrays to and from one device."""

    def __init__(self, device: Any, is_host: bool) -> None:
        self._device, self._allocator, self._is_host = device, device.allocator, is_host

    def _allocate(self, kind: tuple[int, int], count: int) -> Any:
        return self._allocator.allocate_buffer(*kind, max(count, 1))

    def _copy(self, source: Any, target: Any) -> None:
        done = self._device.create_semaphore(0)
        self._device.queue_copy(source, target, [], [(done, 1)])
        iree.HalFence.create_at(done, 1).wait()

    def send(self, array: Array) -> Any:
        buffer = self._allocate(_HOST, array.nbytes)
        np.ndarray(array.shape, array.dtype, buffer.map())[...] = array
        if not self._is_host:
            staged, buffer = buffer, self._allocate(_DEVICE, array.nbytes)
            self._copy(staged, buffer)
        return iree.HalBufferView(buffer, array.shape, _element_type(array.dtype))

    def receive(self, view: Any, dtype: DType) -> Array:
        if not view.byte_length:
            return np.empty(view.shape, dtype.numpy)
        buffer = view.get_buffer()
        if not self._is_host:
            source, buffer = buffer, self._allocate(_HOST, buffer.byte_length())
            self._copy(source, buffer)
        return np.ndarray(view.shape, dtype.numpy, buffer.map()).copy()
