"""Drop updates that nothing reads, and the part of a fill that updates cover before anything reads it."""

from collections import defaultdict

from compiled_grad.ir.alias import RegionIndex, may_overlap
from compiled_grad.ir.graph import Graph, Node
from compiled_grad.ir.layout import Layout, contiguous, coordinates
from compiled_grad.ir.sizes import Size, estimate, product

from .declare import FUNCTIONAL, graph_pass
from .rewrite import Rewriter, bodies_first

_LARGE = 1 << 14  # elements


class _Regions:
    """A set of regions of one buffer."""

    def __init__(self, size: Size) -> None:
        self._index: RegionIndex[Layout] = RegionIndex(size)
        self._known: set[Layout] = set()

    def add(self, region: Layout) -> None:
        if region not in self._known:
            self._known.add(region)
            self._index.add(region, region)

    def overlap(self, region: Layout) -> bool:
        return any(may_overlap(region, other) for bucket in self._index.near(region) for other in bucket)


@graph_pass("dead-writes", needs=[FUNCTIONAL], leaves=[FUNCTIONAL])
@bodies_first
def drop_dead_writes(graph: Graph) -> Graph:
    reads: dict[Node, list[Layout]] = defaultdict(list)
    successor: dict[Node, Node] = {}
    for node in graph.nodes:
        for position, arg in enumerate(node.args):
            if node.op == "update" and position == 0 and arg.op == "update" and arg not in successor:
                successor[arg] = node
            elif arg.op == "update":
                reads[arg].append(node.attrs["layout"] if node.op == "view" else contiguous(arg.type.shape))
    for node in graph.live_out:
        reads[node].append(contiguous(node.type.shape))

    dead: set[Node] = set()
    unfilled: set[Node] = set()
    for node in graph.nodes:
        if node.op == "update" and successor.get(node.args[0]) is not node:
            chain = [node]
            while chain[-1] in successor:
                chain.append(successor[chain[-1]])
            dead |= _unread(chain, reads)
            if node.args[0].op == "full" and _covers_first(chain, dead, reads):
                unfilled.add(node)

    if not (dead or unfilled or any(map(_borders, graph.nodes))):
        return graph
    rewriter = Rewriter()

    def replace(node: Node, args: list[Node]) -> Node | None:
        if node in unfilled:
            args[0] = rewriter.add("empty", type=node.type)
        elif node not in dead and (borders := _borders(node)):
            # With no fill to wait for, the inside can be written by the kernel that computes it.
            fill = rewriter.full(args[0].attrs["value"], node.type._replace(shape=()))
            result = rewriter.add("update", rewriter.add("empty", type=node.type), args[1], **node.attrs)
            for border in borders:
                result = rewriter.add("update", result, rewriter.expand(fill, border.shape), layout=border)
            return result
        return args[0] if node in dead else None

    return rewriter.run(graph, replace)


def _borders(update: Node) -> list[Layout]:
    """If it writes a box that is most of a large filled buffer, as padding does, the slabs around the box."""
    if update.op != "update" or update.args[0].op != "full" or len(update.args) > 2:
        return []
    region, rest = update.attrs["layout"], contiguous(update.type.shape)
    if not isinstance(rest.size, int) or rest.size < _LARGE or 2 * estimate(region.size) < rest.size:
        return []
    spans = [index.bounds for index in coordinates(region, rest.shape) or ()]
    if not spans or product(high - low + 1 for low, high in spans) != region.size:
        return []
    slabs = []
    for axis, (low, high) in enumerate(spans):
        before, after = int(low), int(rest.shape[axis] - high) - 1
        if before == after == 1:
            slabs.append(rest.slice(axis, 0, 2, int(high) + 1))
        else:
            slabs += [rest.slice(axis, 0, before), rest.slice(axis, high + 1, after)]
        rest = rest.slice(axis, low, high - low + 1)
    return [slab.canonical() for slab in slabs if slab.size]


def _unread(chain: list[Node], reads: dict[Node, list[Layout]]) -> set[Node]:
    needed = _Regions(chain[0].type.size)
    replaced: set[Layout] = set()
    dead = set()
    for update in reversed(chain):
        region = update.attrs["layout"]
        for read in reads[update]:
            needed.add(read)
            replaced.clear()
        if region in replaced or not needed.overlap(region):
            dead.add(update)
        elif len(update.args) == 2:
            replaced.add(region)
    return dead


def _covers_first(chain: list[Node], dead: set[Node], reads: dict[Node, list[Layout]]) -> bool:
    written, left = _Regions(chain[0].type.size), chain[0].type.size
    for update in chain:
        region = update.attrs["layout"]
        if update not in dead:
            if len(update.args) > 2 or written.overlap(region):
                return False
            written.add(region)
            left -= region.size
        if left == 0 or reads[update]:
            break
    return left == 0
