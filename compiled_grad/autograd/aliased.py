"""A Function's output that is a view of an input. Each has its own history, and a write shows in both."""

import weakref

from ..core.state import Region, State, link, place, write_to_leaf
from ..ir.alias import may_overlap
from ..ir.context import context, here
from ..ir.eager.history import OutputStep, Step
from ..ir.eager.variable import Variable
from ..ir.errors import ProgramError
from ..ir.primitives.elementwise import where
from ..ir.primitives.memory import gather


def tie_to_input(output: State, input: State, step: Step, argument: int, position: int) -> None:
    link(_Alias(output, input, step, argument, position), output.variable, input.variable)


class _Alias:
    """The tie between a Function's output and the input that it views."""

    def __init__(self, output: State, input: State, step: Step, argument: int, position: int) -> None:
        self._output, self._layout, self._type = weakref.ref(output.variable), output.layout, output.type
        self._input, self._source = input, input.variable
        self._step, self._argument, self._position = step, argument, position

    def other(self, variable: Variable) -> Variable | None:
        return self._output() if variable is self._source else self._source

    def require_writable(self, variable: Variable, region: Region) -> None:
        if self._source.is_leaf:
            raise write_to_leaf(self._input)
        others = any(parent for i, parent in enumerate(self._step.parents) if i != self._argument)
        if variable is self._source and others and may_overlap(region.layout, self._layout):
            raise ProgramError(
                f"this write also changes the output of {self._step.name}, which is a view of its input; "
                "with several differentiable inputs, the gradient of that output is then not defined",
                (self._step.location, "applied here"),
                (here(), "its input is written here"),
                help="return a clone() from forward",
            )

    def follow(self, written: Variable, region: Region) -> Region | None:
        target, (layout, indices, mask) = self.other(written), region
        if target is None or not context.recording or target.is_leaf or not may_overlap(layout, self._layout):
            return None
        fresh = (self._reapplied() if written is self._source else written).read(layout)
        fresh = gather(fresh, *indices) if indices else fresh
        fresh = fresh if mask is None else where(mask, fresh, target.read(layout))
        target.record(layout, fresh.step, indices)
        return region

    def _reapplied(self) -> Variable:
        """The output, had the Function been applied to the input as it is now."""
        parents: list[Step | None] = [None] * len(self._step.parents)
        parents[self._argument] = self._input.uncut_history()
        step = self._step.with_parents(parents)
        result = Variable(self._source.storage)
        place(result, self._layout, OutputStep(step, self._position, self._type))
        return result
