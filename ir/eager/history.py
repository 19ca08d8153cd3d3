"""What an op leaves behind for backward. `passes.autodiff` walks these steps.

History is kept apart from values because the two can differ: a write under `no_grad` changes only
the values, and `detach` only the history.
"""

from __future__ import annotations

import copy
import itertools
import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Self

from ..context import Location, context, here
from ..layout import Layout
from ..types import Type
from .storage import Borrow, Storage

if TYPE_CHECKING:
    from .value import Value

_clock = itertools.count()
_leaf_numbers = itertools.count()


class Guard(Borrow):
    """A borrow that notes the writes to a region that backward will need, under on_overwrite="error"."""

    __slots__ = ("saved_at", "writes")

    def __init__(self, storage: Storage, layout: Layout, saved_at: Location) -> None:
        super().__init__(storage, layout)
        self.saved_at = saved_at
        # Each with the elements that it hit, if those are known only at run time.
        self.writes: list[tuple[Location, Value | None]] = []

    def leave(self, copies: dict[Layout, Storage], writer: Location | None, touched: Any) -> None:
        if writer is not None and all(hit is not None for _, hit in self.writes[-1:]):
            self.writes.append((writer, touched and touched().view(self.layout)))


class Step:
    """One op in a history. `saved` holds the values that its derivative needs, by name."""

    __slots__ = (
        "__weakref__",
        "callback",
        "guards",
        "hooks",
        "leaves",
        "location",
        "name",
        "op",
        "owner",
        "parents",
        "released_at",
        "saved",
        "time",
        "type",
    )
    is_op = False  # whether its derivative is a formula, and not the backward of a body

    def __init__(
        self, name: str, parents: Sequence[Step | None], type: Type, location: Location | None = None
    ) -> None:
        self.name, self.parents, self.type = name, parents, type
        self.location, self.time, self.op = location or here(), next(_clock), context.op
        self.owner: weakref.ref[Any] | None = None  # the tensor whose `.grad` this step feeds
        self.hooks: list[Callable[[Value], Value]] | None = None
        self.callback: Any = None  # all other objects of the user's that its derivative needs
        self.saved: dict[Any, Value] = {}
        self.guards: dict[Any, Guard] | None = None
        self.released_at: Location | None = None
        leaves = 0
        for parent in parents:
            if parent is not None:
                leaves |= parent.leaves
        self.leaves: int = leaves  # a bit for each leaf upstream, to tell which cuts concern a parameter

    def with_parents(self, parents: Sequence[Step | None]) -> Self:
        """The same op, done now, on other operands."""
        step = copy.copy(self)
        Step.__init__(step, self.name, parents, self.type)
        step.location, step.op, step.released_at = self.location, self.op, self.released_at
        step.saved, step.guards, step.callback = dict(self.saved), self.guards, self.callback
        return step

    def save(self, name: Any, value: Value) -> None:
        self.saved[name] = value
        if context.observer:
            context.observer.saving(self, value)
        if context.strict:
            self.guards = (self.guards or {}) | {name: Guard(value.storage, value.layout, self.location)}

    def recall(self, name: Any) -> Value:
        """A saved value. One of this step's own results is saved without history, to avoid a cycle."""
        value = self.saved[name]
        if value.step is None and (context.recording or name in self.shown()):
            return value.with_step(step) if (step := self.result_step(name)) else value
        return value

    def result_step(self, name: Any) -> Step | None:
        """If the saved value is a result of this step, its history."""
        return None

    def nested(self) -> Iterable[Step]:
        """The steps of its body."""
        return ()

    def callers(self) -> list[Step]:
        """Of itself and the steps within, those whose backward runs code of the user's."""
        own = [self] if self.hooks or self.callback else []
        return [*own, *(caller for step in self.nested() for caller in step.callers())]

    def runs_user_code(self) -> bool:
        """Whether its derivative runs code of the user's, which may do more than return gradients."""
        return bool(self.callback) or any(step.callers() for step in self.nested())

    def callbacks(self) -> list[Any]:
        """That code, and what it keeps."""
        return [code for step in self.callers() for code in (*(step.hooks or ()), step.callback) if code]

    def shown(self) -> Collection[Any]:
        """The saved values that such code gets to see. They have their history in any backward."""
        return ()

    def parts(self) -> Sequence[Step]:
        """Steps that only that code differentiates, and that are released with this one."""
        return ()

    def sources(self, position: int) -> Sequence[Step | None]:
        """For a step with several results, the parents that one of them depends on."""
        return self.parents

    def inner_result(self, position: int) -> Step | None:
        """For a step with a body, the history of one of its results there."""
        return None

    def needs(self, wanted: Sequence[bool]) -> Iterable[Any]:
        """The names of the saved values that the gradients of the wanted parents need."""
        return self.saved

    def vjp(self, gradient: Any, wanted: Sequence[bool]) -> Sequence[Value | None]:
        """The parents' cotangents, given this step's."""
        return ()

    def release(self, location: Location) -> None:
        """Drop the saved values. Their names stay, to tell whether a later backward needs them."""
        self.released_at, self.guards = location, None
        if self.saved:
            self.saved = dict.fromkeys(self.saved)  # type: ignore[assignment]

    def __repr__(self) -> str:
        return f"<{self.name} at {self.location}>"


