"""`save` and `load`: nested containers of tensors and plain values, in safetensors files."""

import contextlib
import json
import os
from typing import IO, Any

import numpy as np

from .. import tensor_file, tree
from ..devices import check_device
from ..files import replacing
from ..ir.errors import ProgramError
from ..tensors import Tensor
from .structure import Encoder, decode

__all__ = ["load", "save"]

_VERSION = "1"
_VERSION_KEY, _STRUCTURE_KEY = "compiled_grad.version", "compiled_grad.structure"

File = str | os.PathLike[str] | IO[bytes]


def save(obj: Any, f: File) -> None:
    """Write tensors and plain values, nested in containers, as a safetensors file.

    Given a path, the old file stays whole until the new one is.
    """
    encoder = Encoder()
    # PyTorch's libraries ask for "format" before they read a file's tensors.
    metadata = {"format": "pt", _VERSION_KEY: _VERSION, _STRUCTURE_KEY: json.dumps(encoder.encode(obj, ""))}
    with replacing(f) if isinstance(f, str | os.PathLike) else contextlib.nullcontext(f) as file:
        tensor_file.write(file, encoder.arrays, metadata)


def load(f: File, map_location: Any = None, *, weights_only: bool | None = None) -> Any:
    """What `save` was given or, from any other safetensors file, a dict of its tensors."""
    place = map_location.get("cpu") if isinstance(map_location, dict) else map_location
    place = None if callable(place) else check_device(place)
    loaded = _read(f)
    for leaf in tree.flatten(loaded)[0] if place else ():
        if isinstance(leaf, Tensor):
            leaf.data = leaf.data.to(place)
    return loaded


def _read(f: File) -> Any:
    with open(f, "rb") if isinstance(f, str | os.PathLike) else contextlib.nullcontext(f) as file:
        name = getattr(file, "name", "the file")
        opening = file.read(9)
        if opening[8:] != b"{" and opening.startswith((b"PK\x03\x04", b"\x80")):
            raise ProgramError(
                f"{name} is a pickle, as PyTorch's files are, and loading one can run any code",
                help="convert it where PyTorch is installed: "
                'compiled_grad.save(torch.load(path, "cpu", weights_only=True), new_path)',
            )
        try:
            data = opening + file.read() if tensor_file.is_opening(opening) else b""
            arrays, metadata = tensor_file.decode_with_metadata(np.frombuffer(data, np.uint8))
            if (version := metadata.get(_VERSION_KEY, _VERSION)) != _VERSION:
                raise ProgramError(
                    f"{name} has format version {version}, and this release reads version {_VERSION}",
                    help="upgrade compiled_grad",
                )
            flat = {"dict": [[key, {"tensor": key}] for key in arrays]}
            return decode(
                json.loads(metadata[_STRUCTURE_KEY]) if _STRUCTURE_KEY in metadata else flat, arrays
            )
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
            raise ProgramError(f"{name} is damaged, or is no safetensors file: {error}") from None
