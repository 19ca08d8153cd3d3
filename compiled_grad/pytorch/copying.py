"""Copy a PyTorch module into one of ours, and ours back."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterator
from types import FunctionType
from typing import Any

import torch

from ..core.tensor import Tensor
from ..guards.blueprint import Blueprint
from ..guards.holders import PLAIN
from ..ir.errors import ArgumentTypeError, ProgramError, UnsupportedError
from ..nn.module import Module
from ..nn.parameter import Parameter
from . import twins
from .boundary import call_torch
from .conversion import Conversion
from .wrappers import Wrapper, real, shared

_BOOKKEEPING = "_is_hf_initialized", "_is_buffer", "_is_param"  # on tensors


class _Original:
    """The PyTorch module that ours writes back to. A copy of ours has none, and no guard looks into it."""

    def __init__(self, module: Any = None) -> None:
        self.module = module

    def __traced__(self) -> tuple[()]:
        return ()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Original, ()


def imported(module: Any) -> Any:
    if not twins.is_theirs(module):
        raise ArgumentTypeError(f"from_torch needs a torch.nn.Module, and got {type(module).__name__}")
    module = getattr(module, "_orig_mod", module)  # what torch.compile has wrapped
    if any(isinstance(part, torch.jit.ScriptModule) for part in module.modules()):
        raise UnsupportedError(
            "a TorchScript module has no Python to run", help="pass it before torch.jit.script"
        )
    parts = {id(x) for x in (*module.modules(), *module.parameters(), *module.buffers())}
    blueprint = Blueprint(module, functools.partial(_is_kept, parts))
    copies = dict(_copies([x for x in blueprint.leaves if isinstance(x, torch.Tensor)]))
    copy = blueprint.build([Wrapper.of(copies[id(x)]) if id(x) in copies else x for x in blueprint.leaves])[0]
    result = Conversion().leave(copy)
    originals = dict(module.named_modules())
    for name, part in result.named_modules():
        vars(part)["_original"] = _Original(originals[name])
        if vars(part).get("_is_full_backward_hook") or vars(part).get("_backward_pre_hooks"):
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
    for name in ("backward_pre", "backward"):
        for hook in take(f"_{name}_hooks", {}).values():
            getattr(module, f"register_full_{name}_hook")(functools.partial(call_torch, hook))


def _is_kept(parts: set[int], item: Any) -> bool:
    """Whether the copy of a module shares it. A closure is copied only if it holds a part of the module."""
    if type(item) is FunctionType:
        cells = inspect.getclosurevars(item).nonlocals.values() if item.__closure__ else ()
        return not any(id(getattr(x, "__self__", x)) in parts for x in cells)
    return isinstance(item, torch.Tensor | type)


def _end(tensor: Any) -> int:
    """The address after its last element."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return int(tensor.data_ptr() + span * tensor.itemsize * bool(tensor.numel()))


