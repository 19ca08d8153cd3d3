"""What a trace changes in the Python objects around it. That is taken back, and each call then repeats it."""

from __future__ import annotations

import sys
import threading
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from types import FrameType, FunctionType, SimpleNamespace
from typing import Any, NamedTuple, NoReturn

import numpy as np

from ..core import tree
from ..core.tensor import Tensor
from ..ir.context import Location, context, here, setting
from ..ir.errors import ProgramError
from ..ir.locks import new_lock
from . import foreign, holders, native
from .bytecode import BY_KEY
from .caches import is_users_cache, untraced
from .found import Found
from .holders import MISSING
from .kinds import Depth, Kind
from .live import Live, form_of
from .lookups import BUILT_INS
from .origins import Origin, origin_of
from .substitutes import with_substitutes
from .walk import Names, Walk

APPEND = sys.maxsize  # as the key of an edit
_CODE = vars(FunctionType)["__code__"]
_LOCKS = (type(threading.Lock()), type(threading.RLock()))
_ONCE = "compiled, it would do so only once"
_replacing = new_lock()  # the variables of a module are the same for all threads


class Edit(NamedTuple):
    """One change to one entry of a Python object."""

    holder: int  # among the objects that were found, followed by those that were added
    key: Any
    value: Any
    name: str
    line: Location | None
    is_incidental: bool = False  # no reason to refuse a loop or an export


