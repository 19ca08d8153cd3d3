"""A history that `Function.forward` recorded under `enable_grad`, for its `backward` to differentiate."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from ..ir.context import context
from ..ir.eager.history import Step
from ..ir.eager.value import Value
from ..ir.errors import UnsupportedError
from ..passes.autodiff.saved import renew_literals


class InnerHistory:
    """The Function's step saves `values`, so they follow it into the trace where its backward runs."""

    def __init__(self, roots: Iterable[Step], outside: Collection[Step], start: int) -> None:
        """It ends at the steps `outside`, and at any that were made before the time `start`."""
        self._graph, self.ends = context.graph, set[Step]()
        found, pending = set[Step](), list(roots)
        while pending:
            if (step := pending.pop()) in outside or step.time < start:
                self.ends.add(step)
            elif step not in found:
                found.add(step)
                pending += filter(None, [*step.parents, *(x.step for x in step.saved.values() if x)])
        self.steps = sorted(found, key=lambda step: step.time)
        self._histories = {key: value.step for key, value in self._saved()}

    def _saved(self) -> list[tuple[Any, Value]]:
        return [((step, name), x) for step in self.steps for name, x in step.saved.items() if x]

    def values(self) -> dict[Any, Value]:
        return {key: value.with_step(None) for key, value in self._saved()}

    def copy(self, owner: Step, ends: Mapping[Step, Step]) -> dict[Step, Step]:
        """What each step is now, given what the ends are. It is empty if they are all themselves."""
        if context.graph is self._graph and all(old is new for old, new in ends.items()):
            return {}
        if context.graph is not self._graph and self.ends - ends.keys():
            raise UnsupportedError(
                f"the history that {owner.name}.forward recorded cannot be taken to where its backward runs",
                (owner.location, "applied here"),
                help="record it in backward instead",
            )
        copies: dict[Any, Any] = dict(ends)
        for step in self.steps:
            copy = copies[step] = step.with_parents([copies.get(parent, parent) for parent in step.parents])
            copy.hooks, copy.guards, copy.leaves = step.hooks, None, step.leaves
            renew_literals(copy)
        for (step, name), history in self._histories.items():
            copies[step].saved[name] = owner.saved[step, name].with_step(copies.get(history, history))
            copies[step].released_at = None
        return copies
