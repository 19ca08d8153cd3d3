"""A dict for what can be made again."""

from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


class LimitedDict(dict[K, V]):
    """A dict in which, once it is full, a new key drives out the oldest."""

    def __init__(self, limit: int) -> None:
        self._limit = limit

    def __setitem__(self, key: K, value: V) -> None:
        super().__setitem__(key, value)
        if len(self) > self._limit:
            del self[next(iter(self))]
