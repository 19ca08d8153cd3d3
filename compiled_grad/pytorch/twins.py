"""The same module in two forms: ours, which has the state, and an instance of its PyTorch class."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ..core.quantized import QuantizedWeight
from ..guards.holders import MISSING, is_same
from ..nn.module import Module
from ..nn.parameter import Parameter

Convert = Callable[[Any], Any]
CLASS = "_torch_class"  # on our module
_SOURCE = "_compiled_grad_source"  # on a twin: our module, and its attributes when the twin was filled
_MEMBERS = "_parameters", "_buffers", "_modules"
_OURS = (
    CLASS,
    "_buffer_names",
    "_unsaved_names",
    "_quantized",
    "_hooks",
    "_original",
    "_own_forward",
    "_compiled_forward",
)
_DERIVED = "_flat_weights", "_flat_weight_refs"  # a recurrent layer's lists of its own parameters
# PyTorch's bookkeeping, as it is while unused. Ours leaves that out, since a compiled call would guard it.
BLANK = {name: x for name, x in vars(torch.nn.Module()).items() if name != "training"}
_EMPTY = {name: type(x) for name, x in BLANK.items() if x is not None}


class Native(torch.nn.Module):
    """The twin of a module that was written for this library, and has been put into an imported one."""

    def train(self, mode: bool = True) -> Native:
        from .boundary import call_ours

        call_ours(lambda module: module.train(mode), self)
        return self


def blank(module: Module, old: Any) -> Any:
    return object.__new__(vars(module).get(CLASS, Native)) if old is None else old


def is_theirs(item: Any) -> bool:
    """Whether it is a module of PyTorch's. For `isinstance`, an imported one is too."""
    return issubclass(type(item), torch.nn.Module)


def attributes_of(module: Module, convert: Convert) -> dict[str, Any]:
    """The module's attributes, converted, and arranged as PyTorch's class keeps them."""
    attributes: dict[str, Any] = BLANK | {name: make() for name, make in _EMPTY.items()}
    attributes["training"] = module.training
    for name, value in vars(module).items():
        if name in module._buffer_names:
            attributes["_buffers"][name] = convert(value)
        elif isinstance(value, Parameter | Module):
            attributes["_modules" if isinstance(value, Module) else "_parameters"][name] = convert(value)
        elif name not in _OURS:
            attributes[name] = convert(value)
    attributes |= {name: convert(weight) for name, weight in module._quantized_weights().items()}
    attributes["_non_persistent_buffers_set"] = set(module._unsaved_names)
    return attributes


def fill(twin: Any, module: Module, convert: Convert) -> None:
    from .boundary import call_ours

    attributes = attributes_of(module, convert)
    if module._hooks or "_own_forward" in vars(module) or type(twin) is Native:
        attributes["_compiled_call_impl"] = lambda *args, **keywords: call_ours(
            _call, twin, *args, **keywords
        )
    vars(twin).clear()
    vars(twin).update(attributes, **{_SOURCE: (module, dict(vars(module)))})
    derive(twin)


def derive(twin: Any) -> None:
    if isinstance(twin, torch.nn.RNNBase):
        twin._flat_weight_refs = [None] * len(twin._flat_weights_names)
        twin._flat_weights = [getattr(twin, name, None) for name in twin._flat_weights_names]


def _call(module: Module, /, *args: Any, **keywords: Any) -> Any:
    return module(*args, **keywords)


def module_of(twin: Any) -> Module:
    """Our module for a twin. A module of PyTorch's that is no twin yet gets a new one."""
    from .module import TorchContainer, TorchModule

    if _SOURCE not in vars(twin):
        module = object.__new__(TorchContainer if hasattr(type(twin), "__len__") else TorchModule)
        vars(module)[CLASS] = type(twin)
        vars(twin)[_SOURCE] = module, {}
    return vars(twin)[_SOURCE][0]  # type: ignore[no-any-return]


def write_back(twin: Any, module: Module, convert: Convert) -> None:
    """Copy back only what the twin's code has changed, so that a twin which outlives its call is harmless."""
    from .copying import imported

    before, found = vars(twin)[_SOURCE][1], {}
    for name, value in vars(twin).items():
        is_unused = name in BLANK and name not in before and (value is None or name in _EMPTY) and not value
        if not (is_unused or name in (*_MEMBERS, *_DERIVED, _SOURCE, "_compiled_call_impl")):
            found[name] = value
    found.pop("_non_persistent_buffers_set", None)
    for group in _MEMBERS:
        found |= vars(twin)[group]
    after = {name: convert(value) for name, value in found.items()}
    after |= {name: imported(after[name]) for name in twin._modules if is_theirs(after[name])}
    names = {
        "_buffer_names": tuple(twin._buffers),
        "_unsaved_names": tuple(name for name in twin._buffers if name in twin._non_persistent_buffers_set),
    }
    after |= {name: x for name, x in names.items() if set(x) != set(getattr(module, name))}
    for name in before.keys() - after.keys() - set(_OURS):
        vars(module).pop(name, None)
    for name, value in after.items():
        if name in module._quantized and type(value) is QuantizedWeight:
            continue
        default = module.training if name == "training" and before else MISSING
        if not is_same(before.get(name, default), value):
            vars(module)[name] = value
    vars(twin)[_SOURCE] = module, dict(vars(module))
