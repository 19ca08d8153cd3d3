"""An *island*: a function of tensors that runs uncompiled, as one node of a graph.

Its derivative is an island too, which differentiates the history that the first one left. If that is no
longer there, the first runs again.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..core.state import State
from ..core.tensor import Tensor, paired, tensor_of
from ..ir.context import Location, context, setting
from ..ir.eager.composite import add_call
from ..ir.eager.history import OutputStep, Step
from ..ir.eager.storage import Storage
from ..ir.eager.value import Value, full, trail_of
from ..ir.errors import ProgramError
from ..ir.primitives.callbacks import RETURNED, TICKET, Callback
from ..ir.primitives.control import check
from ..ir.types import NOTHING, Array, Type, dtype_of, int64
from .engine import grad

_OUTSIDE: dict[str, Any] = dict.fromkeys(["graph", "trace", "location", "observer", "snapshot", "watch"])
_OUTSIDE |= dict.fromkeys(["strict", "hidden", "anomalies", "is_compiling"], False)
_OUTSIDE |= {"examples": (), "is_eager": True}
_tickets = itertools.count(1)
_runs: weakref.WeakValueDictionary[int, Run] = weakref.WeakValueDictionary()


class Substitutes:
    """The `context.watch` of an island: for each tensor that its code captures, the operand."""

    replaces = True

    def __init__(self, captured: Sequence[Tensor], operands: Sequence[Tensor]) -> None:
        self._states = {
            id(x): operand._state.paired(x._state.is_complex) for x, operand in zip(captured, operands)
        }

    def making(self, state: State) -> None:
        pass

    def using(self, tensor: Tensor) -> State:
        return self._states.get(id(tensor), tensor._state)


@dataclass
class Run:
    """One run of an island, with its history."""

    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor | None]  # None for zeros
    watch: Substitutes


def _modes() -> dict[str, Any]:
    return {name: getattr(context, name) for name in ("recording", "autocast", "transposing")}


@dataclass(eq=False, repr=False)
class Island(Callback):
    """`function` takes a tensor for each operand. The first of them stand for the `captured` tensors."""

    name: str
    function: Callable[[Sequence[Tensor]], Sequence[Tensor | None]]
    requires_grad: Sequence[bool]
    location: Location
    captured: Sequence[Tensor] = ()
    results: Sequence[Type] = ()
    modes: dict[str, Any] = field(default_factory=_modes)

    def run(self, operands: Sequence[Array], results: Sequence[Type], keep: list[Any] | None) -> list[Array]:
        run, ticket = self.start(operands), 0
        if keep is not None:
            _runs[ticket := next(_tickets)] = run
            keep.append(run)
        return [*self._arrays(run, results[:-2]), np.asarray(ticket, np.int64), np.asarray(True)]

    def start(self, operands: Sequence[Array]) -> Run:
        with setting(**_OUTSIDE):
            inputs = [_leaf(array, requires) for array, requires in zip(operands, self.requires_grad)]
            run = self._apply(inputs)
        if not all(map(_has_same_bits, map(array_in, inputs), operands)):
            raise self._fault(
                "writes to a tensor from outside, or draws random numbers",
                "write to a copy, and pass random numbers in as an argument",
            )
        return run

    def _apply(self, inputs: Sequence[Tensor]) -> Run:
        with setting(**self.modes, watch=(watch := Substitutes(self.captured, inputs))):
            return Run(inputs, self.function(inputs), watch)

    def _arrays(self, run: Run, types: Sequence[Type]) -> list[Array]:
        found = [types[i] if x is None else x._state.type for i, x in enumerate(run.outputs)]
        if found != list(types):
            shown = (", ".join(map(str, each)) for each in (found, types))
            raise self._fault(
                "returned ({}), and was compiled for ({})".format(*shown),
                "its shapes and dtypes must not depend on values",
            )
        pairs = zip(run.outputs, types)
        return [np.zeros(shape, dtype.numpy) if x is None else array_in(x) for x, (shape, dtype) in pairs]

    def _fault(self, what: str, help: str) -> ProgramError:
        return ProgramError(f"`{self.name}` runs in Python, and {what}", (self.location, ""), help=help)

    def pullback(
        self, wanted: Sequence[int], cotangents: dict[int, Value], operands: Sequence[Type]
    ) -> Island:
        """It takes this one's operands, its results and its ticket, and then the cotangents."""
        count, end, create_graph = len(operands), len(operands) + len(self.results), context.recording
        positions = list(cotangents)

        def function(given: Sequence[Tensor]) -> Sequence[Tensor | None]:
            kept = None if create_graph else _runs.pop(int(given[end]), None)
            run = kept or self._repeat(given[:count], given[count:end])
            outputs = (run.outputs[position] for position in positions)
            seeds = [(x, g) for x, g in zip(outputs, given[end + 1 :]) if x is not None and x.requires_grad]
            inputs = [run.inputs[position] for position in wanted]
            run.inputs = run.outputs = ()
            with setting(watch=run.watch):
                roots, gradients = [x for x, _ in seeds], [paired(g, x.is_complex()) for x, g in seeds]
                return grad(roots, inputs, gradients, create_graph=create_graph, materialize_grads=True)

        flags = [*self.requires_grad, *[False] * (end + 1 - count)]
        flags += [bool(create_graph and x.step) for x in cotangents.values()]
        return Island(
            self.name, function, flags, self.location, (), [operands[position] for position in wanted]
        )

    def _repeat(self, inputs: Sequence[Tensor], results: Sequence[Tensor]) -> Run:
        run = self._apply(inputs)
        for new, old in zip(run.outputs, results):
            if new is not None and not _has_same_bits(array_in(new), array_in(old)):
                raise self._fault(
                    "gave other values when it ran again for this gradient",
                    "let its results follow from its arguments alone",
                )
        return run


