"""Everything that a function can read: through closures, globals, containers and attributes.

An attribute counts if its name occurs in code that can be reached, so a counter that the function never
mentions causes no new trace. The result is a key, equal for two walks exactly if they found the same
numbers and the same kinds of tensors in the same places, and quick checks that nothing has been replaced.
"""

from __future__ import annotations

import array
import enum
import functools
import hashlib
import sys
import sysconfig
import types
import weakref
from collections import defaultdict, deque
from collections.abc import Container, Hashable, Iterable
from typing import Any

import numpy as np

from .. import changes
from ..ir.context import Location, is_library_file
from ..ir.sizes import Symbolic
from ..number import Number
from ..ops.masked import Masked
from ..state import State
from ..tensors import Tensor
from . import holders
from .bytecode import uses
from .signature import signature

PLAIN = frozenset({type(None), bool, int, float, complex, str, bytes, range, type(...)})
_WRAPPERS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    types.BuiltinMethodType: ("__self__", "__name__"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset"),
    functools.partial: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    slice: ("start", "stop", "step"),
}
_ANY_ATTRIBUTE = ("getattr", "vars", "__dict__", "asdict")
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


class Identity:
    """Stands in a key for an object that we cannot look into."""

    def __init__(self, item: Any) -> None:
        self.item = item

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and other.item is self.item

    def __hash__(self) -> int:
        return id(self.item)

    def __repr__(self) -> str:
        return f"{getattr(self.item, '__name__', type(self.item).__name__)} at {id(self.item):#x}"


@functools.cache
def _origin(module_name: str | None) -> str:
    """Whose code this is: "ours", "foreign" if it is installed and does not use ours, or else "user"."""
    package = (module_name or "").partition(".")[0]
    if package == __name__.partition(".")[0]:
        return "ours"
    module = sys.modules.get(module_name or "")
    installed = (getattr(module, "__file__", None) or "").startswith(_INSTALLED) and package != "__main__"
    if module is None or not (installed or package in sys.stdlib_module_names):
        return "user"
    names = (
        x.__name__ if isinstance(x, types.ModuleType) else type(x).__module__ for x in vars(module).values()
    )
    classes = (x.__module__ for x in vars(module).values() if isinstance(x, type | types.FunctionType))
    return "user" if any(str(name).startswith("compiled_grad") for name in (*names, *classes)) else "foreign"


@functools.lru_cache(maxsize=1 << 10)
def _library_names(kind: type) -> set[str]:
    """The attributes that this library gives a module or an optimizer, and may read anywhere."""
    ours = (item for base in kind.__mro__ if _is_ours(base) for item in vars(base).values())
    codes = [item.__code__ for item in ours if isinstance(item, types.FunctionType)]
    options = (name for code in codes if code.co_name == "__init__" for name in code.co_varnames)
    mentioned = ((name, uses(code, code.co_filename)) for code in codes for name in code.co_names)
    return {*options, *(name for name, used in mentioned if not used.attributes.get(name))}


