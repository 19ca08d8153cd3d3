"""Join statements into kernels.

A statement moves up into the last kernel that it depends on, if both run over the same space and it
touches that kernel's buffers only at the point being computed. Values then pass in registers, and a
store that nothing else reads is dropped. So an optimizer's update becomes the epilogue of the product
that computes its gradient, and a softmax one kernel. Failing that, it joins one that reads the same buffer.
"""

from collections.abc import Iterator

from compiled_grad.ir.alias import may_overlap, overlaps_itself
from compiled_grad.ir.graph import Node
from compiled_grad.ir.layout import Layout
from compiled_grad.ir.sizes import Shape, estimate, product
from compiled_grad.ir.types import float64

from ..target import Limits, Target
from .schedule import Kernel, Schedule, Term, reachable

_MOST_ACCESSES = 28
_OTHER_CONSTANTS = 8  # than the offsets of accesses: dynamic sizes, loops' indices, and fast math's zero
_MOST_TERMS = 256
_SMALL = 1024  # elements; kernels this small are joined even if they share nothing
_LARGE = 1 << 14
Layouts = dict[Term, Layout]


def fuse(schedule: Schedule, target: Target) -> Schedule:
    kernels: list[Kernel] = []
    last_write: dict[Node, int] = {}
    last_use: dict[Node, int] = {}
    floor = 0
    for statement in schedule.kernels:
        loads, stores = statement.loads, statement.stores
        needs = [last_write.get(term.source, -1) for term in loads] + [
            last_use.get(term.source, -1) for term in stores
        ]
        earliest = max([floor, *needs])
        candidates = [earliest] * (earliest in needs)
        wide = (load.source for load in loads if load.layout.unexpand().size == product(statement.shape))
        readers = sorted({last_use.get(source, -1) for source in wide})
        candidates += [i for i in readers if i > earliest and kernels[i].kind == "map"]
        if estimate(product(statement.shape)) <= _SMALL:
            candidates += range(max(earliest, len(kernels) - 4), len(kernels))
        position = next((i for i in candidates if _join(kernels[i], statement, target)), len(kernels))
        if position == len(kernels):
            kernels.append(statement)
        if statement.terms[-1].op == "halt":  # no write may come before the checks
            floor = len(kernels)
        for term in loads + stores:
            last_use[term.source] = max(position, last_use.get(term.source, -1))
        last_write.update((term.source, position) for term in stores)
    return Schedule(schedule.inputs, _without_unread_stores(kernels, schedule, target), schedule.outputs)


def _without_unread_stores(kernels: list[Kernel], schedule: Schedule, target: Target) -> list[Kernel]:
    read = {*schedule.inputs, *schedule.outputs}
    kept = []
    for kernel in reversed(kernels):
        is_whole = kernel.kind == "call" and any(
            target.working_results(x.origin) for x in kernel.terms if x.op == "call"
        )
        if kernel.kind != "host" and not is_whole:
            kernel.terms = reachable([store for store in kernel.stores if store.source in read], kernel.terms)
        read.update(load.source for load in kernel.loads)
        kept += [kernel] * bool(kernel.terms)
    return kept[::-1]


def _join(kernel: Kernel, statement: Kernel, target: Target) -> bool:
    if statement.kind != "map" or kernel.kind not in ("map", "contract"):
        return False
    if len(kernel.terms) + len(statement.terms) > _MOST_TERMS:
        return False
    if not target.has_64_bits and _has_doubles(kernel) != _has_doubles(statement):
        return False
    for shape, axes, layouts in _alignments(kernel, statement):
        if kernel.axes and not statement.axes and _scatters(statement, layouts):
            continue
        if statement.axes and not kernel.axes and not target.is_gpu and _transposes(kernel, layouts):
            continue
        if not target.is_gpu and _too_many_orders(kernel, statement, layouts):
            continue
        if not _stay_apart(layouts):
            continue
        if (terms := _joined_terms(kernel, statement, shape, layouts, target.limits)) is not None:
            for term, layout in layouts.items():
                term.layout = layout
            kernel.shape, kernel.axes, kernel.terms = shape, axes, terms
            return True
    return False


def _has_doubles(kernel: Kernel) -> bool:
    return any(term.origin.type.dtype is float64 for term in kernel.terms)


def _scatters(statement: Kernel, layouts: Layouts) -> bool:
    """Whether it would go across a large buffer, lane by lane. By itself, it can be a transposing kernel."""
    regions = [layouts[term] for term in statement.loads + statement.stores]
    return estimate(product(statement.shape)) > _SMALL and any(
        stride not in (0, 1) and estimate(region.unexpand().size) > _SMALL
        for region in regions
        for _, stride in region.axes[-1:]
    )


