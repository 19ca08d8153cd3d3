"""`x[mask]` while tracing. Its length depends on values, so it is kept at full size beside its mask."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..core.tensor import Tensor, current_trace, read, state_of, wrap
from ..core.trace import NoValue, Sources, Trace
from ..ir.context import here, setting
from ..ir.eager.value import full
from ..ir.errors import ProgramError
from ..ir.layout import inverse_order
from ..ir.primitives.control import check
from ..ir.primitives.elementwise import eq
from ..ir.primitives.memory import gather
from ..ir.primitives.reductions import cumsum
from ..ir.types import DType, int64


class Masked(Tensor):
    """The proxy of `x[mask]`. Elementwise ops, full reductions and writes through the same mask know it.

    For any other op it turns into a plain tensor, provided that the mask is known while tracing.
    """

    __slots__ = ()

    def __init__(self, whole: Tensor, mask: Tensor, axis: int, key: Any) -> None:
        self.whole, self.mask, self.axis, self.key, self.location = whole, mask, axis, key, here()

    def __getattr__(self, name: str) -> Any:
        if name == "_state":
            return self.settle("this line needs its shape")._state
        return super().__getattr__(name)  # type: ignore[misc]

    def settle(self, why: str) -> Tensor:
        """Become the plain tensor."""
        trace: Trace | None = current_trace()
        while trace and trace.graph is not self.mask._state.variable.storage.graph:
            trace = trace.parent
        if not trace:
            raise self.refusal(why)
        try:
            with trace.inside(), setting(recording=True):
                mask = trace.evaluate(read(self.mask), Sources.MASKS)
                self._state = self.whole[(*[slice(None)] * self.axis, mask)]._state
        except NoValue:
            raise self.refusal(why) from None
        vars(self).clear()
        self.__class__ = Tensor  # type: ignore[assignment]
        return self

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
            if (operand.key, operand.trailing) == (self.key, self.trailing):
                return operand.whole
            operand.settle("combined here with a selection by another mask")
        if isinstance(operand, Tensor):
            selected = operand.ndim - self.trailing - 1  # its axis that meets the selected one
            if selected >= 0 and isinstance(size := operand.shape[selected], int) and size == 1:
                return operand.unflatten(selected, (1,) * self.mask.ndim)
            if selected >= 0:
                return self._spread(operand, selected)
        return operand

    def _spread(self, operand: Tensor, axis: int) -> Tensor:
        """It has a slice for each place where the mask holds, and each goes to its place."""
        x, taken = read(operand), read(self.mask).cast(int64).reshape((self.mask.numel(),))
        count, size = taken.sum([0]).reshape(()), full(x.shape[axis], int64)
        message = f"the mask selects {{detail}} elements, which do not fit values of shape {x.shape}"
        check(eq(count, size) | eq(size, 1), count, kind="runtime", message=message)
        order = [axis, *(other for other in range(len(x.shape)) if other != axis)]
        spread = gather(x.permute(order), cumsum(taken, axis=0) - 1).permute(inverse_order(order))
        return wrap(spread.reshape((*x.shape[:axis], *self.mask.shape, *x.shape[axis + 1 :])))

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
