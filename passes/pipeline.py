"""The passes, in order."""

from collections.abc import Callable, Iterator
from functools import partial

from compiled_grad.ir.graph import Graph, Node
from compiled_grad.ir.verifier import verify

from .calls import inline_calls
from .choose_layouts import choose_layouts
from .dead_writes import drop_dead_writes
from .expand import expand
from .functionalize import functionalize
from .hoist_checks import hoist_checks
from .kernels import form_kernels
from .loops.invariants import hoist_invariants
from .loops.roll import roll_loops
from .loops.sums import defer_sums
from .loops.trim import trim_loops
from .narrow_products import narrow_products
from .read_paddings import read_paddings
from .rewrite import Rewriter
from .simplify import simplify
from .split_reductions import split_reductions
from .target import Target

Pass = Callable[[Graph], Graph]


def passes(target: Target) -> list[tuple[str, Pass]]:
    layouts = partial(choose_layouts, target=target)
    return [
        ("functionalize", functionalize),
        ("inline-calls", partial(inline_calls, target=target)),
        ("hoist-checks", hoist_checks),
        ("roll-loops", _bodies_first(roll_loops)),
        ("expand", _bodies_first(expand)),
        ("simplify", _bodies_first(simplify)),
        ("defer-sums", _bodies_first(defer_sums)),
        ("trim-loops", trim_loops),
        ("dead-writes", _bodies_first(drop_dead_writes)),
        ("narrow-products", _bodies_first(narrow_products)),
        ("layouts", _bodies_first(layouts, partial(layouts, is_repeated=True))),
        ("split-reductions", _bodies_first(partial(split_reductions, target=target))),
        ("hoist-invariants", _bodies_first(hoist_invariants)),
        ("simplify", _bodies_first(simplify)),
        ("read-paddings", _bodies_first(read_paddings)),
        ("kernels", form_kernels),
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


def _bodies_first(run: Pass, run_repeated: Pass | None = None) -> Pass:
    """A pass for the body of each loop and then for the graph. Bodies that repeat may have another."""

    def run_all(graph: Graph, run_here: Pass = run) -> Graph:
        if not graph.has_loops:
            return run_here(graph)
        rewriter = Rewriter()

        def replace(node: Node, args: list[Node]) -> Node | None:
            if node.op != "iterate":
                return None
            body = run_all(
                node.attrs["body"], run_repeated if run_repeated and node.attrs["times"] != 1 else run
            )
            return rewriter.add(node.op, *args, **node.attrs | {"body": body})

        return run_here(rewriter.run(graph, replace))

    return run_all
