"""From a syntax tree to a checked graph."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from ..context import Location
from ..eager.checks import operands_to_check
from ..errors import ProgramError
from ..graph import PRIMITIVES, Graph, Node
from ..layout import Layout
from ..sizes import WORDS, Bounded, symbol
from ..types import Type
from .limits import check_layout, check_shape
from .literals import Literals, unknown
from .rules import check_node, check_tensors
from .safeguards import safeguard
from .signatures import signature_of
from .source import Fault, abridged, blaming
from .subscripts import to_layout
from .syntax import Syntax, rule, span

# For a `result` there are names before the `=`, and no text holds a `callback`'s function.
_OPS = PRIMITIVES.keys() - {"result", "callback"}


def build(tree: Syntax, path: str, bounded: Iterable[Bounded] = ()) -> Graph:
    """The tree's graph. A text cannot state a symbol's range, so symbols that have one are in `bounded`."""
    version, region = tree.children
    # As in `bind_symbols`, a symbol gets its value from an axis of an input.
    sizes = (size for type in region.children[0].find_data("type") for size in type.children[1:])
    names = [str(size) for size in sizes if rule(size) == "NAME" and size not in WORDS]
    symbols = {str(name): symbol(name) for name in (*names, *bounded)}
    return _Builder(path, int(version), Literals(symbols)).region(region)


class _Builder:
    """Builds one graph. A body has a builder of its own, since it sees no names but its inputs."""

    def __init__(self, path: str, version: int, literals: Literals, outer: _Builder | None = None) -> None:
        self._path, self._version, self._literals, self._outer = path, version, literals, outer
        self._graph = Graph()
        self._values: dict[str, Node] = {}
        self._definitions: dict[str, Syntax] = {}
        self._taken: dict[tuple[Node, int], Node] = {}  # by `carried`

    def region(self, syntax: Syntax, operands: Sequence[Node] = ()) -> Graph:
        inputs, nodes, stores, outputs = syntax.children
        if self._outer and len(inputs.children) != len(operands):
            raise Fault(f"expected one input for each of the {len(operands)} operands", (span(inputs), ""))
        for position, child in enumerate(inputs.children):
            self._input(child, operands[position] if operands else None)
        for child in nodes.children:
            self._node(child)
        for child in stores.children:
            self._store(child)
        self._graph.outputs = [self._result(child) for child in outputs.children]
        return self._graph

    def _input(self, syntax: Syntax, operand: Node | None) -> None:
        name, declared = syntax.children
        if declared:
            type = self._literals.type(declared)
        elif operand:
            type = operand.type
        else:
            help = f"write it as in `{abridged(name)}: float32[2, 3]`"
            raise Fault("an input of the graph needs a type", (span(name), ""), help=help)
        self._define(name, self._graph.input(type, self._location(name)))

    def _node(self, syntax: Syntax) -> None:
        names, op, arguments, body = syntax.children
        if self._version == 1 and op == "carried":
            return self._carried(syntax)
        if op not in _OPS:
            raise unknown("op", op, _OPS, "docs/text-form.md lists the primitives")
        operands = [child for child in arguments.children if rule(child) != "attribute"]
        attributes = [child.children for child in arguments.children if rule(child) == "attribute"]
        signature = signature_of(op)
        _check_count(op, len(operands))
        attrs: dict[str, Any] = {}
        if "layout" in signature.attributes and rule(operands[0]) == "operand":
            # The subscript in `view %x[0]` is this node's layout, not a view of its own.
            base, subscript = operands[0].children
            if subscript:
                attrs["layout"] = self._layout(subscript, self._lookup(base))
                operands[0].children = [base, None]
        args = self._operands(op, operands)
        literals, given = self._literals, {str(key): literal for key, literal in attributes}
        if body:
            if "body" not in signature.attributes:
                raise Fault(f"`{op}` takes no body", (span(body), ""))
            if "index" in given and "times" in given:
                literals = literals.with_index(given["index"], literals.count(given["times"]))
            attrs["body"] = _Builder(self._path, self._version, literals, self).region(body, args)
        attrs = _attributes(op, attributes, attrs, literals)
        unchecked = attrs.pop("unchecked", False)
        node = self._add(str(op), args, attrs, syntax)
        if operands_to_check(node) and not unchecked:
            safeguard(self._graph, node)
        is_whole = self._version == 1 and op == "iterate"
        self._name(names, op, node, None if is_whole or node.kind != "region" else node.type.results)

    def _name(self, names: Syntax, op: Syntax, node: Node, results: Sequence[Type] | None = None) -> None:
        """Define the names before the `=`. `results` are the types of a node that has several."""
        given = names.children if names else []
        count = len(results) if results is not None else not node.is_effect
        if given and not count:
            raise Fault(f"`{op}` has no result to name", (span(names), ""))
        if count and not given:
            raise Fault(f"the result of `{op}` needs a name", (span(op), ""), help=f"write `%y = {op} ...`")
        if len(given) != count:
            message = f"`{op}` needs one name for each result: {count:d}, not {len(given)}"
            raise Fault(message, (span(names), ""), help="write `_` for one that is not used")
        for position, name in enumerate(given):
            if name != "_":
                value = self._add("result", [node], {"position": position}, name) if results else node
                self._define(name, value)

    def _carried(self, syntax: Syntax) -> None:
        """Version 1 names a whole loop, and takes each result by `carried %loop, position=0, type=...`."""
        names, op, arguments, body = syntax.children
        operands = [self._operand(child) for child in arguments.children if rule(child) == "operand"]
        given = dict(child.children for child in arguments.children if rule(child) == "attribute")
        if body or len(arguments.children) != 3 or given.keys() != {"position", "type"} or not operands:
            raise Fault("`carried` needs a loop, a `position` and a `type`", (span(op), ""))
        key = operands[0], self._literals.integer(given["position"])
        if key not in self._taken:
            self._taken[key] = self._add("result", operands, {"position": key[1]}, syntax)
        if (node := self._taken[key]).type != (type := self._literals.type(given["type"])):
            message = f"the loop carries {node.type} there, not {type}"
            raise Fault(message, (span(syntax), ""), kind=ProgramError)
        self._name(names, op, node)

    def _operands(self, op: str, operands: list[Syntax]) -> list[Node]:
        """A number takes the dtype of the last value in an elementwise op, and of the first in any other."""
        args = [self._operand(child) if rule(child) == "operand" else None for child in operands]
        values = [arg for arg in args if arg]
        if operands and not values:
            raise Fault("expected a value such as `%x` among the operands", (span(operands[0]), ""))
        like = -1 if PRIMITIVES[op].kind == "elementwise" else 0
        return [arg or self._number(child, values[like]) for arg, child in zip(args, operands)]

    def _number(self, syntax: Syntax, like: Node) -> Node:
        dtype = like.type.dtype
        attrs = {"value": self._literals.number(syntax, dtype), "type": Type((), dtype)}
        return self._add("full", [], attrs, syntax)

    def _operand(self, syntax: Syntax) -> Node:
        name, subscript = syntax.children
        node = self._lookup(name)
        return (
            self._add("view", [node], {"layout": self._layout(subscript, node)}, syntax)
            if subscript
            else node
        )

    def _layout(self, subscript: Syntax, base: Node) -> Layout:
        with blaming(span(subscript)):
            return check_layout(to_layout(self._literals.subscript(subscript), base.type.shape))

    def _add(self, op: str, args: list[Node], attrs: dict[str, Any], syntax: Syntax) -> Node:
        with blaming(span(syntax)):
            check_tensors(*args if op != "result" else ())
            node = self._graph.add(op, args, attrs, self._location(syntax))
            check_shape(node.type.shape)
            check_node(node)
        return node

    def _store(self, syntax: Syntax) -> None:
        name, operand = syntax.children
        target, value = self._lookup(name), self._result(operand)
        if target.op != "input":
            raise Fault("`store` needs an input", (span(name), ""), help="change other values with `write`")
        if target in self._graph.updates:
            raise Fault(f"`{abridged(name)}` is stored to twice", (span(name), ""))
        if value.type != target.type:
            message = f"`store` needs a value of type {target.type}, and got {value.type}"
            raise Fault(message, (span(operand), ""), kind=ProgramError)
        self._graph.updates[target] = value

    def _result(self, syntax: Syntax) -> Node:
        node = self._operand(syntax)
        with blaming(span(syntax)):
            check_tensors(node)
        return node

    def _define(self, name: Syntax, node: Node) -> None:
        if name in self._values:
            raise Fault(
                f"`{abridged(name)}` is defined twice",
                (span(name), "again here"),
                (span(self._definitions[name]), "first here"),
                help="pick another name, or change its elements with `write`",
            )
        self._values[name], self._definitions[name] = node, name

    def _lookup(self, name: Syntax) -> Node:
        if name in self._values:
            return self._values[name]
        if self._outer and name in self._outer._values:
            raise unknown("value", name, (), "a body sees only its inputs, so pass this as an operand")
        raise unknown("value", name, self._values, "define a value before it is used")

    def _location(self, syntax: Syntax) -> Location:
        return Location(self._path, span(syntax).line)


def _check_count(op: Syntax, given: int) -> None:
    needed, variadic, *_ = signature_of(op)
    if given < needed or (given > needed and not variadic):
        count = f"{'at least ' if variadic else ''}{needed} {'operand' if needed == 1 else 'operands'}"
        raise Fault(f"`{op}` needs {count}, and got {given}", (span(op), ""), kind=ProgramError)


def _attributes(
    op: Syntax, pairs: list[Syntax], implied: dict[str, Any], literals: Literals
) -> dict[str, Any]:
    signature = signature_of(op)
    known = [name for name in signature.attributes if name != "body"]
    if PRIMITIVES[op].first_checked:
        known.append("unchecked")
    given: dict[str, Syntax] = {}
    for name, literal in pairs:
        if name not in known and (name == "body" or not signature.is_open):
            raise unknown("attribute", name, known, f"`{op}` takes {', '.join(known) or 'none'}")
        if name in given or name in implied:
            raise Fault(f"the attribute `{name}` is given twice", (span(name), ""))
        given[str(name)] = literal
    for name in signature.required:
        if name not in given and name not in implied:
            what = "a body, after `with`" if name == "body" else f"the attribute `{name}`"
            raise Fault(f"`{op}` needs {what}", (span(op), ""))
    attrs = dict(implied)
    for name in sorted(given, key=lambda name: name != "type"):  # `type` says how to read `value`
        attrs[name] = literals.attribute(name, given[name], attrs)
    return {name: attrs[name] for name in [*implied, *given]}
