"""The map from cotangents to gradients, over the ordinary history of one call of a function."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from ..control.body import BodyTrace
from ..control.outside import backpropagate_outside
from ..ir.context import context, here, setting
from ..ir.eager.history import Leaf, Step, ViewStep
from ..ir.eager.value import Value, full
from ..ir.errors import UnsupportedError
from ..ir.layout import contiguous
from ..ir.types import Type
from ..passes.autodiff.backward import backpropagate, influences, plan, upstream


class Primal(Leaf):
    """Starts the history of an argument that had none. Only its own transform asks for its gradient."""

    __slots__ = ("is_open",)

    def __init__(self, type: Type) -> None:
        super().__init__(type)
        self.is_open = True


@contextmanager
def differentiating(values: Sequence[Value]) -> Iterator[list[Step]]:
    """A new step for each value, so that only the uses made through it count, and grad mode for the block."""
    steps: list[Step] = [ViewStep(x.step, contiguous(x.shape)) if x.step else Primal(x.type) for x in values]
    try:
        with setting(recording=True, hidden=False):
            yield steps
    finally:
        for step in steps:
            if isinstance(step, Primal):
                step.is_open = False


def still_wanted(roots: Iterable[Step | None]) -> set[Step]:
    """The steps behind the roots that lead to a tensor whose gradient somebody may yet ask for."""
    wanted: set[Step] = set()
    for step in upstream(filter(None, roots)):
        is_source = step.is_open if isinstance(step, Primal) else step.leaves and not step.parents
        if is_source or not wanted.isdisjoint(step.parents):
            wanted.add(step)
    return wanted


class Pullback:
    """A vjp that can be called any number of times, also under a `vmap` entered since it was made."""

    def __init__(self, roots: Sequence[Step | None], targets: Sequence[Step]) -> None:
        self._roots, self._targets = roots, targets
        self._graph, self._location = context.graph, here()
        self._is_wanted = bool(still_wanted(roots))

    def __call__(self, cotangents: Sequence[Value | None]) -> list[Value]:
        create_graph = context.recording and (self._is_wanted or any(x and x.step for x in cotangents))
        seeds, targets = [(root, x) for root, x in zip(self._roots, cotangents) if root and x], self._targets
        if context.graph is self._graph:
            found = backpropagate(seeds, set(targets), retain=True, create_graph=create_graph)
        else:
            self._require_nested()
            found = backpropagate_outside(seeds, targets, create_graph)
        return [found.get(target) or full(0, target.type.dtype, target.type.shape) for target in targets]

    def reaches_every_root(self) -> bool:
        return plan(filter(None, self._roots), set(self._targets)).keys() >= set(self._roots)

    def dependence(self) -> list[list[bool]]:
        """For each root, whether it is computed from each target."""
        behind = (influences(root) if root else set() for root in self._roots)
        return [[target in steps for target in self._targets] for steps in behind]

    def _require_nested(self) -> None:
        trace = context.trace
        while isinstance(trace, BodyTrace):
            if trace.outer_graph is self._graph:
                return
            trace = trace.parent
        raise UnsupportedError(
            "the function that vjp returns cannot enter a compiled function, or leave a traced one",
            (self._location, "made here"),
            (here(), "called here"),
            help="call vjp in the same function",
        )
