"""`x[t]` for a 0-d tensor `t` is a view. While tracing `t` has no value, so a copy is kept in step."""

import weakref

from ..core.state import Region, State, link, write_to_leaf
from ..ir.alias import may_overlap
from ..ir.context import context, here, setting
from ..ir.eager.variable import Variable
from ..ir.primitives.memory import gather, indexed_shape
from ..passes.autodiff.scope import LoopScope


def keep_in_step(copy: State, base: State, region: Region) -> None:
    link(SelectionLink(copy.variable, base, region), copy.variable, base.variable)


class SelectionLink:
    """The link that keeps a copy of the selected elements in step with their base."""

    def __init__(self, copy: Variable, base: State, region: Region) -> None:
        self._copy, self._base, self._region = weakref.ref(copy), base, region

    def other(self, variable: Variable) -> Variable | None:
        return self._copy() if variable is self._base.variable else self._base.variable

    def repeat_in(self, scope: LoopScope, copy: Variable) -> None:
        """Tie the proxies in a loop's body in the same way."""
        base = State(scope.variable(self._base.variable), self._base.layout)
        region = self._region._replace(indices=list(map(scope.value, self._region.indices)))
        link(SelectionLink(inner := scope.variable(copy), base, region), inner, base.variable)

    def is_copy(self, variable: Variable) -> bool:
        return variable is self._copy()

    def require_writable(self, variable: Variable, region: Region) -> None:
        if self._base.variable.is_leaf:
            raise write_to_leaf(self._base)

    def follow(self, written: Variable, region: Region) -> Region | None:
        base, copy, (layout, indices, _) = self._base.variable, self._copy(), self._region
        if copy is None or (written is base and not may_overlap(region.layout, layout)):
            return None
        if written is copy:
            value = copy.read(copy.whole).reshape(indexed_shape(layout.shape, [x.shape for x in indices]))
            base.store(layout, value, indices, writer=here())
            if context.recording and not base.is_leaf:
                base.record(layout, value.step, indices)
            return self._region
        with setting(recording=True):
            value = gather(base.read(layout), *indices).reshape(copy.whole.shape)
        copy.store(copy.whole, value)
        copy.head = value.step
        return Region(copy.whole)
