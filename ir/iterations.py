"""Which iteration of which loops the program is in, read off the stack. Only warnings of anomalies ask."""

import dis
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any, NamedTuple, TypeVar

from .context import Location, context, is_library_file
from .errors import render
from .sizes import Size

T = TypeVar("T")
_STANDARD_LIBRARY = os.path.dirname(os.__file__)


class Iteration(NamedTuple):
    """One iteration of one loop."""

    phrase: str  # with a place for the number
    number: Size
    reported: set[tuple[str, Location]] | None = None  # by this run of an uncompiled loop of ours


def iterating(iteration: Iteration, body: Callable[..., T], *args: Any) -> T:
    """This frame stands on the stack for an iteration of `scan` or its kin."""
    return body(*args)


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if frame.f_code is iterating.__code__ or not is_library_file(frame.f_code.co_filename):
            yield frame
        frame = frame.f_back


def caller() -> int:
    """Identifies the frame that starts a trace. The loops from there outwards are those of one call only."""
    return id(next(_frames(), None))


def iterations() -> list[Iteration]:
    """The iterations under way, innermost first. A `for` counts if its first variable is an integer."""
    found = []
    for frame in _frames():
        if context.trace and id(frame) == context.trace.caller:
            break
        if frame.f_code is iterating.__code__:
            found.append(frame.f_locals["iteration"])
        for name in (name for name, span in _for_loops(frame.f_code) if frame.f_lasti in span):
            if type(number := frame.f_locals.get(name)) is int:
                found.append(Iteration(f"the iteration with {name} = {{}}", number))
    return found


@lru_cache(maxsize=1 << 10)
def _for_loops(code: CodeType) -> list[tuple[str, range]]:
    """For each `for` statement in the user's code, its first variable and the offsets of its body."""
    if code.co_filename.startswith(_STANDARD_LIBRARY) or "-packages" in code.co_filename:
        return []
    loops, span = [], None
    for instruction in dis.get_instructions(code):
        if instruction.opname == "FOR_ITER":
            span = range(instruction.offset + 1, instruction.argval)
        elif span and instruction.opname.startswith("STORE_"):
            loops.append((instruction.argrepr.split(",")[0], span))
            span = None
    return loops[::-1]


def described(message: str, loops: Sequence[Iteration]) -> str:
    return ", in ".join([message, *(loop.phrase.format(loop.number) for loop in loops)])


def warn(message: str, location: Location, loops: Sequence[Iteration]) -> None:
    """Inside `scan` or its kin, a warning is given once for each run of the loop, as it is when compiled."""
    for reported in [loop.reported for loop in loops if loop.reported is not None][-1:]:
        if (message, location) in reported:
            return
        reported.add((message, location))
    warnings.warn_explicit(render(described(message, loops), [(location, "")]), RuntimeWarning, *location)