class Snapshot:
    """The function runs within `with snapshot:`, inside its trace."""

    def __init__(
        self, walk: Walk, live: Mapping[tuple[int, Any], Live] = {}, has_arrays: bool = False
    ) -> None:
        self._walk, self._live, self._has_arrays, self._walked = walk, live, has_arrays, 0
        self.found: list[Found] = []
        self.index: dict[int, int] = {}
        self.arrays: list[Any] = []
        self.edits: list[Edit] = []
        self.unchanged: list[Edit] = []  # entries that it may have assigned the value that they had
        self.counters: set[str] = set()  # names of numbers that it reads and changes, or how those begin
        self.carried: set[str] = set()  # names of tensors that it reads and replaces
        self.logged: list[tuple[Found, int]] = []  # lists that it only appended to, with their old lengths
        self.identified: set[int] = set()  # the answers that `id` has given
        self.has_filled_caches = False
        shared = native.shared_generators() if walk.depth > Depth.NAMED else []
        unseen = [Found(x, Kind(type(x)), "") for x in shared if id(x) not in walk.index]
        self._hidden = [(found, state) for found in unseen if (state := found.hidden_state())]
        self._before: list[dict[Any, Any]] = []
        self._undo = ExitStack()
        self._names = Names()  # for the snapshot around this one
        self._catch_up()

    def _catch_up(self) -> None:
        """With the walk."""
        new, self._walked = self._walk.found[self._walked :], len(self._walk.found)
        for found in new:
            self.index[id(found.item)] = len(self.found)
            self.found.append(found)
            self.arrays += [found.item] * isinstance(found.item, np.ndarray)
            if state := found.hidden_state():
                self._hidden.append((found, state))
            if state is native.UNKNOWN:
                kind = f"{type(found.item).__module__}.{type(found.item).__qualname__}"
                reason = (
                    f"uses `{found.name}`, which is or holds a {kind}, and a change in that cannot be seen"
                )
                _refuse(found, reason, "use it outside, and pass the result in")

    def __enter__(self) -> None:
        self._outer: Snapshot | None = context.snapshot
        with self._undo:
            self._undo.enter_context(setting(snapshot=self))
            for live in self._live.values():
                self._replace(live.holder, live.key, live.proxy())
            self._intercept()
            self._undo = self._undo.pop_all()

    def _intercept(self) -> None:
        for variables, name, built_in in self._walk.built_ins(self._has_arrays):
            self._undo.enter_context(_replacing)
            self._replace(variables, name, built_in)
        for found in (found for found in self.found if found.kind.is_assignable):
            for key in found.read:
                value = found.contents.get(key)
                if is_users_cache(value) and holders.get(found.item, key) is value:
                    self._replace(found.item, key, untraced(value))
        new = self.found[len(self._before) :]
        if any(foreign.is_for_threads(x.item if x.kind.is_class else x.kind.type) for x in new):
            self._watch_calls()
        if not all(live.as_floats for live in self._live.values()):  # the function counts
            for function in (x.item for x in new if x.kind.type is FunctionType):
                if origin_of(function) is Origin.USER:
                    self._replace(function, _CODE, with_substitutes(function, function.__code__))
        self._before += map(Found.look, new)

    def _watch_calls(self) -> None:
        """Another thread's ops would be missing from the trace. A profiler in use goes on as it is."""
        if sys.getprofile() is None:
            self._undo.callback(sys.setprofile, None)
            sys.setprofile(_refuse_handing_over)

    def _replace(self, holder: Any, key: Any, value: Any) -> None:
        self._undo.callback(holders.put, holder, key, holders.get(holder, key))
        holders.put(holder, key, value)

    @contextmanager
    def overlooking(self, ids: Collection[int]) -> Iterator[None]:
        """What the block changes in these objects is not the function's doing."""
        numbers = (self.index[key] for key in ids if key in self.index)
        before = {number: self.found[number].look() for number in numbers}
        intact = [
            i for i, (x, state) in enumerate(self._hidden) if id(x.item) in ids and x.hidden_state() == state
        ]
        try:
            with self._outer.overlooking(ids) if self._outer else nullcontext():
                yield
        finally:
            for number, old in before.items():
                changes = dict(holders.differences(self.found[number].item, old, self.found[number].look()))
                merged = self._before[number] | changes
                self._before[number] = {key: x for key, x in merged.items() if x is not MISSING}
            for i in intact:
                found, state = self._hidden[i]
                self._hidden[i] = found, found.hidden_state() or state

    def learn(self, name: str, is_assigned: bool, line: Location | None = None) -> None:
        """The function is about to use a name that it has computed, and so to reach more objects.

        They are covered from now on, but the trace must be made again, with a guard on them.
        """
        self._names.setdefault((name, is_assigned), line or here())
        if self._walk.is_told and (name, is_assigned) not in self._walk.names:
            with setting(graph=None, trace=None):
                self._walk.learn(name, is_assigned, line or here())
                self._walk.run()
            self._catch_up()
            self._intercept()

    def add(self, holder: Any, name: str, keys: tuple[str, ...] = ()) -> None:
        """One more object. The changes to its items count: all of them, or those of some keys."""
        found = Found(holder, Kind(type(holder)), name, read=set(keys), is_whole=not keys, has_escaped=True)
        self.index.setdefault(id(holder), len(self.found))
        self.found.append(found)
        self._before.append(found.look())

    def __exit__(self, error: Any, *_: object) -> None:
        with self._undo:
            changed = [self._take_back(number) for number in range(len(self._before))]
        for key, line in self._names.items() if context.snapshot else ():
            context.snapshot.learn(*key, line)
        unrepeatable = [*filter(None, changed), *self._changed_natives()]
        if unrepeatable and not error:
            _refuse_change(unrepeatable[0])

    def _take_back(self, number: int) -> Found | None:
        """Returns the object if that cannot be done."""
        found, before = self.found[number], self._before[number]
        after = found.look()
        if found.is_log:
            self._take_back_appends(number, list(after.values())[len(before) :])
            return None
        changes = [x for x in holders.differences(found.item, before, after) if _counts(found, x[0])]
        others = {key for key, x in changes if self._is_another_threads(found, key, before.get(key), x)}
        changes = [change for change in changes if change[0] not in others]
        if found.kind.is_native and not all(holders.is_field(key) for key, _ in changes):
            return None if type(found.item) is native.Cache else found
        if changes and any(map(foreign.is_for_threads, (x.kind.type for x in found.ancestors()))):
            return found
        for key, value in changes:
            name, old = found.name_of(key), before.get(key, MISSING)
            line = found.lines.get(key) or found.line
            self.edits.append(Edit(number, key, value, name, line, _is_incidental(found, key, old, value)))
            if key in found.read and number < self._walked:
                self._note_live(name, old, value)
        assigned = before.keys() if ... in found.assigned else found.assigned & before.keys()
        for key in assigned - found.read - {key for key, _ in changes}:
            self.unchanged.append(Edit(number, key, before[key], found.name_of(key), found.lines.get(key)))
        for key, value in holders.differences(found.item, after, before) if changes else ():
            if _counts(found, key) and key not in others:
                holders.put(found.item, key, value)
        return None

    def _is_another_threads(self, found: Found, key: Any, old: Any, new: Any) -> bool:
        """Whether a number has changed, in an attribute that none of the function's code can assign."""
        if not (found.owner and {type(old), type(new)} <= {int, float} and threading.active_count() > 1):
            return False
        kind = found.owner.kind
        is_plain = kind.type is SimpleNamespace or {*map(origin_of, kind.bases)} == {Origin.USER}
        is_named = found.has_escaped or ... in found.assigned or self._walk.assigns(key)
        return is_plain and not is_named and self._walk.depth is Depth.NAMED

    def _take_back_appends(self, number: int, items: list[Any]) -> None:
        """Tensors that are appended to a module's list are outputs. Any other log is left as it is."""
        found, length = self.found[number], len(self._before[number])
        is_modules = any(x.kind.has_parts for x in found.ancestors())
        if is_modules and any(isinstance(leaf, Tensor) for leaf in tree.flatten(items)[0]):
            self.edits += (Edit(number, APPEND, item, found.name, found.line) for item in items)
            del found.item[length:]
        elif items:
            self.logged.append((found, length))

    def _note_live(self, name: str, old: Any, new: Any) -> None:
        if type(old) is not tuple and isinstance(new, int | float | np.floating) and form_of(old, False):
            self.counters.add(name)
        elif type(old) in (list, tuple) and type(new) is type(old) and len(new) == len(old):
            self.counters.update([name, f"{name}["] if form_of(tuple(old), False) else [])
        if isinstance(new, Tensor) or (type(new) is tuple and new and isinstance(new[0], Tensor)):
            self.carried.add(name)

    def _changed_natives(self) -> Iterator[Found]:
        for found, state in self._hidden:
            if found.hidden_state() == state:
                continue
            if type(found.item) is native.Cache:
                self.has_filled_caches = True
                continue
            if type(found.item) is bytearray:
                self.edits.append(
                    Edit(self.index[id(found.item)], ..., bytes(found.item), found.name, found.line)
                )
                found.item[:] = state.data
                continue
            array = native.elements(found.item)
            if array is not None and (array.shape, array.dtype) == state.form and array.dtype != object:
                array[...] = np.frombuffer(state.data, array.dtype).reshape(array.shape)
            yield found

    def discard(self) -> None:
        """The trace will be made again."""
        for found, length in self.logged:
            del found.item[length:]

    def has_reached(self, item: Any) -> bool:
        return id(item) in self._walk.index

    def is_log(self, item: Any) -> bool:
        return id(item) in self.index and self.found[self.index[id(item)]].is_log

    @property
    def names(self) -> Names:
        """Those that the function is known to compute."""
        return self._walk.names

    @property
    def has_lock(self) -> bool:
        return any(found.kind.type in _LOCKS for found in self.found)

    @property
    def entropy(self) -> Found | None:
        """Something with which the function may draw from the operating system."""
        return next((x for x in self.found if x.has_escaped and foreign.may_use_entropy(x.item)), None)


