"""Objects that are written in C, and keep state where Python has no attribute for it."""

import contextlib
import contextvars
import ctypes
import functools
import gc
import inspect
import operator
import pickle
import queue
import random
import struct
import sys
import threading
import types
import weakref
from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable
from typing import Any, NamedTuple

import numpy as np

from ..ops.exchange import foreign_array, is_foreign
from .holders import MISSING, is_atom
from .origins import is_built_in_function, module_of, package_of

Cache: Any = type(functools.cache(id))
_POINTER = struct.calcsize("P")
_VIEWS = [type(view) for x in ({}, OrderedDict()) for view in (x.keys(), x.values(), x.items())]  # type: ignore[var-annotated]
_VALUES: tuple[Any, ...] = (int, float, complex, str, bytes)
# These hold nothing but other objects.
TRANSPARENT = (
    *(types.MethodType, types.MappingProxyType, functools.partial, property, staticmethod, classmethod),
    *(slice, *_VIEWS, weakref.ref, *weakref.ProxyTypes, *_VALUES),
)


def is_native(kind: type, fields: Collection[str]) -> bool:
    """Whether its instances are larger than their fields."""
    slots = len({*fields} - {"__class__", "__dict__"})
    pointers = slots + (kind.__dictoffset__ > 0) + (kind.__weakrefoffset__ > 0)
    return bool(kind.__itemsize__) or kind.__basicsize__ > object.__basicsize__ + pointers * _POINTER


def is_generator(item: Any) -> bool:
    """Of random numbers."""
    is_pytorch = package_of(item) == "torch" and type(item).__name__ == "Generator"
    return is_pytorch or issubclass(type(item), random.Random) or module_of(item).startswith("numpy.random")


def shared_generators() -> list[Any]:
    """Those that an installed package may draw from."""
    pytorch = [sys.modules["torch"].default_generator] if "torch" in sys.modules else []
    return [random.random.__self__, np.random.random.__self__, *pytorch]  # type: ignore[attr-defined]


def window(item: Any) -> Callable[[], Any] | None:
    """If it shows another object without holding it, what finds that."""
    kind = type(item)
    if kind in weakref.ProxyTypes:
        return functools.partial(_behind, item)
    if kind is contextvars.ContextVar:
        return functools.partial(_setting, item)
    if issubclass(kind, threading.local):
        return functools.partial(vars, item)
    if is_foreign(item) and item.is_leaf:
        return functools.partial(operator.attrgetter("grad"), item)
    return item if issubclass(kind, weakref.ref) else None


def _is_routine(item: Any) -> bool:
    return inspect.isroutine(item) or is_built_in_function(item)


def _behind(proxy: Any) -> Any:
    with contextlib.suppress(ReferenceError, AttributeError):  # it has died, or is a class
        return proxy.__getattribute__.__self__


def _setting(variable: contextvars.ContextVar[Any]) -> Any:
    with contextlib.suppress(LookupError):
        return variable.get()
    return MISSING


def referents(item: Any) -> list[Any]:
    """The objects that it holds or shows."""
    kind = type(item)
    if show := window(item):
        return [show()]
    if issubclass(kind, np.ndarray):
        return list(item.flat) if item.dtype == object else []
    if kind is Cache:
        return _cached(item)
    if not issubclass(kind, TRANSPARENT) and _is_routine(item):
        owner = getattr(item, "__self__", None)
        return [] if isinstance(owner, types.ModuleType | None) else [owner]
    if kind is types.GeneratorType:
        item.gi_frame  # noqa: B018 - made on first use, and a referent from then on
    if is_generator(item) or kind in (types.CodeType, types.FrameType):
        return []
    return [x for x in gc.get_referents(item) if x is not kind]


def _cached(cache: Any) -> list[Any]:
    """Its function, arguments and results, in an order that a hit does not change. Its table is its own."""
    parts = [x for x in gc.get_referents(cache) if x is not vars(cache) and not isinstance(x, type)]
    is_bounded = cache.cache_info().maxsize is not None
    table = next(x for x in reversed(parts) if type(x) is dict)
    entries = [] if is_bounded else [*table, *table.values()]
    return sorted((x for x in (*parts, *entries) if x is not table), key=id)


def addresses(items: tuple[Any, ...]) -> bytes:
    """Equal for two tuples just if they hold the very same objects, and much quicker to compare."""
    return _memory(len(items) * _POINTER).from_address(id(items) + tuple.__basicsize__).raw


@functools.lru_cache(maxsize=1 << 8)
def _memory(nbytes: int) -> type[ctypes.Array[ctypes.c_char]]:
    """To read through this is quicker than `string_at`, which is a foreign call."""
    return ctypes.c_char * nbytes


def elements(item: Any) -> Any:
    """An array in the memory of an array or of another library's tensor, or else None."""
    if issubclass(type(item), np.ndarray):
        return np.asarray(item)
    with contextlib.suppress(TypeError, RuntimeError):  # as for a sparse one
        return foreign_array(item) if is_foreign(item) else None


class Hidden(NamedTuple):
    """The state of a native object, in a form that can be compared."""

    form: Hashable
    data: bytes = b""


UNKNOWN = Hidden("unknown")


def hidden_state(item: Any) -> Hidden | None:
    """All that it keeps besides its referents, if anything."""
    kind = type(item)
    for base in _VALUES:
        if issubclass(kind, base):
            return Hidden(repr(base.__getnewargs__(item)))
    if kind is Cache:
        return Hidden(repr([x if is_atom(x) else id(x) for x in _cached(item)]))
    if issubclass(kind, TRANSPARENT) or _is_routine(item):
        return None
    if (array := elements(item)) is not None:
        return Hidden((array.shape, array.dtype), array.tobytes())
    if kind is types.GeneratorType:
        # Its frame lies within it. From Python 3.15, a loop over a list keeps only a bare index there.
        place = item.gi_frame and item.gi_frame.f_lasti
        return Hidden(place, ctypes.string_at(id(item), item.__sizeof__())[kind.__basicsize__ :])
    if kind is queue.SimpleQueue:
        return Hidden(item.qsize())
    if hasattr(kind, "__next__"):  # few of them tell where they are, so we look
        size = kind.__weakrefoffset__ if kind.__weakrefoffset__ > 0 else kind.__basicsize__
        return Hidden(None, ctypes.string_at(id(item), size)[object.__basicsize__ :])
    with contextlib.suppress(TypeError, ValueError, BufferError):
        return Hidden(None, memoryview(item).tobytes())
    if is_generator(item) and package_of(item) == "torch":
        return Hidden(None, item.get_state().numpy().tobytes())
    is_value = type(kind.__hash__) is types.WrapperDescriptorType and kind.__hash__ is not object.__hash__
    is_known = package_of(_built_in_base(kind)) in (*sys.stdlib_module_names, "numpy")
    if not is_generator(item) and (is_value or is_known):
        return None
    try:
        return Hidden(None, pickle.dumps(item))
    except Exception:  # of any class that the object chooses
        return None if is_generator(item) else UNKNOWN


def _built_in_base(kind: type) -> type:
    while kind.__base__ and kind.__base__.__basicsize__ > object.__basicsize__:
        kind = kind.__base__
    return kind
