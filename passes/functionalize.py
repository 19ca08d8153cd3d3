"""Replace each write by an `update` that yields a new value, so that no later pass knows of aliasing."""

from compiled_grad.ir.graph import Graph, Node
from compiled_grad.ir.sizes import at_most

from .declare import FUNCTIONAL, graph_pass
from .loops.checks import add_loop


@graph_pass("functionalize", needs=[], leaves=[FUNCTIONAL])
def functionalize(graph: Graph) -> Graph:
    if not _needs_rewriting(graph):  # its views must stay where they are, or they would keep old values alive
        return graph.without_dead_nodes()
    functionalizer = Functionalizer(graph)
    functionalizer.catch_up()
    result = functionalizer.result
    result.outputs = [functionalizer.read(node) for node in graph.outputs]
    finals = zip(result.inputs, (functionalizer.read(graph.updates.get(node, node)) for node in graph.inputs))
    result.updates = {start: final for start, final in finals if final is not start}
    return result.without_dead_nodes()


def _needs_rewriting(graph: Graph, is_body: bool = False) -> bool:
    """Whether it has a write, a copy, an input that is stored to itself, or a check inside a body."""
    removed = ("copy", "check") if is_body else ("copy",)
    return (
        any(node.is_writer or node.op in removed for node in graph.nodes)
        or any(start is final for start, final in graph.updates.items())
        or any(_needs_rewriting(node.attrs["body"], True) for node in graph.nodes if node.kind == "region")
    )


class Functionalizer:
    """Maps each storage to its current value. The source may go on growing, as a trace does in backward."""

    def __init__(self, source: Graph) -> None:
        self.source, self.result = source, Graph()
        self._current: dict[Node, Node] = {}
        self._done = 0

    def catch_up(self) -> None:
        for node in self.source.inputs[len(self.result.inputs) :]:
            self._current[node] = self.result.input(node.type, node.location)
        for node in self.source.nodes[self._done :]:
            if node.primitive.effect == "writes first":
                self._write(node)
            elif node.primitive.effect == "writes in body":
                self._region(node)
            elif node.op == "iterate":
                self._current[node] = self._loop(node, functionalize(node.attrs["body"]))
            elif node.op == "call":
                attrs = node.attrs | {"body": functionalize(node.attrs["body"])}
                self._current[node] = self.result.add("call", map(self.read, node.args), attrs, node.location)
            elif node.op == "copy":
                self._current[node] = self.read(node.args[0])
            elif node.op != "view":
                self._current[node] = self.result.add(
                    node.op, map(self.read, node.args), node.attrs, node.location
                )
        self._done = len(self.source.nodes)

    def current(self, node: Node) -> Node:
        """The value of `node` after all the nodes that the source has by now."""
        self.catch_up()
        return self.read(node)

    def read(self, node: Node) -> Node:
        """The value of `node` after the nodes that have been converted so far."""
        storage, views = node.view_chain()
        value = self._current[storage]
        for view in views:
            value = self.result.add("view", [value], view.attrs, view.location)
        return value

    def _write(self, node: Node) -> None:
        self._assign(node.args[0], [self.read(arg) for arg in node.args[1:]], node)

    def _assign(self, target: Node, operands: list[Node], write: Node) -> None:
        """Write into a view, and that into its base, until a storage is reached."""
        attrs = write.attrs if write.op == "write" else {}
        while True:
            base, layout = target.as_composed_view()
            args = self.read(base), *operands
            updated = self.result.add("update", args, {"layout": layout} | attrs, write.location)
            if base.op != "view":
                self._current[base] = updated
                return
            target, operands, attrs = base, [updated], {}

    def _region(self, node: Node) -> None:
        if at_most(node.attrs.get("times", 1), 0):  # IREE refuses a module with a kernel that never runs
            return
        body = functionalize(node.attrs["body"])
        loop = self._loop(node, body)
        for position, (operand, inner) in enumerate(zip(node.args, body.inputs)):
            if inner in body.updates:
                last = self.result.add("result", [loop], {"position": position}, node.location)
                if operand.op == "view":
                    self._assign(operand, [last], node)
                else:
                    self._current[operand] = last

    def _loop(self, node: Node, body: Graph) -> Node:
        return add_loop(self.result, [self.read(arg) for arg in node.args], body, node)
