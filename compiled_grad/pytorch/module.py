"""A module of ours whose code is a PyTorch class's."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable, Iterator
from types import FunctionType, MethodType
from typing import Any, Self

import torch

from ..autograd.modes import no_grad
from ..core.devices import device
from ..core.tensor import Tensor
from ..guards.blueprint import Blueprint
from ..ir.errors import ArgumentTypeError, ProgramError, UnsupportedError
from ..nn.module import Module
from ..nn.parameter import Parameter
from .boundary import call_torch
from .conversion import Conversion
from .twins import CLASS
from .wrappers import Wrapper, our_constant, real, shared

_BOOKKEEPING = "_is_hf_initialized", "_is_buffer", "_is_param"  # on tensors


class TorchModule(Module):
    """What `from_torch` returns. The attributes and methods of the PyTorch module are its own."""

    _torch_class: Any
    _original: _Original

    def __parts__(self) -> list[str]:
        return [*vars(self), "_hooks"]

    @property
    def forward(self) -> Callable[..., Any]:
        """With the signature of the PyTorch class's."""
        return self._method("forward", _forward)

    def _method(self, name: str, call: Callable[..., Any]) -> Callable[..., Any]:
        def method(module: Module, /, *args: Any, **keywords: Any) -> Any:
            return call_torch(call, module, *args, **keywords)

        method.__wrapped__ = getattr(self._torch_class, name)  # type: ignore[attr-defined]
        return MethodType(method, self)

    def __getattr__(self, name: str) -> Any:
        theirs = vars(self).get(CLASS)
        if theirs is None or name.startswith("__"):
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
        """Write the parameters and buffers into the module that this was made from, and return that."""
        module = self._original.module
        ours, theirs = (
            dict([*x.named_parameters(remove_duplicate=False), *x.named_buffers(remove_duplicate=False)])
            for x in (self, module)
        )
        first, second = _forms(ours), _forms(theirs)
        if differing := [name for name in ours | theirs if first.get(name) != second.get(name)]:
            raise ProgramError(
                f"the PyTorch module differs from this one in {', '.join(differing)}",
                help="make the same change to it first",
            )
        with torch.no_grad():
            for name, tensor in theirs.items():
                value = real(ours[name])
                if tensor.shape == value.shape:
                    tensor.copy_(value)
                else:
                    tensor.data = value.to(tensor.device)
        return module


def _forms(tensors: dict[str, Any]) -> dict[str, Any]:
    """What each is tied to, and the shape of a parameter. A buffer may grow."""
    names: dict[int, str] = {}
    return {
        name: (
            names.setdefault(id(x), name),
            isinstance(x, Parameter | torch.nn.Parameter) and tuple(x.shape),
        )
        for name, x in sorted(tensors.items())
    }


def _forward(twin: Any, /, *args: Any, **keywords: Any) -> Any:
    """With PyTorch's hooks. Ours have run."""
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


class _Original:
    """The PyTorch module. Copies of ours share it, and no guard looks into it."""

    def __init__(self, module: Any) -> None:
        self.module = module

    def __traced__(self) -> tuple[()]:
        return ()

    def __deepcopy__(self, memo: Any) -> _Original:
        return self


def imported(module: Any) -> TorchModule:
    if not isinstance(module, torch.nn.Module):
        raise ArgumentTypeError(f"from_torch needs a torch.nn.Module, and got {type(module).__name__}")
    module = getattr(module, "_orig_mod", module)  # what torch.compile has wrapped
    if any(isinstance(part, torch.jit.ScriptModule) for part in module.modules()):
        raise UnsupportedError(
            "a TorchScript module has no Python to run", help="pass it before torch.jit.script"
        )
    parts = {id(x) for x in (*module.modules(), *module.parameters(), *module.buffers())}
    blueprint = Blueprint(module, functools.partial(_is_kept, parts))
    copy = blueprint.build(
        [Wrapper.of(_copy(x)) if isinstance(x, torch.Tensor) else x for x in blueprint.leaves]
    )[0]
    result: TorchModule = Conversion().leave(copy)
    originals = dict(module.named_modules())
    for name, part in result.named_modules():
        vars(part)["_original"] = _Original(originals[name])
        if vars(part).get("_is_full_backward_hook"):
            _adopt_hooks(part)
    return result


def _adopt_hooks(module: Module) -> None:
    """PyTorch's backward hooks need its own history. The others move too, to keep their order."""
    take = vars(module).pop
    for name in ("forward_pre", "forward"):
        with_kwargs = take(f"_{name}_hooks_with_kwargs", ())
        for key, hook in take(f"_{name}_hooks", {}).items():
            register = getattr(module, f"register_{name}_hook")
            register(functools.partial(call_torch, hook), with_kwargs=key in with_kwargs)
    for hook in take("_backward_hooks", {}).values():
        module.register_full_backward_hook(functools.partial(call_torch, hook))


def _is_kept(parts: set[int], item: Any) -> bool:
    """Whether the copy of a module shares it. A closure is copied only if it holds a part of the module."""
    if type(item) is FunctionType:
        cells = inspect.getclosurevars(item).nonlocals.values() if item.__closure__ else ()
        return not any(id(getattr(x, "__self__", x)) in parts for x in cells)
    return isinstance(item, torch.Tensor | type)


def _copy(tensor: Any) -> Tensor:
    if tensor.is_meta or torch.nn.parameter.is_lazy(tensor):
        raise ProgramError("the module has a tensor without values", help="load its weights, or run it once")
    with no_grad():
        result = shared(tensor).clone()
    if isinstance(tensor, torch.nn.Parameter):
        result = Parameter(result, tensor.requires_grad)
    for hook in (tensor._backward_hooks or {}).values():
        result.register_hook(functools.partial(call_torch, hook))
    if tensor._post_accumulate_grad_hooks:
        raise UnsupportedError("a parameter has a post-accumulate hook", help="register it after from_torch")
    vars(result).update((name, x) for name, x in vars(tensor).items() if name not in _BOOKKEEPING)
    return result
