"""Run a function once for each iteration: in Python, or while tracing, as a loop in the graph."""

from collections.abc import Callable, Sequence
from typing import Any

from ..core.tensor import Tensor, state_of, wrap
from ..guards.reach import walk
from ..guards.snapshot import Snapshot
from ..ir.context import context, here
from ..ir.eager.value import Value, full
from ..ir.errors import ProgramError
from ..ir.iterations import Iteration as Mark
from ..ir.iterations import iterating
from ..ir.sizes import Size, at_most, loop_index
from ..ir.types import int64
from ..ops.joining import stack
from ..passes.autodiff.loop import repeat
from ..passes.autodiff.scope import Iterations
from .bounds import require_few
from .loop import LoopTrace

Iteration = Callable[[Tensor], Sequence[Value] | None]  # from the index to a row of each output


def run_iterations(
    name: str,
    code: Any,
    times: Any,
    iteration: Iteration,
    limit: Tensor | None = None,
    reverse: bool = False,
    checkpoints: int = 0,
    first: Any = 0,
) -> list[Tensor]:
    """The rows, stacked. `code` is the user's part of `iteration`; `limit` is as in the primitive `loop`.

    `first` is what a warning calls the first iteration, and None for a branch.
    """
    if not isinstance(times, int) and not at_most(0, times) and times < 0:
        times = 0
    require_few(times)
    reported: set[Any] = set()

    def numbered(number: Size) -> Sequence[Value] | None:
        index = wrap(full(number, int64))
        if first is None:
            return iteration(index)
        shown = number if isinstance(first, Tensor) else number + first
        return iterating(Mark(f"iteration {{}} of {name}", shown, reported), iteration, index)

    if not context.graph:
        return _run_in_python(times, numbered, limit, reverse)
    if at_most(times, 0):
        return []
    slots = min(checkpoints, times) if isinstance(times, int) else checkpoints
    iterations = Iterations(
        loop_index(times), None if limit is None else state_of(limit).variable, reverse, slots
    )

    def body(scope: LoopTrace) -> Sequence[Value]:
        scope.code = [code]
        with scope.outside():  # where an optimizer that is reached makes its state
            walked = walk(code, "operands", names=context.snapshot and context.snapshot.names)
            snapshot = Snapshot(walked)
        with snapshot:
            rows = numbered(iterations.index) or ()
        changes = [(edit.name, edit.line) for edit in snapshot.edits if not edit.is_incidental]
        changes += ((log.name, log.line) for log, _ in snapshot.logged if not scope.is_log(log.item))
        for what, location in changes:
            snapshot.discard()
            if walked.predates_a_callback:  # which may have made the change
                scope.is_stale = True
                break
            raise ProgramError(
                f"the body of {name} changes `{what}`, but its Python runs only while tracing",
                (location or here(), ""),
                help="return the value instead, or write it into a tensor with copy_()",
            )
        return rows

    return [wrap(value) for value in repeat(LoopTrace, name, iterations, body)]


def _run_in_python(
    times: int, iteration: Callable[[int], Sequence[Value] | None], limit: Tensor | None, reverse: bool
) -> list[Tensor]:
    rows = []
    for index in reversed(range(times)) if reverse else range(times):
        if limit is not None and index >= limit.item():
            break
        if row := iteration(index):
            rows.append(list(map(wrap, row)))
    # A row that was a number takes the dtype that a later iteration gave it.
    columns = ([x.to(column[-1].dtype) for x in column] for column in zip(*rows))
    return [stack(column[:: -1 if reverse else 1]) for column in columns]
