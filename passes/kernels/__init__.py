"""From a functional graph to a list of kernels that read and write buffers, in three stages.

1. `statements` decides which values are stored, and makes one statement for each.
2. `placement` gives each a buffer. A write stays in place unless that would destroy something still needed.
3. `fusion` joins statements into kernels.

The result is again a graph with views and writes, which the interpreter runs and the verifier checks.
"""

from compiled_grad.ir.graph import Graph, Node
from compiled_grad.ir.verifier import NormalForm

from ..declare import FUNCTIONAL, graph_pass
from ..expand import EXPANDED
from ..hoist_checks import HOISTED
from ..simplify import SIMPLIFIED
from ..target import Target
from .fusion import fuse
from .launches import share_launches
from .placement import place_writes
from .schedule import to_graph
from .statements import form_statements

KERNELS = NormalForm(
    "a graph of buffers and kernels",
    "kernels",
    lambda node: node.kind == "buffer" or node.op in ("kernel", "loop", "halt"),
)


def within_limits(target: Target) -> NormalForm:
    """One buffer is kept for the checks' status. The rest of a kernel's needs are known only to `emit`."""
    most = target.limits.buffers - 1

    def allows(node: Node) -> bool:
        return node.op != "kernel" or len(node.args) <= most

    return NormalForm(f"a graph whose kernels have at most {most} buffers", "kernels", allows)


@graph_pass("kernels", needs=[FUNCTIONAL, HOISTED, EXPANDED, SIMPLIFIED], leaves=[KERNELS])
def form_kernels(graph: Graph, target: Target) -> Graph:
    result = to_graph(fuse(place_writes(form_statements(graph, target)), target))
    for node in result.nodes:
        if node.op == "loop":
            node.attrs = node.attrs | {"body": form_kernels.run(node.attrs["body"], target)}
    return share_launches(result, target.limits) if target.shares_launches else result
