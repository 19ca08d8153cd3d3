"""The safetensors format: the length of a JSON header, the header, and the arrays' bytes."""

import json
import math
import os
from typing import IO, Any

import numpy as np

from ..ir.errors import UnsupportedError
from ..ir.types import DTYPES, Array

_CODES = {"bool": "BOOL", "uint8": "U8", "bfloat16": "BF16"}
_CODES |= {name: f"{name[0].upper()}{8 * DTYPES[name].itemsize}" for name in DTYPES if name not in _CODES}
_DTYPES = {code: DTYPES[name].numpy for name, code in _CODES.items()}
METADATA = "__metadata__"


class Pickled(Exception):
    """The file is a pickle, or a zip archive of one."""


def _bytes_of(array: Array) -> Any:
    return array.reshape(-1).view(np.uint8).data


def write(file: IO[bytes], arrays: dict[str, Array], metadata: dict[str, str]) -> None:
    header: dict[str, Any] = {METADATA: metadata}
    widest_first, end = sorted(arrays.items(), key=lambda entry: -entry[1].itemsize), 0  # so each is aligned
    for name, array in widest_first:
        start, end = end, end + array.nbytes
        header[name] = {"dtype": _CODES[array.dtype.name], "shape": array.shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    file.write(len(text).to_bytes(8, "little") + text)
    for _, array in widest_first:
        file.write(_bytes_of(np.ascontiguousarray(array)))


def read(file: Any) -> tuple[dict[str, Array], dict[str, str]]:
    """Sizes are checked against the file's before any memory is taken."""
    origin, limit = file.tell(), file.seek(0, os.SEEK_END)
    file.seek(origin)
    opening = file.read(9)
    data = origin + 8 + int.from_bytes(opening[:8], "little")
    if opening[8:] != b"{" and opening.startswith((b"PK\x03\x04", b"\x80")):
        raise Pickled
    if opening[8:] != b"{" or not origin + 8 < data <= limit:
        raise ValueError("it has no whole header")
    header = json.loads(b"{" + file.read(data - origin - 9))
    metadata, arrays, end = header.pop(METADATA, None) or {}, {}, 0
    for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        if entry["dtype"] not in _DTYPES:
            raise UnsupportedError(f"{name} is of dtype {entry['dtype']}, and there are no such tensors")
        dtype = _DTYPES[entry["dtype"]]
        start, end = end, end + math.prod(entry["shape"]) * dtype.itemsize
        if entry["data_offsets"] != [start, end] or data + end > limit:
            raise ValueError(f"the bytes of {name} are not where its header says")
        arrays[name] = np.empty(entry["shape"], dtype)
        file.readinto(_bytes_of(arrays[name]))
    return arrays, metadata
