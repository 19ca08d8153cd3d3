"""DLPack for bfloat16, which NumPy's DLPack refuses. It passes through NumPy labelled as uint16."""

import ctypes
from typing import Any

import numpy as np

from ..ir.types import Array, bfloat16

_UINT, _BFLOAT = 1, 4  # of DLDataTypeCode, in dlpack.h
_POINTER = ctypes.sizeof(ctypes.c_void_p)
# Where the DLTensor starts in each kind of capsule: first, or after a version, two pointers and flags.
_STARTS = {b"dltensor": 0, b"dltensor_versioned": 8 + 2 * _POINTER + 8}
_CODE = _POINTER + 12  # in a DLTensor: after the data, the device and the rank

_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _type_code(capsule: Any) -> ctypes.c_uint8:
    name = _name(capsule)
    return ctypes.c_uint8.from_address(_pointer(capsule, name) + _STARTS[name] + _CODE)


def capsule_of(array: Array, **options: Any) -> Any:
    if array.dtype != bfloat16.numpy:
        return array.__dlpack__(**options)
    capsule = array.view(np.uint16).__dlpack__(**options)
    _type_code(capsule).value = _BFLOAT
    return capsule


class _Relabelled:
    """A DLPack source whose bfloat16 elements are labelled as uint16."""

    def __init__(self, source: Any) -> None:
        self.source, self.is_bfloat = source, False

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self.source.__dlpack__(**options)
        if (code := _type_code(capsule)).value == _BFLOAT:
            code.value, self.is_bfloat = _UINT, True
        return capsule


def array_from(source: Any) -> Array:
    """An array in the memory of anything that has `__dlpack__`."""
    relabelled: Any = _Relabelled(source)
    array = np.from_dlpack(relabelled)
    return array.view(bfloat16.numpy) if relabelled.is_bfloat else array
