"""A GPU's buffers are kept for reuse: its driver is slow to allocate, and waits for all work before it frees.

IREE has a caching allocator, but on CUDA that frees some buffers twice.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from ..passes.emit.scratch import padded_size


def size_class(nbytes: int) -> int:
    """At most an eighth more, so that sizes that vary a little share their buffers."""
    size = padded_size(nbytes)
    step = 1 << size.bit_length() - 4
    return -(-size // step) * step


class Lease:
    """The use of a buffer, which goes back to its pool when this is freed."""

    __slots__ = ("_spares", "buffer")

    def __init__(self, buffer: Any, spares: list[Any]) -> None:
        self.buffer, self._spares = buffer, spares

    def __del__(self) -> None:
        self._spares.append(self.buffer)


class Pool:
    """A buffer may be lent again while queued work still uses it, since the new work comes after that."""

    def __init__(self, allocate: Callable[[int], Any]) -> None:
        self._allocate, self._spares = allocate, defaultdict[int, list[Any]](list)

    def lend(self, nbytes: int) -> Lease:
        spares = self._spares[size := size_class(nbytes)]
        try:
            buffer = spares.pop()
        except IndexError:
            buffer = self._allocate(size)
        return Lease(buffer, spares)

    def clear(self) -> None:
        for spares in list(self._spares.values()):
            spares.clear()
