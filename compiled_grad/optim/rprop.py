from collections.abc import Iterable
from typing import Any

from ..core.tensor import Tensor
from ..ir.errors import ArgumentError
from ..ops.creation import as_tensor
from .group import ParamGroup
from .optimizer import Optimizer, descent_gradient


class Rprop(Optimizer):
    """Steps by the gradient's sign. Each element's step grows while that stays, and shrinks when it flips."""

    _saves_step = True

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-2,
        etas: tuple[float, float] = (0.5, 1.2),
        step_sizes: tuple[float, float] = (1e-6, 50),
        *,
        maximize: bool = False,
        **tuning: Any,
    ) -> None:
        if not 0 < etas[0] < 1 < etas[1]:
            raise ArgumentError(f"invalid etas: {etas}")
        super().__init__(
            params, {"lr": lr, "etas": etas, "step_sizes": step_sizes, "maximize": maximize}, **tuning
        )

    def _initial_state(self, param: Tensor, group: ParamGroup) -> Iterable[str]:
        return ["prev", "step_size"]

    def _update(self, param: Tensor, state: dict[str, Any], group: ParamGroup, *coefficients: Any) -> None:
        grad, (shrink, grow), (step,) = descent_gradient(param, group, 0), group["etas"], coefficients
        agreement, size = grad * state["prev"], state["step_size"].where(as_tensor(step > 1), group["lr"])
        size = (size * grow).where(agreement > 0, (size * shrink).where(agreement < 0, size))
        state["step_size"].copy_(size.clamp(*group["step_sizes"]))
        param.sub_(state["prev"].copy_(grad.masked_fill(agreement < 0, 0)).sign() * state["step_size"])
