"""Names and roles for the tensors that exported functions capture."""

import itertools
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from ..core import tree
from ..core.state import State
from ..core.tensor import Tensor, any_state
from ..guards.reach import Reach, tensors_of
from ..guards.walk import Walk
from ..nn.module import Module
from ..ops.random import default_state
from ..optim.optimizer import Optimizer, step_counts
from .manifest import Role

_ESCAPED = re.compile(r'["\\\x00-\x1f\ud800-\udfff]')  # IREE finds no weights whose names JSON escapes


class Label(NamedTuple):
    """A captured tensor's name and role in the module."""

    name: str
    role: Role | None


def _own_role(state: State) -> Role:
    return "parameter" if state.leaf and state.history() is state.leaf else "buffer"


class Labels:
    """A lone model's tensors are named as in its `state_dict`; any other by the variable that holds it."""

    def __init__(self, functions: Iterable[Callable[..., Any]]) -> None:
        self._walk = walk = Walk()
        for function in functions:
            walk.call(walk.find(function, "model"), ())
        walk.run()
        self._live = Reach(walk).live  # while these last, each trace has the same tensors for its numbers
        objects = [found.item for found in walk.found]
        self._labels: dict[State, Label] = {}
        self._taken: set[str] = set()
        self.of_models: dict[str, State] = {}  # by each name that a checkpoint may have
        self._add(any_state(default_state()), "random_state")
        modules = [item for item in objects if isinstance(item, Module)]
        # A compiled module is a second object with the same attributes, so those tell modules apart.
        children = {id(vars(child)) for module in modules for child in module.children()}
        roots = {id(vars(m)): m for m in modules if id(vars(m)) not in children and m.state_dict()}
        for root in roots.values():
            prefix = self._variable(root) if len(roots) > 1 else ""
            for named in (root.named_parameters, root.named_buffers):
                for name, tensor in named(prefix, remove_duplicate=False):
                    self._add(self.of_models.setdefault(name, any_state(tensor)), name)
        variables = {any_state(x.item): re.sub(r"\['?(.*?)'?]", r".\1", x.name) for x in tensors_of(walk)}
        optimizers = [item for item in objects if isinstance(item, Optimizer)]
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
        names = (
            x.name for x in self._walk.found if x.parent and getattr(x.item, "__dict__", None) is vars(item)
        )
        return next(names, type(item).__name__.lower())

    def _add_optimizer(self, optimizer: Optimizer, prefix: str, variables: dict[State, str]) -> None:
        for number, (group, steps) in enumerate(zip(optimizer.param_groups, step_counts(optimizer))):
            if steps is not None:
                self._add(any_state(steps), f"{prefix}.{number}.steps", "optimizer")
            for key in sorted(group.keys() - {"params"}):
                # An option that was given as a number is a constant, unless it is the learning rate.
                live = self._live.get((self._walk.index.get(id(group), -1), key))
                for state in live.states if live else ():
                    self._add(state, f"{prefix}.{number}.{key}", "learning rate" if key == "lr" else None)
                for tensor in _tensors(group[key]):
                    self._add(any_state(tensor), f"{prefix}.{number}.{key}", "optimizer")
            for param in group["params"]:
                owner = self._add(any_state(param), variables.get(any_state(param), "parameter")).name
                for key, entry in optimizer.state.get(param, {}).items():
                    for tensor in _tensors(entry):
                        self._add(any_state(tensor), f"{prefix}.{owner}.{key}", "optimizer")


def _tensors(value: Any) -> Sequence[Tensor]:
    return [leaf for leaf in tree.flatten(value)[0] if isinstance(leaf, Tensor)]


def unique(name: str, taken: set[str]) -> str:
    """The name, numbered if need be. It is added to `taken`."""
    candidates = (f"{name}_{n}" if n > 1 else name for n in itertools.count(1))
    taken.add(found := next(candidate for candidate in candidates if candidate not in taken))
    return found
