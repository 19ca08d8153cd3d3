"""The safetensors format. A module's own code writes it too, and the loader may need no other package."""

import io
import itertools
import json
import math
import os
from collections.abc import Collection, Iterator, Mapping
from typing import IO, Any

import numpy as np

from ..ir.errors import ArgumentError, UnsupportedError
from ..ir.types import TENSOR_DTYPES, Array
from .atomic import PathLike

METADATA = "__metadata__"
STRUCTURE = "compiled_grad.structure"  # in the metadata: see `serialization.structure`
VERSION = "compiled_grad.version"  # in the metadata: that of the structure
_LENGTH_BYTES = 8
_MAX_HEADER = 100_000_000  # bytes, as in the format's own library


_CODES = {
    dtype: {"bool": "BOOL", "bfloat16": "BF16"}.get(
        dtype.name, f"{dtype.name[0].upper()}{8 * dtype.itemsize}"
    )
    for dtype in [*(x.numpy for x in TENSOR_DTYPES.values()), *map(np.dtype, ["uint16", "uint32", "uint64"])]
}
_DTYPES = {code: dtype for dtype, code in _CODES.items()}


def code_of(dtype: np.dtype[Any]) -> str:
    if dtype not in _CODES:
        raise UnsupportedError(
            f"a file holds no arrays of {dtype}", help=f"use one of {', '.join(map(str, _CODES))}"
        )
    return _CODES[dtype]


def arrange(tensors: Mapping[str, Array], metadata: Mapping[str, str] = {}) -> tuple[bytes, dict[str, int]]:
    """The header, and where each tensor starts in the file. The widest go first, so all are aligned."""
    names = sorted(tensors, key=lambda name: (-tensors[name].itemsize, name))
    starts = dict(zip(names, itertools.accumulate((tensors[name].nbytes for name in names), initial=0)))
    entries: dict[str, Any] = {
        name: {
            "dtype": code_of(tensors[name].dtype),
            "shape": tensors[name].shape,
            "data_offsets": [start, start + tensors[name].nbytes],
        }
        for name, start in starts.items()
    }
    entries = {METADATA: metadata} | entries if metadata else entries
    text = json.dumps(entries, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > _MAX_HEADER:
        raise ArgumentError(
            f"a file's names and plain values may take {_MAX_HEADER:,} bytes, and these take {len(text):,}",
            help="keep long lists of numbers in tensors",
        )
    header = len(text).to_bytes(_LENGTH_BYTES, "little") + text
    return header, {name: len(header) + start for name, start in starts.items()}


def write(file: IO[bytes], tensors: Mapping[str, Array], metadata: Mapping[str, str] = {}) -> None:
    header, starts = arrange(tensors, metadata)
    file.write(header)
    for name in starts:
        file.write(np.ascontiguousarray(tensors[name]).reshape(-1).view(np.uint8).data)


def encode(tensors: Mapping[str, Array]) -> bytes:
    write(file := io.BytesIO(), tensors)
    return file.getvalue()


def is_opening(data: bytes) -> bool:
    """Whether a safetensors file can begin with these nine or more bytes."""
    length = int.from_bytes(data[:_LENGTH_BYTES], "little")
    return length <= _MAX_HEADER and data[_LENGTH_BYTES:].startswith(b"{")


def decode_with_metadata(data: Array) -> tuple[dict[str, Array], dict[str, str]]:
    """The tensors are views of the file's bytes."""
    end = _LENGTH_BYTES + int.from_bytes(data[:_LENGTH_BYTES].tobytes(), "little")
    if not is_opening(data[: _LENGTH_BYTES + 1].tobytes()) or end > len(data):
        raise ValueError("it has no whole header")
    entries = json.loads(data[_LENGTH_BYTES:end].tobytes())
    metadata, tensors = entries.pop(METADATA, None) or {}, {}
    body, stop = data[end:], 0
    for name, entry in sorted(entries.items(), key=lambda item: item[1]["data_offsets"]):
        if entry["dtype"] not in _DTYPES:
            raise UnsupportedError(f"{name} is of dtype {entry['dtype']}, and there are no such tensors")
        dtype = _DTYPES[entry["dtype"]]
        start, stop = stop, stop + math.prod(entry["shape"]) * dtype.itemsize
        if entry["data_offsets"] != [start, stop] or stop > len(body):
            raise ValueError(f"the bytes of {name} are not where its header says")
        tensors[name] = body[start:stop].view(dtype).reshape(entry["shape"])
    if stop != len(body):
        raise ValueError("it has bytes that belong to no tensor")
    return tensors, metadata


def decode(data: Array) -> dict[str, Array]:
    return decode_with_metadata(data)[0]


def read(path: PathLike) -> dict[str, Array]:
    return read_with_ties(path)[0]


def read_with_ties(path: PathLike) -> tuple[dict[str, Array], dict[str, str]]:
    """The stored tensors, and their `ties`. They are mapped, so looking at their types reads no elements."""
    try:
        tensors, metadata = decode_with_metadata(np.asarray(np.memmap(path, np.uint8, "r")))
        return tensors, ties(tensors, metadata)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError, UnsupportedError):
        raise ArgumentError(
            f"{os.fspath(path)} is not a whole safetensors file of supported dtypes"
        ) from None


def ties(stored: Collection[str], metadata: Mapping[str, str]) -> dict[str, str]:
    """For each further name of a tensor, the one that it is stored under.

    The format's own library lists them in the metadata, as `save` does. The first release's `save` had them
    only in its structure.
    """
    listed = {key: name for key, name in metadata.items() if key not in ("format", STRUCTURE, VERSION)}
    found, seen = {key: name for key, name in listed.items() if name in stored}, set()
    for place, name in _references(json.loads(metadata.get(STRUCTURE, "null")), ""):
        if name in seen:
            found[place] = name
        seen.add(name)
    return {key: name for key, name in found.items() if key not in stored and name in stored}


def join(path: str, key: Any) -> str:
    return f"{path}.{key}" if path else str(key)


def _references(node: Any, path: str) -> Iterator[tuple[str, str]]:
    """The path of each tensor in a saved structure, with the name that it is stored under."""
    match node:
        case {"tensor": name} | {"parameter": name} | {"array": name}:
            yield path, name
        case {"dict": pairs} | {"ordered_dict": pairs}:
            for key, item in pairs:
                yield from _references(item, join(path, key))
        case {"tuple": items} | {"set": items} | [*items]:
            for position, item in enumerate(items):
                yield from _references(item, join(path, position))
