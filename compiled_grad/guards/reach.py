"""The guard on what a function can read.

Its key is equal for two walks just if they found the same values and the same kinds of objects and tensors,
in the same places. Its watch tells quickly that a new walk would find the very same objects.
"""

from __future__ import annotations

import functools
import hashlib
import sys
import weakref
from collections import defaultdict, deque
from collections.abc import Collection, Hashable, Iterable, Sequence
from types import FunctionType
from typing import Any

from ..core.state import State
from ..core.tensor import Tensor
from ..ir.eager import stamps
from . import holders, native
from .found import Found
from .holders import is_atom
from .live import Carried, IsLive, Live, live_entries
from .signature import signature
from .walk import RUNS_IN_PYTHON, Names, Walk
from .watch import Watch, reference

Argument = tuple[int | str | None, Any]  # an object, after its position or keyword if it is a whole argument
_WEAK: Any = (weakref.ref, *weakref.ProxyTypes)
_FEW = 16  # more numbers than this are one part of a key
ORIGINAL = "__original__"  # on a class that a blueprint made: what its copies have in common


class Identity:
    """Stands in a key for one object, and does not keep it alive."""

    def __init__(self, item: Any) -> None:
        self.item, self._id = reference(item), id(item)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and other._id == self._id and other.item() is self.item()

    def __hash__(self) -> int:
        return self._id

    def __repr__(self) -> str:
        return f"{getattr(self.item(), '__name__', type(self.item()).__name__)} at {self._id:#x}"


def walk(
    function: Any,
    name: str = "",
    arguments: Sequence[Argument] = (),
    names: Names | None = None,
    skips: Collection[FunctionType] = RUNS_IN_PYTHON,
) -> Walk:
    """The arguments, which must be distinct, are the first objects that it finds."""
    result = Walk(names, skips)
    given = [(key, result.find(item, "an argument")) for key, item in arguments]
    result.call(result.find(function, name), given)
    result.open_tensors()
    result.run()
    return walk(function, name, arguments, names, skips) if result.is_stale else result


def tensors_of(walk: Walk) -> list[Found]:
    return [found for found in walk.found if found.kind.is_tensor]


class Key(tuple[tuple[str, Hashable], ...]):
    """Each part has a name. It is long, so it is hashed once."""

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        return hash(tuple(self))


class Reach:
    """The first of the walk's objects are arguments, and this does not keep them alive."""

    def __init__(self, walk: Walk, arguments: int = 0, is_live: IsLive | None = None) -> None:
        self._stamp, self._watch, self._arguments = stamps.structure.now, Watch(), arguments
        self.index, self._objects = dict(walk.index), [found.item for found in walk.found[arguments:]]
        self.live, self._carried = live_entries(walk, is_live)
        self._tensors = [x.item for x in tensors_of(walk) if walk.index[id(x.item)] >= arguments]
        self.states = [
            *map(_watched, self._tensors),
            *(x for live in self.live.values() for x in live.states),
        ]
        self.identities: dict[int, Identity] = {}  # those in the key
        self.prolongs_lives = bool(arguments) or any(issubclass(type(x), _WEAK) for x in self._objects)
        parts: list[tuple[str, Hashable]] = []
        forms: dict[int, dict[Any, Hashable]] = defaultdict(dict)
        for (number, key), live in self.live.items():
            forms[number][key] = live.form
        for number, key in self._carried:
            forms[number][key] = None
        unwatched = {id(part) for carried in self._carried.values() for part in carried.parts}
        for number, found in enumerate(walk.found):
            parts.append((found.name, (self._kind(found), *map(self._token, found.links))))
            parts += self._entries(found, forms.get(number, {}))
            if id(found.item) not in unwatched:
                self._watch.add(found, forms.get(number, ()), number < arguments)
        for name in walk.awaited:
            self._watch.add_absent(sys.modules, name)
        self.key = Key([*parts, ("the list of names that it computes", tuple(walk.names))])
        self._watch.start()

    def objects(self, arguments: Sequence[Any]) -> list[Any]:
        """All that were found, given the call's arguments."""
        return [*arguments, *self._objects] if arguments else self._objects

    def has_same_objects(self) -> bool:
        return self._stamp is stamps.structure.now and self._watch.has_same_objects()

    def is_current(self) -> bool:
        """It also brings the live numbers up to date."""
        return (not self._carried or all(map(Carried.is_current, self._carried.values()))) and self._holds()

    def _holds(self) -> bool:
        watch = self._watch
        if self._stamp is not stamps.structure.now or not watch.has_same_objects():
            return False
        if watch.states and not watch.has_same_states():
            return False
        return not self.live or all(map(Live.refresh, self.live.values()))

    def catch_up(self) -> bool:
        """If only the carried tensors have been replaced, and by their like, take the new ones."""
        if not (self._carried and self._holds()):
            return False
        old = [part for carried in self._carried.values() for part in carried.parts]
        if not all(map(Carried.advance, self._carried.values())):
            return False
        numbers = [self.index.pop(id(part)) for part in old]
        new = [part for carried in self._carried.values() for part in carried.parts]
        for number, part in zip(numbers, new):
            if self.index.setdefault(id(part), number) != number:
                return False
            self._objects[number - self._arguments] = part
        replacements = dict(zip(map(id, old), new))
        for position, tensor in enumerate(self._tensors):
            if id(tensor) in replacements:
                self._tensors[position] = replacements[id(tensor)]
                self.states[position] = _watched(self._tensors[position])
        return True

    def _entries(self, found: Found, live: dict[Any, Hashable]) -> Iterable[tuple[str, Hashable]]:
        read = {key: value for key, value in found.contents.items() if key in found.read}
        if len(read) > _FEW and not live and holders.PLAIN.issuperset(map(type, (*read, *read.values()))):
            yield found.name, _digest(repr(read).encode())
            return
        for key, value in read.items():
            if type(key) not in holders.PLAIN and not holders.is_field(key):
                yield f"a key of {found.name}", self._token(key)
            yield found.name_of(key), live.get(key) or self._token(value)

    def _token(self, item: Any) -> Hashable:
        if is_atom(item):
            return repr(item)
        return self.index[id(item)] if id(item) in self.index else self._identity(item)

    def _identity(self, item: Any) -> Identity:
        if id(item) not in self.identities:
            self.identities[id(item)] = Identity(item)
        return self.identities[id(item)]

    def _kind(self, found: Found) -> Hashable:
        """All that counts of it besides its entries."""
        item, kind = found.item, type(found.item)
        if found.kind.is_class:
            return self._identity(vars(item).get(ORIGINAL, item))
        if kind is FunctionType:
            return self._identity(item.__code__)
        parts: list[Hashable] = [self._token(kind)]
        is_unique = found.kind.is_native and not issubclass(kind, native.TRANSPARENT)
        is_asked = found.has_escaped and id(id) in self.index  # the function calls `id`
        if is_unique or is_asked or found.is_opaque or found.kind.is_module:
            parts.append(self._identity(item))
        if found.kind.is_tensor:
            parts.append(signature(item._state))
        elif issubclass(kind, deque):
            parts.append(item.maxlen)
        elif (state := found.hidden_state()) and not native.is_generator(item):  # a draw is refused
            self._watch.add_state(item, state)
            parts += state.form, _digest(state.data)
        return tuple(parts)


def _watched(tensor: Tensor) -> State:
    state = tensor._state
    state.tensor = weakref.ref(tensor)
    state.watch()
    return state


def _digest(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=16).hexdigest()
