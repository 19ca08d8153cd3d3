"""Tensors that share memory may get proxies that do not. A write to one is then repeated in the other."""

from __future__ import annotations

from collections.abc import Sequence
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
    """A proxy's elements. The layout is not broadcast."""

    variable: Variable
    layout: Layout


class Hop(NamedTuple):
    """Elements that are written to `source` in a storage of this type are found again in `target`."""

    memory: Type
    source: Layout
    target: Layout


class Overlap:
    """A `Link` of two proxies. `route` leads from the new one's elements to the old one's, outside."""

    def __init__(self, new: Side, old: Side, route: Sequence[Hop], shares_history: bool) -> None:
        self._new, self._old, self._route, self.shares_history = new, old, route, shares_history
        link(self, new.variable, old.variable)

    def _from(self, variable: Variable) -> tuple[Side, Sequence[Hop], Side]:
        if self.is_copy(variable):
            return self._new, self._route, self._old
        return self._old, [Hop(x.memory, x.target, x.source) for x in reversed(self._route)], self._new

    def route_between(self, first: Side, second: Side) -> list[Hop]:
        """For regions of the two proxies, which a body within gives proxies of their own."""
        source, route, target = self._from(first.variable)
        return [
            Hop(first.variable.storage.type, first.layout, source.layout),
            *route,
            Hop(second.variable.storage.type, target.layout, second.layout),
        ]

    def other(self, variable: Variable) -> Variable:
        return self._old.variable if self.is_copy(variable) else self._new.variable

    def is_copy(self, variable: Variable) -> bool:
        return variable is self._new.variable

    def repeat_in(self, scope: LoopScope, copy: Variable) -> None:
        new, old = (side._replace(variable=scope.variable(side.variable)) for side in (self._new, self._old))
        Overlap(new, old, self._route, self.shares_history)

    def require_writable(self, variable: Variable, region: Region) -> None:
        pass

    def follow(self, written: Variable, region: Region) -> None:
        source, route, target = self._from(written)
        variable, layout = target.variable, target.layout

        def moved(value: Value) -> Value:
            for hop in route:
                memory = Variable.holding(full(0, value.dtype, hop.memory.shape))
                memory.write(hop.source, value)
                value = memory.read(hop.target)
            return value

        with setting(recording=context.recording and self.shares_history and not variable.is_leaf):
            marks = moved(full(True, bool_))
            value = where(marks, moved(written.read(source.layout)), variable.read(layout))
            variable.write(layout, value)
        # Each pair that overlaps has its own link, so only links of other kinds pass the write on.
        for tie in [tie for tie in variable.links if not isinstance(tie, Overlap)]:
            if (other := tie.other(variable)) and (changed := tie.follow(variable, Region(layout))):
                spread(other, changed, variable)
