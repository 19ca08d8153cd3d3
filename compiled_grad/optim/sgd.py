from collections.abc import Iterable
from typing import Any

from ..ir.errors import ArgumentError
from ..ops.arithmetic import where
from ..tensors import Tensor
from .group import ParamGroup
from .optimizer import Optimizer, descent_gradient


class SGD(Optimizer):
    """Gradient descent, with momentum if asked."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        **tuning: Any,
    ) -> None:
        if nesterov and (momentum <= 0 or dampening != 0):
            raise ArgumentError("Nesterov momentum requires a momentum and zero dampening")
        rates = {"lr": lr, "momentum": momentum, "dampening": dampening, "weight_decay": weight_decay}
        super().__init__(params, rates | {"nesterov": nesterov, "maximize": maximize}, **tuning)

    def _initial_state(self, param: Tensor, group: ParamGroup) -> Iterable[str]:
        return ["momentum_buffer"] if group["momentum"] else []

    def _update(self, param: Tensor, state: dict[str, Any], group: ParamGroup, *coefficients: Tensor) -> None:
        (step,) = coefficients
        grad = descent_gradient(param, group, group["weight_decay"])
        if group["momentum"]:
            damped = where(step.eq(1), grad, grad * (1 - group["dampening"])) if group["dampening"] else grad
            velocity = state["momentum_buffer"].mul_(group["momentum"]).add_(damped)
            grad = grad + group["momentum"] * velocity if group["nesterov"] else velocity
        param.sub_(group["lr"] * grad)
