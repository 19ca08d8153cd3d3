"""`x[mask]` while tracing. Its length depends on values, so it is kept at full size beside its mask."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..core.tensor import Tensor, current_trace, state_of
from ..ir.context import here
from ..ir.errors import ProgramError
from ..ir.types import DType


class Masked(Tensor):
    """Elementwise ops, full reductions and writes through the same mask know it. Any other op refuses it."""

    __slots__ = ("axis", "key", "location", "mask", "whole")

    def __init__(self, whole: Tensor, mask: Tensor, axis: int, key: Any) -> None:
        self.whole, self.mask, self.axis, self.key, self.location = whole, mask, axis, key, here()

    def __getattr__(self, name: str) -> Any:
        if name == "_state":
            raise self.refusal("this line needs its shape")
        return super().__getattr__(name)  # type: ignore[misc]

    def __traced__(self) -> tuple[Tensor, Tensor]:
        return self.whole, self.mask

    @property
    def dtype(self) -> DType:
        return self.whole.dtype

    @property  # type: ignore[misc]
    def requires_grad(self) -> bool:
        return self.whole.requires_grad

    @property
    def trailing(self) -> int:
        """How many axes follow the masked ones."""
        return self.whole.ndim - self.axis - self.mask.ndim

    def refusal(self, why: str) -> ProgramError:
        return ProgramError(
            "in a compiled function, the shape of a masked selection is not known: it depends on values",
            (self.location, "selected here"),
            (here(), why),
            help="use where(mask, x, 0); a selection may feed only elementwise ops, a full reduction, "
            "or a write through the same mask",
        )

    def like(self, whole: Tensor) -> Masked:
        result = Masked(whole, self.mask, self.axis, self.key)
        result.location = self.location
        return result

    def update(self, result: Any) -> Masked:
        self.whole = result.whole.to(self.dtype)
        return self

    def align(self, operand: Any) -> Any:
        """Another operand of the same op, at full size."""
        if isinstance(operand, Masked):
            if (operand.key, operand.trailing) != (self.key, self.trailing):
                raise self.refusal("combined here with a selection by another mask")
            return operand.whole
        if isinstance(operand, Tensor):
            selected = operand.ndim - self.trailing - 1  # its axis that meets the selected one
            if selected >= 0 and operand.shape[selected] != 1:
                raise self.refusal(f"combined here with a tensor of shape {tuple(operand.shape)}")
            if selected >= 0:
                return operand.unflatten(selected, (1,) * self.mask.ndim)
        return operand

    def wide_mask(self) -> Tensor:
        return self.mask[(..., *[None] * self.trailing)].expand(self.whole.shape)

    def filled(self, neutral: Any) -> Tensor:
        """At full size, with `neutral` where nothing is selected."""
        return self.whole.masked_fill(~self.wide_mask(), neutral)


def through_masks(compute: Callable[..., Tensor], *operands: Any) -> Tensor:
    first = next(x for x in operands if isinstance(x, Masked))
    return first.like(compute(*map(first.align, operands)))


def mask_key(mask: Tensor) -> Any:
    """Equal for masks that are certain to be equal, as the two in `x[x > 0] = f(x[x > 0])` are."""
    return current_trace().contents.identify(state_of(mask).read())
