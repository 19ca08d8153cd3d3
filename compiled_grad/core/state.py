"""What a tensor is: a layout over a variable, and its place in that variable's history."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

from ..ir.alias import overlaps_itself
from ..ir.context import Location, context, here
from ..ir.eager import stamps
from ..ir.eager.history import Leaf, OutputStep, Step, ViewStep
from ..ir.eager.storage import Storage
from ..ir.eager.trail import Kind, Note, Trail, cuts, merge, note
from ..ir.eager.value import Value
from ..ir.eager.variable import Variable
from ..ir.errors import ProgramError
from ..ir.layout import Layout, compose, contiguous, dense, invert
from ..ir.primitives.elementwise import where
from ..ir.primitives.memory import copy, iota
from ..ir.sizes import product
from ..ir.types import MAX_RANK, Type, too_many_axes
from .interrupts import HeldInterrupts

Relayout = Callable[[Layout], Layout]


class Region(NamedTuple):
    """The elements that a write changes: those of `layout`, or only the indexed or masked ones."""

    layout: Layout
    indices: Sequence[Value] = ()
    mask: Value | None = None


class Link(Protocol):
    """Ties two variables whose contents must agree, though their histories differ."""

    def other(self, variable: Variable) -> Variable | None: ...

    def require_writable(self, variable: Variable, region: Region) -> None: ...

    def follow(self, written: Variable, region: Region) -> Region | None:
        """Bring the other variable up to date, and say what changed there."""


class State:
    """The inside of a tensor, which `Tensor` wraps to give it PyTorch's methods.

    A complex tensor's state is that of its pairs: real, with a last axis for the two parts.
    """

    __slots__ = (
        "__weakref__",
        "base",
        "cut",
        "grad",
        "grad_stamp",
        "head",
        "is_complex",
        "layout",
        "leaf",
        "route",
        "step",
        "tensor",
        "variable",
        "watched",
    )

    def __init__(self, variable: Variable, layout: Layout, step: Step | None = None) -> None:
        if len(layout.shape) > MAX_RANK:
            raise too_many_axes(layout.shape)
        self.variable, self.layout = variable, layout
        self.is_complex = False
        self.base: State | None = None
        self.cut: list[Trail] = []  # shared by a view made under no_grad and its views, until one is written
        self.route: Trail = ()  # the slices taken on the way to this view, while there was no history
        self.leaf: Leaf | None = None
        self.grad: Any = None  # a tensor, or a function that makes one
        self.grad_stamp: object = None  # see `touch_grad`
        self.tensor: weakref.ref[Any] | None = None  # set once a compiled function has seen it
        self.watched = False  # by a compiled function
        self.step = step
        self.head: Step | None = variable.head  # the variable's history when `step` was made
        if step:
            self._claim(step)
        if context.watch:
            context.watch.making(self)
        if context.trace:
            context.trace.making(self)

    @classmethod
    def holding(cls, value: Value, order: Sequence[int] | None = None, device: str | None = None) -> State:
        """A new tensor's state. `order` lists its axes from outermost to innermost in memory."""
        storage, layout = value.storage, value.layout
        if order is not None or layout is not storage.whole or storage.owned:
            layout = contiguous(value.shape) if order is None else dense(value.shape, order)
            whole = storage.type.shape
            fits = not storage.owned and (
                value.layout == layout or value.layout.canonical() == layout.canonical()
            )
            if not fits or (value.shape != whole and layout.size != product(whole)):
                elements = Value(storage, value.layout)
                storage = copy(elements.permute(order) if order else elements).storage
            elif order is None and storage.graph is storage.buffer is None:
                storage.take_shape(value.type)  # so that the tensor is no view of it
        storage.owned, storage.device = True, device or storage.device
        return cls.over(storage, layout, value.step, value.trail)

    @classmethod
    def over(cls, storage: Storage, layout: Layout, step: Step | None = None, trail: Trail = ()) -> State:
        """A tensor in existing memory, whose history is `step` alone."""
        variable = Variable(storage, step if layout == storage.whole else None, trail)
        if step and not variable.head:
            place(variable, layout, step)
        return cls(variable, layout, step)

    @property
    def type(self) -> Type:
        whole = self.variable.storage.type
        return whole if whole.shape == self.layout.shape else Type(self.layout.shape, whole.dtype)

    @property
    def tensor_type(self) -> Type:
        """As the user sees it."""
        return self.type.paired if self.is_complex else self.type

    @property
    def elements(self) -> Layout:
        """Where each element starts."""
        return self.layout.select(len(self.layout.shape) - 1, 0) if self.is_complex else self.layout

    def paired(self, is_complex: bool = True) -> State:
        """Say of a new state whether its last axis holds the parts of complex numbers."""
        self.is_complex = is_complex
        return self

    def of_elements(self, relayout: Relayout) -> Relayout:
        """Given what to do to the layout of the elements, what to do to this state's."""
        return partial(_keeping_pairs, relayout) if self.is_complex else relayout

    @property
    def device(self) -> str:
        return self.variable.storage.device

    def watch(self) -> None:
        """A compiled function has captured it, and must hear of changes to all but its elements."""
        self.watched = self.variable.watched = self.variable.storage.watched = True

    def changed(self) -> None:
        if self.watched or self.variable.watched:
            stamps.structure.renew()

    def touch_grad(self) -> None:
        """`.grad` was set, or handed to someone who may keep it, so no compiled call may recycle it."""
        self.grad_stamp = object()
        stamps.gradients.renew()

    def history(self) -> Step | None:
        return None if self.cut else self.step if self.head is self.variable.head else self.uncut_history()

    def uncut_history(self) -> Step | None:
        if self.head is not self.variable.head:
            self._advance(self._derive())
        return self.step

    def _advance(self, step: Step | None) -> None:
        if self.step and holder(self.step) is self and self.step is not self.leaf:
            receiver(self.step).owner = None
        self.step, self.head = step, self.variable.head
        if step:
            self._claim(step)

    def _claim(self, step: Step) -> None:
        """The step's gradient will be this tensor's `.grad`, unless it is another's."""
        step = receiver(step)
        if step.owner is None or step.owner() is None:
            step.owner = weakref.ref(self)

    def _derive(self) -> Step | None:
        """The history after a write. It passes through the base's, whose `.grad` must count this view."""
        variable, base = self.variable, self.base
        if variable.head is None:
            return None
        if base is None and self.layout == variable.whole:
            return variable.head
        if base and base.variable is variable and base.layout.covers(variable.storage.type.size):
            relative, parent = compose(self.layout, invert(base.layout)), base.uncut_history()
            if relative and parent:
                return ViewStep(parent, relative)
        return ViewStep(variable.head, self.layout)

    def read(self) -> Value:
        step, trail = self.history(), self.variable.trail
        if self.cut:
            trail = merge(trail, self.cut[0])
        elif step and not context.recording:
            cut = note(Kind.CUT, "computed under no_grad", step.leaves)
            trail = merge(cuts(trail), cut) if trail else cut
            step = None
        elif not step and self.route:
            trail = merge(trail, self.route)
        return Value(self.variable.storage, self.layout, step, trail)

    def view(self, relayout: Relayout, layout: Layout | None = None) -> State:
        """`relayout` must work on any layout of this shape; `layout` is its result for our own, if known."""
        step, plain = self.history() if context.recording else None, contiguous(self.layout.shape)
        if step:
            step = ViewStep(step, relayout(plain))
            layout = layout or (step.layout if self.layout is plain else None)
        result = State(self.variable, layout or relayout(self.layout), step)
        result.base, result.cut = self.base or self, self.cut if self.cut else []
        result.is_complex = self.is_complex
        if not context.recording and not self.cut:
            leaves = self.variable.head.leaves if self.variable.head else 0
            result.cut = [note(Kind.CUT, "this view was made under no_grad", leaves)]
        if not step:
            is_slice = result.layout.size != self.layout.size
            result.route = merge(self.route, note(Kind.MOVED, "read here")) if is_slice else self.route
        if result.cut:
            result.head = _STALE
        return result

    def alias(self, layout: Layout) -> State:
        """A view by its absolute layout, which may reach outside this tensor."""
        result = self.view(lambda same: same, layout)
        result.head = _STALE
        return result

    def relayout(self, relayout: Relayout) -> None:
        """Become a view of oneself."""
        step, relative = self.uncut_history(), relayout(contiguous(self.layout.shape))
        self.move(relayout(self.layout))
        if step and not self.leaf:
            self._advance(ViewStep(step, relative))

    def move(self, layout: Layout) -> None:
        """Look at other elements of the same variable."""
        if self.leaf and self.history() is self.leaf:
            if tracking():
                raise write_to_leaf(self)
            self.rebind(self.variable.storage, layout)
        else:
            self.layout, self.leaf, self.head = layout, None, _STALE
        self.grad = None
        self.changed()

    def detached(self, how: str = "detached") -> State:
        step, trail = self.history(), self.variable.trail
        if step:
            trail = merge(cuts(trail), note(Kind.CUT, how, step.leaves))
        trail = merge(trail, *self.cut or [()])
        return State.over(self.variable.storage, self.layout, None, trail).paired(self.is_complex)

    def rebind(self, storage: Storage, layout: Layout) -> None:
        """Move to other memory, and keep the history."""
        step, trail = self.history(), self.variable.trail
        was_leaf = step is not None and step is self.leaf
        if Type(layout.shape, storage.type.dtype) != self.type:
            if step and not was_leaf:
                raise ProgramError(
                    "`.data` cannot change the shape or dtype of a tensor computed from others"
                )
            step = self.leaf = None
        self.restart(Variable(storage, None, trail), layout, None if was_leaf else step)
        self.require_grad(was_leaf or step is not None)

    def restart(self, variable: Variable, layout: Layout, step: Step | None) -> None:
        """Become the base of a variable, with the history `step`."""
        if step:
            place(variable, layout, step)
        self.variable, self.layout, self.base, self.cut = variable, layout, None, []
        self._advance(step)
        self.changed()

    def require_grad(self, required: bool) -> None:
        step = self.history()
        if required == (step is not None):
            return
        if step is not None and step is not self.leaf:
            raise ProgramError(
                "requires_grad can be changed only on a leaf",
                (step.location, "computed here"),
                (here(), ""),
                help="use detach()",
            )
        if required and not self.type.dtype.is_floating_point:
            raise ProgramError(f"only floating-point tensors can require grad, and this is {self.type}")
        variable = Variable(self.variable.storage) if self.base else self.variable
        variable.head, variable.is_leaf = None, required
        variable.trail = (
            () if required else note(Kind.CUT, "requires_grad was turned off", self.ensure_leaf().leaves)
        )
        self.restart(variable, self.layout, self.ensure_leaf() if required else None)

    def ensure_leaf(self) -> Leaf:
        self.leaf = self.leaf or Leaf(self.type)
        return self.leaf

    def prepare_write(self, region: Region | None = None) -> None:
        """Refuse a write that has no meaning. Call it before reading the values that the write replaces."""
        if overlaps_itself(region.layout if region else self.layout):
            raise ProgramError(
                "cannot write through a view where more than one element refers to a single memory location",
                help="clone() it first, or write to the tensor that it was expanded or unfolded from",
            )
        if tracking():
            if self.variable.is_leaf:
                raise write_to_leaf(self)
            for tie in self.variable.links:
                tie.require_writable(self.variable, region or Region(self.layout))
            self.cut.clear()

    def write(
        self, value: Value, region: Region | None = None, accumulate: bool = False, derived: bool = False
    ) -> None:
        """`derived` says that the value was computed from the old one, whose history it then replaces."""
        region = region or Region(self.layout)
        self.prepare_write(region)
        variable, (layout, indices, mask), writer = self.variable, region, here()
        if mask is not None:
            value = where(mask, value, variable.read(layout))
        has_history = variable.links or (context.recording and (value.step or variable.head))
        # Ctrl-C must not come between the new values and their history.
        with HeldInterrupts() if has_history else _UNHELD:
            variable.store(layout, value, indices, accumulate, writer, mask)
            if context.recording and not variable.is_leaf:
                before = variable.head
                _record(variable, region, value, accumulate, derived, writer)
                if variable.head is not before:
                    self.changed()
                    self.history()
            if variable.links:
                spread(variable, region)


