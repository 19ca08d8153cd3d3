"""What is known of code that the walk does not read: Python's own, and that of installed packages."""

import operator
import os
import re
import threading
from types import FrameType
from typing import Any

from .lookups import REPORTERS
from .origins import Origin, module_of, origin_of, origin_of_module, package_of

# They read attributes without naming them.
REFLECTIVE: tuple[Any, ...] = (getattr, hasattr, setattr, delattr, vars, dir, eval, exec)
REFLECTIVE += (operator.attrgetter, operator.methodcaller, *REPORTERS.values())
REFLECTIVE_ATTRIBUTES = {
    *("__dict__", "__getattribute__", "__getstate__", "__reduce__", "__reduce_ex__", "__setattr__"),
    *("__delattr__", "__globals__", "__closure__", "__subclasses__", "f_globals", "f_locals"),
}
REFLECTIVE_FORMAT = re.compile(r"\{[\w\[\]]*\.[^\W\d]")  # as in "{0.rate}"
# Of the objects that they are given, these use only special methods.
_DISCREET = {
    *("abc", "argparse", "builtins", "cmath", "collections", "contextlib", "enum", "functools"),
    *(
        "genericpath",
        "itertools",
        "logging",
        "math",
        "numbers",
        "numpy",
        "operator",
        "os",
        "pathlib",
        "posix",
    ),
    *("posixpath", "random", "re", "sys", "thread", "threading", "time", "types", "typing", "warnings"),
    *("posix", "weakref"),
}
_FOR_THREADS = ("concurrent", "multiprocessing", "queue", "threading")
_HANDING_OVER = re.compile("start|submit|put|apply|i?map|starmap")
_SEEDED_BY_THE_SYSTEM = ("random", "secrets", "uuid", "numpy.random")


def is_indiscreet(code: Any) -> bool:
    """Whether a function or a class has installed code that may read any attribute of what it is given."""
    owners = code.__mro__ if issubclass(type(code), type) else [code]
    return any(origin_of(x) is Origin.FOREIGN and package_of(x).lstrip("_") not in _DISCREET for x in owners)


def is_for_threads(kind: type) -> bool:
    """Whether its instances pass work or signals between threads or processes, as a queue does."""
    return not issubclass(kind, threading.local) and any(package_of(x) in _FOR_THREADS for x in kind.__mro__)


def hands_over(frame: FrameType) -> bool:
    """Whether in this frame the user's code gives work to another thread or process."""
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    if not (frame.f_back and package in _FOR_THREADS and _HANDING_OVER.match(frame.f_code.co_name)):
        return False
    return origin_of_module(str(frame.f_back.f_globals.get("__name__"))) is Origin.USER


def may_use_entropy(item: Any) -> bool:
    """Whether calling it may draw from the operating system, as a generator made without a seed does."""
    if callable(item) and module_of(item).startswith(_SEEDED_BY_THE_SYSTEM):
        return origin_of(item) is Origin.FOREIGN
    return item is os.urandom or (package_of(item), type(item).__name__) == ("random", "SystemRandom")
