from collections.abc import Iterable
from typing import Any

from ..core.tensor import Tensor
from ..ir.eager.value import Value
from ..ir.errors import ArgumentError
from ..ops.arithmetic import where
from ..ops.creation import as_tensor
from .counts import new_count
from .group import ParamGroup
from .optimizer import Optimizer, descent_gradient
from .updating import update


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

    def _make_state(self, param: Tensor, group: ParamGroup) -> None:
        """Counts the buffer's updates, whose first is not damped. One that the caller gives has had that."""
        given = self.state.get(param, {}).get("momentum_buffer")
        super()._make_state(param, group)
        if group["momentum"] and self._hidden[param].get("buffer") is not (
            buffer := self.state[param]["momentum_buffer"]
        ):
            self._hidden[param] = {"step": new_count(given is not None), "buffer": buffer}

    def _update(self, param: Tensor, state: dict[str, Any], group: ParamGroup, *coefficients: Any) -> None:
        (step,) = coefficients
        grad = descent_gradient(param, group, group["weight_decay"])
        if not group["momentum"]:
            return update(_descended, [param], grad, group["lr"])
        dampening = group["dampening"]
        damped = where(as_tensor(step == 1), grad, grad * (1 - dampening)) if dampening else grad
        formula = _with_lookahead if group["nesterov"] else _with_momentum
        update(formula, [param, state["momentum_buffer"]], grad, damped, group["momentum"], group["lr"])


def _descended(param: Value, grad: Value, rate: Value) -> list[Value]:
    return [param - rate * grad]


def _with_momentum(
    param: Value, velocity: Value, grad: Value, damped: Value, momentum: Value, rate: Value
) -> list[Value]:
    velocity = velocity * momentum + damped
    return [param - rate * velocity, velocity]


def _with_lookahead(
    param: Value, velocity: Value, grad: Value, damped: Value, momentum: Value, rate: Value
) -> list[Value]:
    velocity = velocity * momentum + damped
    return [param - rate * (grad + momentum * velocity), velocity]