_STALE: Any = object()  # a head that no variable has
_UNHELD = contextlib.nullcontext()


def _keeping_pairs(relayout: Relayout, layout: Layout) -> Layout:
    result = relayout(layout.select(len(layout.shape) - 1, 0))
    return result.splice(len(result.shape), 0, (2,), layout.strides[-1:])


def tracking() -> bool:
    """Grad mode as the user sees it."""
    return context.recording and not context.hidden


def receiver(step: Step) -> Step:
    """The step at which the whole gradient of `step`'s value arrives."""
    return step.total if isinstance(step, OutputStep) and step.total else step


def holder(step: Step) -> State | None:
    owner = receiver(step).owner
    return owner() if owner else None


def reader(step: Step) -> State | None:
    """The tensor whose `.grad` this step's gradient is, if the program still holds it."""
    state: State | None = step.owner() if step.owner else None
    if state is None or step is state.leaf:
        return state if state and state.step is step else None
    current = state.step if state.base else state.uncut_history()
    return state if current and receiver(current) is step else None


def is_read(step: Step) -> bool:
    return step.owner is not None and step.owner() is not None and reader(step) is not None


def place(variable: Variable, layout: Layout, step: Step) -> None:
    """Make `step` the history of a region."""
    type = variable.storage.type
    if layout == variable.whole:
        variable.head = step
    elif type.size != 0 and layout.covers(type.size):
        ordered = step if layout.is_contiguous else ViewStep(step, invert(layout))
        variable.head = ViewStep(ordered, variable.whole, (), type, step.location)
    elif overlaps_itself(core := layout.unexpand()):
        variable.record(contiguous((type.size,)), step, [iota(size=type.size).view(layout)])
    else:
        once = step if core == layout else ViewStep(step, contiguous(layout.shape)._replace(shape=core.shape))
        variable.record(core, once)


