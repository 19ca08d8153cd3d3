"""A nested object as JSON, which refers to its tensors by name.

None, bools, numbers, strings and lists are themselves. All else is an object whose first key says what it is.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np

from ..core.devices import device
from ..core.tensor import Size, Tensor, state_of
from ..files.safetensors import METADATA, join
from ..ir.errors import ArgumentTypeError, ProgramError
from ..ir.types import DTYPES, Array, DType
from ..nn import Parameter
from ..ops.creation import tensor
from ..ops.exchange import array_of, foreign_array, is_foreign

_SEQUENCES: dict[str, type] = {"tuple": tuple, "size": Size, "set": set, "bytes": bytes}
_KINDS = {kind: name for name, kind in _SEQUENCES.items()}


class Encoder:
    """Collects the arrays while it encodes. Tensors over the same elements share one."""

    def __init__(self) -> None:
        self.arrays: dict[str, Array] = {}
        self._names: dict[Hashable, str] = {}

    def encode(self, item: Any, path: str) -> Any:
        if isinstance(item, np.generic):
            item = item.item()
        if item is None or type(item) in (bool, int, float, str):
            return item
        if type(item) is list or type(item) in _KINDS:
            parts = [self.encode(part, join(path, i)) for i, part in enumerate(item)]
            return parts if type(item) is list else {_KINDS[type(item)]: parts}
        if isinstance(item, Mapping):
            pairs = [[self.encode(key, path), self.encode(x, join(path, key))] for key, x in item.items()]
            return {"ordered_dict" if isinstance(item, OrderedDict) else "dict": pairs}
        if isinstance(item, DType | device):
            return {"dtype": item.name} if isinstance(item, DType) else {"device": str(item)}
        if isinstance(item, np.ndarray) and not np.ma.isMaskedArray(item):
            return {"array": self._store(item, id(item), path)}
        if isinstance(item, Tensor):
            state = state_of(item)
            name = self._store(array_of(item, "save()"), (state.variable.storage, state.layout), path)
            return {
                "parameter" if isinstance(item, Parameter) else "tensor": name,
                "requires_grad": item.requires_grad,
            }
        if is_foreign(item):
            place = item.data_ptr(), item.dtype, item.shape, item.stride()
            return {"tensor": self._store(foreign_array(item), place, path)}
        raise ArgumentTypeError(
            f"only tensors, plain values and containers of them can be saved, and "
            f"{path or 'this'} is a {type(item).__name__}",
            help="save its state_dict()" if hasattr(item, "state_dict") else "save a dict of its fields",
        )

    def _store(self, array: Array, identity: Hashable, path: str) -> str:
        if identity not in self._names:
            name = path.encode(errors="backslashreplace").decode() or "tensor"
            while name in self.arrays or name == METADATA:
                name += "'"
            self._names[identity], self.arrays[name] = name, array
        return self._names[identity]


def decode(structure: Any, arrays: dict[str, Array], place: Callable[[Tensor], Tensor]) -> Any:
    """Arrays that the structure does not mention, which another tool added, join its outermost dict."""
    own_arrays: dict[str, Array] = {}
    tensors: dict[str, Tensor] = {}
    leaves: dict[tuple[str, str, bool], Tensor] = {}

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
            case "dict" | "ordered_dict":
                return (dict if kind == "dict" else OrderedDict)(build(content))
            case "dtype":
                return DTYPES[content]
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
