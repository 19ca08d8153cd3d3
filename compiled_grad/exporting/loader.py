"""Run an exported module. This needs IREE's runtime and NumPy, and no compiler."""

import functools
import importlib.metadata
import os
import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import iree.runtime as iree
import numpy as np

from ..files import safetensors
from ..files.atomic import PathLike, write_whole
from ..ir.errors import (
    ArgumentError,
    ArgumentTypeError,
    Error,
    ProgramError,
    UnknownNameError,
    UnsupportedError,
)
from ..ir.primitives.control import FAILURES
from ..ir.types import DTYPES, TENSOR_DTYPES, Array, complex_of, pairs_of, uint8
from ..runtime import team, vulkan
from ..runtime.call_lock import CallLock
from ..runtime.device import device, instance, usable_driver
from ..runtime.stack import require_stack
from . import nesting
from .manifest import Manifest, TensorInfo, as_given, describe, unseal, with_detail
from .transfer import Transfer

_UNSTATED_STACK = 92 << 10  # bytes, for a module that does not say: what the largest product takes


def load_module(
    path: PathLike, *, target: str | None = None, weights: PathLike | None = None
) -> "ExportedModule":
    """Load a file that `export` wrote. It holds native code, so load it only from a source that you trust.

    `target` is by default the first that the module was exported for. `weights` is a safetensors file to
    take the whole state from.
    """
    code, manifest = unseal(path)
    _require_version(manifest, os.fspath(path))
    target = target or next(iter(manifest["targets"]))
    if target not in manifest["targets"]:
        raise ArgumentError(
            f"{os.fspath(path)} has no code for {target!r}, only for {', '.join(manifest['targets'])}",
            help="name that target when exporting",
        )
    if beside := manifest["weights"]:
        return ExportedModule(code, manifest, target, weights or Path(path).parent / beside)
    module = ExportedModule(code, manifest, target, None)
    if weights:
        module.load_state(weights)
    return module


