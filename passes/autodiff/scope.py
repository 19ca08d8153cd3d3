"""One trace of a loop's body: a graph of its own, with proxies for what it uses from outside."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Self

from compiled_grad.ir.eager.history import Leaf, Step
from compiled_grad.ir.eager.scope import Scope
from compiled_grad.ir.eager.storage import Storage
from compiled_grad.ir.eager.value import Value, full
from compiled_grad.ir.eager.variable import Variable
from compiled_grad.ir.graph import Graph
from compiled_grad.ir.primitives.elementwise import minimum
from compiled_grad.ir.sizes import Size, at_most, loop_indices
from compiled_grad.ir.types import int64


@dataclass(frozen=True)
class Iterations:
    """Which iterations a loop runs. See the primitive `loop`."""

    index: Size
    limit: Variable | None = None
    reverse: bool = False
    checkpoints: int = 0  # how many states backward may keep, in place of a tape

    @property
    def times(self) -> Size:
        return loop_indices([self.index])[0].times

    @property
    def is_certain(self) -> bool:
        """Whether the first iteration is sure to run."""
        return self.limit is None and at_most(1, self.times)

    def count(self) -> Value:
        """How many iterations run, if the body leaves the limit alone."""
        times = full(self.times, int64)
        return minimum(self.limit.read(self.limit.whole), times) if self.limit else times


class LoopScope(Scope):
    """A variable is *carried* if the body gives it a new history, which the next iteration then starts from.

    Only a trace shows which those are, so the body is traced again until no more turn up.
    """

    def __init__(
        self, name: str, iterations: Iterations, earlier: Self | None, graph: Graph | None = None
    ) -> None:
        Scope.__init__(self, name, graph or Graph())
        self.iterations, self.index = iterations, iterations.index
        self.carried: set[Variable] = earlier.carried | set(earlier.rewritten()) if earlier else set()
        self.is_stale = False  # whether something else calls for another trace
        self.storages: dict[Storage, Storage] = {}  # these three go from outside to inside
        self.variables: dict[Variable, Variable] = {}
        self.ends: dict[Step, Step] = {}
        self.saved_steps: dict[Step, Step | None] = {}  # in a backward, the histories that saved values had
        self.starts: dict[Variable, Step | None] = {}  # each variable's history at the start of an iteration
        self.lent: set[Storage] = set()  # those that values from outside lie in, which must not change
        if iterations.limit:
            self.storage(iterations.limit.storage)  # the first operand

    def storage(self, outer: Storage) -> Storage:
        if outer not in self.storages:
            with self.outside():
                outer.require_usable()
            self.storages[outer] = Storage(self.graph.input(outer.type), outer.type, self.graph, outer.device)
            self.storages[outer].owned = True
        return self.storages[outer]

    def end(self, outer: Step | None) -> Step | None:
        """Where the body's history ends, for one outside that is the same in every iteration."""
        if outer and outer not in self.ends:
            self.ends[outer] = self.new_end(outer, outer.type, isinstance(outer, Leaf))
        return outer and self.ends[outer]

    def value(self, outer: Value) -> Value:
        self.lent.add(outer.storage)
        return Value(self.storage(outer.storage), outer.layout, self.end(outer.step), outer.trail)

    def variable(self, outer: Variable) -> Variable:
        if outer not in self.variables:
            if outer in self.carried:
                start: Step | None = Step("carried", (), outer.storage.type)
                start.leaves = outer.head.leaves if outer.head else 0  # type: ignore[union-attr]
            else:
                start = self.end(outer.head)
            self.starts[outer] = start
            self.variables[outer] = Variable(self.storage(outer.storage), start, outer.trail)
            self.variables[outer].is_leaf = outer.is_leaf
        return self.variables[outer]

    def read(self, outer: Variable) -> Value:
        return self.variable(outer).read(outer.whole)

    def assign(self, outer: Variable, value: Value) -> None:
        """Replace a variable's contents and history. To the user this is no write, so it trips no guard."""
        inner = self.variable(outer)
        if value.storage is not inner.storage or value.layout != inner.whole:
            inner.store(inner.whole, value)
        inner.head, inner.trail = value.step, value.trail

    def rewritten(self) -> list[Variable]:
        return [outer for outer, inner in self.variables.items() if inner.head is not self.starts[outer]]

    @property
    def is_final(self) -> bool:
        return not self.is_stale and self.carried.issuperset(self.rewritten())

    # Hooks and custom derivatives work on tensors, which a subclass knows about.

    def end_iteration(self) -> list[Value]:
        """Called inside, after the body. Returns more values to stack."""
        return []

    def close(self) -> None:
        """Called outside, before the loop is added to the graph."""

    def finish(self, rows: Sequence[Value]) -> None:
        """Called outside, after the loop, with the values of `end_iteration` stacked."""

    def made_by_iteration(self, callbacks: list[Any]) -> list[Any]:
        """Of the Python objects that the user's callbacks can change, those that each iteration makes."""
        return []

    def calling(self, callbacks: list[Any], own: list[Any]) -> AbstractContextManager[None]:
        """Surrounds the callbacks in the backward's body. `own` is what `made_by_iteration` returned."""
        return nullcontext()

    def captured_by(self, step: Step) -> dict[Hashable, Value]:
        """The values of this body that the user's code will read when backward passes the step."""
        return {}

    def provide(self, key: Any, value: Value) -> None:
        """In the backward's body, supply this iteration's value for a key of `captured_by`."""
