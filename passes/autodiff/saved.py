"""What a finished history saved, numbered, so that its backward can be traced in another graph."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from typing import Any

from compiled_grad.ir.eager.history import Guard, RuleStep, Step
from compiled_grad.ir.eager.value import Literal, Value

from .backward import Plan


class SavedValues:
    """Saved values, which `keep` numbers. `captured_by` adds those that the user's code reads."""

    def __init__(
        self,
        roots: Iterable[Step],
        keep: Callable[[Value, Step | None], int],
        captured_by: Callable[[Step], Mapping[Hashable, Value]],
    ) -> None:
        self.by_step: dict[Step, dict[Any, int]] = {}
        self.hits: dict[Guard, list[int | None]] = {}  # for each of its writes: see `Guard.writes`
        self.captured: dict[Any, int] = {}
        self.shown: set[int] = set()  # see `Step.shown`
        self._captures: dict[Step, list[int]] = {}
        pending = list(roots)

        def number(value: Value, step: Step | None) -> int:
            pending.extend(filter(None, [step]))  # a second derivative goes on from there
            return keep(value, step)

        while pending:
            if (step := pending.pop()) in self.by_step:
                continue
            pending += filter(None, step.parents)
            saved = {name: x for name, x in step.saved.items() if x is not None}
            self.by_step[step] = {
                name: number(x, x.step or step.result_step(name)) for name, x in saved.items()
            }
            if captured := {key: number(x, x.step) for key, x in captured_by(step).items()}:
                self.captured |= captured
                self._captures[step] = list(captured.values())
            self.shown.update(captured.values(), (self.by_step[step][x] for x in step.shown() if x in saved))
            for guard in (step.guards or {}).values():
                self.hits[guard] = [keep(hit, None) if hit else None for _, hit in guard.writes]

    def needed_after(self, released: Collection[Step]) -> set[int]:
        """The numbers that a backward may still need once these steps have been released."""
        gone = {*released, *(part for step in released for part in step.parts())}
        numbers = {x for hits in self.hits.values() for x in hits if x is not None}
        for step, saved in self.by_step.items():
            if step not in gone:
                numbers.update(saved.values())
            if step not in gone or step.hooks or not step.saved:  # else its code cannot run again
                numbers.update(self._captures.get(step, ()))
        return numbers

    def substitute(self, steps: Plan, value: Callable[[int], Value]) -> None:
        """Point the steps that a backward will visit at the graph now being traced."""
        for step, wanted in steps.items():
            for name in step.needs(wanted) if any(wanted) else ():
                if name in self.by_step[step]:
                    step.saved[name] = value(self.by_step[step][name])
                if guard := step.guards and step.guards.get(name):
                    hits = (None if number is None else value(number) for number in self.hits[guard])
                    guard.writes = [(writer, hit) for (writer, _), hit in zip(guard.writes, hits)]
            renew_literals(step)


def renew_literals(step: Step) -> None:
    """Make the step's numbers part of the graph now being traced."""
    if isinstance(step, RuleStep):
        step.attrs = {
            k: Literal(x.number, x.dtype) if isinstance(x, Literal) else x for k, x in step.attrs.items()
        }
