"""Run the user's Python one time more than the program says, and leave no sign of it."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from ..guards.found import GLOBALS
from ..guards.reach import walk
from ..guards.snapshot import Snapshot


def changeable(code: Iterable[Any]) -> list[Any]:
    """The containers and instances that the code can reach and change."""
    found = (x for x in walk(list(code)).found[1:] if x.kind.is_assignable and not callable(x.item))
    return [x.item for x in found if not (x.is_namespace or x.kind.is_module or x.name == GLOBALS)]


@contextmanager
def taken_back(code: Iterable[Any]) -> Iterator[list[Any]]:
    """Undo what the block changes in those, and then list them. What cannot be undone is refused."""
    snapshot, changed = Snapshot(walk(list(code))), list[Any]()
    try:
        with snapshot:
            yield changed
    finally:
        snapshot.discard()
    changed += (snapshot.found[edit.holder].item for edit in snapshot.edits if not edit.is_incidental)
