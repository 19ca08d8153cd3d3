"""A parameter group: the caller's own dict of parameters and options."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from ..core.names import kind_of
from ..core.options import refuse
from ..core.tensor import Tensor
from ..ir.context import here
from ..ir.errors import ArgumentError, ArgumentTypeError

ParamGroup = dict[str, Any]  # the first release's pickles call this name to make a group

_NOT_NEGATIVE = ("lr", "lr_decay", "eps", "weight_decay", "momentum", "alpha", "initial_accumulator_value")


def complete(group: ParamGroup, defaults: dict[str, Any], others: Iterable[Tensor]) -> None:
    """Check a new group, make a list of its parameters, and fill in the options that it lacks."""
    given = group["params"]
    if isinstance(given, set):
        raise ArgumentTypeError("a set has another order in each run", help="give the parameters as a list")
    given = [given] if isinstance(given, Tensor) else given
    pairs = [x if isinstance(x, tuple) else (None, x) for x in given]  # as from named_parameters()
    known = set(map(id, others))
    for _, param in pairs:
        _require_leaf(param)
        if id(param) in known:
            raise ArgumentError("some parameters appear in more than one parameter group")
    options = defaults | group
    refuse(differentiable=options.get("differentiable"))
    if isinstance(rate := options.get("lr"), str):  # as YAML reads 1e-3
        raise ArgumentTypeError(f"lr must be a number, not the string {rate!r}")
    for name in _NOT_NEGATIVE:
        if isinstance(value := options.get(name), int | float) and not value >= 0:
            raise ArgumentError(f"invalid {name}: {value}")
    names = {param: name for name, param in pairs}
    group["params"] = list(names)
    if any(names.values()):
        group["param_names"] = list(names.values())
    group.update(defaults | group)


def options_of(group: ParamGroup, names: Iterable[str]) -> ParamGroup:
    """What a step computes with. The caller may have put anything into the group since it was added."""
    refuse(differentiable=group.get("differentiable"))
    return {name: _plain(group[name]) for name in names}


def _plain(value: Any) -> Any:
    """NumPy's scalars would impose their own precision."""
    if isinstance(value, tuple | list):
        return tuple(map(_plain, value))
    return value.item() if isinstance(value, np.generic) else value


def is_live(name: str, value: Any) -> bool:
    """A zero stays a constant, so that the term that it switches off is never compiled."""
    if name == "lr":
        return isinstance(value, int | float | np.number)
    parts = value if isinstance(value, tuple | list) else [value]
    return all(isinstance(part, float | np.floating) for part in parts) and any(parts)


def _require_leaf(param: Any) -> None:
    if not isinstance(param, Tensor):
        raise ArgumentTypeError(f"an optimizer can only optimize tensors, and got a {kind_of(param)}")
    if param.grad_fn is not None:
        raise ArgumentError(
            "can't optimize a non-leaf tensor",
            (param.grad_fn.location, "it was computed here, from a tensor that requires grad"),
            (here(), "and given to an optimizer here"),
            help="compute the initial value first, then call requires_grad_() on it",
        )
