"""What must hold of a graph after every pass."""

from collections import defaultdict

from .alias import may_overlap, overlaps_itself
from .errors import CompilerError
from .graph import PRIMITIVES, Graph, Node, OpKind, type_of
from .layout import Layout
from .sizes import nearest, symbols

MAX_KERNEL_BUFFERS = 31  # IREE cannot load a kernel with over 32, and one is kept for the checks' status


def verify(graph: Graph, after: str = "") -> None:
    """Raise unless operands precede their users, types follow the rules, and no kernel races with itself."""
    defined = set(graph.inputs)
    untaken: set[tuple[Node, int]] = set()  # of the nodes with several results

    def fault(node: Node, problem: str) -> CompilerError:
        message = f"`{node.op}` {problem}"
        return CompilerError(f"after {after}, {message}" if after else message, (node.location, ""))

    for node in graph.nodes:
        if node.op == "result":
            if (result := (node.args[0], node.attrs["position"])) not in untaken:
                raise fault(node, "takes what is not defined before it, or was taken already")
            untaken.remove(result)
        elif not defined.issuperset(node.args):
            raise fault(node, "uses a value that is not defined before it")
        if node in defined:
            raise fault(node, "is defined twice")
        if PRIMITIVES[node.op].infer(*map(type_of, node.args), **node.attrs) != node.type:
            raise fault(node, "has the wrong type")
        if node.kind is OpKind.REGION:
            if len(set(node.args)) < len(node.args) and node.is_writer:
                raise fault(node, "is given a buffer twice")
            verify(node.attrs["body"], after)
            if node.op == "kernel" and len(node.args) > MAX_KERNEL_BUFFERS:
                raise fault(node, "has too many buffers")
            if node.op == "kernel" and _races(node.attrs["body"]):
                raise fault(node, "reads or writes what another of its iterations writes")
            untaken.update((node, position) for position in range(len(node.type.results)))
        elif not node.is_effect:
            defined.add(node)
    for node in [*graph.outputs, *graph.updates.values()]:
        if node not in defined:
            raise fault(node, "is a result but is not defined")
    for target, value in graph.updates.items():
        if target.op != "input" or target.type != value.type:
            raise fault(value, "does not fit the input that it updates")


def _races(kernel: Graph) -> bool:
    # Per buffer: the region, whether it is written, and whether each iteration has its own element of it.
    accesses: dict[Node, list[tuple[Layout, bool, bool]]] = defaultdict(list)
    for node in kernel.nodes:
        for position, arg in enumerate(node.args if node.op != "view" else ()):
            buffer, layout = arg.as_view()
            if buffer.op == "input":
                written = node.op == "write" and position == 0
                indexed = position == 0 and (node.op == "gather" or (written and len(node.args) > 2))
                accesses[buffer].append((layout.canonical(), written, not indexed and node.op != "contract"))
    for regions in accesses.values():
        for i, (target, written, direct) in enumerate(regions):
            if written and overlaps_itself(target):
                return True
            for j, (other, _, other_direct) in enumerate(regions if written else ()):
                own = direct and other_direct and _same_elements(target, other)
                if i != j and not own and _collide(target, other):
                    return True
    return False


def _same_elements(target: Layout, other: Layout) -> bool:
    """A row's result is stored after the whole row has been visited, so each of its points may read it."""
    return target in (other, other.unexpand().canonical())


def _collide(a: Layout, b: Layout) -> bool:
    """A pass may have shown symbolic regions apart before it reshaped them, so try some sizes instead."""
    names = symbols([*a.shape, *a.strides, a.offset, *b.shape, *b.strides, b.offset])
    trials = ({name: nearest(name, size) for name in names} for size in (1, 2, 7))
    return may_overlap(a, b) and any(may_overlap(a.substitute(at), b.substitute(at)) for at in trials)
