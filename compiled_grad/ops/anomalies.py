"""Under `detect_anomaly`, compare each op's results with its operands. The ops inside it do not count."""

import functools
from collections.abc import Callable, Iterable
from types import FunctionType
from typing import Any, TypeVar, cast

import numpy as np

from ..core import tree
from ..core.number import Number
from ..core.tensor import Tensor, any_state
from ..ir.context import context, setting
from ..ir.eager.anomalies import BLEW_UP, are_finite, warn_if
from ..ir.eager.value import Value
from ..ir.iterations import iterations
from .gate import gated
from .masked import Masked

F = TypeVar("F", bound=Callable[..., Any])


def run_watched(name: str, compute: Callable[..., Any], args: Any, keywords: Any) -> Any:
    leaves, loops = tree.flatten((args, keywords))[0], iterations()
    operands = _values(x.tensor if type(x) is Number else x for x in leaves)
    with setting(anomalies=False, op=(name, loops)):
        result = compute(*args, **keywords)
    # If the op wrote in place, the operand has moved aside. So what still shares its memory is a view.
    memory = {x.storage for x in operands}
    results = [
        x for x in _values(tree.flatten(result)[0]) if x.dtype.is_floating_point and x.storage not in memory
    ]
    if operands and results and all(map(_may_be_finite, leaves)):
        warn_if(are_finite(operands) & ~are_finite(results), f"`{name}` {BLEW_UP}", loops)
    return result


def _values(items: Iterable[Any]) -> list[Value]:
    states = (any_state(x) for x in items if isinstance(x, Tensor) and not isinstance(x, Masked))
    return [Value(state.variable.storage, state.layout) for state in states]


def _may_be_finite(operand: Any) -> bool:
    """A masked selection holds elements that it does not show, so nothing is said of it."""
    is_plain = type(operand) in (float, np.ndarray) or issubclass(type(operand), np.floating)
    return bool(np.isfinite(operand).all()) if is_plain else not isinstance(operand, Masked)


def watched(compute: F, name: str) -> F:
    @functools.wraps(compute)
    def call(*args: Any, **keywords: Any) -> Any:
        if context.anomalies:
            return run_watched(name, compute, args, keywords)
        return compute(*args, **keywords)

    return cast(F, call)


def watch_all(module: dict[str, Any]) -> None:
    """Make each public function among a module's variables count as one op, with a gate of its own."""
    for name in (name for name in module["__all__"] if type(module[name]) is FunctionType):
        function = module[name] = watched(gated(module[name]), name)
        function.__module__, function.__qualname__ = module["__name__"], name  # where pickle looks
