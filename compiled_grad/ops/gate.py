"""An op refuses complex numbers, unless it has been given a rule for them. `complexes/` holds most rules."""

import functools
from collections.abc import Callable, Iterable
from types import NoneType
from typing import Any, TypeVar, cast

import numpy as np

from ..core.autocast import without_autocast
from ..core.tensor import Size, Tensor
from ..ir.types import DType, no_complex
from .masked import Masked

F = TypeVar("F", bound=Callable[..., Any])
Op = Callable[..., Any]

_RULES: dict[Op, Op] = {}
_PLAIN = frozenset({int, float, bool, NoneType, str, slice, Size})


def involves_complex(items: Iterable[Any]) -> bool:
    """Whether a complex tensor, number, array or dtype is among them, or in their lists."""
    for item in items:
        kind = type(item)
        if item._state.is_complex if kind is Tensor else kind not in _PLAIN and _is_complex(item):
            return True
    return False


def _is_complex(item: Any) -> bool:
    if isinstance(item, Tensor):
        return (item.whole if type(item) is Masked else item)._state.is_complex
    if isinstance(item, (list, tuple)):
        return not _PLAIN.issuperset(map(type, item)) and involves_complex(item)
    if isinstance(item, DType):
        return item.is_complex
    if isinstance(item, (np.ndarray, np.generic)):
        return bool(item.dtype.kind == "c")
    return isinstance(item, complex) or item is complex


def rule_of(compute: Op) -> Op:
    if compute not in _RULES:
        raise no_complex(f"`{compute.__name__}`")
    return _RULES[compute]


def gated(compute: F) -> F:
    """Calls the function's rule instead, if an argument is complex."""
    if on_reals(compute) is not compute:
        return compute

    @functools.wraps(compute)
    def call(*args: Any, **keywords: Any) -> Any:
        if involves_complex(args) or (keywords and involves_complex(keywords.values())):
            return rule_of(compute)(*args, **keywords)
        return compute(*args, **keywords)

    vars(call)["on_reals"] = compute
    return cast(F, call)


def on_reals(op: Op) -> Op:
    """The function behind its gate, if it has one."""
    return cast(Op, vars(op).get("on_reals", op))


def on_complex(op: Op) -> Callable[[F], F]:
    """Give an op its rule. As in PyTorch, `autocast` leaves complex numbers alone."""

    def register(rule: F) -> F:
        _RULES[on_reals(op)] = without_autocast(rule)
        return rule

    return register


def takes_complex(op: F) -> F:
    """For an op that is right for complex numbers as it is written."""
    on_complex(op)(on_reals(op))
    return op
