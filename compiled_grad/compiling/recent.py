"""What the latest calls of a compiled function found, so that a call like one of them need not look again."""

from __future__ import annotations

import gc
import threading
import weakref
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, ClassVar

from ..core.dimensions import Sizes
from ..guards.reach import Reach
from ..guards.watch import reference
from .binding import Binding
from .limited import LimitedDict
from .shortcut import Shortcut

_ENTRIES = 64


@dataclass(slots=True)
class Entry:
    """What was found for one kind of call."""

    reach: Reach
    owners: list[Any]  # references to the objects among the arguments, which end this when one dies
    binding: Binding | None = None
    sizes: Sizes | None = None  # those of the binding, if they are dynamic


class Recent:
    """One thread's latest calls. A binding has buffers that two calls must not share."""

    all: ClassVar[weakref.WeakSet[Recent]] = weakref.WeakSet()

    def __init__(self) -> None:
        self.entries = LimitedDict[Hashable, Entry](_ENTRIES)
        self.shortcut: Shortcut | None = None
        self.all.add(self)

    def add(self, key: Hashable, reach: Reach, objects: list[Any]) -> Entry:
        recent = weakref.ref(self)

        def drop(_: object) -> None:
            if owner := recent():
                owner.entries.pop(key, None)

        entry = self.entries[key] = Entry(reach, [reference(item, drop) for item in objects])
        return entry

    def let_go(self) -> None:
        """Of objects that perhaps nobody else holds."""
        for key, entry in list(self.entries.items()):
            if entry.reach.prolongs_lives or not entry.reach.has_same_objects():
                self.entries.pop(key, None)
                self.shortcut = None


def _before_collection(phase: str, info: dict[str, int]) -> None:
    for recent in list(Recent.all) if phase == "start" and info["generation"] == 2 else ():
        recent.let_go()


gc.callbacks.append(_before_collection)


class PerThread(threading.local):
    """Each thread's own recent calls."""

    def __init__(self) -> None:
        self.recent = Recent()
