"""Why a value has no gradient: a bounded summary of source lines, which holds no nodes and no data."""

import enum
from functools import lru_cache
from typing import NamedTuple

from ..context import Location, here

_NOTES_OF_A_KIND = 6


class Kind(enum.IntEnum):
    """What happened at a line."""

    MADE = 0  # from constants or data
    CUT = 1  # from a value that had history
    MOVED = 2  # through a slice or a write


_CUT = Kind.CUT  # Python 3.11 is slow to look up an enum


class Note(NamedTuple):
    """One line of a trail."""

    kind: Kind
    location: Location
    label: str
    leaves: int = 0  # for a cut, the `Step.leaves` of what was cut off


Trail = tuple[Note, ...]


def note(kind: Kind, label: str, leaves: int = 0) -> Trail:
    return (tuple.__new__(Note, (kind, here(), label, leaves)),)


def merge(first: Trail, second: Trail) -> Trail:
    if not second or first == second:
        return first
    if not first:
        return second
    return _merged(first, second)


@lru_cache(maxsize=1 << 10)
def _merged(first: Trail, second: Trail) -> Trail:
    notes = {entry[:3]: entry for entry in first}
    for entry in second:
        known = notes.setdefault(entry[:3], entry)
        if known.leaves != entry.leaves:
            notes[entry[:3]] = entry._replace(leaves=known.leaves | entry.leaves)
    if len(notes) <= _NOTES_OF_A_KIND:
        return tuple(notes.values())
    kept: list[Note] = []
    for kind in Kind:  # both ends of a long story tell the most
        alike = [entry for entry in notes.values() if entry.kind == kind]
        del alike[_NOTES_OF_A_KIND // 2 : -_NOTES_OF_A_KIND // 2]
        kept += alike
    return tuple(kept)


def cuts(trail: Trail) -> Trail:
    """The part that still matters once a value has history by another path."""
    return tuple([entry for entry in trail if entry.kind is _CUT]) if trail else trail
