"""PyTorch's functions and methods, each with ours of the same name."""

import functools
import inspect
import operator
from collections.abc import Callable, Collection
from types import FunctionType, GetSetDescriptorType, MethodWrapperType
from typing import Any

import torch

from .. import autograd, fft, linalg, signal, special
from ..core.tensor import Tensor
from ..ir.errors import UnsupportedError
from ..nn import functional, init
from ..ops import FUNCTIONS
from . import recurrent

Function = Callable[..., Any]
_DEVICE = "device", "is_cpu", "is_cuda", "get_device"  # PyTorch answers these: the code sees only the CPU


def _to(tensor: Tensor, *args: Any, **keywords: Any) -> Any:
    given = [x for x in args if not isinstance(x, str | torch.device | None) and type(x) is not int]
    return tensor.to(*given, **keywords) if given or keywords else tensor


def _type(tensor: Tensor, dtype: Any = None, non_blocking: bool = False) -> Any:
    if isinstance(dtype, type):  # as in torch.FloatTensor
        dtype = f"torch.{dtype.__name__}"
    return tensor.type(dtype)


def _storage(tensor: Tensor) -> None:
    raise UnsupportedError("this needs a storage of PyTorch's", help="call it on what to_torch() returns")


def _method(name: str) -> Function:
    """Looked up on the tensor, since its class may have its own."""
    return lambda tensor, *args, **keywords: getattr(tensor, name)(*args, **keywords)


def _setter(name: str) -> Function:
    return lambda tensor, value: setattr(tensor, name, value)


SPECIAL: dict[Any, Function] = {torch.Tensor.to: _to, torch.Tensor.type: _type, **recurrent.FUNCTIONS}
SPECIAL |= dict.fromkeys([torch.Tensor.cpu, torch.Tensor.cuda], lambda tensor, *_, **__: tensor)
SPECIAL |= dict.fromkeys([torch.Tensor.storage, torch.Tensor.untyped_storage], _storage)


@functools.cache
def _table() -> dict[Any, Function]:
    table: dict[Any, Function] = {}
    modules = {
        torch.nn.functional: functional,
        torch.nn.init: init,
        torch.fft: fft,
        torch.linalg: linalg,
        torch.signal.windows: signal.windows,
        torch.special: special,
    }
    for theirs, ours in (*modules.items(), (torch.autograd, autograd)):
        table |= {
            getattr(theirs, name): getattr(ours, name) for name in ours.__all__ if hasattr(theirs, name)
        }
    table |= {getattr(torch, name): ours for name, ours in FUNCTIONS.items() if hasattr(torch, name)}
    for name in (name for name in dir(Tensor) if hasattr(torch.Tensor, name) and name not in _DEVICE):
        member = getattr(torch.Tensor, name)
        if isinstance(member, GetSetDescriptorType):
            table |= {member.__get__: operator.attrgetter(name), member.__set__: _setter(name)}
        elif callable(member):
            table[member] = _method(name)
    return table | SPECIAL


def find(func: Any, keywords: Collection[str] = ()) -> Function | None:
    """If ours lacks an option of a function that is written in Python, that code runs instead."""
    ours = _table().get(func)
    if ours and keywords and getattr(func, "__module__", "") == "torch.nn.functional":
        names = _parameters(ours)
        return ours if names is None or names.issuperset(keywords) else None
    return ours


@functools.cache
def _parameters(ours: Function) -> set[str] | None:
    parameters = inspect.signature(ours).parameters.values()
    return None if any(x.kind is x.VAR_KEYWORD for x in parameters) else {x.name for x in parameters}


def is_attribute(func: Any) -> bool:
    return isinstance(func, MethodWrapperType)


def without_defaults(func: Any, keywords: dict[str, Any]) -> dict[str, Any]:
    """A function that is written in Python passes on all of its options, also those that we do not have."""
    if type(func) is not FunctionType:
        return keywords
    defaults = _defaults(func)
    return {name: x for name, x in keywords.items() if x is not defaults.get(name, keywords)}


@functools.cache
def _defaults(func: Function) -> dict[str, Any]:
    return {name: x.default for name, x in inspect.signature(func, follow_wrapped=False).parameters.items()}
