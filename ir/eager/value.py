"""An immutable tensor with history: what primitives, derivative rules and composite ops compute with."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from operator import attrgetter
from typing import Any, TypeAlias

from ..context import context
from ..graph import PRIMITIVES, type_of
from ..layout import Layout, compose, contiguous
from ..placement import HOST, result_device
from ..sizes import Shape, Size, Symbolic
from ..types import NOTHING, DType, Scalar, Type, as_element, bool_
from .history import JointStep, Rule, RuleStep, Step, ViewStep
from .storage import Borrow, Storage, compute, run
from .trail import Kind, Trail, cuts, merge, note

Operand: TypeAlias = "Value | Scalar | Symbolic"

_type = lru_cache(maxsize=1 << 12)(Type)  # quicker to find than to make
_STEP = attrgetter("step")


def _operator(op: str, reflected: bool = False) -> Callable[[Value, Operand], Value]:
    return (lambda x, y: apply(op, y, x)) if reflected else (lambda x, y: apply(op, x, y))


class Value(Borrow):
    """A region of a storage as it is now. If the storage is written, the value moves aside first."""

    __slots__ = ("dtype", "shape", "step", "trail", "type")

    def __init__(self, storage: Storage, layout: Layout, step: Step | None = None, trail: Trail = ()) -> None:
        self.storage, self.layout = storage, layout  # as in `Borrow`, whose call would take as long again
        self.step, self.trail = step, trail
        self.shape, self.dtype = layout.shape, storage.type.dtype
        self.type = storage.type if layout is storage.whole else _type(self.shape, self.dtype)
        storage.borrows.append(weakref.ref(self))
        if len(storage.borrows) > storage.limit:
            storage.compact()
        if storage.shared:
            self.leave({}, None, None)

    @staticmethod
    def over(storage: Storage) -> Value:
        """All of the storage, without history."""
        return Value(storage, storage.whole)

    @property
    def data(self) -> Any:
        return self.storage.view(self.layout)

    def with_step(self, step: Step | None) -> Value:
        return Value(self.storage, self.layout, step, self.trail)

    def view(self, layout: Layout) -> Value:
        """`layout` counts this value's own elements, in row-major order."""
        if layout == contiguous(self.shape):
            return self
        composed = compose(layout, self.layout)
        if composed is None:
            return apply("copy", self).view(layout)
        if self.step is None or context.recording:
            return Value(self.storage, composed, self.step and ViewStep(self.step, layout), self.trail)
        return Value(self.storage, composed, None, trail_of("view", [self], None))

    def reshape(self, shape: Iterable[Size]) -> Value:
        return self if (shape := tuple(shape)) == self.shape else self.view(contiguous(shape))

    def expand(self, shape: Iterable[Size]) -> Value:
        return self.view(contiguous(self.shape).expand(tuple(shape)))

    def permute(self, order: Iterable[int]) -> Value:
        return self.view(contiguous(self.shape).permute(order))

    def slice(self, axis: int, start: Size, length: Size, step: int = 1) -> Value:
        return self.view(contiguous(self.shape).slice(axis, start, length, step))

    def cast(self, dtype: DType) -> Value:
        return self if dtype is self.dtype else apply("cast", self, dtype=dtype)

    def sum(self, axes: Iterable[int]) -> Value:
        """Like every reduction here, this keeps the axes, with size 1."""
        axes = tuple([a for a in axes if self.shape[a] != 1])
        return apply("sum", self, axes=axes) if axes else self

    def sum_to(self, shape: Shape) -> Value:
        """Undo a broadcast."""
        if shape == self.shape:
            return self
        return self.sum(_broadcast_axes(shape, len(self.shape))).reshape(shape).expand(shape)

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __lt__, __gt__ = _operator("lt"), _operator("lt", True)
    __le__, __ge__ = _operator("le"), _operator("le", True)
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("shr")

    def __neg__(self) -> Value:
        return apply("neg", self)

    def __invert__(self) -> Value:
        return self ^ (True if self.dtype is bool_ else -1)


def _broadcast_axes(shape: Shape, rank: int) -> list[int]:
    return [a for a, size in enumerate((1,) * (rank - len(shape)) + shape) if size == 1]


def full(value: Scalar | Symbolic, dtype: DType, shape: Shape = ()) -> Value:
    return apply(
        "full",
        value=value if isinstance(value, Symbolic) else as_element(value, dtype),
        type=Type(shape, dtype),
    )


class Literal(Value):
    """A Python number among an op's operands. Backward neither guards nor releases it."""

    __slots__ = ("number",)

    def __init__(self, number: Scalar | Symbolic, dtype: DType) -> None:
        storage = full(number, dtype).storage
        Value.__init__(self, storage, storage.whole)
        self.number = number


