"""The check on each call that what a walk found is still there: a few loops of C."""

import functools
import gc
import operator
import weakref
from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable
from itertools import chain, repeat
from types import CellType, FunctionType
from typing import Any

from . import holders, native
from .found import Found
from .holders import MISSING
from .origins import Origin, origin_of


def reference(item: Any, on_death: Callable[[Any], Any] | None = None) -> Callable[[], Any]:
    """A weak one, if that is possible."""
    try:
        return weakref.ref(item, on_death)
    except TypeError:
        return lambda: item


class Watch:
    """Entries of Python objects, each with the value that it must still have."""

    def __init__(self) -> None:
        self._wholes: list[Any] = []  # each must refer to the same objects
        self._sized: list[Any] = []
        self._listed: list[Any] = []  # each must yield the same objects
        self._dicts: list[dict[Any, Any]] = []  # each must keep its value for its element of `_keys`
        self._keys: list[Any] = []
        self._readers: list[Callable[[], Any]] = []  # each must return the same object
        self._tensors: list[Any] = []  # each must keep its class
        self._empty: list[dict[Any, Any]] = []  # the attributes of those
        self.states: list[tuple[Any, Hashable]] = []

    def add(self, found: Found, live: Collection[Any], is_argument: bool) -> None:
        """The `live` entries are left out. An argument is not kept alive."""
        item, kind, owner = found.item, found.kind, found.owner or found
        if not (found.read or found.is_open or found.is_whole) or found.is_opaque:
            return
        if kind.is_native and (show := native.window(item)):
            self._readers.append(show)
        if kind.is_class:
            (variables,) = gc.get_referents(vars(item))
            is_users = origin_of(item) is Origin.USER
            self._entries(found, variables, [key for key in found.read if is_users or _is_public(key)])
        elif owner.kind.is_tensor and not (
            is_argument or vars(owner.item) or owner.kind.origin is Origin.USER
        ):
            (self._empty if found.owner else self._tensors).append(item)
        elif not (live or is_argument) and _seldom_changes(found):
            self._wholes.append(item)
            if not (found.owner and _is_layer(owner)):
                self._shape(found, item)
        else:
            keys, get = [key for key in found.read if key not in live], reference(item)
            for field in filter(keys.__contains__, kind.fields.values()):
                if is_argument or holders.read_field(field, item) is MISSING:
                    self._readers.append(lambda field=field: holders.read_field(field, get()))  # type: ignore[misc]
                else:
                    self._readers.append(functools.partial(field.__get__, item))
            if kind.container:
                self._entries(found, item, [key for key in keys if not holders.is_field(key)])
            elif kind.is_native and not issubclass(kind.type, native.TRANSPARENT):
                self._wholes.append(item)

    def _entries(self, found: Found, holder: Any, keys: list[Any]) -> None:
        if isinstance(holder, dict):
            self._dicts += [holder] * len(keys)
            self._keys += keys
            self._listed += [OrderedDict.keys(holder)] if isinstance(holder, OrderedDict) else []
        elif found.kind.is_assignable:
            self._readers += (functools.partial(found.kind.container.__getitem__, holder, x) for x in keys)
        else:
            self._wholes.append(holder)
        if found.is_open or found.is_whole:
            self._shape(found, holder)

    def _shape(self, found: Found, holder: Any) -> None:
        """No key may come or go. For the large classes and modules of a package, their number must do."""
        if isinstance(holder, dict):
            self._sized.append(dict.keys(holder))
            if holder and (not found.is_namespace or origin_of((found.owner or found).item) is Origin.USER):
                self._listed.append(dict.keys(holder))
        elif found.kind.container not in (None, tuple, frozenset):
            self._sized.append(holder)

    def add_absent(self, holder: dict[Any, Any], key: Any) -> None:
        self._dicts.append(holder)
        self._keys.append(key)

    def add_state(self, item: Any, state: Hashable) -> None:
        self.states.append((item, state))

    def start(self) -> None:
        self._objects = self._look()  # kept, so that no other object gets the address of one
        self._addresses, self._sizes = native.addresses(self._objects), list(map(len, self._sized))

    def _look(self) -> tuple[Any, ...]:
        return (
            *gc.get_referents(*self._wholes),
            *chain.from_iterable(self._listed),
            *map(dict.get, self._dicts, self._keys, repeat(MISSING)),
            *map(operator.call, self._readers),
            *map(type, self._tensors),
        )

    def has_same_objects(self) -> bool:
        if any(self._empty) or list(map(len, self._sized)) != self._sizes:
            return False
        try:
            return native.addresses(self._look()) == self._addresses
        except (AttributeError, ValueError):  # a field has been deleted
            return False

    def has_same_states(self) -> bool:
        return all(native.hidden_state(x) == old for x, old in self.states)


def _is_public(name: str) -> bool:
    return name == "__call__" or not name.startswith("_")


def _is_layer(found: Found) -> bool:
    """One of ours has the same attributes for life, so it is enough to watch their values."""
    return found.kind.has_parts and found.kind.origin is Origin.LIBRARY and "forward" in vars(found.kind.type)


def _seldom_changes(found: Found) -> bool:
    """Then it is quicker to watch all of it than just the entries that are read."""
    kind = (found.owner or found).kind
    is_settled = kind.is_tensor or kind.has_parts or kind.type in (FunctionType, CellType)
    return found.is_whole or (is_settled and not found.assigned)
