"""A nested object as JSON, which refers to its tensors by name.

None, bools, numbers, strings and lists are themselves. All else is an object whose first key says what it is.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import is_dataclass
from types import FunctionType
from typing import Any

import numpy as np

from ..core.devices import device
from ..core.tensor import Size, Tensor, any_state
from ..files.safetensors import METADATA, join
from ..ir.errors import ArgumentTypeError, ProgramError
from ..ir.types import TENSOR_DTYPES, Array, DType
from ..nn import Buffer, Module, Parameter
from ..ops.creation import tensor
from ..ops.exchange import array_of, foreign_array, is_foreign
from ..ops.sparse import SparseTensor
from .allowed import look_up, name_of

_SEQUENCES: dict[str, type] = {"tuple": tuple, "size": Size, "set": set, "bytes": bytes}
_KINDS = {kind: name for name, kind in _SEQUENCES.items()}


class Encoder:
    """Collects the arrays while it encodes. Tensors over the same elements share one."""

    def __init__(self) -> None:
        self.arrays: dict[str, Array] = {}
        self._names: dict[Hashable, str] = {}
        self._objects: dict[int, tuple[int, Any]] = {}  # by id, each with its number
        self._depth = 0  # of modules

    def encode(self, item: Any, path: str) -> Any:
        if isinstance(item, np.generic):
            item = item.item()
        if item is None or type(item) in (bool, int, float, str):
            return item
        if type(item) is complex:
            return {"complex": [item.real, item.imag]}
        if type(item) is list or type(item) in _KINDS:
            parts = [self.encode(part, join(path, i)) for i, part in enumerate(item)]
            return parts if type(item) is list else {_KINDS[type(item)]: parts}
        if isinstance(item, Mapping):
            pairs = [[self.encode(key, path), self.encode(x, join(path, key))] for key, x in item.items()]
            if not isinstance(item, OrderedDict):
                return {"dict": pairs}
            versions = vars(item).get("_metadata")  # of a state_dict's modules
            return {"ordered_dict": pairs} | ({"metadata": self.encode(versions, path)} if versions else {})
        if isinstance(item, DType | device):
            return {"dtype": item.name} if isinstance(item, DType) else {"device": str(item)}
        if isinstance(item, np.ndarray) and not np.ma.isMaskedArray(item):
            return {"array": self._store(item, id(item), path)}
        if isinstance(item, Tensor) and (not self._depth or type(item) in (Tensor, Parameter, Buffer)):
            state = any_state(item)
            elements = state.variable.storage, state.layout, state.is_complex
            name = self._store(array_of(item, "save()"), elements, path)
            return {
                "parameter" if isinstance(item, Parameter) else "tensor": name,
                "requires_grad": item.requires_grad,
            }
        if isinstance(item, SparseTensor):
            return {"sparse": self.encode(vars(item), path)}
        if is_foreign(item):
            place = item.data_ptr(), item.dtype, item.shape, item.stride(), item.is_conj(), item.is_neg()
            return {"tensor": self._store(foreign_array(item), place, path)}
        if isinstance(item, type | FunctionType):
            if self._depth and "<" not in (name := name_of(item)):  # no lambda, and nothing local
                return {"global": name}
        elif isinstance(item, Module) or (self._depth and is_dataclass(item)):
            whole: Any = item
            whole = whole._orig_mod if hasattr(type(item), "__traced__") else whole  # if it is compiled
            if isinstance(attributes := whole.__getstate__() or {}, dict):
                return self._object(whole, attributes, path)
        raise ArgumentTypeError(
            f"only tensors, modules, plain values and containers of them can be saved, and "
            f"{path or 'this'} is a {type(item).__name__}",
            help="save its state_dict()" if hasattr(item, "state_dict") else "save a dict of its fields",
        )

    def _object(self, item: Any, attributes: dict[str, Any], path: str) -> Any:
        if id(item) in self._objects:
            return {"same": self._objects[id(item)][0]}
        self._objects[id(item)] = len(self._objects), item
        self._depth += 1
        node = {"object": name_of(type(item)), "attributes": self.encode(attributes, path)}
        self._depth -= 1
        return node

    def _store(self, array: Array, identity: Hashable, path: str) -> str:
        if identity not in self._names:
            name = path.encode(errors="backslashreplace").decode() or "tensor"
            while name in self.arrays or name == METADATA:
                name += "'"
            self._names[identity], self.arrays[name] = name, array
        return self._names[identity]


def decode(
    structure: Any, arrays: dict[str, Array], place: Callable[[Tensor], Tensor], any_module: bool
) -> Any:
    """Arrays that the structure does not mention, which another tool added, join its outermost dict."""
    own_arrays: dict[str, Array] = {}
    tensors: dict[str, Tensor] = {}
    leaves: dict[tuple[str, str, bool], Tensor] = {}

    objects: list[Any] = []

    def leaf(kind: str, name: str, requires_grad: bool) -> Tensor:
        if name not in tensors:
            tensors[name] = place(tensor(arrays.pop(name)))
        alias = Parameter(tensors[name], False) if kind == "parameter" else tensors[name].detach()
        return leaves.setdefault((kind, name, requires_grad), alias.requires_grad_(requires_grad))

    def build(node: Any) -> Any:
        if not isinstance(node, dict):
            return list(map(build, node)) if isinstance(node, list) else node
        (kind, content), *_ = node.items()
        match kind:
            case "tensor" | "parameter":
                return leaf(kind, content, node.get("requires_grad", False))
            case "array":
                if content not in own_arrays:
                    own_arrays[content] = arrays.pop(content).copy()
                return own_arrays[content]
            case "dict":
                return dict(build(content))
            case "ordered_dict":
                items = OrderedDict(build(content))
                vars(items).update({"_metadata": build(node["metadata"])} if "metadata" in node else {})
                return items
            case "sparse":
                return SparseTensor(**build(content))
            case "global":
                return look_up(content, any_module)
            case "same":
                return objects[content]
            case "object":
                objects.append(item := object.__new__(look_up(content, any_module)))
                getattr(type(item), "__setstate__", _set_attributes)(item, build(node["attributes"]))
                return item
            case "dtype":
                return TENSOR_DTYPES[content]
            case "complex":
                return complex(*content)
            case "device":
                return device(content)
        return _SEQUENCES[kind](build(content))

    loaded = build(structure)
    for name in list(arrays):
        if not isinstance(loaded, dict) or name in loaded:
            raise ProgramError(
                f"the file holds a tensor `{name}`, for which the saved object has no place",
                help="the safetensors library reads all of its tensors by name",
            )
        loaded[name] = leaf("tensor", name, False)
    return loaded


def _set_attributes(item: Any, attributes: dict[str, Any]) -> None:
    vars(item).update(attributes)