def literal(number: Scalar | Symbolic, dtype: DType) -> Literal:
    if context.graph is None and isinstance(number, (int, float)):
        return _shared_literal(number, dtype, number == 0 and math.copysign(1, number))
    return Literal(number, dtype)


@lru_cache(maxsize=1 << 8, typed=True)
def _shared_literal(number: Scalar, dtype: DType, sign_of_zero: float) -> Literal:
    """The sign is only a key: -0.0 equals 0.0."""
    result = Literal(number, dtype)
    result.storage.owned, result.storage.data.flags.writeable = True, False  # so a tensor takes a copy
    return result


def apply(op: str, *operands: Any, **attrs: Any) -> Value:
    """Apply a primitive, and record it if a gradient can pass. Numbers take the last value's dtype."""
    primitive, graph = PRIMITIVES[op], context.graph
    for x in operands:
        if not isinstance(x, Value):
            if not (given := [x for x in operands if isinstance(x, Value)]):  # the arrays of `blockwise`
                return primitive.evaluate(*operands, **attrs)  # type: ignore[no-any-return]
            operands = _with_literals(operands, given[-1].dtype)
            break
    type = primitive.infer(*map(type_of, operands), **attrs)
    device, inputs, has_step, has_trail = HOST, [], False, False
    for x in operands:
        storage = x.storage
        if storage.device != HOST:
            device = result_device(op, (device, storage.device))
        if x.layout is storage.whole and storage.graph is graph and not storage.damage:
            inputs.append(storage.data)
        else:
            inputs.append(storage.view(x.layout))
        if x.step:
            has_step = True
        if x.trail:
            has_trail = True
    data = compute(type, primitive.evaluate, inputs, attrs) if graph is None else run(op, inputs, attrs, type)
    storage = Storage(data, type, graph, device)
    result = Value(storage, storage.whole)
    if not (has_step or has_trail) or type is NOTHING:
        return result
    if not context.recording:
        if context.in_backward:  # whose gradients get a trail of their own
            return result
    elif op == "gather" and operands[0].step:
        result.step = ViewStep(operands[0].step, contiguous(operands[0].shape), operands[1:], type)
    elif has_step and primitive.derivatives and type.dtype.is_floating_point:
        _record(op, result, operands, primitive.derivatives, attrs)
    if has_trail or not result.step:
        result.trail = trail_of(op, operands, result.step)
    return result


def _with_literals(operands: Sequence[Operand], dtype: DType) -> tuple[Value, ...]:
    return tuple([x if isinstance(x, Value) else literal(x, dtype) for x in operands])


def _record(
    name: str,
    result: Value,
    operands: Sequence[Value],
    rules: Sequence[Rule | None],
    named: dict[str, Any],
    kind: type[RuleStep] = RuleStep,
) -> None:
    parents = list(map(_STEP, operands))
    if len(rules) != len(parents) or None in rules:
        parents = [step if rule else None for step, rule in zip(parents, rules)]
    if any(parents):
        step = kind(name, parents, result.type)
        step.rules, step.attrs = rules, {}
        for key in step.named(parents):
            x: Any
            if key == "out":
                x = result.with_step(None)
            elif key == "types":
                x = list(map(type_of, operands))
            else:
                x = named[key] if key in named else operands["xyz".index(key)]
            if type(x) is Value:
                step.save(key, x)
            else:
                step.attrs[key] = x
        result.step = step


def with_derivative(name: str, result: Value, operands: Sequence[Value], *rules: Rule, **named: Any) -> Value:
    """Give a composite op rules of its own (see `RuleStep`), in place of the history of its parts.

    A rule may use no value but those that it names: a compiled backward gets only these from its forward.
    """
    result = result.with_step(None)
    if context.recording:
        _record(name, result, operands, rules, named)
    result.trail = trail_of(name, operands, result.step)
    return result


def with_joint_derivative(
    name: str, result: Value, operands: Sequence[Value], rule: Callable[..., Any], **named: Any
) -> Value:
    """The same, with one rule that returns the cotangents of all operands, since they share their work."""
    result = result.with_step(None)
    if context.recording:
        _record(name, result, operands, [rule] * len(operands), named, JointStep)
    result.trail = trail_of(name, operands, result.step)
    return result


def trail_of(op: str, operands: Iterable[Value], step: Step | None) -> Trail:
    """The trail of a result whose history, if it has any, ends in `step`."""
    trail: Trail = ()
    for x in operands:
        if own := cuts(x.trail) if step and x.trail else x.trail:
            trail = merge(trail, own) if trail else own
        if x.step is not None and step is None:
            label = f"`{op}` has no gradient" if context.recording else "computed under no_grad"
            trail = merge(trail, note(Kind.CUT, label, x.step.leaves))
    return trail
