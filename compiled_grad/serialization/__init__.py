"""`save` and `load`: nested containers of tensors and plain values, in safetensors files."""

import contextlib
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import numpy as np

from ..core.devices import check_device
from ..core.tensor import Tensor
from ..files import safetensors
from ..files.atomic import replacing
from ..ir.errors import ProgramError
from .allowed import add_safe_globals, get_safe_globals, safe_globals
from .structure import Encoder, decode

__all__ = ["add_safe_globals", "get_safe_globals", "load", "safe_globals", "save"]

_VERSION = "1"

File = str | os.PathLike[str] | IO[bytes]


def save(obj: Any, f: File) -> None:
    """Write tensors, modules and plain values, nested in containers, as a safetensors file.

    Given a path, the old file stays whole until the new one is.
    """
    encoder = Encoder()
    structure = json.dumps(encoder.encode(obj, ""))
    # PyTorch's libraries ask for "format" before they read a file's tensors.
    metadata = {"format": "pt", safetensors.VERSION: _VERSION, safetensors.STRUCTURE: structure}
    metadata = safetensors.ties(encoder.arrays, metadata) | metadata  # for readers that skip the structure
    with replacing(f) if isinstance(f, str | os.PathLike) else contextlib.nullcontext(f) as file:
        safetensors.write(file, encoder.arrays, metadata)


def load(f: File, map_location: Any = None, *, weights_only: bool | None = None) -> Any:
    """What `save` was given or, from any other safetensors file or an index of several, a dict of tensors.

    A model's own classes must be among the `safe_globals`. With `weights_only=False` any module's will do.
    """
    if isinstance(f, str | os.PathLike) and os.fspath(f).endswith(".index.json"):
        return _read_shards(Path(f), map_location)
    any_module = weights_only is False
    if not callable(map_location):
        device = check_device(map_location.get("cpu") if isinstance(map_location, dict) else map_location)
        return _read(f, lambda tensor: tensor.to(device), any_module)
    return _read(f, lambda x: x if (moved := map_location(x, "cpu")) is None else moved, any_module)


def _read_shards(index: Path, map_location: Any) -> dict[str, Tensor]:
    try:
        homes = dict(json.loads(index.read_bytes())["weight_map"])
        if any(Path(file).name != file or file.endswith(".json") for file in homes.values()):
            raise ValueError("a shard must be a safetensors file beside the index")
    except (ValueError, TypeError, KeyError) as error:
        raise ProgramError(f"{index} is no index of safetensors files: {error}") from None
    shards = {file: load(index.parent / file, map_location) for file in dict.fromkeys(homes.values())}
    for name, file in homes.items():
        if name not in shards[file]:
            raise ProgramError(f"{index} puts `{name}` in {file}, which does not have it")
    unlisted = {name: tensor for shard in shards.values() for name, tensor in shard.items()}
    return unlisted | {name: shards[file][name] for name, file in homes.items()}


def _read(f: File, place: Callable[[Tensor], Tensor], any_module: bool) -> Any:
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
            data = opening + file.read() if safetensors.is_opening(opening) else b""
            arrays, metadata = safetensors.decode_with_metadata(np.frombuffer(data, np.uint8))
            if (version := metadata.get(safetensors.VERSION, _VERSION)) != _VERSION:
                raise ProgramError(
                    f"{name} has format version {version}, and this release reads version {_VERSION}",
                    help="upgrade compiled_grad",
                )
            structure = json.loads(metadata.get(safetensors.STRUCTURE, '{"dict": []}'))
            return decode(structure, arrays, place, any_module)
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
            raise ProgramError(f"{name} is damaged, or is no safetensors file: {error}") from None
