from collections.abc import Iterable
from typing import Any

from ..core.options import require_probability
from ..core.tensor import Tensor
from .group import ParamGroup
from .optimizer import Optimizer, descent_gradient


class Adadelta(Optimizer):
    """Steps scaled by the ratio of recent steps to recent gradients."""

    _saves_step = True

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
        *,
        maximize: bool = False,
        **tuning: Any,
    ) -> None:
        require_probability("rho", rho)
        rates = {"lr": lr, "rho": rho, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, rates | {"maximize": maximize}, **tuning)

    def _initial_state(self, param: Tensor, group: ParamGroup) -> Iterable[str]:
        return ["square_avg", "acc_delta"]

    def _update(self, param: Tensor, state: dict[str, Any], group: ParamGroup, *coefficients: Any) -> None:
        grad, rho, eps = descent_gradient(param, group, group["weight_decay"]), group["rho"], group["eps"]
        square = state["square_avg"].mul_(rho).addcmul_(grad, grad, value=1 - rho)
        step = (state["acc_delta"] + eps).sqrt() / (square + eps).sqrt() * grad
        state["acc_delta"].mul_(rho).addcmul_(step, step, value=1 - rho)
        param.sub_(group["lr"] * step)