def _counts(found: Found, key: Any) -> bool:
    """Whether the function may have changed the entry. Any other change is Python's, or another thread's."""
    is_scope = found.is_namespace or (type(found.item) is dict and "__builtins__" in found.item)
    if is_scope and any(key == name.removesuffix(BY_KEY) for name in BUILT_INS):
        return False
    if found.is_whole or key in found.read or not found.assigned.isdisjoint([key, ...]):
        return True
    if found.is_open and found.is_namespace:
        return origin_of((found.owner or found).item) is Origin.USER and not str(key).startswith("__")
    return found.is_open


def _is_incidental(found: Found, key: Any, old: Any, new: Any) -> bool:
    """An instance got its class's value, or an installed package worked something out for itself."""
    inherited = getattr(found.owner.kind.type, str(key), MISSING) if found.owner else MISSING
    if old is MISSING and holders.is_same(inherited, new):
        return True
    names = [found.name_of(key), *(x.name for x in found.ancestors())]
    is_foreign = any(x.kind.bases and x.kind.origin is Origin.FOREIGN for x in found.ancestors())
    is_private = any(name.startswith("_") for name in names)
    return (old is None or old is MISSING) and is_private and is_foreign


def _refuse_handing_over(frame: FrameType, event: str, _: Any) -> None:
    if event == "call" and foreign.hands_over(frame) and (caller := frame.f_back):
        raise ProgramError(
            f"the function gives work to another thread or process; {_ONCE}",
            (Location(caller.f_code.co_filename, caller.f_lineno), "Python runs only while tracing"),
            help="do that work in a plain loop, or outside",
        )


def _refuse_change(found: Found) -> NoReturn:
    item = found.item
    if native.is_generator(item):
        help = "use compiled_grad.rand and its kin, or draw outside and pass the result in"
        _refuse(found, f"draws from a generator of Python or of another library; {_ONCE}", help)
    if isinstance(item, np.ndarray):
        help = "pass the array as an argument, or keep it in a tensor"
        _refuse(found, f"changes a NumPy array that it captured, `{found.name}`; {_ONCE}", help)
    if hasattr(type(item), "__dlpack__"):
        help = "build the model with compiled_grad, and copy the weights with load_state_dict"
        _refuse(found, f"changes another library's tensor, `{found.name}`; {_ONCE}", help)
    if channels := [x for x in found.ancestors() if foreign.is_for_threads(x.kind.type)]:
        reason = f"can reach `{channels[-1].name}`, which it or another thread has changed during the trace"
        _refuse(found, reason, "deal with other threads outside")
    if any(hasattr(x.kind.type, "__next__") for x in found.ancestors()):
        help = "take the next item outside, and pass it in"
        _refuse(found, f"advances an iterator that it captured, `{found.name}`; {_ONCE}", help)
    _refuse(found, f"changes `{found.name}`, a {type(item).__name__}; {_ONCE}", "do that outside")


def _refuse(found: Found, reason: str, help: str) -> NoReturn:
    place = found.line or here(), "Python runs only while tracing"
    raise ProgramError(f"the function {reason}", place, help=help) from None
