"""Names and roles for the tensors that exported functions capture."""

import itertools
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from .. import tree
from ..nn.module import Module
from ..ops.random import default_state
from ..optim.optimizer import Optimizer, step_counts
from ..state import State
from ..tensors import Tensor, state_of
from ..tracing import holders
from ..tracing.reach import Reach
from ..tracing.signature import Signature
from .manifest import Role

_ESCAPED = re.compile(r'["\\\x00-\x1f\ud800-\udfff]')  # IREE finds no weights whose names JSON escapes


class Label(NamedTuple):
    name: str
    role: Role | None


def _own_role(state: State) -> Role:
    return "parameter" if state.leaf and state.history() is state.leaf else "buffer"


def _option_role(key: str, given: Any, mirror: Tensor) -> Role | None:
    """An optimizer's option that was given as a number is a constant, unless it is the learning rate."""
    if key == "lr" and mirror is not given:
        return "learning rate"
    return "optimizer" if _tensors(given) else None


class Labels:
    """A lone model's tensors are named as in its `state_dict`; any other by the variable that holds it."""

    def __init__(self, functions: Iterable[Callable[..., Any]]) -> None:
        self._reach = reach = Reach(("model", function) for function in functions)
        self._labels: dict[State, Label] = {}
        self._taken: set[str] = set()
        self._add(state_of(default_state()), "random_state")
        modules = [item for item in reach.objects if isinstance(item, Module)]
        # A compiled module is a second object with the same attributes, so those tell modules apart.
        children = {id(vars(child)) for module in modules for child in module.children()}
        roots = {id(vars(m)): m for m in modules if id(vars(m)) not in children and m.state_dict()}
        for root in roots.values():
            prefix = self._variable(root) if len(roots) > 1 else ""
            for name, tensor in (*root.named_parameters(prefix), *root.named_buffers(prefix)):
                self._add(state_of(tensor), name)
        tensors = (name for name, key in reach.found if isinstance(key, tuple) and type(key[0]) is Signature)
        variables = {x: re.sub(r"\['?(.*?)'?]", r".\1", name) for x, name in zip(reach.states, tensors)}
        optimizers = [item for item in reach.objects if isinstance(item, Optimizer)]
        for optimizer in optimizers:
            prefix = self._variable(optimizer) if len(optimizers) > 1 else "optimizer"
            self._add_optimizer(optimizer, prefix, variables)
        for state, name in variables.items():
            self._add(state, name)

    def __getitem__(self, state: State) -> Label:
        return self._add(state, "tensor")

    def in_order(self, states: Iterable[State]) -> list[State]:
        """As the model lists its parameters, and the optimizer its groups."""
        wanted = {state: self[state] for state in states}
        return [state for state in self._labels if state in wanted]

    def _add(self, state: State, name: str, role: Role | None = "buffer") -> Label:
        if state not in self._labels:
            role = _own_role(state) if role == "buffer" else role
            self._labels[state] = Label(unique(_ESCAPED.sub("_", name), self._taken), role)
        return self._labels[state]

    def _variable(self, item: object) -> str:
        reach = self._reach
        names = (
            name
            for (holder, key), name in reach.read.items()
            if getattr(holders.contents(reach.objects[holder]).get(key), "__dict__", None) is vars(item)
        )
        return next(names, type(item).__name__.lower())

    def _add_optimizer(self, optimizer: Optimizer, prefix: str, variables: dict[State, str]) -> None:
        for number, (group, steps) in enumerate(zip(optimizer.param_groups, step_counts(optimizer))):
            self._add(state_of(steps), f"{prefix}.{number}.steps", "optimizer")
            for key in sorted(group.keys() - {"params"}):
                for mirror in _tensors(group.shadow(key)):
                    role = _option_role(key, dict.get(group, key), mirror)
                    self._add(state_of(mirror), f"{prefix}.{number}.{key}", role)
            for param in group["params"]:
                owner = self._add(state_of(param), variables.get(state_of(param), "parameter")).name
                for key, entry in optimizer.state.get(param, {}).items():
                    for tensor in _tensors(entry):
                        self._add(state_of(tensor), f"{prefix}.{owner}.{key}", "optimizer")


def _tensors(value: Any) -> Sequence[Tensor]:
    return [leaf for leaf in tree.flatten(value)[0] if isinstance(leaf, Tensor)]


def unique(name: str, taken: set[str]) -> str:
    """The name, numbered if need be. It is added to `taken`."""
    candidates = (f"{name}_{n}" if n > 1 else name for n in itertools.count(1))
    taken.add(found := next(candidate for candidate in candidates if candidate not in taken))
    return found
