"""What a module says about itself.

The manifest follows IREE's own bytes, where IREE ignores it, and ends with a checksum of the whole file. So
it can be read, and damage found, before any of the module's code is loaded.
"""

import hashlib
import json
import os
from typing import Any, Literal, NotRequired, TypedDict

from ..files.atomic import PathLike
from ..ir.errors import ArgumentError, UnsupportedError
from ..ir.types import DTYPES

FORMAT = 2
_MARK = b"compiled_grad"
_LENGTH_BYTES, _DIGEST_BYTES = 8, 32

Role = Literal["parameter", "buffer", "optimizer", "learning rate"]
Span = tuple[int, int]  # where some bytes start and stop in the file


class TensorInfo(TypedDict):
    """The name and type of an argument or a result."""

    name: str
    dtype: str
    shape: list[int | str]  # a string is a size that is known only at run time
    is_complex: NotRequired[bool]  # then the dtype and the shape are those of its pairs; since format 2


class StateInfo(TensorInfo):
    """A tensor of the module's state."""

    role: Role


class FunctionInfo(TypedDict):
    """What one function takes and returns."""

    arguments: list[TensorInfo]
    results: list[TensorInfo]
    written: list[int]  # the arguments whose new contents follow the results
    takes: dict[str, Any]  # how each Python parameter nests the arguments: see `nesting`
    returns: Any
    forward: str | None  # for a backward, the function that must run first
    stack: NotRequired[int]  # the most bytes that one of its kernels takes there


class Manifest(TypedDict):
    """The JSON that a module carries."""

    format: int
    iree: str
    targets: dict[str, list[str]]  # the variants of each, best first
    parallel: bool  # whether several cores are worth waking
    functions: dict[str, FunctionInfo]
    state: list[StateInfo]
    weights: str | None  # the file of the first state, from the module's folder
    caches: NotRequired[list[str]]  # the state that starts as zeros, and is not in that file; since format 2
    unused: NotRequired[list[str]]  # see `Bundle`; since format 2
    failures: list[tuple[str, str]]  # the kind and the text of each check and guard
    source: Span  # see `source`


def describe(tensor: TensorInfo) -> str:
    dtype, shape = as_given(tensor)
    return f"{dtype}[{', '.join(map(str, shape))}]"


def as_given(tensor: TensorInfo) -> tuple[str, list[int | str]]:
    """The dtype and the shape of a caller's array."""
    if tensor.get("is_complex"):
        return DTYPES[tensor["dtype"]].to_complex().name, tensor["shape"][:-1]
    return tensor["dtype"], tensor["shape"]


def with_detail(text: str, detail: str) -> str:
    """A failure's message, completed. The lines after it quote the user, and stay as they are."""
    message, newline, rest = text.partition("\n")
    return message.replace("{detail}", detail) + newline + rest


def seal(code: bytes, manifest: Manifest) -> bytes:
    text = json.dumps(manifest).encode()
    body = b"".join([code, text, len(text).to_bytes(_LENGTH_BYTES, "little")])
    return b"".join([body, hashlib.sha256(body).digest(), _MARK])


def unseal(path: PathLike) -> tuple[memoryview, Manifest]:
    """A file's code and manifest."""
    with open(name := os.fspath(path), "rb") as file:
        length = file.seek(max(0, file.seek(0, os.SEEK_END) - len(_MARK)))
        if file.read(len(_MARK)) != _MARK:
            raise ArgumentError(
                f"{name} is not a whole module: it was cut off, or compiled_grad did not write it",
                help="copy it again, or make one with compiled_grad.export",
            )
        file.seek(0)
        data = memoryview(bytearray(length))  # in which the loader links the code
        file.readinto(data)
    body, digest = data[:-_DIGEST_BYTES], data[-_DIGEST_BYTES:]
    if hashlib.sha256(body).digest() != digest:
        raise ArgumentError(f"{name} is damaged: its checksum does not match", help="copy it again")
    start = len(body) - _LENGTH_BYTES - int.from_bytes(body[-_LENGTH_BYTES:], "little")
    manifest: Manifest = json.loads(bytes(body[start:-_LENGTH_BYTES]))
    if manifest["format"] not in range(1, FORMAT + 1):
        raise UnsupportedError(
            f"{name} has format {manifest['format']}, and this compiled_grad reads formats up to {FORMAT}",
            help="load it with the version that exported it",
        )
    return body[:start], manifest
