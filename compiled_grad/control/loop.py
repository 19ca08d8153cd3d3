"""The trace of a loop's body. Each tensor from outside has a proxy over a proxy of its whole storage."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Self

from ..autograd.captures import captured_by
from ..autograd.effects import changeable, taken_back
from ..autograd.hooks import Hook
from ..core.contents import Contents
from ..core.state import State
from ..core.tensor import any_state, grad_of, paired, set_grad, wrap
from ..core.trace import Crossing
from ..ir.context import Location, here, setting
from ..ir.eager.history import Step
from ..ir.eager.storage import Storage
from ..ir.eager.value import Value, full
from ..ir.eager.variable import Variable
from ..ir.effects import writes
from ..ir.errors import ProgramError, UnsupportedError
from ..ir.graph import Node
from ..ir.primitives.control import UNBOUNDED
from ..ir.primitives.elementwise import rem
from ..ir.primitives.memory import copy
from ..ir.sizes import Size, at_most, substitute, symbols
from ..ir.types import Array, Type, int64
from ..ops.selected import SelectionLink
from ..passes.autodiff.backward import Ancestry, Seeds, upstream
from ..passes.autodiff.scope import Iterations, LoopScope
from .body import BodyTrace
from .overlap import Overlap
from .printing import Rows, map_tensors

_DETACH = "detach() what comes from there, or call backward() after the loop"
_LAST_PRINTED = 1000  # iterations of a loop without a bound


class LoopTrace(BodyTrace, LoopScope):
    """One trace stands for every iteration, so what one leaves for the next is kept in tensors outside."""

    def __init__(self, name: str, iterations: Iterations, earlier: Self | None) -> None:
        contents = Contents()
        LoopScope.__init__(self, name, iterations, earlier, contents.source)
        BodyTrace.__init__(self, name, contents)
        self.code: list[Any] = []  # the user's part of the body
        # The tensors outside that were given a `.grad` of their own, for the iterations to pass on.
        self._regraded: set[State] = earlier._regraded if earlier else set()
        self._sums: dict[tuple[int, Step], Variable] = earlier._sums if earlier else {}  # for each crossing
        self._changing: set[Storage] = earlier._changing if earlier else set()
        self._assumed: dict[Storage, Size | None] = {}  # integers from outside that indices were made of
        self._evaluated: dict[Storage, Location] = {}  # memory from outside whose contents Python has seen
        self._written: dict[Node, Location] = {}
        self._consulted: dict[State, None] = {}
        self._has_backward = False
        self._hooks: list[tuple[Step, Hook]] = []
        self._rings: list[Variable] = []

    def _new_proxy(self, outer: State) -> State:
        variable, is_carried = self.variable(outer.variable), outer.variable in self.carried
        proxy = State(variable, outer.layout, None if is_carried else self.end(outer.step))
        proxy.head = None if is_carried else self.starts[outer.variable]
        return self._capture(outer, proxy).proxy

    def variable(self, outer: Variable) -> Variable:
        """`x` and a `x[tensor]` come in together, since a write to one shows in the other."""
        ties = () if outer in self.variables else list(outer.links)
        inner = super().variable(outer)
        for tie in (tie for tie in ties if isinstance(tie, SelectionLink | Overlap)):
            if tie.is_copy(outer):
                tie.repeat_in(self, outer)
            elif copy := tie.other(outer):
                self.variable(copy)
        return inner

    def _position(self, input: int) -> Size | None:
        outer = list(self.storages)[input]
        if outer not in self._changing:
            self._assumed[outer] = self._outer_position(Value(outer, Variable(outer).whole))
        return self._assumed.get(outer)

    def _example(self, input: int) -> Array:
        outer = list(self.storages)[input]
        return self._outer_example(Value(outer, Variable(outer).whole))

    def example_sizes(self) -> Mapping[str, int]:
        sizes, iterations = super().example_sizes(), self.iterations
        first = int(substitute(iterations.times, sizes)) - 1 if iterations.reverse else 0
        return {**sizes, **dict.fromkeys(symbols([iterations.index]), first)}

    def _shared_input(self, input: int) -> Value:
        outer = list(self.storages)[input]
        self._evaluated.setdefault(outer, here())
        return Value(outer, Variable(outer).whole)

    def _require_unwritten(self) -> None:
        for outer, location in self._evaluated.items():
            if (writer := self._written.get(self.storages[outer].data)) and not at_most(
                self.iterations.times, 1
            ):
                raise ProgramError(
                    f"this line needs a tensor's value, and it differs between iterations of {self.name}",
                    (writer, "written here"),
                    (location, "needed here"),
                    help="choose with where(condition, a, b) or cond",
                )

    def consulting_grad(self, state: State) -> None:
        self._consulted[state] = None
        super().consulting_grad(state)

    def propagate(
        self, seeds: Seeds, targets: Sequence[Step] | None, retain: bool, create_graph: bool
    ) -> dict[Step, Value]:
        self._has_backward = True
        if targets is None:
            self._require_one_iteration(upstream(step for step, _ in seeds))
        return super().propagate(seeds, targets, retain, create_graph)

    def require_apart(self, targets: Collection[Step], roots: Sequence[Step]) -> None:
        reached = upstream(roots)
        if any(step in self.outer_steps for step in targets):
            self._require_one_iteration(reached)
        behind = Ancestry(map(self.saved_steps.get, reached))
        if any(self.saved_steps.get(step) in behind for step in targets):
            self.refuse("take a gradient through the ops of its forward", _DETACH)
        super().require_apart(targets, roots)

    def _require_one_iteration(self, reached: Sequence[Step]) -> None:
        if {self.starts.get(outer) for outer in self.carried}.intersection(reached):
            self.refuse("take a gradient through an earlier iteration", _DETACH)

    def end_iteration(self) -> list[Value]:
        for state in list(self._consulted):  # the next iteration does that after this one's backward
            self.consulting_grad(state)
        self._carry_grads()
        self._sum_crossings()
        self._written = {write.storage: write.location for node in self.graph.nodes for write in writes(node)}
        self._require_unwritten()
        for outer, position in self._assumed.items():
            if position is not None and self.storages[outer].data in self._written:
                self._changing.add(outer)
                self.is_stale = True
        printed: list[Value] = []
        map_tensors(lambda x: printed.append(any_state(x).read()), self.prints)
        if self.iterations.times != UNBOUNDED:
            return printed
        self._rings = list(map(self._ring, printed))
        return []

    def _ring(self, printed: Value) -> Variable:
        """Its rows hold the value in the last iterations."""
        with self.outside():
            ring = Variable.holding(full(0, printed.dtype, (_LAST_PRINTED, *printed.shape)))
        ring.storage.device, inner = printed.storage.device, self.variable(ring)
        inner.store(inner.whole, printed, [rem(full(self.iterations.index, int64), _LAST_PRINTED)])
        return ring

    def _carry_grads(self) -> None:
        for proxy, outer in list(self.originals.items()):
            if not self.captures[proxy].has_new_grad:
                continue
            zeros = _zeros(proxy.type)
            with self.outside(), setting(recording=False):
                old = grad_of(outer)
                if outer not in self._regraded and (old is not None or proxy.grad is not None):
                    start = _zeros(proxy.type) if old is None else copy(any_state(old).read())
                    set_grad(outer, paired(wrap(start, None, outer.device), outer.is_complex))
                    self._regraded.add(outer)
                    self.is_stale = True
            if old is not None and not self.is_stale:
                any_state(old).write(zeros if proxy.grad is None else any_state(proxy.grad).read())

    def _sum_crossings(self) -> None:
        """One backward of the sums does for all iterations, unless it runs code of the user's."""
        for number, crossing in enumerate(self.crossings):
            with setting(recording=crossing.create_graph, location=crossing.location):
                behind = upstream(map(self.outer_steps.__getitem__, crossing.gradients))
                if self.iterations.times != 1 and any(map(self.runs_code, behind)):
                    self.refuse("call a backward that reaches a hook or a Function outside it", _DETACH)
                for end, gradient in crossing.gradients.items():
                    if (key := (number, self.outer_steps[end])) not in self._sums:
                        with self.outside():
                            self._sums[key] = Variable.holding(_zeros(end.type))
                        self._sums[key].storage.device = gradient.storage.device
                    total = self.variable(self._sums[key])
                    self.assign(self._sums[key], total.read(total.whole) + gradient)

    def runs_code(self, outer: Step) -> bool:
        return bool(
            outer.hooks or outer.runs_user_code() or (self.parent and self.parent.has_hooks_outside(outer))
        )

    def close(self) -> None:
        for original, inner in self.variables.items():
            is_tied = not all(isinstance(tie, SelectionLink | Overlap) for tie in original.links)
            if is_tied and (location := self._written.get(inner.storage.data)):
                raise UnsupportedError(
                    f"the body of {self.name} cannot write to what a Function's input and output share",
                    (location, "written here"),
                    help="write to a clone()",
                )
        self.require_unmoved()
        self._hooks = self._repeated(self.new_hooks())
        for proxy, outer in self.originals.items():
            if not proxy.cut:
                outer.cut.clear()
            if proxy.grad is None and self.iterations.is_certain:
                set_grad(outer, None)

    def _repeated(self, hooks: list[tuple[Step, Hook]]) -> list[tuple[Step, Hook]]:
        """Each iteration leaves its own."""
        times = self.iterations.times
        if not hooks or (times == 1 and self.iterations.is_certain):
            return hooks
        functions = [hook.function for _, hook in hooks]
        attributes = {id(getattr(function, "__dict__", None)) for function in functions}
        has_state = not attributes.issuperset(map(id, self.made_by_iteration(functions)))
        if has_state or self._has_backward or not (self.iterations.is_certain and isinstance(times, int)):
            self.refuse("leave a hook on a tensor outside it", "register it outside, or on a clone()")
        return [(step, replace(hook)) for _ in range(times) for step, hook in hooks]

    def finish(self, rows: Sequence[Value]) -> None:
        lines, printed, iterations = [], iter(rows or [x.finish() for x in self._rings]), self.iterations
        if self.prints:
            length = wrap(full(iterations.times, int64))
            length = (
                length.minimum(wrap(iterations.limit.read(iterations.limit.whole)))
                if iterations.limit
                else length
            )
            lines = [
                Rows(
                    map_tensors(lambda x: paired(wrap(next(printed)), x._state.is_complex), self.prints),
                    length,
                    iterations.reverse,
                    _LAST_PRINTED if iterations.times == UNBOUNDED else None,
                )
            ]
        self.hand_over(map(self._summed, range(len(self.crossings))), self._hooks, lines)

    def _summed(self, number: int) -> Crossing:
        crossing = self.crossings[number]
        with setting(recording=True):
            sums = {end: self._sums[number, self.outer_steps[end]].finish() for end in crossing.gradients}
        return crossing._replace(gradients=sums)

    def made_by_iteration(self, callbacks: list[Any]) -> list[Any]:
        if not callbacks:
            return []
        shared = set(map(id, changeable(self.code)))
        return [holder for holder in changeable(callbacks) if id(holder) not in shared]

    @contextmanager
    def calling(self, callbacks: list[Any], own: list[Any]) -> Iterator[None]:
        """The body is traced more than once, and each trace stands for any iteration."""
        self.code = callbacks
        with taken_back(callbacks) as changed:
            yield
        if not set(map(id, changed)).issubset(map(id, own)):
            raise ProgramError(
                f"a backward or a hook in the body of {self.name} changes a Python object "
                "that the iterations share, but its Python runs only while tracing",
                help="keep the value in a tensor, and write it with copy_()",
            )

    def captured_by(self, step: Step) -> dict[Hashable, Value]:
        with self.inside():
            return captured_by(step)

    def provide(self, key: State, value: Value) -> None:
        self.provided[key] = State.over(value.storage, value.layout, value.step).paired(key.is_complex)


def _zeros(type: Type) -> Value:
    return full(0, type.dtype, type.shape)
