"""Tensors that share memory may get proxies that do not. A write to one is then repeated in the other."""

from __future__ import annotations

from typing import NamedTuple

from ..core.state import Region, link, spread
from ..ir.context import context, setting
from ..ir.eager.value import Value, full
from ..ir.eager.variable import Variable
from ..ir.layout import Layout
from ..ir.primitives.elementwise import where
from ..ir.types import Type, bool_
from ..passes.autodiff.scope import LoopScope


class Side(NamedTuple):
    """A proxy's elements, and where they lie outside. Neither layout is broadcast."""

    variable: Variable
    layout: Layout
    outer: Layout


class Overlap:
    """A `Link` of two proxies. `memory` is their storage outside."""

    def __init__(self, new: Side, old: Side, memory: Type, shares_history: bool) -> None:
        self._new, self._old, self._memory, self._shares_history = new, old, memory, shares_history
        link(self, new.variable, old.variable)

    def other(self, variable: Variable) -> Variable:
        return self._old.variable if self.is_copy(variable) else self._new.variable

    def is_copy(self, variable: Variable) -> bool:
        return variable is self._new.variable

    def repeat_in(self, scope: LoopScope, copy: Variable) -> None:
        new, old = (side._replace(variable=scope.variable(side.variable)) for side in (self._new, self._old))
        Overlap(new, old, self._memory, self._shares_history)

    def require_writable(self, variable: Variable, region: Region) -> None:
        pass

    def follow(self, written: Variable, region: Region) -> None:
        source, target = (self._new, self._old) if self.is_copy(written) else (self._old, self._new)
        variable, layout = target.variable, target.layout

        def moved(value: Value) -> Value:
            memory = Variable.holding(full(0, value.dtype, self._memory.shape))
            memory.write(source.outer, value)
            return memory.read(target.outer)

        with setting(recording=context.recording and self._shares_history and not variable.is_leaf):
            marks = moved(full(True, bool_))
            value = where(marks, moved(written.read(source.layout)), variable.read(layout))
            variable.write(layout, value)
        # Each pair that overlaps has its own link, so only links of other kinds pass the write on.
        for tie in [tie for tie in variable.links if not isinstance(tie, Overlap)]:
            if (other := tie.other(variable)) and (changed := tie.follow(variable, Region(layout))):
                spread(other, changed, variable)
