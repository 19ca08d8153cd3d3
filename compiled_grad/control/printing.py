"""Printing from a traced function, once it has run."""

import builtins
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

from ..core import tree
from ..core.tensor import Tensor, current_trace
from ..ir.context import context


class Print(NamedTuple):
    """The arguments of one `print`."""

    values: tuple[Any, ...]
    keywords: dict[str, Any]


class Rows(NamedTuple):
    """What a body printed. Each tensor in `lines` has a row for each iteration, or for each example."""

    lines: Sequence[Any]
    length: Tensor
    reverse: bool
    kept: int | None = None  # if there are only so many rows, which the iterations take in turns


Line = Print | Rows


def print(*values: Any, **keywords: Any) -> None:
    """Like Python's `print`, but in a compiled function it prints on every call, once the call has run."""
    line = Print(values, keywords)
    emit([map_tensors(lambda x: x.detach().clone(), line) if context.trace else line])


def emit(lines: Sequence[Line]) -> None:
    if context.trace:
        current_trace().prints += lines
        return
    for line in lines:
        if isinstance(line, Print):
            builtins.print(*line.values, **line.keywords)
        else:
            kept = line.kept or int(line.length)
            if first := max(int(line.length) - kept, 0):
                builtins.print(
                    f"(the lines of {first:,} iterations are left out, since the loop has no bound)"
                )
            for index in range(first, int(line.length))[:: -1 if line.reverse else 1]:
                emit(map_tensors(itemgetter(index % kept), line.lines))


def map_tensors(function: Callable[[Tensor], Any], nest: Any) -> Any:
    leaves, structure = tree.flatten(nest)
    return tree.unflatten(structure, [function(x) if isinstance(x, Tensor) else x for x in leaves])
