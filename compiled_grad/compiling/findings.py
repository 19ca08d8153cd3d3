"""What `explain` reports, for a Python function or a graph: saved values, aliases, copies and guards."""

from typing import NamedTuple

from ..ir.context import Location
from ..ir.errors import render
from ..ir.sizes import Size

_TITLES = ("saved for backward", "aliases", "copies", "guards for a backward after the call")


class Finding(NamedTuple):
    """One line of the report."""

    location: Location
    text: str
    bytes: Size | None = None


class Findings(NamedTuple):
    """The report, by section."""

    saved: list[Finding]
    aliases: list[Finding]
    copies: list[Finding]
    guards: list[Finding]

    def __str__(self) -> str:
        return "\n\n".join(map(_section, _TITLES, self))


def _section(title: str, found: list[Finding]) -> str:
    places = dict.fromkeys((finding.location, finding.text) for finding in found)
    return render(f"{title}:", places) if places else f"{title}: none"
