from collections.abc import Iterable
from typing import Any

from ..core.tensor import Tensor
from ..ir.eager.value import Value
from ..ir.errors import ArgumentError
from ..ir.primitives.elementwise import maximum, sqrt
from .group import ParamGroup
from .optimizer import Optimizer, descent_gradient
from .updating import update


def checked_betas(betas: tuple[float, float]) -> tuple[float, ...]:
    if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
        raise ArgumentError(f"invalid betas: {betas}")
    return tuple(betas)


class Adam(Optimizer):
    """Steps scaled by running averages of the gradient and of its square."""

    _saves_step = True

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        decoupled_weight_decay: bool = False,
        **tuning: Any,
    ) -> None:
        rates = {"lr": lr, "betas": checked_betas(betas), "eps": eps, "weight_decay": weight_decay}
        flags = {"amsgrad": amsgrad, "maximize": maximize, "decoupled_weight_decay": decoupled_weight_decay}
        super().__init__(params, rates | flags, **tuning)

    def _initial_state(self, param: Tensor, group: ParamGroup) -> Iterable[str]:
        return ["exp_avg", "exp_avg_sq", "max_exp_avg_sq"] if group["amsgrad"] else ["exp_avg", "exp_avg_sq"]

    def _coefficients(self, group: ParamGroup, steps: Tensor) -> list[Tensor]:
        first, second = (1 - beta ** steps.double() for beta in group["betas"])
        return [group["lr"] / first, second.rsqrt()]

    def _update(self, param: Tensor, state: dict[str, Any], group: ParamGroup, *coefficients: Any) -> None:
        (beta1, beta2), decay, (rate, correction) = group["betas"], group["weight_decay"], coefficients
        grad = descent_gradient(param, group, 0 if group["decoupled_weight_decay"] else decay)
        kept = 1 - group["lr"] * decay if decay and group["decoupled_weight_decay"] else 1
        targets = [param, *map(state.__getitem__, self._initial_state(param, group))]
        numbers = 1 - beta1, beta2, 1 - beta2, kept, rate, correction, group["eps"]
        update(_stepped, targets, grad, *numbers)


def _stepped(param: Value, mean: Value, square: Value, *others: Value) -> list[Value]:
    """Spelled with `*=` and its kin, which uncompiled work in place."""
    *peak, grad, mean_share, square_kept, square_share, kept, rate, correction, eps = others
    change = grad - mean
    change *= mean_share
    mean += change
    square *= square_kept
    change = square_share * grad
    change *= grad
    square += change
    squares = [square, maximum(peak[0], square)] if peak else [square]
    deviation = sqrt(squares[-1])
    deviation *= correction
    deviation += eps
    param *= kept
    change = rate * mean
    change /= deviation
    param -= change
    return [param, mean, *squares]


class AdamW(Adam):
    """Adam whose weight decay shrinks the parameter directly."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(
            params, lr, betas, eps, weight_decay, amsgrad, decoupled_weight_decay=True, **options
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for group in self.param_groups:
            group["decoupled_weight_decay"] = True