class Reach:
    def __init__(self, roots: Iterable[tuple[str, Any]], assigned: bool = False) -> None:
        self._assigned = assigned  # whether a variable counts even if it is only assigned to
        self.stamp = changes.structure.now
        self.found: list[tuple[str, Hashable]] = []  # the key, each part with its name
        self.states: list[State] = []
        self.objects: list[Any] = []
        self.index: dict[int, int] = {}  # of each object, by its id
        self.holders: dict[int, bool] = {}  # the objects that can change; True if part of a module
        self.read: dict[tuple[int, Any], str] = {}  # the entries of holders that may be read, by name
        self.lines: dict[str, Location] = {}
        self.attributes: set[str] = set()  # those that the user's code reads
        self._watch = holders.Watch()
        self._names: dict[str, bool] = {}  # True if it is only ever called
        self._waiting: dict[str, list[tuple[Any, Any, bool]]] = defaultdict(list)
        self._queue = deque((name, root, False) for name, root in roots)
        self._mention(dict.fromkeys(("forward", "backward", "setup_context", "__wrapped__"), False))
        while self._queue:
            name, item, owned = self._queue.popleft()
            self.found.append((name, self._visit(name, item, owned)))
        for name, waiting in self._waiting.items():  # a module's containers that are only filled
            for _, value, owned in waiting:
                if owned and isinstance(value, list | dict):
                    self.holders[self._register(value)] = True
                    self.found.append((name, self.index[id(value)]))
        self.key = tuple(self.found)

    def is_current(self) -> bool:
        return self.stamp is changes.structure.now and self._watch.is_current()

    def _visit(self, name: str, item: Any, owned: bool) -> Hashable:
        kind = type(item)
        if kind in PLAIN or issubclass(kind, np.generic | Symbolic):
            if kind is str:
                self._mention({item: False})
            return repr(item)
        if kind in holders.WINDOWS:
            self._watch.result(show := functools.partial(holders.WINDOWS[kind], item), shown := show())
            return Identity(item), self._include(name, [shown], owned)
        if id(item) in self.index:
            return "the same as", self.index[id(item)]
        self._register(item)
        if kind is Number or kind is Masked:
            return self._include(name, [item.tensor] if kind is Number else [item.whole, item.mask], owned)
        if isinstance(item, Tensor):
            item._state.tensor = weakref.ref(item)
            self._attributes(item, dict(vars(item)), False)
            return self._tensor(name, item._state)
        if isinstance(item, np.ndarray):
            return self._array(item)
        if isinstance(item, bytearray | memoryview | array.array):
            return self._bytes(item)
        if kind in _WRAPPERS:
            return self._include(name, [getattr(item, part) for part in _WRAPPERS[kind]], owned)
        if kind is types.FunctionType:
            return self._function(item)
        if hasattr(kind, "__traced__"):
            return self._include(name, [item.__traced__()], owned)
        if isinstance(item, (tuple, frozenset, dict, *holders.SEQUENCES)):
            return self._container(name, item, owned)
        if isinstance(item, type | types.ModuleType):
            origin = _origin(item.__module__ if isinstance(item, type) else item.__name__)
            if origin == "user":
                self._watch.attribute_count(item)
            if origin == "user" or (origin == "ours" and isinstance(item, type)):
                self._attributes(item, dict(vars(item)), False)
                self._include(name, getattr(item, "__bases__", ()), False)
            return Identity(item)
        return self._instance(name, item, owned)

    def _register(self, item: Any) -> int:
        if id(item) not in self.index:
            self.index[id(item)] = len(self.objects)
            self.objects.append(item)
        return self.index[id(item)]

    def _include(self, name: str, items: Iterable[Any], owned: bool) -> Hashable:
        before = len(self._queue)
        self._queue += ((name, item, owned) for item in items)
        return len(self._queue) - before

    def _tensor(self, name: str, state: State) -> Hashable:
        self.states.append(state)
        state.watched = state.variable.watched = True
        hooks = state.leaf.hooks if state.leaf else None
        return signature(state), self._include(f"a hook on {name}", hooks or (), False)

    def _array(self, item: np.ndarray[Any, Any]) -> Hashable:
        shape, data = item.shape, item.tobytes()
        self._watch.result(lambda: item.shape == shape and item.tobytes() == data, True)
        return Identity(item), shape, item.dtype, _digest(data)

    def _bytes(self, buffer: Any) -> Hashable:
        data = bytes(buffer)
        self._watch.result(lambda: bytes(buffer) == data, True)
        return Identity(buffer), _digest(data)

    def _function(self, function: types.FunctionType) -> Hashable:
        code = function.__code__
        origin = (
            "ours" if is_library_file(code.co_filename) else _origin(function.__globals__.get("__name__"))
        )
        used = uses(code, code.co_filename)
        for name, cell in zip(code.co_freevars, function.__closure__ or ()):
            value = holders.contents(cell)["cell_contents"]
            counts = name in used.cells or (self._assigned and not isinstance(value, holders.SEQUENCES))
            if counts and name != "__class__":
                self._follow(cell, "cell_contents", value, False, name)
        if origin != "foreign":
            ignored = _ANY_ATTRIBUTE if origin == "ours" else ()
            self._mention({name: called for name, called in used.attributes.items() if name not in ignored})
        if origin == "user":
            self.lines |= used.lines
            self.attributes.update(used.attributes)
            self._mention(dict.fromkeys(set(_ANY_ATTRIBUTE).intersection(used.globals), False))
            self._include(function.__name__, (function.__defaults__, function.__kwdefaults__), False)
            self._attributes(function, dict(vars(function)), False)
            self._include("an import", filter(None, map(sys.modules.get, used.imports)), False)
            for name in filter(function.__globals__.__contains__, used.globals):
                self._follow(function.__globals__, name, function.__globals__[name], False, name)
        return Identity(code)

    def _container(self, name: str, container: Any, owned: bool) -> Hashable:
        entries = holders.contents(
            container if isinstance(container, (dict, *holders.SEQUENCES)) else list(container)
        )
        if not isinstance(container, tuple | frozenset):
            index = self.index[id(container)]
            self.holders[index], self.read[index, ...] = owned, name
            self._watch.items(container)
        if _origin(type(container).__module__) == "user":
            self._include(name, [type(container)], False)
            if holders.has_dict(container):
                self._include(name, [vars(container)], False)
        keys = list(entries) if isinstance(container, dict) else []
        if PLAIN.issuperset(map(type, (*keys, *entries.values()))):
            self._mention({text: False for text in (*keys, *entries.values()) if type(text) is str})
            return Identity(type(container)), repr(entries if keys else list(entries.values()))
        self._include(name, keys, owned)
        self._queue += (
            (f"{name}[{key!r}]" if type(key) in PLAIN else name, x, owned) for key, x in entries.items()
        )
        return Identity(type(container)), len(entries)

    def _instance(self, name: str, item: Any, owned: bool) -> Hashable:
        kind: Any = type(item)
        origin = _origin(kind.__module__)
        if hasattr(kind, "__before_trace__"):
            item.__before_trace__()
        entries = holders.contents(item)
        if isinstance(item, enum.Enum) or (origin == "foreign" and not (entries or holders.has_dict(item))):
            return Identity(item)
        watched = isinstance(item, changes.Watched)
        if not watched:
            self._watch.attribute_count(item)
        self.holders[self.index[id(item)]] = owned or watched
        opaque = origin == "foreign" and (hasattr(kind, "__getattr__") or hasattr(kind, "__getitem__"))
        known = _library_names(kind) if watched else entries if origin == "ours" or opaque else ()
        self._attributes(item, entries, owned or watched, known)
        self._include(name, [kind], False)
        return Identity(item) if origin == "foreign" else "an object"

    def _attributes(
        self, holder: Any, entries: dict[str, Any], owned: bool, known: Container[str] = ()
    ) -> None:
        for name, value in entries.items():
            special = name.startswith("__") and name != "__init__" and isinstance(value, types.FunctionType)
            part = isinstance(value, changes.Watched) or (
                isinstance(value, Tensor) and type(value) is not Tensor
            )
            if (
                name in known
                or special
                or (part and isinstance(holder, changes.Watched))
                or self._is_read(name, value)
            ):
                self._follow(holder, name, value, owned, name)
            else:
                self._waiting[name].append((holder, value, owned))

    def _is_read(self, name: str, value: Any) -> bool:
        if name in self._names:
            return not self._names[name] or callable(value) or hasattr(type(value), "__get__")
        return not name.startswith("__") and any(other in self._names for other in _ANY_ATTRIBUTE)

    def _mention(self, names: dict[str, bool]) -> None:
        for name, called in names.items():
            if name not in self._names or (self._names[name] and not called):
                self._names[name] = called
                for woken in list(self._waiting) if name in _ANY_ATTRIBUTE else [name]:
                    for holder, value, owned in self._waiting.pop(woken, ()):
                        self._attributes(holder, {woken: value}, owned)

    def _follow(self, holder: Any, key: Any, value: Any, owned: bool, name: str) -> None:
        index = self._register(holder)
        if (index, key) not in self.read:
            self.read[index, key] = name
            if not (isinstance(holder, changes.Watched) or _is_ours(holder)):
                self.holders.setdefault(index, owned)
                self._watch.entry(holder, key, value)
            self._queue.append((name, value, owned))


def _digest(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=16).hexdigest()


def _is_ours(holder: Any) -> bool:
    return isinstance(holder, type) and _origin(holder.__module__) == "ours"
