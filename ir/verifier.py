"""What must hold of every graph, and the normal forms that hold of it at some stages."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from .errors import CompilerError
from .graph import Graph, Node, type_of
from .races import may_race


class NormalForm(NamedTuple):
    """Something that holds of each node of a graph and of its loops, once a pass has seen to it."""

    description: str
    made_by: str
    allows: Callable[[Node], bool]

    def violation(self, graph: Graph) -> Node | None:
        for node in graph.nodes:
            if not self.allows(node):
                return node
            if node.op in ("loop", "iterate") and (inner := self.violation(node.attrs["body"])):
                return inner
        return None

    def verify(self, graph: Graph, after: str) -> None:
        if node := self.violation(graph):
            raise CompilerError(
                f"after {after}, `{node.op}` has no place in {self.description}", (node.location, "")
            )

    def require(self, graph: Graph, user: str) -> None:
        if node := self.violation(graph):
            raise CompilerError(
                f"`{user}` needs {self.description}",
                (node.location, f"this `{node.op}` is in the way"),
                help=f"run `{self.made_by}` first",
            )


def verify(graph: Graph, after: str = "", forms: Iterable[NormalForm] = ()) -> None:
    """Raise unless operands precede their users, types follow the rules, no kernel races, and forms hold."""
    defined = set(graph.inputs)
    untaken: set[tuple[Node, int]] = set()  # of the nodes with several results

    def fault(node: Node, problem: str) -> CompilerError:
        message = f"`{node.op}` {problem}"
        return CompilerError(f"after {after}, {message}" if after else message, (node.location, ""))

    for node in graph.nodes:
        primitive = node.primitive
        if node.op == "result":
            if (result := (node.args[0], node.attrs["position"])) not in untaken:
                raise fault(node, "takes what is not defined before it, or was taken already")
            untaken.remove(result)
        elif not defined.issuperset(node.args):
            raise fault(node, "uses a value that is not defined before it")
        if node in defined:
            raise fault(node, "is defined twice")
        if primitive.infer(*map(type_of, node.args), **node.attrs) != node.type:
            raise fault(node, "has the wrong type")
        if primitive.kind == "region":
            verify(node.attrs["body"], after)
            if problem := _problem_of_region(node):
                raise fault(node, problem)
        elif not (primitive.effect or node.type.results):
            defined.add(node)
        untaken.update((node, position) for position in range(len(node.type.results)))
    for node in graph.live_out:
        if node not in defined:
            raise fault(node, "is a result but is not defined")
    for target, value in graph.updates.items():
        if target.op != "input" or target.type != value.type:
            raise fault(value, "does not fit the input that it updates")
    for form in forms:
        form.verify(graph, after)


def _problem_of_region(node: Node) -> str | None:
    if node.is_writer and len(set(node.args)) < len(node.args):
        return "is given a buffer twice"
    if node.op == "kernel" and may_race(node.attrs["body"]):
        return "may read or write what another of its iterations writes"
    return None
