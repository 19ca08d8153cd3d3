from collections.abc import Iterable
from typing import Any

from ..core.tensor import Tensor
from .group import ParamGroup
from .optimizer import Optimizer, descent_gradient


class RMSprop(Optimizer):
    """Steps divided by the root of a running average of the gradient's square."""

    _saves_step = True

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        *,
        maximize: bool = False,
        **tuning: Any,
    ) -> None:
        rates = {"lr": lr, "momentum": momentum, "alpha": alpha, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, rates | {"centered": centered, "maximize": maximize}, **tuning)

    def _initial_state(self, param: Tensor, group: ParamGroup) -> Iterable[str]:
        kept = {"square_avg": True, "momentum_buffer": group["momentum"], "grad_avg": group["centered"]}
        return [name for name, needed in kept.items() if needed]

    def _update(self, param: Tensor, state: dict[str, Any], group: ParamGroup, *coefficients: Any) -> None:
        grad, alpha = descent_gradient(param, group, group["weight_decay"]), group["alpha"]
        variance = state["square_avg"].mul_(alpha).addcmul_(grad, grad, value=1 - alpha)
        if group["centered"]:
            variance = variance - state["grad_avg"].lerp_(grad, 1 - alpha) ** 2
        step = grad / (variance.sqrt() + group["eps"])
        if group["momentum"]:
            step = state["momentum_buffer"].mul_(group["momentum"]).add_(step)
        param.sub_(group["lr"] * step)
