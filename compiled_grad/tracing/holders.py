"""The mutable things that Python code keeps values in, behind one interface."""

import gc
import operator
import threading
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from itertools import chain
from types import CellType, MappingProxyType
from typing import Any

MISSING: Any = type("Missing", (), {"__repr__": lambda self: "nothing"})()
SEQUENCES = (list, deque, set)


def contents(holder: Any) -> dict[Any, Any]:
    """The items of a container, the value of a closure's cell, or the attributes of anything else."""
    if isinstance(holder, dict):
        return dict(dict.items(holder))
    if isinstance(holder, SEQUENCES):
        return dict(enumerate(holder))
    if isinstance(holder, CellType):
        return {"cell_contents": _cell_value(holder)}
    if isinstance(holder, type):
        return dict(vars(holder))
    slots = [slot for kind in type(holder).__mro__ for slot in vars(kind).values() if _is_slot(kind, slot)]
    in_slots = {slot.__name__: getattr(holder, slot.__name__, MISSING) for slot in slots}
    return in_slots | dict(_attributes(holder))


def has_dict(holder: Any) -> bool:
    return bool(type(holder).__dictoffset__) or isinstance(holder, threading.local)


def _attributes(holder: Any) -> Any:
    return vars(holder) if has_dict(holder) else {}


def _is_slot(kind: type, item: Any) -> bool:
    return type(item).__name__ == "member_descriptor" and "__slots__" in vars(kind)


def _cell_value(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def _dict_views(example: dict[Any, Any]) -> list[type]:
    return [type(example.keys()), type(example.values()), type(example.items())]


def _mapping(view: Any) -> Any:
    (mapping,) = gc.get_referents(view)  # Python has no other way to it
    return mapping


def _referent(proxy: Any) -> Any:
    try:
        return proxy.__getattribute__.__self__
    except (ReferenceError, AttributeError):  # it has died, or is a class
        return MISSING


def _setting(variable: ContextVar[Any]) -> Any:
    try:
        return variable.get()
    except LookupError:
        return MISSING


# Objects that show another one, each with the function that finds it.
WINDOWS: dict[type, Callable[[Any], Any]] = {
    **dict.fromkeys([MappingProxyType, *_dict_views({}), *_dict_views(OrderedDict())], _mapping),
    weakref.ref: operator.call,
    **dict.fromkeys(weakref.ProxyTypes, _referent),
    ContextVar: _setting,
}


def put(holder: Any, key: Any, value: Any) -> None:
    """Past the end of a sequence, this appends."""
    if value is MISSING:
        _remove(holder, key)
    elif isinstance(holder, list | deque) and key >= len(holder):
        holder.append(value)
    elif isinstance(holder, list | deque | dict):
        holder[key] = value
    elif not isinstance(holder, set):
        setattr(holder, key, value)


def _remove(holder: Any, key: Any) -> None:
    """From a sequence, all that follows the entry goes too."""
    if isinstance(holder, list | deque):
        while len(holder) > key:
            holder.pop()
    elif isinstance(holder, dict):
        holder.pop(key, None)
    elif not isinstance(holder, set):
        delattr(holder, key)


def differences(before: dict[Any, Any], after: dict[Any, Any]) -> list[tuple[Any, Any, Any]]:
    """Each key whose value is another object, with the old one and the new."""
    pairs = ((key, before.get(key, MISSING), after.get(key, MISSING)) for key in before | after)
    return [(key, old, new) for key, old, new in pairs if old is not new]


class Watch:
    """Tells, in a few loops of C, whether some holders still hold the very objects that they held."""

    def __init__(self) -> None:
        self._collections: list[Any] = []
        self._items: list[Any] = []
        self._sized: list[Any] = []
        self._sizes: list[int] = []
        self._readers: list[Callable[[], Any]] = []
        self._values: list[Any] = []

    def items(self, collection: Any) -> None:
        is_dict = isinstance(collection, dict)
        views: Any = [dict.keys(collection), dict.values(collection)] if is_dict else [collection]
        self._collections += views if collection else ()
        self._items += chain.from_iterable(views)
        self._size(views[0])

    def attribute_count(self, holder: Any) -> None:
        self._size(_attributes(holder))

    def _size(self, collection: Any) -> None:
        self._sized.append(collection)
        self._sizes.append(len(collection))

    def entry(self, holder: Any, key: Any, value: Any) -> None:
        entries = holder if isinstance(holder, dict) else _attributes(holder)
        if key in entries:
            self.result(partial(entries.get, key, MISSING), value)
        elif isinstance(holder, CellType) and value is MISSING:
            self.result(partial(_cell_value, holder), value)
        else:
            self.result(partial(getattr, holder, key, MISSING), value)

    def result(self, read: Callable[[], Any], value: Any) -> None:
        self._readers.append(read)
        self._values.append(value)

    def is_current(self) -> bool:
        try:
            return (
                list(map(len, self._sized)) == self._sizes
                and all(map(operator.is_, chain.from_iterable(self._collections), self._items))
                and all(map(operator.is_, map(operator.call, self._readers), self._values))
            )
        except ValueError:  # a cell was emptied
            return False
