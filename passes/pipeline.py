"""The passes, in order."""

from collections.abc import Callable, Iterator
from functools import partial

from compiled_grad.ir.graph import Graph
from compiled_grad.ir.verifier import verify

from .choose_layouts import choose_layouts
from .dead_writes import drop_dead_writes
from .expand import expand
from .functionalize import functionalize
from .hoist_checks import hoist_checks
from .kernels import form_kernels
from .simplify import simplify
from .split_reductions import split_reductions
from .target import Target


def passes(target: Target) -> list[tuple[str, Callable[[Graph], Graph]]]:
    return [
        ("functionalize", functionalize),
        ("expand", expand),
        ("hoist-checks", hoist_checks),
        ("simplify", simplify),
        ("dead-writes", drop_dead_writes),
        ("layouts", partial(choose_layouts, target=target)),
        ("split-reductions", partial(split_reductions, target=target)),
        ("simplify", simplify),
        ("kernels", form_kernels),
        ("loop-bodies", partial(_lower_loop_bodies, target=target)),
    ]


def stages(graph: Graph, target: Target) -> Iterator[tuple[str, Graph]]:
    """The graph after each pass, verified."""
    for name, run in passes(target):
        before, graph = graph, run(graph)
        if graph is not before:
            verify(graph, name)
        yield name, graph


def lower(graph: Graph, target: Target) -> Graph:
    """The graph as a list of kernels, ready for `emit`."""
    for _, stage in stages(graph, target):
        graph = stage
    return graph


def _lower_loop_bodies(graph: Graph, target: Target) -> Graph:
    for node in graph.nodes:
        if node.op == "loop":
            node.attrs = node.attrs | {"body": lower(node.attrs["body"], target)}
    return graph
