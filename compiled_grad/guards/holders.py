"""The mutable things that Python keeps values in, behind one interface that runs none of the user's code.

A key is an item's, a class attribute's name, or a *field*: the descriptor of a slot, of `__dict__` or of
`__class__`. So an object's ordinary attributes are the items of another holder, its `__dict__`.
"""

import enum
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable
from types import CellType, FunctionType, GetSetDescriptorType, MemberDescriptorType
from typing import Any

import numpy as np

from ..core.devices import device
from ..core.tensor import Size, Tensor
from ..ir.sizes import Symbolic
from ..ir.types import DType


class _Missing(enum.Enum):
    """The value of an entry that does not exist."""

    NOTHING = enum.auto()


MISSING: Any = _Missing.NOTHING
PLAIN = frozenset({type(None), bool, int, float, complex, str, bytes, range, type(...)})
CONTAINERS = (OrderedDict, dict, list, deque, set, tuple, frozenset)
CLASS, CELL = vars(object)["__class__"], vars(CellType)["cell_contents"]
_STATE = vars(Tensor)["_state"]  # a tensor's own, which a trace guards in other ways
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8
_ATOMS = PLAIN | {DType, device, _Missing}
_FIELD_TYPES = (MemberDescriptorType, GetSetDescriptorType)
_BUILT_IN_FIELDS = {
    CellType: ["cell_contents"],
    FunctionType: ["__code__", "__defaults__", "__kwdefaults__"],
    defaultdict: ["default_factory"],
}


def is_atom(item: Any) -> bool:
    """Whether it is only a value, which `repr` shows in full."""
    kind = type(item)
    if kind is tuple or kind is Size:
        return all(map(is_atom, item))
    return kind in _ATOMS or (issubclass(kind, np.generic | Symbolic) and kind is not np.void)


def is_same(first: Any, second: Any) -> bool:
    return first is second or (is_atom(first) and is_atom(second) and repr(first) == repr(second))


def is_field(key: Any) -> bool:
    return type(key) in _FIELD_TYPES


def is_mutable_class(kind: type) -> bool:
    return kind.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE


def fields(kind: type) -> dict[str, Any]:
    """By name."""
    found = {"__class__": CLASS} if is_mutable_class(kind) else {}
    for base in reversed(kind.__mro__):
        members = vars(base)
        found |= {name: members[name] for name in _BUILT_IN_FIELDS.get(base, ())}
        if is_field(members.get("__dict__")):
            found["__dict__"] = members["__dict__"]
        if "__slots__" in members:
            found |= {name: x for name, x in members.items() if type(x) is MemberDescriptorType}
    return {name: field for name, field in found.items() if field is not _STATE}


def container_of(kind: type) -> Any:
    """The built-in container that it derives from, if any."""
    return (
        next(base for base in CONTAINERS if issubclass(kind, base)) if issubclass(kind, CONTAINERS) else None
    )


def read_field(field: Any, holder: Any) -> Any:
    try:
        return field.__get__(holder)
    except (AttributeError, ValueError):
        return MISSING


def contents(holder: Any, its_fields: Iterable[Any] = ()) -> dict[Any, Any]:
    if issubclass(type(holder), type):
        return dict(vars(holder))
    found = {field: x for field in its_fields if (x := read_field(field, holder)) is not MISSING}
    if base := container_of(type(holder)):
        found.update(base.items(holder) if issubclass(base, dict) else enumerate(base.__iter__(holder)))
    return found


def get(holder: Any, key: Any) -> Any:
    if type(holder) is dict:
        return holder.get(key, MISSING)
    return read_field(key, holder) if is_field(key) else contents(holder).get(key, MISSING)


def put(holder: Any, key: Any, value: Any) -> None:
    """`MISSING` removes the entry, and of a sequence all that follow it. Past its end, this appends."""
    if is_field(key):
        key.__delete__(holder) if value is MISSING else key.__set__(holder, value)
    elif type(holder) is bytearray:
        holder[:] = value
    elif (base := container_of(type(holder))) is None:
        type.__delattr__(holder, key) if value is MISSING else type.__setattr__(holder, key, value)
    elif issubclass(base, dict):
        base.pop(holder, key, None) if value is MISSING else base.__setitem__(holder, key, value)
    elif base is set:  # its order is not ours to choose, so `differences` empties it first
        set.clear(holder) if value is MISSING else set.add(holder, value)
    elif value is MISSING:
        while base.__len__(holder) > key:
            base.pop(holder)
    else:
        base.append(holder, value) if key >= base.__len__(holder) else base.__setitem__(holder, key, value)


def differences(holder: Any, before: dict[Any, Any], after: dict[Any, Any]) -> list[tuple[Any, Any]]:
    """The keys and values to `put`, in order, to get from one of the holder's contents to the other."""
    gone = [key for key in before if key not in after]
    changed = {key: x for key, x in after.items() if not is_same(before.get(key, MISSING), x)}
    items, base = [key for key in after if not is_field(key)], container_of(type(holder))
    if base is set and (gone or changed):
        gone, changed = [*filter(is_field, gone), 0], changed | {key: after[key] for key in items}
    elif base in (dict, OrderedDict):
        places = {key: place for place, key in enumerate(before)}
        order = [places.get(key, len(before)) for key in items]
        first = next((i for i in range(1, len(order)) if order[i] < order[i - 1]), len(order))
        for key in items[first:]:  # these were moved to the end, or added after one that was
            gone += [key] * (key in before)
            changed[key] = changed.pop(key, after[key])
    return [*((key, MISSING) for key in gone), *changed.items()]
