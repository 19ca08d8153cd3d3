"""A conjugate is a copy here, and a view in PyTorch. A program that could tell the two apart is refused."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from ..ir.context import Location
from ..ir.eager import stamps
from ..ir.eager.storage import Borrow, Storage
from ..ir.errors import UnsupportedError
from ..ir.layout import Layout
from .state import State

_FIX = "conj_physical() or clone() gives a tensor of its own"


class _Watch(Borrow):
    """Hears of the user's writes to a region, and does not keep its memory alive."""

    __slots__ = ("_storage", "react")

    def __init__(self, storage: Storage, layout: Layout, react: Callable[[Location], None]) -> None:
        self.react = react
        super().__init__(storage, layout)

    @property
    def storage(self) -> Any:
        return self._storage()

    @storage.setter
    def storage(self, storage: Storage) -> None:
        self._storage = weakref.ref(storage)

    def move(self, storage: Storage, layout: Layout) -> None:
        """It is about this memory, wherever the elements are copied to."""

    def leave(self, copies: dict[Layout, Storage], writer: Location | None, touched: Any) -> None:
        if writer:
            self.react(writer)


class _Conjugate(NamedTuple):
    """The watches last as long as the copy does."""

    own: _Watch
    bases: list[_Watch]  # several, for the conjugate of a conjugate
    is_flipped: bool


_CONJUGATES: weakref.WeakKeyDictionary[Storage, _Conjugate] = weakref.WeakKeyDictionary()


def stand_in_for_view(copy: State, base: State) -> None:
    """A write to the base will spoil the copy, and one to the copy is refused while the base lives."""
    storage, parent = copy.variable.storage, _CONJUGATES.get(base.variable.storage)
    regions = [(x.storage, x.layout) for x in (parent.bases if parent else ()) if x.storage]
    spoil = partial(_spoil, weakref.ref(storage))
    bases = [_Watch(*region, spoil) for region in [*regions, (base.variable.storage, base.layout)]]
    own = _Watch(storage, storage.whole, partial(_refuse, bases))
    _CONJUGATES[storage] = _Conjugate(own, bases, not (parent and parent.is_flipped))


def is_unresolved(state: State) -> bool:
    """Whether PyTorch would not yet have conjugated its elements."""
    found = _CONJUGATES.get(state.variable.storage)
    return bool(state.is_complex and found and found.is_flipped)


def _spoil(copy: weakref.ref[Storage], writer: Location) -> None:
    if (storage := copy()) and not storage.damage:
        storage.evict(storage.whole, None)  # what was read of it before stays right
        storage.damage = (
            f"this conjugate is out of date: the tensor that it was taken of was written at {writer}. "
            f"Take it again after the write. To keep the old values, {_FIX}"
        )
        if storage.watched:
            stamps.structure.renew()


def _refuse(bases: list[_Watch], writer: Location) -> None:
    if any(base.storage for base in bases):
        raise UnsupportedError(
            "a write through conj(), .H or .mH would not reach the tensor that it was taken of",
            (writer, "written here"),
            help=f"write to that tensor itself. Or, if it is to stay as it is, {_FIX}",
        )
