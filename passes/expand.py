"""Rewrite what the emitter has no code for in terms of what it has."""

import math
from collections.abc import Callable

from compiled_grad.ir.context import setting
from compiled_grad.ir.eager.storage import Storage
from compiled_grad.ir.eager.value import Value, apply, full
from compiled_grad.ir.eager.variable import Variable
from compiled_grad.ir.graph import Graph, Node
from compiled_grad.ir.layout import contiguous
from compiled_grad.ir.primitives.elementwise import eq, ne, where
from compiled_grad.ir.primitives.memory import copy, gather, iota
from compiled_grad.ir.sizes import product
from compiled_grad.ir.types import float32, int32, int64, limits_of
from compiled_grad.ir.verifier import NormalForm

from .declare import FUNCTIONAL, graph_pass
from .functionalize import functionalize
from .rewrite import Rewriter, bodies_first

_LONGEST_RUN = 256  # that is sorted by counting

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
            values = [
                Value(Storage(arg, arg.type, rewriter.graph), contiguous(arg.type.shape)) for arg in args
            ]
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
    takes_halves = node.primitive.takes_halves and not node.attrs.get("accumulate")
    return not takes_halves and any(arg.type.dtype.is_half for arg in node.args)


def _cumsum(x: Value, *, axis: int) -> Value:
    """By doubling: each sum is a tree, so it is accurate, and every round is parallel."""
    size, reach = int(x.shape[axis]), 1
    while reach < size:
        sums = x.slice(axis, reach, size - reach) + x.slice(axis, 0, size - reach)
        total = Variable.holding(copy(x))
        total.store(total.whole.slice(axis, reach, size - reach), sums)
        x, reach = total.read(total.whole), reach * 2
    return x


def _argsort(x: Value, *, axis: int) -> Value:
    order = [a for a in range(len(x.shape)) if a != axis] + [axis]
    x = x.permute(order)
    size = int(x.shape[-1])
    keys = x.reshape((product(x.shape[:-1]), size))
    result = (_sort_by_counting if size <= _LONGEST_RUN else _sort_by_merging)(keys)
    return result.reshape(x.shape).permute(order.index(a) for a in range(len(order)))


def _precedes(a: Value, b: Value, on_tie: Value) -> Value:
    a_nan, b_nan = ne(a, a), ne(b, b)
    return where(eq(a, b) | (a_nan & b_nan), on_tie, (a < b) | b_nan)


def _sort_by_counting(keys: Value) -> Value:
    rows, size = keys.shape
    j = iota(size=size).cast(int32)
    i = j.reshape((size, 1))
    ranks = (
        _precedes(keys.reshape((rows, size, 1)), keys.reshape((rows, 1, size)), i < j).cast(int32).sum([1])
    )
    return where(eq(ranks.reshape((rows, size, 1)), j), i, 0).sum([1]).reshape((rows, size)).cast(int64)


def _sort_by_merging(keys: Value) -> Value:
    """Sort short runs, then merge pairs of them. Each element finds its place by searching the other run."""
    rows, count = keys.shape[0], int(keys.shape[1])
    levels = ((count - 1) // _LONGEST_RUN).bit_length()
    run = math.ceil(count / (1 << levels))
    size, last = run << levels, math.nan if keys.dtype.is_floating_point else limits_of(keys.dtype)[1]
    padded = Variable.holding(full(last, keys.dtype, (rows, size)))
    padded.store(padded.whole.slice(1, 0, count), keys)
    keys, row, position = padded.finish(), iota(size=rows).reshape((rows, 1)), iota(size=size)
    order = _sort_by_counting(keys.reshape((rows * (1 << levels), run))).reshape(keys.shape)
    order = order + position / run * run
    keys = gather(keys, row, order)
    for length in (run << level for level in range(levels)):
        number, before = position / length, full(0, int64, keys.shape)
        other = (number ^ 1) * length
        for step in (1 << bit for bit in reversed(range(length.bit_length()))):
            probe = gather(keys, row, other + before + (step - 1))
            goes_on = (before + step <= length) & _precedes(probe, keys, other < position)
            before = where(goes_on, before + step, before)
        place = position - (number & 1) * length + before
        keys, order = (_scatter(x, row, place) for x in (keys, order))
    return order.slice(1, 0, count)


def _scatter(x: Value, *indices: Value) -> Value:
    result = Variable.holding(apply("empty", type=x.type))
    result.store(result.whole, x, indices)
    return result.read(result.whole)


_EXPANSIONS: dict[str, Callable[..., Value]] = {"cumsum": _cumsum, "argsort": _argsort}
