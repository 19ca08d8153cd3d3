"""Objects that a trace constructed, kept so that each call can have its own.

They are pickled, but for the *leaves*, for which a call has other values, and what is only ever referred to.
"""

from __future__ import annotations

import enum
import io
import pickle
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from types import CellType, CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

from ..core.tensor import Tensor
from ..ir.errors import UnsupportedError
from . import holders, native
from .kinds import Kind
from .origins import Origin, origin_of
from .reach import ORIGINAL

_FUNCTION_STATE = ("__defaults__", "__kwdefaults__", "__dict__", "__qualname__", "__module__")


class Blueprint:
    """A pickle of some objects, with holes for their leaves."""

    def __init__(self, value: Any, is_leaf: Callable[[Any], bool]) -> None:
        pickler = _Pickler(file := io.BytesIO(), is_leaf)
        try:
            pickler.dump(value)
        except (pickle.PicklingError, TypeError) as error:
            raise UnsupportedError(
                f"the function leaves behind an object that cannot be made anew on each call: {error}",
                help="return tensors, and make that object outside",
            ) from None
        self.data, self.leaves = file.getvalue(), pickler.leaves
        # Until `forget`, by their ids: each object's number, and how often the value refers to it.
        self.numbers = {key: number for key, (number, _) in pickler.memo.copy().items()}
        self.counts, self._alive = pickler.counts, pickler.memo.copy()

    def forget(self) -> None:
        """Let go of the objects that this was made from."""
        self.leaves, self.numbers, self.counts, self._alive = [], {}, Counter(), {}

    def build(self, leaves: Sequence[Any]) -> tuple[Any, dict[int, Any]]:
        """The value, and every new object in it by its number."""
        unpickler = _Unpickler(io.BytesIO(self.data))
        unpickler.leaves = leaves
        return unpickler.load(), unpickler.memo.copy()


class _Unpickler(pickle.Unpickler):
    """Fills a blueprint's holes."""

    leaves: Sequence[Any]

    def persistent_load(self, position: int) -> Any:
        return self.leaves[position]


class _Leaf:
    """Makes a leaf of an object that would not be one."""

    def __init__(self, item: Any) -> None:
        self.item = item


class _Pickler(pickle.Pickler):
    """Leaves a hole for each leaf."""

    def __init__(self, file: io.BytesIO, is_leaf: Callable[[Any], bool]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._is_leaf, self._positions = is_leaf, dict[int, int]()
        self.leaves: list[Any] = []
        self.counts: Counter[int] = Counter()

    def persistent_id(self, item: Any) -> int | None:
        if type(item) in holders.PLAIN:
            return None
        if type(item) is _Leaf:
            item = item.item
        elif not (self._is_leaf(item) or _is_shared(item)):
            self.counts[id(item)] += 1
            return None
        if id(item) not in self._positions:
            self._positions[id(item)] = len(self.leaves)
            self.leaves.append(item)
        return self._positions[id(item)]

    def reducer_override(self, item: Any) -> Any:
        """As `pickle` has it: how to make a blank one, its state, and what sets that."""
        kind = type(item)
        if issubclass(kind, Tensor):  # with attributes of its own
            return _same, (_Leaf(item),), vars(item), None, None, _set_attributes
        if kind is FunctionType:
            parts = item.__code__, _Leaf(item.__globals__), item.__name__, None, item.__closure__
            return kind, parts, {x: getattr(item, x) for x in _FUNCTION_STATE}, None, None, _set_attributes
        if kind is type:
            members = {name: x for name, x in vars(item).items() if not holders.is_field(x)}
            blank = {ORIGINAL: object()} | {
                name: members.pop(name) for name in members.keys() & ["__slots__"]
            }
            return kind, (item.__name__, item.__bases__, blank), members, None, None, _set_attributes
        if kind in (MethodType, staticmethod, classmethod, property, weakref.ref, MappingProxyType):
            return kind, _parts(item)
        fields = holders.fields(kind)
        if kind is CellType or _is_plain_instance(item, fields):
            make = (kind, ()) if kind is CellType else (object.__new__, (kind,))
            state = holders.contents(item, fields.values())
            return *make, [x for x in state.items() if x[0] is not holders.CLASS], None, None, _fill
        return NotImplemented


def _is_shared(item: Any) -> bool:
    """Whether all calls can have this very object."""
    kind = type(item)
    if kind is FunctionType:
        return "<locals>" not in item.__code__.co_qualname and not item.__closure__
    if issubclass(kind, type):
        return kind is not type or "<locals>" not in item.__qualname__ or origin_of(item) is not Origin.USER
    if kind in (object, CodeType) or issubclass(kind, ModuleType | enum.Enum) or holders.is_field(item):
        return True
    is_lock = kind.__module__ == "_thread"
    return (
        is_lock
        or (kind not in holders.CONTAINERS and Kind(kind).is_opaque(item))
        or (holders.is_atom(item) and not issubclass(kind, tuple))
    )


def _is_plain_instance(item: Any, fields: dict[str, Any]) -> bool:
    """Then its own way to be pickled, which may leave things out, is not needed."""
    kind = type(item)
    is_python = all(map(holders.is_mutable_class, kind.__mro__[:-1]))
    has_own_way = any(vars(base).keys() & {"__reduce__", "__reduce_ex__"} for base in kind.__mro__[:-1])
    is_native = native.is_native(kind, fields)
    return is_python and not is_native and not (has_own_way and origin_of(item) is not Origin.USER)


def _parts(item: Any) -> tuple[Any, ...]:
    if isinstance(item, property):
        return item.fget, item.fset, item.fdel
    if isinstance(item, weakref.ref):
        return (item(),)
    if isinstance(item, MappingProxyType):
        return tuple(native.referents(item))
    return (item.__func__, item.__self__) if isinstance(item, MethodType) else (item.__func__,)


def _same(item: Any) -> Any:
    return item


def _set_attributes(item: Any, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        setattr(item, name, value)


def _fill(item: Any, entries: list[tuple[Any, Any]]) -> None:
    for key, value in entries:
        holders.put(item, key, value)
