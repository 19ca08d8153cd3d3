"""Find the first step of a backward at which the cotangents stop being finite."""

from collections.abc import Iterable, Sequence
from typing import Any

from compiled_grad.ir.context import setting
from compiled_grad.ir.eager.anomalies import BLEW_UP, are_finite, warn_if
from compiled_grad.ir.eager.history import Step
from compiled_grad.ir.eager.value import Value


class Monitor:
    """Stands between one backward and its steps."""

    def __init__(self, seeds: Iterable[Value]) -> None:
        self._is_clean = are_finite(seeds)  # so far
        self._last: Step | None = None  # the op that a sum is blamed on

    def vjp(self, step: Step, gradient: Any, wanted: Sequence[bool]) -> Sequence[Value | None]:
        if step.is_op and (step.op or not (self._last and self._last.op)):  # not a loop's own copy
            self._last = step
        self.summed(gradient.values() if isinstance(gradient, dict) else [gradient])
        if not step.is_op:  # the steps of its body have a monitor of their own
            parts = step.vjp(gradient, wanted)
            self._is_clean &= are_finite(parts)
            return parts
        had_finite = self._is_clean & are_finite(step.saved[name] for name in step.needs(wanted))
        with setting(anomalies=False, op=step.op):
            parts = step.vjp(gradient, wanted)
        self._check(
            step, had_finite, (part for part, want in zip(parts, wanted) if want), "the derivative of"
        )
        return parts

    def summed(self, totals: Iterable[Value]) -> None:
        self._check(self._last, self._is_clean, totals, "the sum of the gradients at")

    def _check(
        self, step: Step | None, had_finite: Value, results: Iterable[Value | None], what: str
    ) -> None:
        is_finite = are_finite(results)
        if step:
            name, loops = step.op or (step.name, ())
            with setting(location=step.location):
                warn_if(had_finite & ~is_finite, f"{what} `{name}` {BLEW_UP}", loops)
        self._is_clean &= is_finite
