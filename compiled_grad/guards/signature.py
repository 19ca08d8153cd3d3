"""What a trace may depend on in a tensor: all but its elements and its offset."""

from typing import NamedTuple

from ..core.state import State
from ..ir.layout import Layout
from ..ir.placement import HOST
from ..ir.sizes import Shape
from ..ir.types import DType, Type


class Signature(NamedTuple):
    """What two tensors must have in common to share a trace."""

    shape: Shape
    strides: Shape
    dtype: DType
    history: str  # "", "leaf" or "computed"
    is_locked: bool  # a leaf, or a view of one
    is_cut: bool
    device: str
    is_complex: bool

    def over(self, layout: Layout) -> "Signature":
        return self._replace(shape=layout.shape, strides=layout.strides)

    def __repr__(self) -> str:
        notes = ", requires_grad" * bool(self.history) + f", on {self.device}" * (self.device != HOST)
        notes += ", as complex numbers" * self.is_complex
        return f"{Type(self.shape, self.dtype)} with strides {self.strides}{notes}"


def signature(state: State) -> Signature:
    layout, variable, step = state.layout, state.variable, state.uncut_history()
    history = "" if step is None else "leaf" if step is state.leaf else "computed"
    fields = (
        layout.shape,
        layout.strides,
        variable.storage.type.dtype,
        history,
        variable.is_leaf,
        bool(state.cut),
        variable.storage.device,
        state.is_complex,
    )
    return tuple.__new__(Signature, fields)
