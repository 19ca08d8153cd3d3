"""`Function.forward` keeps no history. When a second derivative reaches what it made, it runs again."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

from ..core.state import State
from ..core.tensor import Tensor, any_state, read, tensor_of, wrap
from ..core.weak import is_weak
from ..ir.context import Location, context, setting
from ..ir.eager.checks import require_none
from ..ir.eager.history import Leaf, Step, ViewStep
from ..ir.eager.value import Value
from ..ir.errors import UnsupportedError
from ..ir.layout import contiguous
from ..ir.types import NOTHING
from ..ops.floats import finfo
from ..passes.autodiff.backward import backpropagate, unanchored, upstream
from .ctx import FunctionCtx
from .effects import taken_back
from .watch import ForwardWatch, Held, held, hold, is_derived, snapshot

_INSTEAD = "save the inputs, and compute the rest from them in backward"


@dataclass(frozen=True, eq=False)
class Forward:
    """One call of a Function's `forward`, and of its `setup_context` if it has one."""

    function: Any
    has_setup: bool
    args: Sequence[Any]
    keywords: Mapping[str, Any]
    needs_input_grad: tuple[bool, ...]
    sources: Sequence[Held] = ()  # the tensors from outside that it used
    are_complex: Sequence[bool] = ()  # of each of those
    places: Sequence[tuple[int, int]] = ()  # each argument that is left out, and which source it is

    def run(self) -> tuple[FunctionCtx, Any]:
        ctx = FunctionCtx(self.needs_input_grad)
        result = self.function.forward(*[ctx] * (not self.has_setup), *self.args, **self.keywords)
        self.function.setup_context(ctx, self.args, result)
        return ctx, result

    def for_later(self, watch: ForwardWatch) -> Forward:
        numbers = {state: number for number, state in enumerate(watch.sources)}
        return replace(
            self,
            args=[None if _is_left_out(x) else x for x in self.args],
            sources=[hold(source.tensor) for source in watch.sources.values()],
            are_complex=[state.is_complex for state in watch.sources],
            places=[(i, numbers[any_state(x)]) for i, x in enumerate(self.args) if _is_left_out(x)],
        )

    def given(self, sources: Sequence[Tensor]) -> Forward:
        tensors = {position: sources[number] for position, number in self.places}
        return replace(self, args=tuple(tensors.get(i, x) for i, x in enumerate(self.args)))


def _is_left_out(argument: Any) -> bool:
    """Holding it could make a cycle."""
    return isinstance(argument, Tensor) and not is_weak(argument)


class _Proxies(ForwardWatch):
    """Each tensor from outside gets a copy, so that no write and no random draw counts twice."""

    def __init__(self, forward: Forward, values: Sequence[Value]) -> None:
        super().__init__()
        self.replaces = True
        self.tensors = list(map(tensor_of, map(self._copy, values, forward.are_complex)))
        pairs = zip(map(held, forward.sources), self.tensors)
        self._copies = {any_state(source): copy._state for source, copy in pairs if source is not None}
        self.unforeseen: list[Step] = []  # the histories of those that only a compiled function had used

    def _copy(self, value: Value, is_complex: bool) -> State:
        state = State.holding(value, value.layout.order).paired(is_complex)
        self._met[state] = state
        return state

    def _meet(self, tensor: Tensor) -> State:
        if (state := any_state(tensor)) not in self._copies:
            value = snapshot(state)
            if value.step:
                self.unforeseen.append(Leaf(value.type))
                value.step = self.unforeseen[-1]
            self._copies[state] = self._copy(value, state.is_complex)
        return self._copies[state]


class RerunStep(Step):
    """Its parents are a forward's sources, and its results the tensors that it made and left on `ctx`."""

    __slots__ = ("is_derived", "modes")

    def __init__(
        self,
        forward: Forward,
        modes: dict[str, Any],
        sources: Sequence[Value],
        made: Mapping[int, Value],
        is_derived: Sequence[bool],
        location: Location,
    ) -> None:
        super().__init__(forward.function.__name__, [x.step for x in sources], NOTHING, location)
        self.callback, self.modes, self.is_derived = forward, modes, is_derived
        self.saved = dict(enumerate(sources)) | {len(sources) + i: x for i, x in made.items()}

    def release(self, location: Location) -> None:
        self.callback = replace(self.callback, args=(), keywords={}, sources=())
        super().release(location)

    def vjp(self, gradient: dict[int, Value], wanted: Sequence[bool]) -> Sequence[Value | None]:
        sources = [_start(self.saved[i], parent) for i, parent in enumerate(self.parents)]
        with setting(recording=True, strict=False, transposing=False, location=None, **self.modes):
            watch = _Proxies(self.callback, sources)
            made = self._matched(self._run(watch))
        seeds = []
        for position, cotangent in gradient.items():
            if position in made and (root := made[position].step):
                self._require_same(made[position], self.saved[len(sources) + position])
                seeds.append((root, cotangent))
        if watch.unforeseen and not set(watch.unforeseen).isdisjoint(upstream(root for root, _ in seeds)):
            raise self._refusal("it then used a tensor that requires grad, which it had not been seen to use")
        targets = {x.step for x, want in zip(sources, wanted) if want and x.step}
        found = backpropagate(seeds, targets, retain=True, create_graph=context.recording)
        return [unanchored(found[x.step]) if x.step in found else None for x in sources]

    def _run(self, watch: _Proxies) -> list[State]:
        try:
            with taken_back([self.callback.run]):
                with setting(watch=watch, hidden=True):
                    ctx = self.callback.given(watch.tensors).run()[0]
                ctx._dirty = ctx._non_differentiable = ()
                return list(map(any_state, watch.made_and_kept(ctx)))
        except Exception as error:
            raise self._refusal("that is not possible") from error

    def _matched(self, made: Sequence[State]) -> dict[int, Value]:
        """By their positions in the first run. Constants may be missing, if that run filled a cache."""
        positions: Sequence[int] = range(len(self.is_derived))
        if len(made) != len(positions):
            made, positions = list(filter(is_derived, made)), list(compress(positions, self.is_derived))
        if len(made) != len(positions):
            raise self._refusal("it then left other tensors on ctx")
        return {position: state.read() for position, state in zip(positions, made)}

    def _require_same(self, again: Value, first: Value) -> None:
        """Python state that forward reads may have changed. Sums may round in another order."""
        what = "it then computed something else"
        if again.type != first.type:
            raise self._refusal(what)
        if first.layout.size != 0:
            with setting(recording=False):
                new, old = wrap(again.with_step(None)), wrap(first.with_step(None))
                differs = (new - old).abs() > old.abs().max() * finfo(old.dtype).eps ** 0.5
                require_none(read(differs), self._message(what))

    def _message(self, what: str) -> str:
        return f"a second derivative of what {self.name}.forward left on ctx runs it again, and {what}"

    def _refusal(self, what: str) -> UnsupportedError:
        return UnsupportedError(self._message(what), (self.location, "applied here"), help=_INSTEAD)


def _start(value: Value, parent: Step | None) -> Value:
    """With a step that only this run uses."""
    if context.recording and value.step:
        return value.with_step(ViewStep(value.step, contiguous(value.shape)))
    return value.with_step(parent and Leaf(value.type))