def _transposes(kernel: Kernel, layouts: Layouts) -> bool:
    """Whether its large buffers are contiguous along different axes. A reduction would go lane by lane."""
    regions = (layouts[term].canonical() for term in kernel.loads + kernel.stores)
    large = (region for region in regions if estimate(region.unexpand().size) > _SMALL)
    return len({region.strides.index(1) for region in large if 1 in region.strides}) > 1


def _too_many_orders(kernel: Kernel, statement: Kernel, layouts: Layouts) -> bool:
    """A transposing kernel stores its large buffers along one axis, and loads them along one more."""
    if kernel.axes or statement.axes or estimate(product(statement.shape)) <= _LARGE:
        return False

    def contiguous_axes(terms: list[Term]) -> set[int]:
        regions = (layouts.get(term, term.layout).canonical() for term in terms)
        large = (region for region in regions if estimate(region.unexpand().size) > _LARGE)
        return {a for region in large for a, stride in enumerate(region.strides) if stride in (1, -1)}

    stored = contiguous_axes(kernel.stores + statement.stores)
    return len(stored) > 1 or len(stored | contiguous_axes(kernel.loads + statement.loads)) > 2


def _stay_apart(layouts: Layouts) -> bool:
    """With symbols, regions that alias analysis showed to be apart may lose that proof in another shape."""
    return not any(
        overlaps_itself(region)
        if other is store
        else may_overlap(region, layouts[other]) and not may_overlap(store.layout, other.layout)
        for store, region in layouts.items()
        if store.op == "store"
        for other in layouts
        if other.source is store.source
    )


def _alignments(kernel: Kernel, statement: Kernel) -> Iterator[tuple[Shape, tuple[int, ...], Layouts]]:
    """Spaces that both could run over, with the layouts that would then change."""
    if statement.axes and kernel.axes:
        if kernel.kind == "map" and (kernel.shape, kernel.axes) == (statement.shape, statement.axes):
            yield kernel.shape, kernel.axes, {}
    elif statement.axes:
        if (layouts := _reshaped(kernel, statement.shape)) is not None:
            yield statement.shape, statement.axes, layouts
    else:
        written = {store.source for store in kernel.stores}
        orders = [load.layout.order for load in statement.loads if load.source in written]
        for order in dict.fromkeys([*orders[:1], tuple(range(len(statement.shape)))]):
            for shape in dict.fromkeys([kernel.outer_shape, kernel.shape][: 1 + (kernel.kind == "map")]):
                if (layouts := _reshaped(statement, shape, order)) is not None:
                    yield kernel.shape, kernel.axes, layouts
        if not kernel.axes and (layouts := _reshaped(kernel, statement.shape)) is not None:
            yield statement.shape, (), layouts


def _reshaped(kernel: Kernel, shape: Shape, order: tuple[int, ...] = ()) -> Layouts | None:
    if product(shape) != product(kernel.shape):
        return None
    layouts = {}
    for term in kernel.terms:
        if term.layout:
            layout = (term.layout.permute(order) if order else term.layout).reshape(shape)
            if layout is None:
                return None
            layouts[term] = layout
    return layouts


def _joined_terms(
    kernel: Kernel, statement: Kernel, shape: Shape, layouts: Layouts, limits: Limits
) -> list[Term] | None:
    regions: Layouts = {}

    def region(term: Term) -> Layout:
        if term not in regions:
            regions[term] = layouts.get(term, term.layout).expand(shape).canonical()
        return regions[term]

    accesses = kernel.loads + kernel.stores
    operands = {arg for term in kernel.terms if term.op == "contract" for arg in term.args}
    same: dict[Term, Term] = {}  # what a load of the statement becomes
    replaced = set()
    for term in statement.loads + statement.stores:
        for other in (other for other in accesses if other.source is term.source):
            if region(term) == region(other) and other not in operands:
                if term.op == "store" and other.op == "store":
                    replaced.add(other)
                elif other.op == "store" and term.op == "load":
                    same[term] = other.args[0]
                elif (
                    term.op == "load"
                    and layouts.get(term, term.layout).shape == layouts.get(other, other.layout).shape
                ):
                    same[term] = other
            elif "store" in (term.op, other.op) and may_overlap(region(term), region(other)):
                return None
    count = sum(term.op in ("load", "store", "position") for term in kernel.terms + statement.terms)
    if count - len(same) > min(_MOST_ACCESSES, limits.constants - _OTHER_CONSTANTS):
        return None
    if len({term.source for term in accesses + statement.loads + statement.stores}) >= limits.buffers:
        return None  # the status needs one too
    for term in statement.terms:
        term.args = [same.get(arg, arg) for arg in term.args]
    return [term for term in kernel.terms + statement.terms if term not in same and term not in replaced]
