"""From a functional graph to a list of kernels that read and write buffers, in three stages.

1. `statements` decides which values are stored, and makes one statement for each.
2. `placement` gives each a buffer. A write stays in place unless that would destroy something still needed.
3. `fusion` joins statements into kernels.

The result is again a graph with views and writes, which the interpreter runs and the verifier checks.
"""

from compiled_grad.ir.graph import Graph

from .fusion import fuse
from .placement import place_writes
from .schedule import to_graph
from .statements import form_statements


def form_kernels(graph: Graph) -> Graph:
    result = to_graph(fuse(place_writes(form_statements(graph))))
    for node in result.nodes:
        if node.op == "loop":
            node.attrs = node.attrs | {"body": form_kernels(node.attrs["body"])}
    return result
