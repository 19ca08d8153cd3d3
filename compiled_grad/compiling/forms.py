"""How a trace sees the tensors that it is given, if not as they are."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from ..core.dimensions import Dimensions
from ..core.state import State
from ..ir.layout import Layout
from ..ir.specialize import specialize
from ..ir.types import Type


class Form(NamedTuple):
    """A tensor as a trace sees it: a layout over an input of the graph."""

    buffer: Type
    layout: Layout

    @classmethod
    def spanning(cls, layout: Layout, type: Type) -> Form:
        """With a buffer that holds no more than the span of the elements."""
        low, high = layout.bounds if layout.size else (layout.offset, layout.offset - 1)
        shape = layout.shape if layout.is_contiguous else (high - low + 1,)
        return cls(Type(shape, type.dtype), layout.shift(-low))


class Symbols(NamedTuple):
    """What makes a trace dynamic."""

    dimensions: Dimensions
    forms: Mapping[State, Form]

    def equated(self) -> Symbols | None:
        """For another trace, if this one failed only because it took two equal sizes for different."""
        if not (found := self.dimensions.equated()):
            return None
        forms = {state: Form(*(specialize(x, found[1]) for x in form)) for state, form in self.forms.items()}
        return Symbols(found[0], forms)