class ExportedModule:
    """Each exported function is a method, which takes and returns NumPy arrays."""

    def __init__(self, code: memoryview, manifest: Manifest, target: str, weights: PathLike | None) -> None:
        self._manifest, self._calls, self._process = manifest, CallLock(), os.getpid()
        self._tensors = {tensor["name"]: tensor for tensor in manifest["state"]}
        has_team = target == "cpu" and team.link_in_place(code)
        needs_pool = manifest["parallel"] and team.size() > 1 and not has_team
        cpu_driver = "local-task" if needs_pool else "local-sync"
        self._driver = usable_driver(cpu_driver if target == "cpu" else target)
        self._transfer = Transfer(device(self._driver), target == "cpu")
        self._caches = manifest.get("caches", [])
        modules = [iree.create_hal_module(instance(), device(self._driver))]
        given, derived = self._read_state(weights, whole=True) if weights else ({}, [])
        if weights:
            index = iree.ParameterIndex()
            for name in derived:  # zeros, until they are filled below. IREE takes a name's first entry.
                index.add_splat(name, np.zeros(1, np.uint8), given[name].nbytes)
            contents = Path(weights).read_bytes()  # on Windows, IREE opens no path that is not ASCII
            index.load_from_file_handle(iree.FileHandle.wrap_memory(contents), "safetensors")
            modules.append(iree.create_io_parameters_module(instance(), index.create_provider(scope="model")))
        try:
            self._code = iree.VmModule.copy_buffer(instance(), code)
            self._context = iree.VmContext(instance(), [*modules, self._code])
        except (RuntimeError, ValueError) as error:
            raise ProgramError(f"the module cannot be loaded: {_reason(error)}") from None
        if has_team:
            team.admit(self._context, self)
        if target == "vulkan" and (setter := self._code.lookup_function("_set_buffer_range")):
            (limit := iree.VmVariantList(1)).push_int(vulkan.buffer_range())
            self._context.invoke(setter, limit, iree.VmVariantList(0))
        if filled := {name: given[name] for name in (*self._caches, *derived) if name in given}:
            self.load_state(filled, strict=False)

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *self._manifest["functions"]})

    def __getattr__(self, name: str) -> Callable[..., Any]:
        functions = {} if name.startswith("_") else self._manifest["functions"]
        if name not in functions:
            raise UnknownNameError(
                f"the module has no function `{name}`", help=f"it has {', '.join(functions)}"
            )
        return functools.partial(self._call, name)

    def __repr__(self) -> str:
        return f"<module of {', '.join(self._manifest['functions'])} on {self._driver}>"

    def set_learning_rate(self, rate: float | Sequence[float]) -> None:
        """One rate for every parameter group, or one for each."""
        if "set_learning_rate" not in self._manifest["functions"]:
            raise ProgramError("the module has no learning rate: none of its functions steps an optimizer")
        (count,) = self._manifest["functions"]["set_learning_rate"]["arguments"][0]["shape"]
        rates = np.asarray(rate, np.float64)
        self._call("set_learning_rate", rates if rates.ndim else np.full(int(count), rates))

    def state(self, *, trainable: bool = False) -> dict[str, Array]:
        """A copy of all the state, or of only the parameters that require grad."""
        found = self._stored_state()
        return {
            name: _for_caller(found[name], x)
            for name, x in self._tensors.items()
            if not trainable or x["role"] == "parameter"
        }

    def _stored_state(self) -> dict[str, Array]:
        with self._calls.lock:
            (file,) = self._invoke("get_state", [])
            return safetensors.decode(self._transfer.receive(file, uint8))

    def save_state(self, path: PathLike, *, trainable: bool = False) -> None:
        """Write `state()` as a safetensors file."""
        write_whole(path, safetensors.encode(self.state(trainable=trainable)))

    def load_state(self, source: PathLike | Mapping[str, Any], *, strict: bool = True) -> None:
        """Restore the state from a safetensors file or a dict. Unless `strict`, tensors may be left out."""
        if isinstance(source, Mapping):
            new = self._require_state(source, "the dict", strict)
        else:
            new = self._read_state(source, strict)[0]
        for name in self._caches if strict else ():
            spec = self._tensors[name]
            new.setdefault(name, np.zeros([int(size) for size in spec["shape"]], DTYPES[spec["dtype"]].numpy))
        with self._calls.lock:
            whole = new if len(new) == len(self._tensors) else self._stored_state() | new
            self._invoke("set_state", [np.frombuffer(safetensors.encode(whole), np.uint8)])

    def _read_state(self, path: PathLike, whole: bool) -> tuple[dict[str, Array], list[str]]:
        """Also the names whose bytes the file does not hold as they are."""
        stored, ties = safetensors.read_with_ties(path)
        derived = {name: stored[home] for name, home in ties.items() if name in self._tensors}
        homes = {ties[name] for name in derived}
        given = {x: stored[x] for x in stored if x in self._tensors or x not in homes} | derived
        for name, spec in self._tensors.items():  # the first release counted an optimizer's steps in int64
            is_count = spec["role"] == "optimizer" and name.endswith(".steps") and name in given
            if is_count and given[name].dtype == np.int64:
                given[name] = derived[name] = given[name].astype(spec["dtype"])
        return self._require_state(given, os.fspath(path), whole), list(derived)

    def _require_state(self, given: Mapping[str, Any], source: str, whole: bool) -> dict[str, Array]:
        unused = set(self._manifest.get("unused", ())) - self._tensors.keys()
        given = {name: value for name, value in given.items() if name not in unused}
        if unknown := [name for name in given if name not in self._tensors]:
            raise ArgumentError(f"{source} has {_some(unknown)}, which the module's state has not")
        missing = [name for name in self._tensors if name not in given and name not in self._caches]
        if whole and missing:
            raise ArgumentError(
                f"{source} lacks {_some(missing)} of the module's state",
                help="load_state(..., strict=False) restores a part",
            )
        return {name: _as_array(value, self._tensors[name], source) for name, value in given.items()}

    def _call(self, name: str, /, *args: Any, **keywords: Any) -> Any:
        signature = self._manifest["functions"][name]
        require_stack(signature.get("stack", _UNSTATED_STACK))
        takes, specs, written = signature["takes"], signature["arguments"], signature["written"]
        given = dict(zip(takes, args)) | keywords
        if len(args) + len(keywords) != len(takes) or given.keys() != takes.keys():
            raise ArgumentTypeError(f"`{name}` takes the arguments ({', '.join(takes)})")
        values = [x for key, shape in takes.items() for x in nesting.take(shape, given[key], key)]
        arrays = [_as_array(value, spec, f"`{name}`") for value, spec in zip(values, specs)]
        for number in written:
            _require_writable(values, number, f"`{name}` writes to `{specs[number]['name']}`")
        returned = [*signature["results"], *(specs[n] for n in written)]
        types = [DTYPES[spec["dtype"]] for spec in returned]
        with self._calls.lock:
            received = list(map(self._transfer.receive, self._invoke(name, arrays), types))
        results = map(_for_caller, received, returned)
        result = nesting.fill(signature["returns"], results)
        for number, contents in zip(written, results):
            values[number][...] = contents
        return result

    def _invoke(self, name: str, arrays: Sequence[Array]) -> list[Any]:
        if self._driver != "local-sync" and os.getpid() != self._process:
            raise ProgramError("this module was loaded before the process forked", help="load it again")
        usable_driver(self._driver)
        arguments, results = iree.VmVariantList(len(arrays)), iree.VmVariantList(1)
        for array in arrays:
            arguments.push_ref(self._transfer.send(array).ref)
        try:
            self._calls.invoke(self._context, self._code.lookup_function(name), arguments, results)
        except (RuntimeError, ValueError, IndexError) as error:
            raise self._failure(name, error) from None
        return [results.get_as_object(i, iree.HalBufferView) for i in range(len(results))]

    def _failure(self, name: str, error: Exception) -> Error:
        found = iree.VmVariantList(2)
        self._calls.invoke(
            self._context, self._code.lookup_function("_last_failure"), iree.VmVariantList(0), found
        )
        if number := found.get_variant(0):
            kind, text = self._manifest["failures"][number - 1]
            return FAILURES[kind](with_detail(text, str(found.get_variant(1))))
        message = f"`{name}`: {_reason(error)}"
        return ArgumentError(message) if isinstance(error, ValueError) else ProgramError(message)