class Leaf(Step):
    """The start of a history: a tensor that requires grad."""

    __slots__ = ()

    def __init__(self, type: Type) -> None:
        super().__init__("leaf", (), type)
        self.leaves = 1 << next(_leaf_numbers) % 2048


Rule = Callable[..., "Value"]


def _parameters(rule: Rule) -> tuple[str, ...]:
    code = getattr(rule, "__wrapped__", rule).__code__
    return code.co_varnames[1 : code.co_argcount]


class RuleStep(Step):
    """An op with one derivative rule per operand.

    A rule takes the cotangent, then whatever it names: operands (`x`, `y`, `z`), the result (`out`), or
    attributes. Only what is named is saved. It may return a broadcast of its operand's shape.
    """

    __slots__ = ("attrs", "rules")
    is_op = True
    rules: Sequence[Rule | None]
    attrs: dict[str, Any]  # what the rules name, other than saved values

    def named(self, wanted: Sequence[object]) -> tuple[str, ...]:
        return sum(map(_parameters, filter(None, itertools.compress(self.rules, wanted))), ())

    def needs(self, wanted: Sequence[bool]) -> Iterable[str]:
        return [name for name in self.named(wanted) if name in self.saved]

    def _argument(self, name: str) -> Any:
        return self.recall(name) if name in self.saved else self.attrs[name]

    def vjp(self, gradient: Value, wanted: Sequence[bool]) -> Sequence[Value | None]:
        return [
            rule(gradient, *map(self._argument, _parameters(rule))) if rule and want else None
            for rule, want in zip(self.rules, wanted)
        ]

    def result_step(self, name: str) -> Step | None:
        return self if name == "out" else None


class JointStep(RuleStep):
    """An op whose operands share one rule, which returns a cotangent for each."""

    __slots__ = ()

    def named(self, wanted: Sequence[object]) -> tuple[str, ...]:
        return super().named([any(wanted)])

    def vjp(self, gradient: Value, wanted: Sequence[bool]) -> Sequence[Value | None]:
        rule: Any = self.rules[0]
        return tuple(rule(gradient, *map(self._argument, _parameters(rule))))


class ViewStep(Step):
    """Reads `layout` of its parent, then indexes that by the saved values, if any."""

    __slots__ = ("layout",)

    def __init__(
        self,
        parent: Step,
        layout: Layout,
        indices: Sequence[Value] = (),
        type: Type | None = None,
        location: Location | None = None,
    ) -> None:
        type = type or Type(layout.shape, parent.type.dtype)
        Step.__init__(self, "index" if indices else "view", (parent,), type, location)
        self.layout = layout
        for position, index in enumerate(indices):
            self.save(position, index)


class WriteStep(Step):
    """Its first parent, with the second written into `layout`, at the saved indices if any."""

    __slots__ = ("accumulate", "layout")

    def __init__(
        self,
        base: Step | None,
        value: Step | None,
        type: Type,
        layout: Layout,
        indices: Sequence[Value] = (),
        accumulate: bool = False,
    ) -> None:
        super().__init__("write", (base, value), type)
        self.layout, self.accumulate = layout, accumulate
        for position, index in enumerate(indices):
            self.save(position, index)


class OutputStep(Step):
    """One result of its parent, which has several and takes a dictionary of their cotangents."""

    __slots__ = ("position", "total")

    def __init__(self, joint: Step, position: int, type: Type, location: Location | None = None) -> None:
        super().__init__(joint.name, (joint,), type, location)
        self.position = position
        # If other results are computed from this one, its whole gradient is known only behind the parent.
        self.total: Step | None = None

    def sources_of_result(self) -> Sequence[Step | None]:
        return [source for joint in filter(None, self.parents) for source in joint.sources(self.position)]
