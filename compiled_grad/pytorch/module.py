"""A module of ours whose code is a PyTorch class's."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any, Self

import torch

from .. import nn
from ..core.devices import device
from ..nn.module import Module
from ..nn.quantization import dequantized
from .boundary import call_torch
from .copying import imported, written_back
from .twins import CLASS, is_theirs
from .wrappers import our_constant


class TorchModule(Module):
    """What `from_torch` returns. The attributes and methods of the PyTorch module are its own."""

    _torch_class: Any
    _own_forward: Callable[..., Any] | None = None

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """So that `isinstance` finds a layer by PyTorch's class, and by ours of the same name."""
        return _apparent_class(vars(self)[CLASS]) if CLASS in vars(self) else type(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return object.__new__, (type(self),), self.__getstate__()

    def __parts__(self) -> list[str]:
        return [*vars(self), "_hooks", "_own_forward"]

    @property
    def forward(self) -> Callable[..., Any]:
        """With the signature of the PyTorch class's."""
        return self._own_forward or self._method("forward", _forward)

    @forward.setter
    def forward(self, function: Callable[..., Any]) -> None:
        self._own_forward = function

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, imported(value) if is_theirs(value) else value)

    def add_module(self, name: str, module: Any) -> None:
        """Set a submodule under a name that is computed. One of PyTorch's is imported."""
        super().add_module(name, imported(module) if is_theirs(module) else module)

    def _method(self, name: str, call: Callable[..., Any]) -> Callable[..., Any]:
        def method(module: Module, /, *args: Any, **keywords: Any) -> Any:
            return call_torch(call, module, *args, **keywords)

        method.__wrapped__ = getattr(self._torch_class, name)  # type: ignore[attr-defined]
        return MethodType(method, self)

    def __getattr__(self, name: str) -> Any:
        theirs = vars(self).get(CLASS)
        if theirs is None or name.startswith("__") or name in self._quantized:
            return super().__getattr__(name)
        member = inspect.getattr_static(theirs, name, None)
        if (
            hasattr(member, "__get__")
            and not isinstance(member, property)
            and callable(getattr(theirs, name))
        ):
            return self._method(
                name, lambda twin, /, *args, **keywords: getattr(twin, name)(*args, **keywords)
            )
        if not hasattr(theirs, name) and theirs.__getattr__ is torch.nn.Module.__getattr__:
            return super().__getattr__(name)
        found = call_torch(getattr, self, name)
        if isinstance(found, torch.device):
            return next(self.parameters()).device if any(True for _ in self.parameters()) else device("cpu")
        return our_constant(found) if isinstance(found, torch.dtype) else found

    def train(self, mode: bool = True) -> Self:
        """The PyTorch class's own, which may keep parts of the model in their mode."""
        call_torch(operator.methodcaller("train", mode), self)
        return self

    def __repr__(self) -> str:
        return call_torch(repr, self)  # type: ignore[no-any-return]

    def to_torch(self) -> Any:
        """Make the module that this came from like this one, and return it. A copy gets a new module."""
        with dequantized(self):
            return written_back(self)


def _forward(twin: Any, /, *args: Any, **keywords: Any) -> Any:
    """Call the twin with PyTorch's hooks. Ours have run already."""
    vars(twin).pop("_compiled_call_impl", None)
    return twin(*args, **keywords)


class TorchContainer(TorchModule):
    """A `Sequential`, a `ModuleList` or their like."""

    def __len__(self) -> int:
        return call_torch(len, self)  # type: ignore[no-any-return]

    def __iter__(self) -> Iterator[Any]:
        yield from call_torch(list, self)

    def __getitem__(self, key: Any) -> Any:
        return call_torch(operator.getitem, self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        call_torch(operator.setitem, self, key, value)

    def __delitem__(self, key: Any) -> None:
        call_torch(operator.delitem, self, key)


class _Apparent:
    """The first base of a class that only `isinstance` sees. It keeps the others from hearing of that."""

    def __init_subclass__(cls) -> None:
        pass


@functools.lru_cache(maxsize=1 << 10)
def _apparent_class(theirs: type) -> type:
    names = (base.__name__ for base in theirs.__mro__ if base.__module__.startswith("torch.nn."))
    ours = next(getattr(nn, name) for name in names if hasattr(nn, name))
    return type(theirs.__name__, (_Apparent, theirs, ours), {"__module__": theirs.__module__})
