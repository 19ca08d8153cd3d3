"""One call of a compiled function or of its backward, as the search for its program sees it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..core.dimensions import NO_SIZES, Sizes
from ..core.state import State
from ..guards.live import IsLive
from ..guards.reach import Argument
from ..guards.snapshot import Snapshot
from ..guards.walk import Walk
from ..ir.context import context
from ..ops.promotion import default
from .forms import Symbols

Run = Callable[[Snapshot, Walk], Any]


class Call(NamedTuple):
    """What chooses a program: a key, the tensors, and the Python state that can be reached."""

    key: tuple[Any, ...]
    states: list[State]
    function: Any  # with the objects, all that can reach Python state
    objects: list[Any]
    roots: Callable[[], list[Argument]]
    runs: Sequence[Run]  # ways to trace it, of which the first counts that raises no error but a refusal
    sizes: Sizes = NO_SIZES
    symbols: Callable[[Sequence[State]], Symbols] | None = None
    pinned: Sequence[State] = ()
    is_live: IsLive | None = None
    has_arrays: bool = False  # among the arguments


def global_holders() -> list[dict[str, Any]]:
    """The library's own settings. They follow the walk's objects, as holders that a function may change."""
    return [vars(default), vars(context)]
