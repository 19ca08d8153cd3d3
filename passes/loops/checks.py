"""Move a loop's run-time checks behind it. The body only notes the first failure, since no op can trap."""

from collections.abc import Sequence

from compiled_grad.ir.builder import Builder
from compiled_grad.ir.graph import Graph, Node
from compiled_grad.ir.primitives.control import is_warning
from compiled_grad.ir.types import Type, int64

NUMBER = Type((), int64)


def add_loop(graph: Graph, operands: list[Node], body: Graph, like: Node) -> Node:
    """Add an `iterate` with a functional body, and then that body's checks. Warnings have their own notes."""
    attrs, outer = {"times": 1} | like.attrs, Builder(graph, like.location)
    checks = [node for node in body.nodes if node.op == "check"]
    if not checks:
        return outer.add("iterate", *operands, **attrs | {"body": body})
    groups = [group for warns in (False, True) if (group := [x for x in checks if is_warning(x) is warns])]
    body = Graph(
        list(body.inputs), [node for node in body.nodes if node.op != "check"], [], dict(body.updates)
    )
    for group in groups:
        _note_failures(body, group, bool(attrs.get("limited")) and not is_warning(group[0]))
    loop = outer.add(
        "iterate", *operands, *[outer.full(0, NUMBER)] * 2 * len(groups), **attrs | {"body": body}
    )
    for place, group in enumerate(groups):
        failed, detail = (outer.result(loop, len(operands) + 2 * place + i) for i in (0, 1))
        for number, check in enumerate(group, 1):
            outer.location = check.location
            outer.add("check", outer.add("ne", failed, outer.full(number, NUMBER)), detail, **check.attrs)
    return loop


def noted(builder: Builder, notes: Sequence[Node], number: int, holds: Node, detail: Node) -> list[Node]:
    """The number of the first check that has failed, or 0, and its detail, after one more check."""
    is_first = builder.add("eq", notes[0], builder.full(0, NUMBER))
    found = builder.full(number, NUMBER), detail
    return [
        builder.add("where", holds, x, builder.add("where", is_first, y, x)) for x, y in zip(notes, found)
    ]


def _note_failures(body: Graph, checks: list[Node], ends_loop: bool) -> None:
    """Give the body two more inputs, which carry the notes of `noted`."""
    notes = now = [body.input(NUMBER, checks[0].location) for _ in range(2)]
    inner = Builder(body, checks[0].location)
    for number, check in enumerate(checks, 1):
        now = noted(inner, now, number, *check.args)
    body.updates.update(zip(notes, now))
    if ends_loop and (limit := body.inputs[0]) in body.updates:  # or wrong values could keep it going
        zero = inner.full(0, NUMBER)
        body.updates[limit] = inner.add("where", inner.add("eq", now[0], zero), body.updates[limit], zero)