def _require_version(manifest: Manifest, path: str) -> None:
    wanted, installed = manifest["iree"], importlib.metadata.version("iree-base-runtime")
    if wanted.split(".")[:2] != installed.split(".")[:2]:
        raise UnsupportedError(
            f"{path} was compiled by IREE {wanted}, and the installed runtime is {installed}",
            help=f"pip install iree-base-runtime=={wanted}, or rebuild the module: "
            f"compiled-grad compile {shlex.quote(path)} -o new.vmfb",
        )


def _reason(error: Exception) -> str:
    """IREE's message, without its C source line and its stack."""
    return re.sub(
        r"^.*?[A-Z_]{5,}; |;\s*($|while invoking|\[ ?0\]|stack:).*", "", str(error), flags=re.DOTALL
    )


def _some(names: Sequence[str]) -> str:
    return f"`{names[0]}` and {len(names) - 1} more" if len(names) > 1 else f"`{names[0]}`"


def _for_caller(array: Array, spec: TensorInfo) -> Array:
    return complex_of(array) if spec.get("is_complex") else array


def _as_array(value: Any, spec: TensorInfo, owner: str) -> Array:
    """An array must have the very dtype. Python's numbers and lists take it, if it is of their kind."""
    array, (name, shape) = np.asarray(value), as_given(spec)
    if "role" in spec and array.dtype.kind == "f":  # the file of weights that `export` writes has pairs
        name, shape = spec["dtype"], spec["shape"]
    dtype = TENSOR_DTYPES[name]
    rounds = dtype.part.is_floating_point
    kinds = "fiub" + "c" * dtype.is_complex if rounds else "b" if name == "bool" else "iub"
    if type(value) in (bool, int, float, complex, list, tuple) and array.dtype.kind in kinds:
        converted = array.astype(dtype.numpy)
        array = converted if rounds or (converted == array).all() else array
    same_shape = array.ndim == len(shape) and all(
        isinstance(wanted, str) or wanted == size for wanted, size in zip(shape, array.shape)
    )
    if array.dtype != dtype.numpy or not same_shape:
        got = describe({"name": "", "dtype": str(array.dtype), "shape": list(array.shape)})
        raise ArgumentError(f"`{spec['name']}` of {owner} must be {describe(spec)}, and is {got}")
    return pairs_of(array) if dtype.is_complex else array


def _require_writable(values: Sequence[Any], number: int, what: str) -> None:
    target = values[number]
    if not isinstance(target, np.ndarray) or not target.flags.writeable:
        raise ArgumentTypeError(f"{what}, which must be a writable NumPy array")
    others = (x for i, x in enumerate(values) if i != number and isinstance(x, np.ndarray))
    if any(np.shares_memory(target, other) for other in others):
        raise ArgumentError(f"{what}, which must not share memory with another argument")
