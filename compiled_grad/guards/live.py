"""Entries that change from call to call, and cause neither a new trace nor a new walk."""

from __future__ import annotations

import operator
import weakref
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import numpy as np

from ..core.number import EXACT, NUMPY_FLOATS, standing_for
from ..core.state import State
from ..core.tensor import Tensor, current_trace, tensor_for
from ..ir.eager.storage import Storage
from ..ir.eager.value import Value
from ..ir.types import Type, float64, int64
from . import holders
from .signature import signature
from .walk import Walk

IsLive = Callable[[str, Any], bool]  # of an entry's name and value
Place = tuple[int, Any]  # the number of a holder in a walk, and a key
Form = type | tuple[type, ...] | None  # the class of each number


def form_of(value: Any, as_floats: bool) -> Form:
    """None unless the value is a number or a tuple of numbers."""
    if type(value) is tuple:
        forms: Any = tuple(form_of(item, as_floats) for item in value)
        return forms if forms and all(isinstance(form, type) for form in forms) else None
    if type(value) is int and not as_floats:
        return int if abs(value) < EXACT else None
    if as_floats and isinstance(value, int | np.number):
        return float
    return type(value) if type(value) in (float, *NUMPY_FLOATS) else None


class Live:
    """Numbers that are read at run time, each through a tensor. Functions that reach it share those."""

    _all: ClassVar[weakref.WeakValueDictionary[Any, Live]] = weakref.WeakValueDictionary()

    def __init__(self, holder: Any, key: Any, form: Form, as_floats: bool) -> None:
        self.holder, self.key, self.form, self.as_floats = holder, key, form, as_floats
        self._kinds: Any = form if isinstance(form, tuple) else (form,)
        dtypes = (int64 if kind is int else float64 for kind in self._kinds)
        self.states = [State.holding(Value.over(Storage(np.zeros((), x.numpy), Type((), x)))) for x in dtypes]
        self._value: Any = holders.MISSING
        is_dict = type(holder) is dict
        self._get = (
            partial(holder.get, key, holders.MISSING) if is_dict else partial(holders.get, holder, key)
        )

    @classmethod
    def at(cls, holder: Any, key: Any, as_floats: bool) -> Live | None:
        if not (form := form_of(holders.get(holder, key), as_floats)):
            return None
        live = cls._all.setdefault((id(holder), key, form, as_floats), cls(holder, key, form, as_floats))
        live.refresh()
        return live

    def refresh(self) -> bool:
        """Copy the numbers into the tensors, unless the entry now holds something else."""
        if (value := self._get()) is self._value:
            return True
        if form_of(value, self.as_floats) != self.form:
            return False
        for state, number in zip(self.states, value if type(value) is tuple else (value,)):
            state.variable.storage.evict(state.layout, None)
            state.variable.storage.data[...] = number
        self._value = value
        return True

    def proxy(self) -> Any:
        """What the entry holds while the function is traced."""
        plain = (current_trace().number(tensor_for(state)) for state in self.states)
        numbers = tuple(map(standing_for, self._kinds, plain))
        return numbers if isinstance(self.form, tuple) else numbers[0]


class Carried:
    """A tensor, or a tuple of them, that each call replaces, such as the state of a recurrent layer."""

    def __init__(self, holder: Any, key: Any) -> None:
        self._holder, self._key = holder, key
        self.parts, self.form = self._look()  # the objects that it is made of

    def _look(self) -> tuple[list[Any], Any]:
        value = holders.get(self._holder, self._key)
        tensors = value if type(value) is tuple else [value]
        if not all(type(x) is Tensor and not (vars(x) or x._state.leaf) for x in tensors):
            return [], None
        parts = [*tensors, *map(vars, tensors), *[value] * (type(value) is tuple)]
        return parts, tensors and (type(value), *(signature(x._state) for x in tensors))

    def is_current(self) -> bool:
        parts, form = self._look()
        return bool(form == self.form and all(map(operator.is_, parts, self.parts)))

    def advance(self) -> bool:
        """Whether what is there now has the same form."""
        self.parts, form = self._look()
        return bool(form == self.form)


def live_entries(walk: Walk, is_live: IsLive | None) -> tuple[dict[Place, Live], dict[Place, Carried]]:
    """An optimizer names its own, and those count as floats."""
    options = {
        (walk.index.get(id(holder)), key)
        for found in walk.found
        if found.kind.bases and hasattr(found.kind.type, "__live_entries__")
        for group, name in found.item.__live_entries__()
        for holder, key in _places(group, name)
    }
    holding, numbers, tensors = {number for number, _ in options}, {}, {}
    for number, found in enumerate(walk.found):
        keys = found.contents if (is_live or number in holding) and found.kind.is_assignable else ()
        for key in filter(found.read.__contains__, keys):
            is_option, value = (number, key) in options, found.contents[key]
            if is_option or (is_live and is_live(found.name_of(key), value)):
                if (is_option or not walk.asks_for_types) and (live := Live.at(found.item, key, is_option)):
                    numbers[number, key] = live
                elif (carried := Carried(found.item, key)).form:
                    tensors[number, key] = carried
    if tensors:  # one that is reached in another way too is not for this entry to replace
        counts = Counter(id(x) for found in walk.found for x in found.reached())
        tensors = {
            place: carried
            for place, carried in tensors.items()
            if all(counts[id(part)] == 1 and id(part) in walk.index for part in carried.parts)
        }
    return numbers, tensors


def _places(holder: Any, key: Any) -> list[tuple[Any, Any]]:
    value = holder[key]
    return [(value, index) for index in range(len(value))] if type(value) is list else [(holder, key)]
