"""The passes, in order."""

from collections.abc import Iterator
from dataclasses import replace

from compiled_grad.ir.graph import Graph
from compiled_grad.ir.verifier import NormalForm, verify

from .calls import inline_calls
from .choose_layouts import choose_layouts
from .dead_writes import drop_dead_writes
from .declare import Pass
from .doubles import gather_casts
from .expand import expand
from .functionalize import functionalize
from .hoist_checks import hoist_checks
from .kernels import form_kernels, within_limits
from .loops.invariants import hoist_invariants
from .loops.roll import roll_loops
from .loops.sums import defer_sums
from .loops.trim import trim_loops
from .narrow_products import narrow_products
from .read_paddings import read_paddings
from .simplify import simplify
from .split_reductions import split_reductions
from .split_scatters import split_scatters
from .target import Target


def passes(target: Target) -> list[Pass]:
    return [
        functionalize,
        inline_calls.on(target),
        hoist_checks,
        roll_loops,
        expand,
        simplify,
        defer_sums,
        trim_loops,
        drop_dead_writes,
        narrow_products,
        choose_layouts.on(target),
        *[split_scatters] * target.is_gpu,
        split_reductions.on(target),
        *[gather_casts] * target.is_gpu,
        hoist_invariants,
        replace(simplify, name="simplify-again"),  # merges the copies that the passes since have made
        read_paddings,
        replace(form_kernels.on(target), leaves=[*form_kernels.leaves, within_limits(target)]),
    ]


def stages(graph: Graph, target: Target) -> Iterator[tuple[str, Graph]]:
    """The graph after each pass, verified."""
    known: set[NormalForm] = set()  # to hold of this graph, so that none is checked twice
    for step in passes(target):
        before, graph = graph, replace(step, needs=[x for x in step.needs if x not in known])(graph)
        known.update(step.needs)
        if graph is not before:
            verify(graph, step.name)
            known.clear()
        for form in (form for form in step.leaves if form not in known):
            form.verify(graph, step.name)
        known.update(step.leaves)
        yield step.name, graph


def lower(graph: Graph, target: Target) -> Graph:
    """The graph as a list of kernels, ready for `emit`."""
    for _, stage in stages(graph, target):
        graph = stage
    return graph
