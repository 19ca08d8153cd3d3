"""The warning that an op has turned finite numbers into others."""

import math
from collections.abc import Iterable, Sequence

from ..context import context, here
from ..iterations import Iteration, described, warn
from ..primitives.control import INDEX_SPAN, check
from ..primitives.elementwise import absolute
from ..primitives.reductions import amin
from ..sizes import loop_indices
from ..types import bool_, int64
from .value import Value, full

BLEW_UP = "turned finite numbers into a NaN or an infinity"


def are_finite(values: Iterable[Value | None]) -> Value:
    holds = full(True, bool_)
    for x in (x for x in values if x and x.dtype.is_floating_point):
        elements = Value(x.storage, x.layout.unexpand())
        holds &= amin(absolute(elements) < math.inf, axes=tuple(range(len(x.shape)))).reshape(())
    return holds


def warn_if(happened: Value, message: str, loops: Sequence[Iteration]) -> None:
    if not context.graph:
        return warn(message, here(), loops) if happened.data else None
    # A check has one detail, with room for the indices of two loops.
    names, detail, shown = ["{inner}", "{outer}"], full(0, int64), []
    for loop in loops:
        if isinstance(loop.number, int):
            shown.append(loop)
        elif names and _running_indices().issuperset(loop_indices([loop.number])):
            detail += full(loop.number, int64) * INDEX_SPAN ** (2 - len(names))
            shown.append(Iteration(loop.phrase.replace("{}", f"{{{names.pop(0)}}}"), 0))
    check(~happened, detail, kind="warning", message=described(message, shown))


def _running_indices() -> set[str]:
    found, scope = set[str](), context.trace
    while scope:
        found.update(loop_indices([scope.index]))
        scope = scope.parent
    return found
