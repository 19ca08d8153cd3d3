"""Move arrays to a device as IREE's buffer views, and back."""

from typing import Any

import iree.runtime as iree
import numpy as np

from ..ir.types import Array, DType, dtype_of

_HOST = (
    iree.MemoryType.HOST_LOCAL | iree.MemoryType.DEVICE_VISIBLE,
    iree.BufferUsage.DEFAULT | iree.BufferUsage.MAPPING,
)
_DEVICE = (iree.MemoryType.DEVICE_LOCAL, iree.BufferUsage.DEFAULT)
_BYTES = np.dtype(np.uint8)


def _element_type(dtype: DType) -> Any:
    kind = dtype.name.rstrip("0123456789").upper()
    return getattr(iree.HalElementType, f"{kind}_{8 * dtype.itemsize}")


class Transfer:
    """Copies arrays to and from one device."""

    def __init__(self, device: Any, is_host: bool) -> None:
        self._device, self._is_host = device, is_host

    def _allocate(self, kind: tuple[Any, Any], count: int) -> Any:
        return self._device.allocator.allocate_buffer(*kind, max(count, 1))

    def _copy(self, source: Any, target: Any) -> None:
        done = self._device.create_semaphore(0)
        self._device.queue_copy(source, target, [], [(done, 1)])
        iree.HalFence.create_at(done, 1).wait()

    def send(self, array: Array) -> Any:
        buffer = self._allocate(_HOST, array.nbytes)
        _elements(buffer, array.nbytes).view(array.dtype).reshape(array.shape)[...] = array
        if not self._is_host:
            staged, buffer = buffer, self._allocate(_DEVICE, array.nbytes)
            self._copy(staged, buffer)
        return iree.HalBufferView(buffer, array.shape, _element_type(dtype_of(array.dtype)))

    def receive(self, view: Any, dtype: DType) -> Array:
        if not view.byte_length:
            return np.empty(view.shape, dtype.numpy)
        buffer = view.get_buffer()
        if not self._is_host:
            source, buffer = buffer, self._allocate(_HOST, buffer.byte_length())
            self._copy(source, buffer)
        return _elements(buffer, view.byte_length).view(dtype.numpy).reshape(view.shape).copy()


def _elements(buffer: Any, count: int) -> Array:
    return buffer.map().asarray((count,), _BYTES)  # type: ignore[no-any-return]
