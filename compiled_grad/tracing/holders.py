"""The mutable things that Python code keeps values in, behind one interface."""

import operator
from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import chain
from types import CellType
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


def _attributes(holder: Any) -> Any:
    return vars(holder) if type(holder).__dictoffset__ else {}


def _is_slot(kind: type, item: Any) -> bool:
    return type(item).__name__ == "member_descriptor" and "__slots__" in vars(kind)


def _cell_value(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def put(holder: Any, key: Any, value: Any) -> None:
    """`MISSING` removes the entry; from a sequence, all that follow it too."""
    if isinstance(holder, list | deque):
        while value is MISSING and len(holder) > key:
            holder.pop()
        if value is not MISSING:
            holder.__setitem__(key, value) if key < len(holder) else holder.append(value)
    elif isinstance(holder, dict):
        holder.pop(key, None) if value is MISSING else holder.__setitem__(key, value)
    elif not isinstance(holder, set):
        delattr(holder, key) if value is MISSING else setattr(holder, key, value)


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
