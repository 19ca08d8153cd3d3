"""The mutable things that Python code keeps values in, behind one interface."""

import operator
from collections import deque
from collections.abc import Callable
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


def same_items(items: Any) -> Callable[[], bool]:
    """A quick test that a live collection still holds the very objects that it holds now."""
    kept = tuple(items)
    return lambda: len(items) == len(kept) and all(map(operator.is_, items, kept))


def same_entry(holder: Any, key: Any, value: Any) -> Callable[[], bool]:
    if isinstance(holder, CellType):
        return lambda: _cell_value(holder) is value
    entries = holder if isinstance(holder, dict) else _attributes(holder)
    if key in entries:
        return lambda: entries.get(key, MISSING) is value
    return lambda: getattr(holder, key, MISSING) is value


def same_count(holder: Any) -> Callable[[], bool]:
    entries = _attributes(holder)
    count = len(entries)
    return lambda: len(entries) == count
