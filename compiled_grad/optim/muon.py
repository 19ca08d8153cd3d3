from collections.abc import Iterable
from typing import Any

from ..core.options import require_one_of
from ..core.tensor import Tensor
from ..ir.errors import ArgumentError
from .group import ParamGroup
from .optimizer import Optimizer


class Muon(Optimizer):
    """For matrices: steps along the momentum, with all its singular values brought near 1."""

    _is_elementwise = False

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
    ) -> None:
        require_one_of("adjust_lr_fn", adjust_lr_fn, (None, "original", "match_rms_adamw"))
        rates = {"lr": lr, "weight_decay": weight_decay, "momentum": momentum, "nesterov": nesterov}
        iteration = {"ns_coefficients": ns_coefficients, "eps": eps, "ns_steps": ns_steps}
        super().__init__(params, rates | iteration | {"adjust_lr_fn": adjust_lr_fn})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        if others := [tuple(param.shape) for param in param_group["params"] if param.ndim != 2]:
            self.param_groups.pop()
            raise ArgumentError(f"Muon is only for matrices, and got a parameter of shape {others[0]}")

    def _initial_state(self, param: Tensor, group: ParamGroup) -> Iterable[str]:
        return ["momentum_buffer"]

    def _update(self, param: Tensor, state: dict[str, Any], group: ParamGroup, *coefficients: Any) -> None:
        grad: Any = param.grad
        mean, (rows, columns) = state["momentum_buffer"].lerp_(grad, 1 - group["momentum"]), param.shape
        direction = _orthogonalized(grad.lerp(mean, group["momentum"]) if group["nesterov"] else mean, group)
        is_like_adam = group["adjust_lr_fn"] == "match_rms_adamw"
        gain = 0.2 * max(rows, columns) ** 0.5 if is_like_adam else max(1, rows / columns) ** 0.5
        param.mul_(1 - group["lr"] * group["weight_decay"]).sub_(
            direction.to(param.dtype) * (group["lr"] * gain)
        )


def _orthogonalized(matrix: Any, group: ParamGroup) -> Any:
    """By Newton-Schulz steps, in bfloat16."""
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalized(matrix.T, group).T
    x, (linear, cubic, quintic) = matrix.bfloat16(), group["ns_coefficients"]
    x = x / x.norm().clamp_min(group["eps"])
    for _ in range(group["ns_steps"]):
        gram = x @ x.T
        x = x.addmm(gram.addmm(gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x
