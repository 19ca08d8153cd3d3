from collections.abc import Iterable
from typing import Any

from ..core.tensor import Tensor
from .group import ParamGroup
from .optimizer import Optimizer, descent_gradient


class Adagrad(Optimizer):
    """Steps divided by the root of the sum of all the gradient's squares so far."""

    _saves_step = True

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        *,
        maximize: bool = False,
        **tuning: Any,
    ) -> None:
        rates = {"lr": lr, "lr_decay": lr_decay, "eps": eps, "weight_decay": weight_decay}
        others = {"initial_accumulator_value": initial_accumulator_value, "maximize": maximize}
        super().__init__(params, rates | others, **tuning)
        self._prepare(lambda param: True)

    def _initial_state(self, param: Tensor, group: ParamGroup) -> Iterable[str]:
        return ["sum"]

    def _initial_value(self, name: str) -> Any:
        return self.defaults["initial_accumulator_value"]

    def _coefficients(self, group: ParamGroup, steps: Tensor) -> list[Tensor]:
        return [group["lr"] / (1 + (steps.double() - 1) * group["lr_decay"])]

    def _update(self, param: Tensor, state: dict[str, Any], group: ParamGroup, *coefficients: Any) -> None:
        grad, (rate,) = descent_gradient(param, group, group["weight_decay"]), coefficients
        param.sub_(rate * grad / (state["sum"].addcmul_(grad, grad).sqrt() + group["eps"]))
