"""For what native code may use after Python has let go of it, even while the interpreter shuts down."""

import ctypes
from typing import TypeVar

_T = TypeVar("_T")


def retain(item: _T) -> _T:
    """It lives until `release`, or else as long as the process."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(item))
    return item


def release(item: object) -> None:
    ctypes.pythonapi.Py_DecRef(ctypes.py_object(item))
