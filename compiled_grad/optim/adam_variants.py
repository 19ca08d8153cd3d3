"""The relatives of Adam."""

from collections.abc import Iterable
from typing import Any

from ..core.tensor import Tensor
from ..ir.types import Type
from ..ops.creation import as_tensor
from ..ops.promotion import working
from .adam import checked_betas
from .group import ParamGroup
from .optimizer import Optimizer, decayed_gradient, descent_gradient


class Adamax(Optimizer):
    """Adam with a fading maximum of the gradient in place of its mean square."""

    _saves_step = True

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        *,
        maximize: bool = False,
        **tuning: Any,
    ) -> None:
        rates = {"lr": lr, "betas": checked_betas(betas), "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, rates | {"maximize": maximize}, **tuning)

    def _initial_state(self, param: Tensor, group: ParamGroup) -> Iterable[str]:
        return ["exp_avg", "exp_inf"]

    def _coefficients(self, group: ParamGroup, steps: Tensor) -> list[Tensor]:
        return [group["lr"] / (1 - group["betas"][0] ** steps.double())]

    def _update(self, param: Tensor, state: dict[str, Any], group: ParamGroup, *coefficients: Any) -> None:
        grad, (beta1, beta2), (rate,) = (
            descent_gradient(param, group, group["weight_decay"]),
            group["betas"],
            coefficients,
        )
        peak = state["exp_inf"].mul_(beta2).clamp_min_(grad.abs() + group["eps"])
        param.sub_(rate * state["exp_avg"].lerp_(grad, 1 - beta1) / peak)


def _moments(state: dict[str, Any], group: ParamGroup, grad: Tensor) -> tuple[Any, Any]:
    beta1, beta2 = group["betas"]
    square = state["exp_avg_sq"].mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
    return state["exp_avg"].lerp_(grad, 1 - beta1), square


class NAdam(Optimizer):
    """Adam with Nesterov's momentum."""

    _saves_step = True

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum_decay: float = 4e-3,
        decoupled_weight_decay: bool = False,
        *,
        maximize: bool = False,
        **tuning: Any,
    ) -> None:
        rates = {"lr": lr, "betas": checked_betas(betas), "eps": eps, "weight_decay": weight_decay}
        others = {"momentum_decay": momentum_decay, "decoupled_weight_decay": decoupled_weight_decay}
        super().__init__(params, rates | others | {"maximize": maximize}, **tuning)

    def _initial_state(self, param: Tensor, group: ParamGroup) -> Iterable[str]:
        return ["mu_product", "exp_avg", "exp_avg_sq"]

    def _state_type(self, param: Tensor, name: str) -> Type:
        return (
            Type((), working(param.dtype.part)) if name == "mu_product" else super()._state_type(param, name)
        )

    def _initial_value(self, name: str) -> Any:
        return int(name == "mu_product")

    def _coefficients(self, group: ParamGroup, steps: Tensor) -> list[Tensor]:
        (beta1, beta2), time = group["betas"], steps.double()
        momenta = [beta1 * (1 - 0.96 ** (t * group["momentum_decay"]) / 2) for t in (time, time + 1)]
        return [*momenta, 1 - beta2**time]

    def _update(self, param: Tensor, state: dict[str, Any], group: ParamGroup, *coefficients: Any) -> None:
        grad, (now, then, correction) = decayed_gradient(param, group), coefficients
        (mean, square), product = _moments(state, group, grad), state["mu_product"].mul_(now)
        direction = grad * ((1 - now) / (1 - product)) + mean * (then / (1 - product * then))
        param.sub_(group["lr"] * direction / ((square / correction).sqrt() + group["eps"]))


class RAdam(Optimizer):
    """Adam that adapts its steps only as far as it has seen enough gradients to trust their variance."""

    _saves_step = True

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        decoupled_weight_decay: bool = False,
        *,
        maximize: bool = False,
        **tuning: Any,
    ) -> None:
        rates = {"lr": lr, "betas": checked_betas(betas), "eps": eps, "weight_decay": weight_decay}
        flags = {"maximize": maximize, "decoupled_weight_decay": decoupled_weight_decay}
        super().__init__(params, rates | flags, **tuning)

    def _initial_state(self, param: Tensor, group: ParamGroup) -> Iterable[str]:
        return ["exp_avg", "exp_avg_sq"]

    def _coefficients(self, group: ParamGroup, steps: Tensor) -> list[Tensor]:
        """The rate, and the factor that rectifies an adaptive step, which is 0 while there is none."""
        (beta1, beta2), time = group["betas"], steps.double()
        longest, correction = 2 / (1 - beta2) - 1, 1 - beta2**time
        length = longest - 2 * time * beta2**time / correction
        trust = (length - 4) * (length - 2) * longest / (length * (longest - 4) * (longest - 2))
        return [group["lr"] / (1 - beta1**time), (trust * correction).sqrt().where(length > 5, 0)]

    def _update(self, param: Tensor, state: dict[str, Any], group: ParamGroup, *coefficients: Any) -> None:
        (mean, square), (rate, factor) = _moments(state, group, decayed_gradient(param, group)), coefficients
        adapted = (factor / (square.sqrt() + group["eps"])).where(as_tensor(factor > 0), 1)
        param.sub_(rate * mean * adapted)
