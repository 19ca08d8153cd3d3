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

from ..exporting.hal import element_type
from ..files import safetensors
from ..files.atomic import write_whole
from ..ir.errors import ArgumentError
from ..ir.types import TENSOR_DTYPES, Array, DType, as_element, bfloat16, bool_, dtype_of, float64, limits_of

_NAMES = {x: f"c{8 * x.itemsize}" if x.is_complex else element_type(x) for x in TENSOR_DTYPES.values()}
_DTYPES = {name: dtype for dtype, name in _NAMES.items()}
_DTYPES |= {f"s{name}": _DTYPES[name] for name in ("i8", "i16", "i32", "i64")}
_LITERAL = re.compile(r"((?:\d+x)*)([a-z]+\d+)(?:=(.*))?", re.DOTALL)
_WORD = re.compile(r"[^\s,\[\]]+")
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


def read_sizes(specs: Sequence[str]) -> dict[str, list[int]]:
    """Each is spelled as in `batch=0,1`."""
    sizes: dict[str, list[int]] = {}
    for spec in specs:
        if not (found := re.fullmatch(r"(\w+)=(\d{1,18}(?:,\d{1,18})*)", spec)):
            raise typer.BadParameter(f"{spec!r} is not spelled as in batch=0,1", param_hint="--special-sizes")
        sizes.setdefault(found[1], []).extend(map(int, found[2].split(",")))
    return sizes


def _read_file(path: str, key: str | None) -> dict[str, Array]:
    try:
        if path.endswith(".safetensors"):
            stored, ties = safetensors.read_with_ties(path)
            tied = {name: stored[home] for name, home in ties.items()}
            tensors = {name: value.copy() for name, value in (stored | tied).items()}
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
        text = "0" if literal[3] is None else literal[3].strip()
        elements = _elements(text, dtype)
        if _WORD.fullmatch(text) and not text.startswith("@"):
            return np.full(shape, elements[0], dtype.numpy)
        if len(elements) != math.prod(shape):
            raise ValueError(f"it needs {math.prod(shape)} elements, and has {len(elements)}")
        if not text.startswith("@"):
            _require_rows(text, shape)
        return elements.reshape(shape)
    except (ValueError, OverflowError) as error:
        raise typer.BadParameter(f"{spec!r}: {error}", param_hint="--input") from None


def _bare_float(text: str) -> float:
    try:
        number = float(text)
    except ValueError:
        raise ValueError(
            "write a number, a literal such as '2xf32=1 2', or a .npy, .npz or .safetensors file"
        ) from None
    if not _fits(text, number, float64):
        raise ValueError("it is out of the range of float64")
    return number


def _fits(word: str, number: float, dtype: DType) -> bool:
    """Whether a number that was read from the word stays finite, unless it was meant not to."""
    return "inf" in word.lower() or not math.isinf(as_element(number, dtype))


def _require_rows(text: str, shape: tuple[int, ...]) -> None:
    """Each pair of brackets must hold a whole row, or a whole block of rows. So must the lines of a table."""
    lengths = [length for line in text.splitlines() if (length := len(_WORD.findall(line)))]
    is_table = "[" not in text and len(shape) > 1 and len(set(lengths)) == 1 and lengths[0] > 1
    rows, opened, count = [(0, lengths[0])] if is_table else [], [], 0
    for token in re.findall(rf"[\[\]]|{_WORD.pattern}", text):
        if token == "[":
            opened.append(count)
        elif token != "]":
            count += 1
        elif opened:
            rows.append((start := opened.pop(), count - start))
        else:
            raise ValueError("a ] has no [")
    if opened:
        raise ValueError("a [ has no ]")
    blocks = {math.prod(shape[axis:]) for axis in range(len(shape) or 1)}
    for start, length in rows:
        if length not in blocks or (length and start % length):
            raise ValueError(f"the row of {length} from element {start + 1} does not fit the shape {shape}")


def _elements(text: str, dtype: DType) -> Array:
    if text.startswith("@"):
        return np.frombuffer(bytearray(Path(text[1:]).read_bytes()), dtype.numpy)
    words = _WORD.findall(text)
    numbers: list[Any]
    if dtype.is_complex:
        numbers = list(map(complex, words))
        parts = ((word, part) for word, x in zip(words, numbers) for part in (x.real, x.imag))
        fits = all(_fits(word, part, dtype.part) for word, part in parts)
    elif dtype.is_floating_point:
        numbers = list(map(float, words))
        fits = all(_fits(word, number, dtype) for word, number in zip(words, numbers))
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
            return " ".join(str(x).removesuffix(".0").strip("()") for x in part.ravel())
        return "".join(f"[{rows(row)}]" for row in part)

    return f"{''.join(f'{size}x' for size in array.shape)}{_NAMES[dtype]}={rows(shown)}"


def save(results: Mapping[str, Array], paths: Sequence[Path]) -> None:
    suffixes = [path.suffix for path in paths]
    if suffixes == [".safetensors"]:
        return write_whole(paths[0], safetensors.encode(results))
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
