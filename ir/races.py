"""Show that a kernel's iterations can run in any order, whatever values its symbols have."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from .alias import may_overlap, overlaps_itself
from .effects import written_operands
from .graph import Graph, Node
from .layout import Layout


class _Access(NamedTuple):
    """One use of a region of a buffer."""

    region: Layout
    is_write: bool
    is_pointwise: bool  # whether each iteration touches only its own element of the region


def may_race(kernel: Graph) -> bool:
    """False only if alias analysis shows that no iteration touches what another writes."""
    by_buffer: dict[Node, list[_Access]] = defaultdict(list)
    for buffer, access in _accesses(kernel):
        by_buffer[buffer].append(access)
    return any(
        overlaps_itself(write.region) or any(_meet(write, other) for other in accesses if other is not write)
        for accesses in by_buffer.values()
        for write in accesses
        if write.is_write
    )


def _accesses(kernel: Graph) -> Iterator[tuple[Node, _Access]]:
    # A view of anything but a buffer or a generator hands values from one iteration to another.
    moves_values = any(node.args[0].args for node in kernel.nodes if node.kind == "view")
    for node in (node for node in kernel.nodes if node.kind != "view"):
        written = written_operands(node)
        for position, arg in enumerate(node.args):
            buffer, region = arg.as_region()
            if buffer.op == "input":
                is_pointwise = not moves_values and _is_pointwise(node, position)
                is_write = arg in written and position == node.args.index(arg)
                yield buffer, _Access(region.canonical(), is_write, is_pointwise)


def _is_pointwise(node: Node, position: int) -> bool:
    if node.op in ("gather", "write"):  # indices choose the elements of the first operand
        return position > 0 or (node.op == "write" and len(node.args) == 2)
    return node.is_elementwise or node.op == "copy" or (node.is_reduction and node.op != "contract")


def _meet(write: _Access, other: _Access) -> bool:
    """Whether different iterations may make the two accesses to one element.

    A row's result is stored after the whole row has been visited, so each of its points may read it.
    """
    is_same = write.region in (other.region, other.region.unexpand().canonical())
    is_own = is_same and write.is_pointwise and other.is_pointwise
    return not is_own and may_overlap(write.region, other.region)
