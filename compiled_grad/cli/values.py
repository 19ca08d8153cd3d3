"""Tensors on the command line: literals as `iree-run-module` spells them, and files."""

import io
import math
import re
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import typer

from .. import tensor_file
from ..exporting.hal import element_type
from ..files import write_whole
from ..ir.errors import ArgumentError
from ..ir.types import DTYPES, Array, DType, as_element, bfloat16, bool_, dtype_of, limits_of

_DTYPES = {element_type(dtype): dtype for dtype in DTYPES.values()}
_DTYPES |= {f"s{name}": _DTYPES[name] for name in ("i8", "i16", "i32", "i64")}
_LITERAL = re.compile(r"((?:\d+x)*)([a-z]+\d+)(?:=(.*))?", re.DOTALL)
_FILE = re.compile(r"@?(.+\.(?:npy|npz|safetensors))(?::(.+))?", re.DOTALL)


def read_inputs(specs: Sequence[str], names: Sequence[str]) -> list[Any]:
    """A file of several tensors gives each to the argument of its name. The rest fill the gaps in order."""
    named: dict[str, Array] = {}
    others: list[Any] = []
    for spec in specs:
        if file := _FILE.fullmatch(spec):
            tensors = _read_file(file[1], file[2])
            if tensors.keys() <= set(names) - named.keys():
                named |= tensors
            elif len(tensors) == 1 or all(re.fullmatch(r"arr_\d+", key) for key in tensors):
                others += tensors.values()
            else:
                raise ArgumentError(
                    f"{file[1]} holds {', '.join(tensors)}, and the arguments are {', '.join(names)}",
                    help=f"pick each tensor as in -i {file[1]}:{next(iter(tensors))}",
                )
        else:
            others.append(_parse_literal(spec))
    values = [named[name] if name in named else others.pop(0) for name in names if name in named or others]
    if (given := [name for name in names if name in named]) and len(values) <= names.index(given[-1]):
        raise typer.BadParameter(f"give a value for each argument before `{given[-1]}`", param_hint="--input")
    return values + others


def _read_file(path: str, key: str | None) -> dict[str, Array]:
    try:
        if path.endswith(".safetensors"):
            tensors = {name: value.copy() for name, value in tensor_file.read(path).items()}
        elif isinstance(loaded := np.load(path), np.ndarray):
            tensors = {"": loaded}
        else:
            with loaded:
                tensors = {name: np.asarray(value) for name, value in loaded.items()}
    except (ValueError, EOFError, zipfile.BadZipFile):
        raise ArgumentError(f"{path} is not a whole {Path(path).suffix} file of numbers") from None
    if key is not None and key not in tensors:
        raise ArgumentError(f"{path} has no tensor {key!r}", help=f"it has {', '.join(tensors)}")
    return tensors if key is None else {"": tensors[key]}


def _parse_literal(spec: str) -> Any:
    try:
        if not (literal := _LITERAL.fullmatch(spec)):
            return int(spec) if re.fullmatch(r"[-+]?\d+", spec) else _bare_float(spec)
        if literal[2] not in _DTYPES:
            raise ValueError(f"the element types are {', '.join(_DTYPES)}")
        shape, dtype = tuple(map(int, literal[1].split("x")[:-1])), _DTYPES[literal[2]]
        elements = _elements(literal[3] or "0", dtype)
        if len(elements) == 1 and not (literal[3] or "").startswith("@"):
            return np.full(shape, elements[0], dtype.numpy)
        if len(elements) != math.prod(shape):
            raise ValueError(f"it needs {math.prod(shape)} elements, and has {len(elements)}")
        return elements.reshape(shape)
    except (ValueError, OverflowError) as error:
        raise typer.BadParameter(f"{spec!r}: {error}", param_hint="--input") from None


def _bare_float(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise ValueError(
            "write a number, a literal such as '2xf32=1 2', or a .npy, .npz or .safetensors file"
        ) from None


def _elements(text: str, dtype: DType) -> Array:
    if text.startswith("@"):
        return np.frombuffer(bytearray(Path(text[1:]).read_bytes()), dtype.numpy)
    words = re.findall(r"[^\s,\[\]]+", text)
    if dtype.is_floating_point:
        numbers = list(map(float, words))
        fits = all(math.isinf(as_element(number, dtype)) == math.isinf(number) for number in numbers)
    else:
        numbers, (low, high) = list(map(int, words)), limits_of(dtype)
        fits = all(low <= number <= high for number in numbers)
    if not fits:
        raise ValueError(f"an element is out of the range of {dtype.name}")
    return np.array(numbers, dtype.numpy)


def format_literal(array: Array) -> str:
    """With the fewest digits that read back the same."""
    dtype = dtype_of(array.dtype)
    shown = array.astype({bfloat16: np.float32, bool_: np.uint8}.get(dtype, array.dtype))

    def rows(part: Array) -> str:
        if part.ndim <= 1:
            return " ".join(str(x).removesuffix(".0") for x in part.ravel())
        return "".join(f"[{rows(row)}]" for row in part)

    return f"{''.join(f'{size}x' for size in array.shape)}{element_type(dtype)}={rows(shown)}"


def save(results: Mapping[str, Array], paths: Sequence[Path]) -> None:
    suffixes = [path.suffix for path in paths]
    if suffixes == [".safetensors"]:
        return write_whole(paths[0], tensor_file.encode(results))
    if suffixes != [".npz"] and suffixes != [".npy"] * len(results):
        wanted = f"give one .npz or .safetensors file, or a .npy file for each of: {', '.join(results)}"
        raise typer.BadParameter(wanted, param_hint="--output")
    if any(value.dtype == bfloat16.numpy for value in results.values()):
        raise ArgumentError("NumPy's files cannot hold bfloat16", help="write a .safetensors file")
    if suffixes == [".npz"]:
        return write_whole(paths[0], _npz(results))
    for path, value in zip(paths, results.values()):
        write_whole(path, _npy(value))


def _npy(array: Array) -> bytes:
    np.save(data := io.BytesIO(), array)
    return data.getvalue()


def _npz(arrays: Mapping[str, Array]) -> bytes:
    """`numpy.savez` takes the names as keywords, and so not every name."""
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        for name, array in arrays.items():
            archive.writestr(f"{name}.npy", _npy(array))
    return data.getvalue()
