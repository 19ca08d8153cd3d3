"""`explain` for a graph's text, and its report as JSON."""

import json
from collections.abc import Iterator

from ..compiling.findings import Finding, Findings
from ..ir.alias import Alias, alias
from ..ir.graph import Node
from ..ir.layout import Layout
from .stages import NamedPair, describe_region


def of_pair(pair: NamedPair) -> Findings:
    forward, _, saved, _, guards = pair.halves
    names = dict(zip(forward.inputs, pair.inputs))
    next_write = {node.args[0]: node for node in forward.nodes if node.op == "update"}
    findings = Findings([], [], [], [])

    def describe(base: Node, layout: Layout) -> str:
        while base.op == "update":
            base = base.args[0]
        op = base.args[0].attrs.get("name", "loop") if base.op == "result" else base.op
        return describe_region(names.get(base, f"the {op} of line {base.location.line}"), base.type, layout)

    def writes_after(base: Node) -> Iterator[Node]:
        while base in next_write:
            yield (base := next_write[base])

    needed = [
        (findings.saved, "saves", *node.as_region(), node.location) for node in saved if node.type.size != 0
    ]
    needed += [
        (findings.guards, "borrows", forward.inputs[at], layout, place) for at, layout, place in guards
    ]
    for section, verb, base, layout, location in needed:
        nbytes = layout.unexpand().size * base.type.dtype.itemsize
        what = describe(base, layout)
        section.append(Finding(location, f"{verb} {what}, {nbytes} bytes", nbytes))
        for write in writes_after(base):
            verdict = alias(layout, write.attrs["layout"])
            if verdict is not Alias.DISJOINT and len(write.args) > 2:  # its indices decide
                verdict = Alias.MAYBE
            text = f"writes {describe(base, write.attrs['layout'])}; backward needs {what}: {verdict.value}"
            findings.aliases.append(Finding(write.location, text))
            if verdict is not Alias.DISJOINT:
                findings.copies.append(
                    Finding(write.location, f"first copies {what}, {nbytes} bytes", nbytes)
                )
                break
    return Findings(*(sorted(section, key=lambda finding: finding.location) for section in findings))


def as_json(findings: Findings) -> str:
    """A size with symbols in it is a string."""
    entries = {
        key: [{**x.location._asdict(), "text": x.text, "bytes": x.bytes} for x in found]
        for key, found in findings._asdict().items()
    }
    return json.dumps(entries, indent=2, default=str)
