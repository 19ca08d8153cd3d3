"""Memory for the results of a repeated call, which is used again once nothing refers to it."""

import sys
from collections import deque
from typing import Any

from ..ir.eager.storage import Storage
from ..ir.types import Array, Type
from .device import Memory

_MOST_BYTES = 1 << 20  # in all: more would be too much to hold, and costs little beside computing it
_Spare = tuple[Array, Any]


def _references(spare: _Spare) -> int:
    """Whatever can reach the memory refers to the array: a storage, and each view of it."""
    return sys.getrefcount(spare[0])


_UNUSED = _references((object(), None))  # type: ignore[arg-type]


class Spares:
    """One thread's spare results: two of each, since `loss = step()` holds the last during a call."""

    def __init__(self, memory: Memory, types: dict[int, Type]) -> None:
        self._are_kept = not memory.queue  # a GPU has a pool
        count = 2 * (sum(int(type.nbytes) for type in types.values()) <= _MOST_BYTES)
        self._memory = memory
        self._results = [(number, type, deque[_Spare](maxlen=count)) for number, type in types.items()]

    def allocate(self) -> dict[int, Storage]:
        storages = {}
        for number, type, spares in self._results:
            for spare in spares:
                if _references(spare) == _UNUSED:
                    storages[number] = storage = Storage(spare[0], type)
                    storage.buffer = spare[1]
                    break
            else:
                storages[number] = storage = self._memory.allocate(type)
                if self._are_kept:
                    spares.append((storage.data, storage.buffer))
        return storages
