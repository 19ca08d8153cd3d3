"""A storage together with one history of its contents."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import cache
from typing import Any

import numpy as np

from compiled_grad.ir.context import QUIET, Location, context, setting
from compiled_grad.ir.graph import PRIMITIVES, type_of
from compiled_grad.ir.layout import Layout
from compiled_grad.ir.placement import common_device
from compiled_grad.ir.primitives.memory import copy
from compiled_grad.ir.types import NOTHING, Type, bool_

from .blocks import runs_on_arrays
from .history import Step, ViewStep, WriteStep
from .storage import Storage, run
from .trail import Trail
from .value import Value, full


class Variable:
    """What the views of one tensor share. `head` is the history of the whole storage, as it is now."""

    __slots__ = ("__weakref__", "head", "is_leaf", "links", "storage", "trail", "watched")

    def __init__(self, storage: Storage, head: Step | None = None, trail: Trail = ()) -> None:
        self.storage, self.head, self.trail = storage, head, trail
        self.is_leaf = False  # of a tensor that requires grad, so that a write to it cannot be tracked
        self.watched = False  # by a compiled function, which must hear of a new history
        self.links: Collection[Any] = ()  # other variables to keep in step with this one: see `state.Link`

    @classmethod
    def holding(cls, value: Value) -> Variable:
        """A variable that starts as `value`, in the value's own memory if nobody else may write there."""
        if value.storage.owned or value.layout != value.storage.whole:
            value = copy(value)
        value.storage.owned = True
        return cls(value.storage, value.step, value.trail)

    @property
    def whole(self) -> Layout:
        return self.storage.whole

    def read(self, layout: Layout) -> Value:
        step = self.head if context.recording else None
        if step and layout != self.whole:
            step = ViewStep(step, layout)
        return Value(self.storage, layout, step, self.trail)

    def finish(self) -> Value:
        """The contents, once no more writes will come, for a new owner to take without a copy."""
        self.storage.owned = False
        return self.read(self.whole)

    def write(
        self, layout: Layout, value: Value, indices: Sequence[Value] = (), accumulate: bool = False
    ) -> None:
        """For a result that is built in parts, and so is on their device."""
        if value.storage.device != self.storage.device:
            self.storage.device = common_device((self.storage.device, value.storage.device))
        self.store(layout, value, indices, accumulate)
        if context.recording:
            self.record(layout, value.step, indices, accumulate)

    def add(self, layout: Layout, value: Value) -> None:
        """Add a value of the region's shape to it, where no two elements share a position."""
        if context.recording or not (runs_on_arrays(self.storage) and runs_on_arrays(value.storage)):
            return self.write(layout, self.read(layout) + value)
        self.storage.evict(layout, None)
        region = self.storage.view(layout)
        QUIET.copy().run(np.add, region, value.data, region)

    def store(
        self,
        layout: Layout,
        value: Value,
        indices: Sequence[Value] = (),
        accumulate: bool = False,
        writer: Location | None = None,
        mask: Value | None = None,
    ) -> None:
        """Change the contents alone. `mask` says that the write leaves the other elements as they were."""
        attrs = {"accumulate": True} if accumulate else {}
        operands, region = (value, *indices), Type(layout.shape, self.storage.type.dtype)
        PRIMITIVES["write"].infer(region, *map(type_of, operands), **attrs)
        for x in operands:
            x.storage.require_usable()
        touched = self._touched(layout, indices, mask) if indices or mask is not None else None
        if context.observer and writer:
            context.observer.writing(self.storage, layout, writer, exact=touched is None)
        self.storage.evict(layout, writer, touched)
        run("write", [self.storage.view(layout), *[x.data for x in operands]], attrs, NOTHING)

    def record(
        self, layout: Layout, step: Step | None, indices: Sequence[Value] = (), accumulate: bool = False
    ) -> None:
        """Change the history alone."""
        if self.head or step:
            self.head = WriteStep(self.head, step, self.storage.type, layout, indices, accumulate)

    def _touched(self, layout: Layout, indices: Sequence[Value], mask: Value | None) -> Callable[[], Value]:
        @cache
        def touched() -> Value:
            with setting(recording=False):
                marks = Variable.holding(full(False, bool_, self.storage.type.shape))
                marks.store(layout, full(True, bool_) if mask is None else mask, indices)
                return marks.read(marks.whole)

        return touched