def _record(
    variable: Variable, region: Region, value: Value, accumulate: bool, derived: bool, writer: Location
) -> None:
    storage = variable.storage
    whole = not region.indices and (region.layout is storage.whole or region.layout.covers(storage.type.size))
    if whole and derived and value.step and value.shape == region.layout.shape:
        place(variable, region.layout, value.step)
    else:
        variable.record(region.layout, value.step, region.indices, accumulate)
    if variable.head:
        variable.trail = merge(cuts(variable.trail), cuts(value.trail))
    else:
        kept = () if whole else variable.trail
        written = Note(Kind.MOVED, writer, "written here, without a gradient")
        variable.trail = merge(merge(kept, value.trail), (written,))


def link(tie: Link, dependent: Variable, source: Variable) -> None:
    """The tie, which must hold the dependent variable weakly, lasts as long as that does."""
    dependent.links = [*dependent.links, tie]
    source.links = [*source.links, weakref.proxy(tie, partial(_unlink, weakref.ref(source)))]


def _unlink(source: weakref.ref[Variable], dead: object) -> None:
    if variable := source():
        variable.links = [tie for tie in variable.links if tie is not dead]


def spread(variable: Variable, region: Region, origin: Variable | None = None) -> None:
    """Tell the linked variables of a write."""
    for tie in list(variable.links):
        other = tie.other(variable)
        if other and other is not origin and (changed := tie.follow(variable, region)):
            spread(other, changed, variable)


def write_to_leaf(state: State) -> ProgramError:
    base = state.base or state
    made = [(base.leaf.location, "the leaf was made here")] if base.leaf else []
    what = "a leaf" if base is state and made else "a view of a leaf"
    return ProgramError(
        f"{what} that requires grad is being used in an in-place operation",
        *made,
        (here(), "written here"),
        help="update a parameter inside `with no_grad():`; to differentiate the write, clone() first",
    )


def rewrite_history(state: State, step: Step) -> None:
    """The tensor's elements were written by something that keeps its own account, `step`."""
    state.cut.clear()
    place(state.variable, state.layout, step)
    state.history()
    state.changed()
    spread(state.variable, Region(state.layout))
