from collections.abc import Iterable
from typing import Any

from ..core.tensor import Tensor
from ..ir.errors import ArgumentError
from ..ir.types import Type
from ..ops.floats import finfo
from .group import ParamGroup
from .optimizer import Optimizer, descent_gradient


class Adafactor(Optimizer):
    """Keeps a matrix's mean square gradient as a row and a column, and steps relative to the parameter."""

    _is_elementwise = False
    _saves_step = True

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-2,
        beta2_decay: float = -0.8,
        eps: tuple[float | None, float] = (None, 1e-3),
        d: float = 1.0,
        weight_decay: float = 0.0,
        *,
        maximize: bool = False,
        **tuning: Any,
    ) -> None:
        if beta2_decay > 0 or d < 1:
            raise ArgumentError(f"beta2_decay {beta2_decay} must be at most 0, and d {d} at least 1")
        rates = {"lr": lr, "beta2_decay": beta2_decay, "eps": eps, "d": d, "weight_decay": weight_decay}
        super().__init__(params, rates | {"maximize": maximize}, **tuning)

    def _initial_state(self, param: Tensor, group: ParamGroup) -> Iterable[str]:
        return ["row_var", "col_var"] if param.ndim > 1 else ["variance"]

    def _state_type(self, param: Tensor, name: str) -> Type:
        shape = param.shape
        factors = {"row_var": (*shape[:-1], 1), "col_var": (*shape[:-2], 1, *shape[-1:])}
        return Type(factors.get(name, tuple(shape)), param.dtype)

    def _coefficients(self, group: ParamGroup, steps: Tensor) -> list[Tensor]:
        return [steps.double() ** group["beta2_decay"], steps.double().rsqrt().clamp_max(group["lr"])]

    def _update(self, param: Tensor, state: dict[str, Any], group: ParamGroup, *coefficients: Any) -> None:
        grad, (share, rate), (tiny, least) = descent_gradient(param, group, 0), coefficients, group["eps"]
        tiny, square = finfo(param.dtype).eps if tiny is None else tiny, grad * grad
        if param.ndim > 1:
            rows = state["row_var"].lerp_(square.mean(-1, True), share)
            columns = state["col_var"].lerp_(square.mean(-2, True), share)
            variance = rows * columns / rows.mean(-2, True).clamp_min(tiny)
        else:
            variance = state["variance"].lerp_(square, share)
        direction = grad * variance.clamp_min(tiny * tiny).rsqrt()
        length = (
            rate
            * _root_mean_square(param).clamp_min(least)
            / (_root_mean_square(direction) / group["d"]).clamp_min(1)
        )
        param.mul_(1 - group["lr"] * group["weight_decay"]).sub_(direction * length)


def _root_mean_square(x: Tensor) -> Any:
    return x.norm() / x.numel() ** 0.5
