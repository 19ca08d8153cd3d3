"""Rewrite what the emitter has no code for in terms of what it has."""

import math
from collections.abc import Callable, Sequence
from functools import partial

from compiled_grad.ir.context import setting
from compiled_grad.ir.eager.storage import Storage
from compiled_grad.ir.eager.value import Value, apply, full
from compiled_grad.ir.eager.variable import Variable
from compiled_grad.ir.graph import Graph, Node
from compiled_grad.ir.layout import contiguous
from compiled_grad.ir.primitives.elementwise import add, eq, minimum, ne, where
from compiled_grad.ir.primitives.memory import gather, iota
from compiled_grad.ir.sizes import Size, at_most, floor_divide, product
from compiled_grad.ir.types import float32, int32, int64, limits_of
from compiled_grad.ir.verifier import NormalForm

from .declare import FUNCTIONAL, graph_pass
from .doubling import for_powers_of_two, scan
from .functionalize import functionalize
from .rewrite import Rewriter, bodies_first

_LONGEST_RUN = 256  # that is sorted by counting
_DYNAMIC_RUN = 64  # which even the shortest row is padded to

EXPANDED = NormalForm("a graph whose ops all have kernels", "expand", lambda node: not _lacks_code(node))


@graph_pass("expand", needs=[FUNCTIONAL], leaves=[FUNCTIONAL, EXPANDED])
@bodies_first
def expand(graph: Graph) -> Graph:
    if not any(map(_lacks_code, graph.nodes)):
        return graph
    rewriter = Rewriter()

    def replace(node: Node, args: list[Node]) -> Node | None:
        if not _lacks_code(node):
            return None
        with setting(graph=rewriter.graph, recording=False, location=node.location):
            values = [Value.over(Storage(arg, arg.type, rewriter.graph)) for arg in args]
            values = [x.cast(float32) if x.dtype.is_half else x for x in values]
            if node.op in _EXPANSIONS:
                result = _EXPANSIONS[node.op](*values, **node.attrs)
            else:
                result = apply(node.op, *values, **node.attrs)
            return result.cast(node.type.dtype).data  # type: ignore[no-any-return]

    expanded = rewriter.run(graph, replace)
    return functionalize(expanded) if any(node.op in _EXPANSIONS for node in graph.nodes) else expanded


def _lacks_code(node: Node) -> bool:
    if node.op in _EXPANSIONS and node.type.size != 0:
        return True
    if node.op == "contract":
        return node.type.dtype.is_half
    takes_halves = node.primitive.takes_halves and not node.attrs.get("accumulate")
    return not takes_halves and any(arg.type.dtype.is_half for arg in node.args)


def _argsort(x: Value, *, axis: int) -> Value:
    order = [a for a in range(len(x.shape)) if a != axis] + [axis]
    x = x.permute(order)
    size = x.shape[-1]
    keys = x.reshape((product(x.shape[:-1]), size))
    result = (_sort_by_counting if at_most(size, _LONGEST_RUN) else _sort_by_merging)(keys)
    return result.reshape(x.shape).permute(order.index(a) for a in range(len(order)))


def _precedes(a: Value, b: Value, on_tie: Value) -> Value:
    a_nan, b_nan = ne(a, a), ne(b, b)
    return where(eq(a, b) | (a_nan & b_nan), on_tie, (a < b) | b_nan)


def _sort_by_counting(keys: Value) -> Value:
    rows, size = keys.shape
    j = iota(size=size).cast(int32)
    i = j.reshape((size, 1))
    is_before = _precedes(keys.reshape((rows, size, 1)), keys.reshape((rows, 1, size)), i < j)
    ranks = is_before.cast(int32).sum([1])
    return where(eq(ranks.reshape((rows, size, 1)), j), i, 0).sum([1]).reshape((rows, size)).cast(int64)


def _sort_by_merging(keys: Value) -> Value:
    """Sort short runs, then merge pairs of them. Each element finds its place by searching the other run."""
    rows, count = keys.shape
    if isinstance(count, int):
        runs: Size = 1 << ((count - 1) // _LONGEST_RUN).bit_length()
        run = math.ceil(count / int(runs))
    else:
        runs, run = floor_divide(count + _DYNAMIC_RUN - 1, _DYNAMIC_RUN), _DYNAMIC_RUN
    size, last = run * runs, math.nan if keys.dtype.is_floating_point else limits_of(keys.dtype)[1]
    padded = Variable.holding(full(last, keys.dtype, (rows, size)))
    padded.store(padded.whole.slice(1, 0, count), keys)
    keys = padded.finish()
    within_runs = _sort_by_counting(keys.reshape((rows * runs, run))).reshape(keys.shape)
    order = within_runs + iota(size=size) / run * run
    start = _along_rows(keys, order), order
    _, order = for_powers_of_two(runs, lambda power, *both: _merge(power * run, *both), start)
    return order.slice(1, 0, count)


def _merge(length: int | Value, keys: Value, order: Value) -> Sequence[Value]:
    """Neighbouring runs of this length. Of a dynamic size, the last may be short, or have no neighbour."""
    size = keys.shape[1]

    def search(step: int | Value, before: Value, keys: Value, other: Value, room: Value) -> Sequence[Value]:
        probe = _along_rows(keys, other + before + (step - 1))
        goes_on = (before + step <= room) & _precedes(probe, keys, other < iota(size=size))
        return [where(goes_on, before + step, before)]

    number = iota(size=size) / length
    other = (number ^ 1) * length
    read = keys, other, minimum(size - other, length)
    (before,) = for_powers_of_two(length + 1, search, [full(0, int64, keys.shape)], read, rising=False)
    place = iota(size=size) - (number & 1) * length + before
    return [_scatter(x, _row_numbers(x), place) for x in (keys, order)]


def _row_numbers(x: Value) -> Value:
    return iota(size=x.shape[0]).reshape((x.shape[0], 1))


def _along_rows(x: Value, index: Value) -> Value:
    return gather(x, _row_numbers(x), index)


def _scatter(x: Value, *indices: Value) -> Value:
    """Move the elements to these indices. They are a permutation, so all threads can write at once."""
    return apply(
        "update", apply("empty", type=x.type), x, *indices, layout=contiguous(x.shape), distinct=True
    )


_EXPANSIONS: dict[str, Callable[..., Value]] = {"cumsum": partial(scan, add), "argsort": _argsort}