class IslandStep(Step):
    """It saves the island's operands, results and ticket, in that order."""

    __slots__ = ("island",)
    is_op = True

    def __init__(self, island: Island, parents: Sequence[Step | None], saved: Sequence[Value]) -> None:
        super().__init__(island.name, parents, NOTHING)
        self.island, self.saved = island, dict(enumerate(saved))

    def vjp(self, gradient: dict[int, Value], wanted: Sequence[bool]) -> Sequence[Value | None]:
        saved, positions = list(map(self.recall, self.saved)), [i for i, want in enumerate(wanted) if want]
        pullback = self.island.pullback(positions, gradient, [x.type for x in saved[: len(wanted)]])
        operands = [*saved, *gradient.values()]
        found = dict(zip(positions, add_island(pullback, operands, [x.step for x in operands])))
        return list(map(found.get, range(len(wanted))))


def add_island(island: Island, operands: Sequence[Value], parents: Sequence[Step | None]) -> list[Value]:
    """Its results. If it raises, the call ends as after a failed check."""
    attrs = {"function": island, "results": (*island.results, TICKET, RETURNED)}
    *results, ticket, returned = add_call(operands, attrs, "callback")
    check(returned, full(0, int64), kind="callback", message=f"`{island.name}` raised an exception")
    if context.recording and any(parents):
        step = IslandStep(island, parents, [*operands, *(x.with_step(None) for x in results), ticket])
        for position, x in enumerate(results):
            x.step = OutputStep(step, position, x.type) if x.dtype.is_floating_point else None
            x.trail = trail_of(island.name, operands, x.step)
    return results


def array_in(tensor: Tensor) -> Array:
    state = tensor._state
    with setting(graph=None):
        return np.asarray(state.variable.storage.view(state.layout))


def _leaf(array: Array, requires_grad: bool) -> Tensor:
    """A copy, since the graph will use that memory again."""
    storage = Storage(np.array(array, order="C"), Type(array.shape, dtype_of(array.dtype)))
    return tensor_of(State.holding(Value.over(storage))).requires_grad_(requires_grad)


def _has_same_bits(first: Array, second: Array) -> bool:
    return first.tobytes() == second.tobytes()
