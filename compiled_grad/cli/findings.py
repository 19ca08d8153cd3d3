"""What `explain` reports: saved values, their aliases, copies and guards."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ..ir.alias import Alias, alias
from ..ir.context import Location
from ..ir.errors import Place, render
from ..ir.graph import Node
from ..ir.layout import Layout
from ..ir.sizes import Size
from ..passes.autodiff.split import region_of
from .stages import NamedPair, describe_region

_TITLES = {
    "saved": "saved for backward",
    "aliases": "aliases",
    "copies": "copies",
    "guards": "guards for a backward after the call",
}


class Finding(NamedTuple):
    location: Location
    text: str
    bytes: Size | None = None


Findings = dict[str, list[Finding]]


def of_sections(sections: Iterable[tuple[str, list[Place]]]) -> Findings:
    """From the library's report on a Python function."""

    def finding(location: Location, text: str) -> Finding:
        size = re.search(r"(\d+) bytes", text)
        return Finding(location, text, int(size[1]) if size else None)

    keys = {title: key for key, title in _TITLES.items()}
    return {keys.get(title, title): [finding(*place) for place in places] for title, places in sections}


def of_pair(pair: NamedPair) -> Findings:
    forward, _, saved, _, guards = pair.halves
    names = dict(zip(forward.inputs, pair.inputs))
    next_write = {node.args[0]: node for node in forward.nodes if node.op == "update"}
    findings: Findings = {key: [] for key in _TITLES}

    def describe(base: Node, layout: Layout) -> str:
        while base.op == "update":
            base = base.args[0]
        return describe_region(
            names.get(base, f"the {base.op} of line {base.location.line}"), base.type, layout
        )

    def writes_after(base: Node) -> Iterator[Node]:
        while base in next_write:
            yield (base := next_write[base])

    needed = [("saved", "saves", *region_of(node), node.location) for node in saved if node.type.size != 0]
    needed += [("guards", "borrows", forward.inputs[at], layout, place) for at, layout, place in guards]
    for key, verb, base, layout, location in needed:
        nbytes = layout.unexpand().size * base.type.dtype.itemsize
        what = describe(base, layout)
        findings[key].append(Finding(location, f"{verb} {what}, {nbytes} bytes", nbytes))
        for write in writes_after(base):
            verdict = alias(layout, write.attrs["layout"])
            if verdict is not Alias.DISJOINT and len(write.args) > 2:  # its indices decide
                verdict = Alias.MAYBE
            text = f"writes {describe(base, write.attrs['layout'])}; backward needs {what}: {verdict.value}"
            findings["aliases"].append(Finding(write.location, text))
            if verdict is not Alias.DISJOINT:
                findings["copies"].append(
                    Finding(write.location, f"first copies {what}, {nbytes} bytes", nbytes)
                )
                break
    return {key: sorted(found, key=lambda finding: finding.location) for key, found in findings.items()}


def as_text(findings: Findings) -> str:
    return "\n\n".join(
        render(f"{_TITLES.get(key, key)}:" + " none" * (not found), dict.fromkeys(x[:2] for x in found))
        for key, found in findings.items()
    )


def as_json(findings: Findings) -> str:
    """A size with symbols in it is a string."""
    entries = {
        key: [{**x.location._asdict(), "text": x.text, "bytes": x.bytes} for x in found]
        for key, found in findings.items()
    }
    return json.dumps(entries, indent=2, default=str)
