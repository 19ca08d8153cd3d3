from collections.abc import Iterable
from typing import Any

from ..core.tensor import Tensor
from ..ir.types import Type
from ..ops.creation import as_tensor
from ..ops.promotion import working
from .group import ParamGroup
from .optimizer import Optimizer, descent_gradient


class ASGD(Optimizer):
    """Gradient descent at a falling rate. From step `t0` on, the state's "ax" averages the parameter."""

    _saves_step = True

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-2,
        lambd: float = 1e-4,
        alpha: float = 0.75,
        t0: float = 1e6,
        weight_decay: float = 0,
        *,
        maximize: bool = False,
        **tuning: Any,
    ) -> None:
        rates = {"lr": lr, "lambd": lambd, "alpha": alpha, "t0": t0, "weight_decay": weight_decay}
        super().__init__(params, rates | {"maximize": maximize}, **tuning)

    def _initial_state(self, param: Tensor, group: ParamGroup) -> Iterable[str]:
        return ["eta", "mu", "ax"]

    def _state_type(self, param: Tensor, name: str) -> Type:
        return super()._state_type(param, name) if name == "ax" else Type((), working(param.dtype.part))

    def _initial_value(self, name: str) -> Any:
        return int(name == "mu")

    def _coefficients(self, group: ParamGroup, steps: Tensor) -> list[Tensor]:
        """The step, and the next one's rate and weight in the average."""
        rate, time = group["lr"], steps.double()
        falling = rate / (1 + group["lambd"] * rate * time) ** group["alpha"]
        return [steps, falling, 1 / (time - group["t0"]).clamp_min(1)]

    def _update(self, param: Tensor, state: dict[str, Any], group: ParamGroup, *coefficients: Any) -> None:
        grad, (step, next_rate, next_weight) = (
            descent_gradient(param, group, group["weight_decay"]),
            coefficients,
        )
        rate = state["eta"].where(as_tensor(step > 1), group["lr"])
        param.mul_(1 - group["lambd"] * rate).sub_(rate * grad)
        state["ax"].lerp_(param, state["mu"].to(param.dtype))
        state["eta"].fill_(next_rate)
        state["mu"].fill_(next_weight)
