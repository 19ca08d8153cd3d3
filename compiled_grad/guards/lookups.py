"""Built-in functions for a trace. While it runs, they stand among the variables of the user's modules.

The reporters tell it of the names that code computes, as in `getattr(x, name)`, which no walk can know.
"""

import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from types import FrameType
from typing import Any

from ..core.tensor import Tensor, current_trace
from ..ir.context import context
from ..ops.exchange import is_traced_array
from .bytecode import BY_KEY, uses


def _report(name: Any, is_assigned: bool = False) -> None:
    if context.snapshot and isinstance(name, str):
        context.snapshot.learn(str.__str__(name), is_assigned)


def _reporting(built_in: Callable[..., Any], assigns: bool = False) -> Callable[..., Any]:
    @functools.wraps(built_in)
    def call(item: Any, name: Any, /, *others: Any) -> Any:
        _report(name, assigns)
        return built_in(item, name, *others)

    return call


class _Reporting(Mapping[str, Any]):
    """A view of some variables, which reports each that is asked for."""

    def __init__(self, variables: Mapping[str, Any]) -> None:
        self._variables = variables

    def __getitem__(self, name: str) -> Any:
        _report(name)
        return self._variables[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._variables)

    def __len__(self) -> int:
        return len(self._variables)


def _view(variables: Mapping[str, Any], function: str, caller: FrameType) -> Mapping[str, Any]:
    """Code that does more than ask for keys gets the dict itself, and the walk has guarded all of that."""
    used = uses(caller.f_code, None).globals
    return _Reporting(variables) if function + BY_KEY in used and function not in used else variables


def _globals() -> Mapping[str, Any]:
    caller = sys._getframe(1)
    return _view(caller.f_globals, "globals", caller)


def _vars(*items: Any) -> Mapping[str, Any]:
    caller = sys._getframe(1)
    return _view(vars(*items), "vars", caller) if items else caller.f_locals


def _id(item: Any, /) -> int:
    if context.trace and isinstance(item, Tensor):
        current_trace().assume_identity(item._state)
    elif context.snapshot:
        context.snapshot.identified.add(id(item))
    return id(item)


class _Type:
    """`type`, to which the proxy of an array is an array."""

    def __call__(self, first: Any, /, *others: Any, **keywords: Any) -> Any:
        if not others:
            return first.__class__ if is_traced_array(first) else type(first)
        bases, members = others
        module = sys._getframe(1).f_globals.get("__name__")
        return type(first, bases, {"__module__": module, **members}, **keywords)

    def __instancecheck__(self, item: Any) -> bool:
        return isinstance(item, type)


REPORTERS: dict[str, Callable[..., Any]] = {
    **{x.__name__: _reporting(x) for x in (getattr, hasattr)},
    **{x.__name__: _reporting(x, assigns=True) for x in (setattr, delattr)},
    "globals" + BY_KEY: _globals,
    "vars" + BY_KEY: _vars,
}
BUILT_INS = REPORTERS | {"id": _id, "type": _Type()}
