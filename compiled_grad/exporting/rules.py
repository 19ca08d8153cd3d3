"""What a module's host does around each call, as data. The code of every kind of module is written from it.

A failure is known by its number. Each backward has a guard, named after its forward, which holds the failure
that the backward would now report, or 0. A guard that is tripped twice keeps the first cause.
"""

from typing import NamedTuple

from ..ir.errors import render
from ..ir.sizes import Size
from .bundle import Bundle, ModuleFunction, Slot

Trips = dict[str, int]  # the failure that each of some guards is to hold


class CallRules(NamedTuple):
    """The steps of one function, in order. Its graph runs between the limits and the checks."""

    verdicts: list[int]  # what a backward's guard may hold
    limits: list[tuple[Size, str, int]]  # as a `Limit`, with its failure
    checks: list[int]  # the failure for each status of the graph, from 1
    trips: Trips
    clears: bool  # whether it is a forward, whose guard becomes 0


class Rules:
    """The `CallRules` of each function of a bundle, and the failures that they number."""

    def __init__(self, bundle: Bundle) -> None:
        self._failures: dict[tuple[str, str], int] = {}
        backwards = {x.forward: x for x in bundle.functions if x.forward}
        self.at_start = {
            guard: self._refusal(x, f"`{x.name}` needs a call of `{guard}` first")
            for guard, x in backwards.items()
        }
        self.on_new_state = {
            guard: self._refusal(x, f"the state was replaced, and `{x.name}` needs the old one")
            for guard, x in backwards.items()
            if any(isinstance(feed, Slot) and feed.role for body in x.bodies for feed in body.inputs)
        }
        trips = {
            function: {
                guard: self.failure("runtime", x.spoilers[function.name])
                for guard, x in backwards.items()
                if function.name in x.spoilers
            }
            for function in bundle.bodies
        }
        causes = [self.at_start, self.on_new_state, *trips.values()]
        self.of: dict[ModuleFunction, CallRules] = {
            function: CallRules(
                [cause[function.forward] for cause in causes if function.forward in cause],
                [(size, test, self.failure("value", message)) for size, test, message in function.limits],
                [self.failure(*check) for check in function.checks],
                trips[function],
                function.name in backwards,
            )
            for function in bundle.bodies
        }

    @property
    def failures(self) -> list[tuple[str, str]]:
        """The kind and the text of each, numbered from 1."""
        return list(self._failures)

    def failure(self, kind: str, text: str) -> int:
        return self._failures.setdefault((kind, text), len(self._failures) + 1)

    def _refusal(self, backward: ModuleFunction, message: str) -> int:
        return self.failure("runtime", render(message, [], backward.advice()))
