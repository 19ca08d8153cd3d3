"""What a pass declares: its name, the forms that it needs, and those that it leaves."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

from compiled_grad.ir.graph import Graph, Node
from compiled_grad.ir.verifier import NormalForm

from .target import Target


def _is_functional(node: Node) -> bool:
    if "body" not in node.attrs:
        return not node.is_writer
    effects = (inner for inner in node.attrs["body"].all_nodes() if inner.is_effect)
    return not node.is_writer and not any(inner.is_writer or inner.op == "check" for inner in effects)


# Each node stands for one value.
FUNCTIONAL = NormalForm(
    "a graph without writes, and without checks in its loops", "functionalize", _is_functional
)


@dataclass(frozen=True)
class Pass:
    """A function from graph to graph, which refuses a graph that lacks a form that it needs."""

    run: Callable[..., Graph]
    name: str
    needs: Sequence[NormalForm]
    leaves: Sequence[NormalForm]

    def __call__(self, graph: Graph, *args: Any) -> Graph:
        for form in self.needs:
            form.require(graph, self.name)
        return self.run(graph, *args)

    def on(self, target: Target) -> Self:
        """This pass with its `target` argument given."""
        return replace(self, run=partial(self.run, target=target))


def graph_pass(
    name: str, needs: Sequence[NormalForm], leaves: Sequence[NormalForm]
) -> Callable[[Callable[..., Graph]], Pass]:
    return lambda run: Pass(run, name, needs, leaves)
