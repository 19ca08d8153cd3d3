"""The safetensors format. A module's own code writes it too, and the loader may need no other package."""

import itertools
import json
import math
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..ir.errors import ArgumentError
from ..ir.types import DTYPES, Array, DType, dtype_of
from .files import PathLike

_LENGTH_BYTES = 8


def _code(dtype: DType) -> str:
    special = {"bool": "BOOL", "bfloat16": "BF16"}
    return special.get(dtype.name, f"{dtype.name[0].upper()}{8 * dtype.itemsize}")


_DTYPES = {_code(dtype): dtype.numpy for dtype in DTYPES.values()}


def arrange(tensors: Mapping[str, Array]) -> tuple[bytes, dict[str, int]]:
    """The header, and where each tensor starts in the file. The widest go first, so all are aligned."""
    names = sorted(tensors, key=lambda name: (-tensors[name].itemsize, name))
    starts = dict(zip(names, itertools.accumulate((tensors[name].nbytes for name in names), initial=0)))
    entries = {
        name: {
            "dtype": _code(dtype_of(tensors[name].dtype)),
            "shape": tensors[name].shape,
            "data_offsets": [start, start + tensors[name].nbytes],
        }
        for name, start in starts.items()
    }
    text = json.dumps(entries, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    header = len(text).to_bytes(_LENGTH_BYTES, "little") + text
    return header, {name: len(header) + start for name, start in starts.items()}


def encode(tensors: Mapping[str, Array]) -> bytes:
    header, starts = arrange(tensors)
    return b"".join([header, *(tensors[name].tobytes() for name in starts)])


def decode(data: Array) -> dict[str, Array]:
    """Views of the file's bytes."""
    end = _LENGTH_BYTES + int.from_bytes(data[:_LENGTH_BYTES].tobytes(), "little")
    entries = json.loads(data[_LENGTH_BYTES:end].tobytes())
    return {name: _tensor(data[end:], entry) for name, entry in entries.items() if name != "__metadata__"}


def _tensor(data: Array, entry: dict[str, Any]) -> Array:
    (start, stop), dtype = entry["data_offsets"], _DTYPES[entry["dtype"]]
    if start < 0 or stop - start != math.prod(entry["shape"]) * dtype.itemsize:
        raise ValueError("a tensor's offsets do not fit its shape")
    return data[start:stop].view(dtype).reshape(entry["shape"])


def read(path: PathLike) -> dict[str, Array]:
    """The tensors are mapped, so looking at their types reads none of their elements."""
    try:
        return decode(np.asarray(np.memmap(path, np.uint8, "r")))
    except (ValueError, KeyError, TypeError, AttributeError):
        raise ArgumentError(
            f"{os.fspath(path)} is not a whole safetensors file of supported dtypes"
        ) from None
