"""The per-thread modes that every op consults, and the user's current source line."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import os
import sys
import threading
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from .eager.scope import Scope
    from .graph import Graph
    from .types import DType


def printable(text: str) -> str:
    """For names that users choose, which must not break a line or steer a terminal."""
    return "".join(letter if letter.isprintable() else "?" for letter in text.replace("\t", " "))


class Location(NamedTuple):
    """A line of source."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{printable(self.file)}:{self.line}"


class Context(threading.local):
    """This thread's modes."""

    graph: Graph | None = None  # where ops add their nodes; without one they are evaluated at once
    recording = True  # whether ops keep history for backward
    strict = False  # on_overwrite="error"
    autocast: tuple[tuple[str, DType], ...] = ()  # devices, each with the half type of its products
    location: Location | None = None  # replaces the stack's line, as in a backward pass
    trace: Scope | None = None  # what gives proxies to the tensors that were made outside `graph`
    observer: Any = None  # is told of each saved value and each write, for `explain`
    watch: Any = None  # inside `Function.forward`, is told of each tensor that is made or used
    snapshot: Any = None  # of Python's objects: is told of each name that the traced code computes
    hidden = False  # whether that forward runs again, with a history that its code must not notice
    examples: tuple[Any, ...] = ()  # from each `vmap` that keeps its draws apart: reads the example's number
    is_compiling = is_exporting = False  # what `compiler` tells the user's code
    is_eager = False  # whether compiled functions are just called
    forward_mode = False  # whether `jvp` is running its function, so that a loop keeps no tape
    anomalies = False  # whether ops warn when they make a NaN or an infinity
    op: Any = None  # then, inside one: its name, and the iterations that it runs in
    in_backward = False
    transposing = False  # whether `jvp` will differentiate this backward with respect to its cotangents


context = Context()
# Where NumPy warns of nothing. To enter `np.errstate` takes longer than a small op.
QUIET = contextvars.Context()
QUIET.run(np.seterr, all="ignore")

_OURS = (
    sys.modules["compiled_grad"].__path__[0] + os.sep,
    # In a checkout without links these two lie beside the package, and so may the user's files.
    *(os.path.join(os.path.dirname(os.path.dirname(__file__)), name, "") for name in ("ir", "passes")),
    # These two run between the user's frame and ours: for a mode used as a decorator, and a cached property.
    contextlib.__file__,
    functools.__file__,
)
_NOT_THE_USERS = (*_OURS, os.path.dirname(np.__file__) + os.sep)  # NumPy calls us, as in `memmap[tensor]`


class setting:
    """Change attributes of `context` for the length of a `with` block.

    A generator that Ctrl-C had left suspended would undo its changes whenever it was freed, hence a class.
    """

    __slots__ = ("_before", "_modes")

    def __init__(self, **modes: Any) -> None:
        self._modes = modes

    def __enter__(self) -> None:
        self._before = {name: getattr(context, name) for name in self._modes}
        try:
            vars(context).update(self._modes)
        except KeyboardInterrupt:
            self.__exit__()
            raise

    def __exit__(self, *error: object) -> None:
        vars(context).update(self._before)


def is_library_file(path: str) -> bool:
    return path.startswith(_OURS)


def here() -> Location:
    """The innermost line on the stack that is the user's."""
    if location := context.location:
        return location
    frame = users_frame(sys._getframe(1))
    return tuple.__new__(Location, (frame.f_code.co_filename, frame.f_lineno))


def users_frame(start: FrameType) -> FrameType:
    frame: Any = start
    try:
        while _is_ours[frame.f_code.co_filename]:
            frame = frame.f_back
    except AttributeError:  # the whole stack is ours
        return start
    return frame  # type: ignore[no-any-return]


class _IsOurs(dict[str, bool]):
    """By a file's path. Each op asks once for each frame."""

    def __missing__(self, path: str) -> bool:
        return self.setdefault(path, path.startswith(_NOT_THE_USERS))


_is_ours = _IsOurs()
