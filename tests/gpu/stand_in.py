"""Runs the launches that libcuda.c gets. That library imports this module."""

import contextlib
import ctypes
import sys
from collections import Counter
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_uint, c_void_p
from typing import NamedTuple

import numpy as np
from gpu import ptx
from gpu.drivers import FAULT

import compiled_grad as cg

_MOST_MEMORIES = 1 << 14
library = ctypes.CDLL("libcuda.so.1")
_records = []


class Record(NamedTuple):
    """One launch."""

    module: str  # its PTX
    name: str  # of the kernel there
    threads: int
    traffic: Counter  # to and from global memory


@contextlib.contextmanager
def recording():
    """Yields a list, which gets a `Record` of each launch."""
    cg.cuda.synchronize()
    _records.append([])
    try:
        yield _records[-1]
        cg.cuda.synchronize()
    finally:
        _records.pop()


@CFUNCTYPE(c_int, c_char_p, c_char_p, POINTER(c_uint), POINTER(c_void_p))
def _launch(module, name, sizes, parameters):
    """A fault is printed, which fails the test. An error code would spoil IREE's device for the others."""
    try:
        kernel = ptx.parse(module.decode(), name.decode())
        arguments = [
            int.from_bytes(ctypes.string_at(parameters[position], size), sys.byteorder)
            for position, size in enumerate(kernel.parameters.values())
        ]
        table = np.array((ctypes.c_int64 * 2 * _MOST_MEMORIES).in_dll(library, "memories"))
        memories = table[(table[:, 0] != 0) & (table[:, 1] != 0)]
        launch = ptx.Launch(kernel, *sizes[:3], arguments, memories, counts=bool(_records))
        launch.run()
        for record in _records:
            record.append(Record(module.decode(), name.decode(), launch.count, launch.traffic))
    except Exception as error:
        print(FAULT, repr(error), "in", name.decode(), file=sys.stderr, flush=True)
    return 0


c_void_p.in_dll(library, "on_launch").value = ctypes.cast(_launch, c_void_p).value
