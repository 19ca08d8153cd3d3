"""Whether two traces of one call do the same."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

from ..guards.holders import is_atom
from ..ir.context import Location
from .program import Program
from .recipe import Template

Traced = tuple[Program, Sequence[Any], Sequence[Any]]  # with the states and the objects of the call


def difference(first: Traced, second: Traced) -> tuple[str, Location | None] | None:
    """What differs, and the first line that shows it."""
    graphs = first[0].graph, second[0].graph
    if str(graphs[0]) != str(graphs[1]):
        pairs = zip_longest(*(graph.all_nodes() for graph in graphs))
        nodes = (new or old for old, new in pairs if not (old and new) or _shown(old) != _shown(new))
        return "what it computes", next((node.location for node in nodes), None)
    old, new = _behaviour(*first), _behaviour(*second)
    return next(((what, None) for what in old if old[what] != new[what]), None)


def _shown(node: Any) -> str:
    return repr((node.op, node.type, {name: x for name, x in node.attrs.items() if name != "body"}))


def _behaviour(program: Program, states: Sequence[Any], objects: Sequence[Any]) -> dict[str, Any]:
    def memory(index: int) -> Any:
        return id(states[index].variable.storage), states[index].layout

    def leaf(kind: str, which: Any) -> Any:
        match kind:
            case "state":
                return memory(which)
            case "object":
                return id(objects[which]) if which < len(objects) else which - len(objects)
            case "number":
                return repr(which(states))
            case "constant":
                return repr(which if is_atom(which) else type(which))
        return kind, which

    def value(template: Template) -> Any:
        return template.structure, [leaf(*x) for x in template.leaves]

    return {
        "the tensors that it uses": [memory(x.index) for buffer in program.buffers for x in buffer.members],
        "its result": value(program.result),
        "what it changes": [(leaf("object", x.holder), value(x.key), value(x.value)) for x in program.edits],
        "what it constructs": program.makes_objects and (program.recipe.blueprint.data, value(program.parts)),
        "what it prints": list(map(value, program.prints)),
    }
