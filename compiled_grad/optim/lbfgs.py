from collections.abc import Callable, Iterable
from typing import Any

from ..autograd.modes import enable_grad, no_grad
from ..core.options import require_one_of
from ..core.tensor import Tensor
from ..ir.context import context
from ..ir.errors import ArgumentError, ArgumentTypeError, ProgramError
from ..nn.utils import parameters_to_vector, vector_to_parameters
from ..ops.pairs import as_real
from .group import ParamGroup, options_of
from .line_search import Trial, strong_wolfe
from .optimizer import Optimizer


class LBFGS(Optimizer):
    """A quasi-Newton method. Its loop runs in Python, around a closure that may be compiled."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1,
        max_iter: int = 20,
        max_eval: int | None = None,
        tolerance_grad: float = 1e-7,
        tolerance_change: float = 1e-9,
        history_size: int = 100,
        line_search_fn: str | None = None,
    ) -> None:
        limits = {"max_iter": max_iter, "max_eval": max_iter * 5 // 4 if max_eval is None else max_eval}
        tolerances = {"tolerance_grad": tolerance_grad, "tolerance_change": tolerance_change}
        method = {"history_size": history_size, "line_search_fn": line_search_fn}
        super().__init__(params, {"lr": lr, **limits, **tolerances, **method})
        self._options()

    def _options(self) -> ParamGroup:
        if len(self.param_groups) > 1:
            raise ArgumentError("LBFGS takes only one parameter group")
        options = options_of(self.param_groups[0], self.defaults)
        require_one_of("line_search_fn", options["line_search_fn"], (None, "strong_wolfe"))
        return options

    def __traced__(self) -> Any:
        """A closure calls `zero_grad`, and must not depend on the history, which changes all the time."""
        return self.param_groups[0]["params"]

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take up to `max_iter` steps. `closure` must compute the loss and its gradients afresh."""
        if context.graph is not None:
            raise ProgramError(
                "LBFGS cannot step inside a compiled function", help="compile only its closure"
            )
        if closure is None:
            raise ArgumentTypeError("LBFGS needs a closure that computes the loss and calls backward()")
        with no_grad():
            return self._minimize(enable_grad()(closure))

    def _minimize(self, closure: Callable[[], Any]) -> Any:
        group = self._options()
        params, change = self._params(), group["tolerance_change"]
        state, first_loss, evaluations = self.state[params[0]], closure(), 1
        reals = list(map(as_real, params))
        loss, gradient = float(first_loss), _flat_gradient(params)
        state.setdefault("n_iter", 0)

        def attempt(length: float) -> Trial:
            nonlocal evaluations
            vector_to_parameters(origin + length * direction, reals)
            evaluations += 1
            loss, gradient = float(closure()), _flat_gradient(params)
            return Trial(length, loss, gradient, float(gradient.dot(direction)))

        for iteration in range(1, group["max_iter"] + 1):
            if _largest(gradient) <= group["tolerance_grad"]:
                break
            origin = parameters_to_vector(reals)
            direction = _direction(state, gradient, group["history_size"])
            start = Trial(0, loss, gradient, float(gradient.dot(direction)))
            length = float(group["lr"]) / (max(1, float(gradient.abs().sum())) if state["n_iter"] == 1 else 1)
            state.update(d=direction, t=length, prev_flat_grad=gradient, prev_loss=loss)
            if start.slope > -change:
                break
            if group["line_search_fn"]:
                budget = max(group["max_eval"] - evaluations, 0)
                length, loss, gradient, _ = strong_wolfe(
                    attempt, start, length, 1e-9 / _largest(direction), budget
                )
            elif iteration < group["max_iter"]:
                _, loss, gradient, _ = attempt(length)
            vector_to_parameters(origin + length * direction, reals)
            state["t"] = length
            stalled = _largest(direction) * length <= change or abs(loss - start.loss) < change
            if stalled or evaluations >= group["max_eval"]:
                break
        state["func_evals"] = state.get("func_evals", 0) + evaluations
        return first_loss


def _flat_gradient(params: list[Tensor]) -> Tensor:
    return parameters_to_vector(as_real(p.new_zeros(p.shape) if p.grad is None else p.grad) for p in params)


def _largest(vector: Tensor) -> float:
    return float(vector.abs().max())


def _direction(state: dict[str, Any], gradient: Tensor, history_size: int) -> Any:
    """Learn from the last step, then apply the inverse Hessian's estimate by the two-loop recursion."""
    state["n_iter"] += 1
    if state["n_iter"] == 1:
        state.update(old_dirs=[], old_stps=[], ro=[], H_diag=1)
        return -gradient
    change, step = gradient - state["prev_flat_grad"], state["d"] * state["t"]
    if (curvature := change.dot(step)) > 1e-10:
        for name, newest in (("old_dirs", change), ("old_stps", step), ("ro", 1 / curvature)):
            state[name] = [*state[name], newest][-history_size:]
        state["H_diag"] = curvature / change.dot(change)
    history, direction, shares = list(zip(state["old_dirs"], state["old_stps"], state["ro"])), -gradient, []
    for change, step, weight in reversed(history):
        shares.append(step.dot(direction) * weight)
        direction = direction - shares[-1] * change
    direction = direction * state["H_diag"]
    for change, step, weight in history:
        direction = direction + (shares.pop() - change.dot(direction) * weight) * step
    return direction
