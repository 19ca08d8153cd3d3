"""The base class of optimizers."""

import itertools
import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any

from .. import changes, tree
from ..autograd.modes import enable_grad, no_grad
from ..ir.context import context, here
from ..ir.errors import ArgumentError, ArgumentTypeError, UnsupportedError, render
from ..ir.types import int64
from ..nn.parameter import clear_gradient
from ..ops.creation import tensor, zeros
from ..options import refuse
from ..tensors import Tensor, state_of
from .group import ParamGroup

_warned = weakref.WeakSet[Any]()  # not an attribute, since a trace watches those for changes


class Optimizer(changes.Watched):
    """A subclass defines `step`, as in PyTorch, or else `_initial_state` and `_update`."""

    _saves_step = False  # whether PyTorch's state for a parameter holds its count of updates
    _saves_unused = False  # whether it has a state before its first update

    def __init__(
        self,
        params: Iterable[Any],
        defaults: dict[str, Any],
        *,
        foreach: bool | None = None,
        fused: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
    ) -> None:
        """`foreach`, `fused` and `capturable` choose among PyTorch's kernels, and change nothing here."""
        refuse(differentiable=differentiable)
        if isinstance(params, Tensor | set) or not isinstance(params, Iterable):
            raise ArgumentTypeError(
                f"an optimizer takes a list of tensors or of dicts, not a {type(params).__name__}",
                help="pass model.parameters()",
            )
        params = list(params)
        if not params:
            raise ArgumentError("optimizer got an empty parameter list")
        self.defaults = defaults
        self.state: dict[Tensor, dict[str, Any]] = defaultdict(dict)
        self.param_groups: list[ParamGroup] = []
        self._steps: list[Tensor] = []  # for each group, how often each parameter has been updated
        self._counted: list[list[Tensor]] = []  # the parameters that those counts are of
        for group in params if isinstance(params[0], dict) else [{"params": params}]:
            self.add_param_group(group)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add parameters with options of their own, as a dict with the key "params"."""
        given = param_group["params"]
        if isinstance(given, set):
            raise ArgumentTypeError(
                "a set has another order in each run", help="give the parameters as a list"
            )
        given = [given] if isinstance(given, Tensor) else given
        params = [p[1] if isinstance(p, tuple) else p for p in given]  # as from named_parameters()
        known = set(map(id, self._params()))
        for param in params:
            _require_leaf(param)
            if id(param) in known:
                raise ArgumentError("some parameters appear in more than one parameter group")
        group = ParamGroup(self.defaults | param_group | {"params": list(dict.fromkeys(params))})
        for name, value in group.items():
            if name == "lr" and isinstance(value, str):  # as YAML reads 1e-3
                raise ArgumentTypeError(f"lr must be a number, not the string {value!r}")
            if isinstance(value, int | float) and not value >= 0:
                raise ArgumentError(f"invalid {name}: {value}")
        self.param_groups.append(group)
        self._counted.append(list(group["params"]))
        self._steps.append(zeros(len(group["params"]), dtype=int64))

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Set each parameter's `.grad` to None, or fill it with zeros."""
        for param in self._params():
            clear_gradient(param, set_to_none)

    def _params(self) -> list[Tensor]:
        return [param for group in self.param_groups for param in group["params"]]

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update each parameter that has a gradient. A `closure` is called first, for its loss."""
        with enable_grad():
            loss = closure and closure()
        self._warn_of_missing_gradients()
        with no_grad():
            self._make_state(lambda param: param.grad is not None)
            for group, steps in zip(self.param_groups, step_counts(self)):
                reached = [param.grad is not None for param in group["params"]]
                steps += 1 if all(reached) else tensor(reached)
                vectors = self._coefficients(group, steps)
                rows = zip(group["params"], *(x if context.graph else x.tolist() for x in vectors))
                for param, *coefficients in itertools.compress(rows, reached):
                    self._update(param, self.state.get(param, {}), group, *coefficients)
        return loss

    def _initial_state(self, param: Tensor, group: ParamGroup) -> Iterable[str]:
        """The names of the tensors, each like the parameter, that `_update` keeps."""
        return ()

    def _initial_value(self) -> Any:
        return 0

    def _coefficients(self, group: ParamGroup, steps: Tensor) -> list[Tensor]:
        """Vectors that depend on each parameter's count of updates, this one included."""
        return [steps]

    def _update(self, param: Tensor, state: dict[str, Any], group: ParamGroup, *coefficients: Any) -> None:
        """Change one parameter in place, given its element of each coefficient: a number, if uncompiled."""
        raise UnsupportedError(f"{type(self).__name__} has no step method")

    def _make_state(self, wanted: Callable[[Tensor], bool]) -> None:
        """A parameter whose state was cleared, or that took another's place, counts its updates anew."""
        counts: list[Tensor] = []
        for number, group in enumerate(self.param_groups):
            for position, param in enumerate(group["params"]):
                for name in self._initial_state(param, group) if wanted(param) else ():
                    state = self.state[param]
                    if not state:
                        counts = counts or step_counts(self)
                        counts[number][position] = 0
                    if name not in state:
                        state[name] = param.new_full(param.shape, self._initial_value())

    def __before_trace__(self) -> None:
        """Make the state outside the graph, so that the first step is like the rest."""
        self._make_state(lambda param: param.requires_grad)

    def state_dict(self) -> dict[str, Any]:
        """In PyTorch's layout, where a parameter is its position. The tensors are not copied."""
        state: dict[int, dict[str, Any]] = {}
        groups, positions = [], itertools.count()
        for group, steps in zip(self.param_groups, step_counts(self)):
            groups.append(dict(group) | {"params": [next(positions) for _ in group["params"]]})
            for position, param, count in zip(groups[-1]["params"], group["params"], steps.tolist()):
                unused = not count and self._initial_state(param, group)  # made ahead for a compiled step
                if self.state.get(param) and (self._saves_unused or not unused):
                    step = {"step": tensor(float(count))} if self._saves_step else {}
                    state[position] = step | self.state[param]
        return {"state": state, "param_groups": groups}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load everything, or list every mismatch and load nothing."""
        groups, saved = state_dict["param_groups"], state_dict["state"]
        given, needed = ([len(group["params"]) for group in side] for side in (groups, self.param_groups))
        if given != needed:
            raise ArgumentError(
                f"the state_dict has groups of {given} parameters, and the optimizer {needed}"
            )
        if faults := list(self._mismatches(groups, saved)):
            raise ArgumentError(
                "\n  ".join([f"this state_dict does not fit this {type(self).__name__}:", *faults])
            )
        state, counts = defaultdict[Tensor, dict[str, Any]](dict), []
        for group, new in zip(self.param_groups, groups):
            entries = [dict(saved.get(position, {})) for position in new["params"]]
            counts.append(
                [int(entry.pop("step", 0)) if self._saves_step else len(entry) > 0 for entry in entries]
            )
            state.update({p: _copied_for(p, entry) for p, entry in zip(group["params"], entries) if entry})
        vectors = step_counts(self)
        self.state = state
        for group, new, steps, count in zip(self.param_groups, groups, vectors, counts):
            group.update({name: value for name, value in new.items() if name != "params"})
            steps.copy_(tensor(count))

    def _mismatches(self, groups: list[dict[str, Any]], saved: dict[int, dict[str, Any]]) -> Iterator[str]:
        for group, new in zip(self.param_groups, groups):
            settings = ParamGroup(dict(group) | new)
            for param, position in zip(group["params"], new["params"]):
                for name in self._initial_state(param, settings) if saved.get(position) else ():
                    shape = getattr(saved[position].get(name), "shape", None)
                    if shape is None or tuple(shape) != param.shape:
                        found = "missing" if shape is None else f"of shape {tuple(shape)}"
                        yield f"{name} is {found} for parameter {position}, of shape {tuple(param.shape)}"

    def __repr__(self) -> str:
        lines = [f"{type(self).__name__} ("]
        for position, group in enumerate(self.param_groups):
            lines.append(f"Parameter Group {position}")
            lines += [f"    {name}: {group[name]}" for name in sorted(group) if name != "params"]
        return "\n".join([*lines, ")"])

    def _warn_of_missing_gradients(self) -> None:
        if self in _warned:
            return
        params = [param for param in self._params() if param.requires_grad]
        if missing := [state_of(param) for param in params if param.grad is None]:
            _warned.add(self)
            message = (
                f"{len(missing)} of {len(params)} trainable parameters got no gradient, and are not updated"
            )
            places = [(state.ensure_leaf().location, f"this {state.type} has none") for state in missing[:3]]
            text = render(
                message, places, "compiled_grad.why_no_grad(loss, param) shows where the path is cut"
            )
            warnings.warn_explicit(text, UserWarning, *here())


def step_counts(optimizer: Optimizer) -> list[Tensor]:
    """For each group, how often each parameter has been updated."""
    now, before = [group["params"] for group in optimizer.param_groups], optimizer._counted
    counted = set(map(id, chain(*before)))
    has_moved = any(new is not old and id(new) in counted for new, old in zip(chain(*now), chain(*before)))
    if has_moved or list(map(len, now)) != list(map(len, before)):
        raise UnsupportedError(
            "parameters or groups in param_groups were added, moved or taken out behind the optimizer's back",
            help="add them with add_param_group(), or make a new optimizer",
        )
    return optimizer._steps


def written_tensors(optimizer: Optimizer) -> list[Tensor]:
    """Everything that a step may change."""
    optimizer.__before_trace__()
    state = [leaf for leaf in tree.flatten(list(optimizer.state.values()))[0] if isinstance(leaf, Tensor)]
    return [param for param in optimizer._params() if param.grad is not None] + state + optimizer._steps


def descent_gradient(param: Tensor, group: ParamGroup, weight_decay: float) -> Tensor:
    """The gradient of what is minimized: the loss or its negation, and a penalty on the weights."""
    grad: Any = param.grad
    signed: Tensor = -grad if group["maximize"] else grad
    return signed + weight_decay * param if weight_decay else signed


def _copied_for(param: Tensor, entry: dict[str, Any]) -> Any:
    def copied(leaf: Any) -> Any:
        if not hasattr(leaf, "shape"):
            return leaf
        copy = tensor(leaf)
        return copy.to(param) if copy.dtype.is_floating_point and copy.ndim == param.ndim else copy

    leaves, structure = tree.flatten(entry)
    return tree.unflatten(structure, map(copied, leaves))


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
