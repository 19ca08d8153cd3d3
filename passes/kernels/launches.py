"""Let small kernels that do not depend on each other share a launch, each with workgroups of its own.

CUDA and HIP run launches one after another, and a small one costs more to start than to run.
"""

from dataclasses import dataclass, field
from itertools import pairwise

from compiled_grad.ir.effects import written_operands
from compiled_grad.ir.graph import Graph, Node
from compiled_grad.ir.sizes import estimate

from ..target import Limits

_LARGEST = 1 << 20  # elements in a buffer: larger kernels would suffer from each other's registers
_MOST_PARTS = 3  # with more, LLVM would choose among them by a table of jumps
_MOST_OFFSETS = 32
_LOOKS_BACK = 3  # launches: to move a kernel further would keep its results for longer
_PRODUCT_BYTES, _SUM_BYTES = 18 << 10, 1 << 10  # the most shared memory that each takes


@dataclass
class _Launch:
    """Kernels, or else one other node."""

    nodes: list[Node]
    buffers: list[Node] = field(default_factory=list)  # that must be made first

    def must_precede(self, kernel: Node) -> bool:
        return any(
            node.op != "kernel"
            or not set(written_operands(node)).isdisjoint(kernel.args)
            or not set(written_operands(kernel)).isdisjoint(node.args)
            for node in self.nodes
        )


def share_launches(graph: Graph, limits: Limits) -> Graph:
    launches: list[_Launch] = []
    unused = dict[Node, None]()  # buffers, each of which is made just before its first launch
    for node in graph.nodes:
        if node.kind == "buffer":
            unused[node] = None
            continue
        if launch := _launch_for(node, launches, limits):
            launch.nodes.append(node)
        else:
            launches.append(launch := _Launch([node]))
        launch.buffers += [x for x in node.args if unused.pop(x, True) is None]
    result = Graph(graph.inputs, list(unused), graph.outputs, graph.updates)
    for launch in launches:
        result.nodes += [*launch.buffers, _joined(launch.nodes)]
    return result


def parts_of(body: Graph, starts: tuple[int, ...]) -> list[Graph]:
    """The kernels that a launch's body was made of."""
    return [Graph(body.inputs, body.nodes[start:stop]) for start, stop in pairwise([0, *starts, None])]


def _launch_for(node: Node, launches: list[_Launch], limits: Limits) -> _Launch | None:
    for launch in reversed(launches[-_LOOKS_BACK:] if node.op == "kernel" else []):
        if launch.must_precede(node):
            break
        if _fit([*launch.nodes, node], limits):
            return launch
        if not set(launch.buffers).isdisjoint(node.args):  # a constant, which is made only here
            break
    return None


def _fit(kernels: list[Node], limits: Limits) -> bool:
    buffers = {arg for kernel in kernels for arg in kernel.args}
    nodes = [node for kernel in kernels for node in kernel.attrs["body"].nodes]
    shared = sum(_PRODUCT_BYTES if x.op == "contract" else _SUM_BYTES for x in nodes if x.is_reduction)
    return (
        len(kernels) <= _MOST_PARTS
        and len(buffers) < limits.buffers
        and shared <= limits.workgroup_bytes
        and all(estimate(x.type.size) <= _LARGEST for x in buffers)
        and all(node.op not in ("call", "callback") for node in nodes)
        and sum(node.op == "view" and node.attrs["layout"].offset != 0 for node in nodes) <= _MOST_OFFSETS
    )


def _joined(kernels: list[Node]) -> Node:
    if len(kernels) == 1:
        return kernels[0]
    body, starts = Graph(), []
    buffers = dict.fromkeys(arg for kernel in kernels for arg in kernel.args)
    inputs = {buffer: body.input(buffer.type, buffer.location) for buffer in buffers}
    for kernel in kernels:
        starts.append(len(body.nodes))
        new = dict(zip(kernel.attrs["body"].inputs, map(inputs.__getitem__, kernel.args)))
        for node in kernel.attrs["body"].nodes:
            new[node] = body.add(node.op, [new[arg] for arg in node.args], node.attrs, node.location)
    attrs = {"body": body, "starts": tuple(starts[1:])}
    return Node("kernel", tuple(inputs), attrs, kernels[0].type, kernels[0].location)
