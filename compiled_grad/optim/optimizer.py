"""The base class of optimizers."""

import itertools
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from .. import changes
from ..autograd.modes import enable_grad, no_grad
from ..ir.context import here
from ..ir.errors import ArgumentError, ArgumentTypeError, UnsupportedError, render
from ..ir.types import int64
from ..ops.creation import tensor, zeros
from ..tensors import Tensor, state_of
from .group import ParamGroup


class Optimizer(changes.Watched):
    """A subclass defines `step`, as in PyTorch, or else `_initial_state` and `_update`."""

    def __init__(self, params: Iterable[Any], defaults: dict[str, Any]) -> None:
        if isinstance(params, Tensor):
            raise ArgumentTypeError("an optimizer takes a list of tensors or of dicts, not one tensor")
        params = list(params)
        if not params:
            raise ArgumentError("optimizer got an empty parameter list")
        self.defaults = defaults
        self.state: dict[Tensor, dict[str, Any]] = defaultdict(dict)
        self.param_groups: list[ParamGroup] = []
        self._steps: list[Tensor] = []  # for each group, how often each parameter has been updated
        self._warned: set[str] = set()
        for group in params if isinstance(params[0], dict) else [{"params": params}]:
            self.add_param_group(group)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        given = param_group["params"]
        params = (
            [given] if isinstance(given, Tensor) else [p[1] if isinstance(p, tuple) else p for p in given]
        )
        known = {id(param) for group in self.param_groups for param in group["params"]}
        for param in params:
            _require_leaf(param)
            if id(param) in known:
                raise ArgumentError("some parameters appear in more than one parameter group")
        group = ParamGroup(self.defaults | param_group | {"params": list(dict.fromkeys(params))})
        for name, value in group.items():
            if isinstance(value, int | float) and not value >= 0:
                raise ArgumentError(f"invalid {name}: {value}")
        self.param_groups.append(group)
        self._steps.append(zeros(len(group["params"]), dtype=int64))

    def zero_grad(self, set_to_none: bool = True) -> None:
        for group in self.param_groups:
            for param in group["params"]:
                if set_to_none:
                    param.grad = None
                elif param.grad is not None:
                    param.grad = param.grad.detach().zero_()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with enable_grad():
            loss = closure and closure()
        self._warn_of_missing_gradients()
        with no_grad():
            for group, steps in zip(self.param_groups, self._steps):
                reached = [param.grad is not None for param in group["params"]]
                steps += 1 if all(reached) else tensor(reached)
                rows = zip(group["params"], *self._coefficients(group, steps))
                for param, *coefficients in itertools.compress(rows, reached):
                    self._update(param, self._state_of(param, group), group, *coefficients)
        return loss

    def _initial_state(self, param: Tensor, group: ParamGroup) -> Iterable[str]:
        """The names of the tensors, zeros like the parameter at first, that `_update` keeps."""
        return ()

    def _coefficients(self, group: ParamGroup, steps: Tensor) -> list[Tensor]:
        """Vectors that depend on each parameter's count of updates, this one included."""
        return [steps]

    def _update(self, param: Tensor, state: dict[str, Any], group: ParamGroup, *coefficients: Tensor) -> None:
        """Change one parameter in place, given its own element of each coefficient."""
        raise UnsupportedError(f"{type(self).__name__} has no step method")

    def _state_of(self, param: Tensor, group: ParamGroup) -> dict[str, Any]:
        for name in self._initial_state(param, group):
            if name not in self.state[param]:
                self.state[param][name] = zeros(param.shape, dtype=param.dtype)
        return self.state.get(param, {})

    def __before_trace__(self) -> None:
        """Make the state outside the graph, so that the first step is like the rest."""
        for group in self.param_groups:
            for param in group["params"]:
                if param.requires_grad:
                    self._state_of(param, group)

    def _warn_of_missing_gradients(self) -> None:
        if "missing" in self._warned:
            return
        params = [param for group in self.param_groups for param in group["params"] if param.requires_grad]
        if missing := [state_of(param) for param in params if param.grad is None]:
            self._warned.add("missing")
            message = (
                f"{len(missing)} of {len(params)} trainable parameters got no gradient, and are not updated"
            )
            places = [(state.ensure_leaf().location, f"this {state.type} has none") for state in missing[:3]]
            text = render(
                message, places, "compiled_grad.why_no_grad(loss, param) shows where the path is cut"
            )
            warnings.warn_explicit(text, UserWarning, *here())


def _require_leaf(param: Any) -> None:
    if not isinstance(param, Tensor):
        raise ArgumentTypeError(f"an optimizer can only optimize tensors, and got {type(param).__name__}")
    if param.grad_fn is not None:
        raise ArgumentError(
            "can't optimize a non-leaf tensor",
            (param.grad_fn.location, "it was computed here, from a tensor that requires grad"),
            (here(), "and given to an optimizer here"),
            help="compute the initial value first, then call requires_grad_() on it",
        )