def _copies(tensors: list[Any]) -> Iterator[tuple[int, Tensor]]:
    """Our copy of each tensor, with the original's id. Those that share memory go on sharing it."""
    if any(x.is_meta or torch.nn.parameter.is_lazy(x) for x in tensors):
        raise ProgramError("the module has a tensor without values", help="load its weights, or run it once")
    groups: list[list[Any]] = []
    for tensor in sorted(tensors, key=lambda x: x.data_ptr()):
        if not groups or not tensor.numel() or tensor.data_ptr() >= max(map(_end, groups[-1])):
            groups.append([])
        groups[-1].append(tensor)
    for first, *others in groups:
        if any(x.dtype != first.dtype for x in others):
            raise UnsupportedError("the module has tensors of different dtypes in the same memory")
        if any((x.is_conj(), x.is_neg()) != (first.is_conj(), first.is_neg()) for x in others):
            raise UnsupportedError(
                "the module holds a tensor and a conjugate view of it",
                help="give that view memory of its own with clone()",
            )
        if not others:
            yield id(first), _like(first, shared(first).clone())
            continue
        start, size = first.data_ptr(), first.itemsize
        span = (max(map(_end, (first, *others))) - start) // size
        whole = shared(first.detach().as_strided((span,), (1,))).clone()
        for x in (first, *others):
            yield id(x), _like(x, whole.as_strided(x.shape, x.stride(), (x.data_ptr() - start) // size))


def _like(tensor: Any, values: Tensor) -> Tensor:
    """The values, with the class, gradient, hooks and attributes of PyTorch's tensor."""
    result = values.detach()
    if isinstance(tensor, torch.nn.Parameter):
        result = Parameter(result, tensor.requires_grad)
        result.grad = None if tensor.grad is None else shared(tensor.grad).clone()
    for hook in (tensor._backward_hooks or {}).values():
        result.register_hook(functools.partial(call_torch, hook))
    if tensor._post_accumulate_grad_hooks:
        raise UnsupportedError("a parameter has a post-accumulate hook", help="register it after from_torch")
    vars(result).update((name, x) for name, x in vars(tensor).items() if name not in _BOOKKEEPING)
    return result


def written_back(root: Module) -> Any:
    """Make each part's PyTorch module like it: its members, its tensors and its other attributes."""
    targets, roots, parts = dict[Module, Any](), [root], set[int]()

    def is_leaf(item: Any) -> bool:
        return isinstance(item, Module | Tensor) or _is_kept(parts, item)

    while roots:  # an attribute may hold modules that are nobody's submodules
        for module in roots:
            targets = _targets(module) | targets
        parts |= {id(x) for module in targets for x in (module, *_own_tensors(module).values())}
        imports = {x: target for x, target in targets.items() if twins.CLASS in vars(x)}
        blueprint = Blueprint([twins.attributes_of(x, lambda same: same) for x in imports], is_leaf)
        roots = [x for x in blueprint.leaves if isinstance(x, Module) and x not in targets]
    theirs = {id(x): target for x, target in targets.items()} | _written_tensors(targets)
    leaves = (theirs.get(id(x), x) for x in blueprint.leaves)
    copies = blueprint.build([real(x) if isinstance(x, Tensor) else x for x in leaves])[0]
    for (module, target), attributes in zip(imports.items(), copies):
        _update(target, attributes)
        vars(module)["_original"] = _Original(target)
    return targets[root]


def _targets(root: Module) -> dict[Module, Any]:
    """A layer that was written for this library has a target only if the user has put one in its place."""
    targets: dict[Module, Any] = {}
    for path, module in root.named_modules():
        if twins.CLASS in vars(module):
            original = vars(module).get("_original", _Original()).module
            targets[module] = object.__new__(vars(module)[twins.CLASS]) if original is None else original
            continue
        parent, _, name = path.rpartition(".")
        siblings = getattr(targets.get(root.get_submodule(parent)), "_modules", {})
        target = targets[module] = siblings.get(name)
        if type(target).__name__ != type(module).__name__ or _shapes(target) != _shapes(module):
            raise ProgramError(
                f"`{path}` is a {type(module).__name__} of ours, and PyTorch's module has none like it",
                help="assign PyTorch's layer instead, which is imported; or put one there in both modules",
            )
    return targets


def _own_tensors(module: Any) -> dict[str, Any]:
    if isinstance(module, Module):
        return module._own_parameters() | module._own_buffers()
    named = vars(module).get("_parameters", {}) | vars(module).get("_buffers", {})
    return {name: x for name, x in named.items() if x is not None}


def _shapes(module: Any) -> dict[str, tuple[int, ...]]:
    return {name: tuple(x.shape) for name, x in _own_tensors(module).items()}


def _written_tensors(targets: dict[Module, Any]) -> dict[int, Any]:
    """PyTorch's tensors, by the ids of ours. An existing one is kept, so that an optimizer still finds it."""
    written, taken = dict[int, Any](), set[int]()
    for module, target in targets.items():
        for name, ours in _own_tensors(module).items():
            if id(ours) in written:
                continue
            value, old = real(ours), _own_tensors(target).get(name)
            is_parameter = isinstance(ours, Parameter)
            if old is None or id(old) in taken or isinstance(old, torch.nn.Parameter) != is_parameter:
                old = torch.nn.Parameter(value, False) if is_parameter else value
            elif (old.shape, old.dtype) == (value.shape, value.dtype):
                old.detach().copy_(value)
            else:
                old.data, old.grad = value.to(old.device), None
            written[id(ours)] = old.requires_grad_(ours.requires_grad) if is_parameter else old
            taken.add(id(old))
    return written


def _update(target: Any, attributes: dict[str, Any]) -> None:
    """What is unchanged stays the same object, which the user may hold. PyTorch's hooks stay too."""
    old = dict(vars(target))
    vars(target).clear()
    for name, value in attributes.items():
        is_kept = name in old and (("hook" in name and name in twins.BLANK) or _is_alike(old[name], value))
        vars(target)[name] = old[name] if is_kept else value
    twins.derive(target)


def _is_alike(first: Any, second: Any) -> bool:
    if type(first) in PLAIN:
        return False  # it has no identity to keep
    a, b = (
        Blueprint(x, lambda item: isinstance(item, torch.Tensor | torch.nn.Module)) for x in (first, second)
    )
    return a.data == b.data and list(map(id, a.leaves)) == list(map(id, b.leaves))
