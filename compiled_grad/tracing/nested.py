"""What the tracers of all bodies share: those of transforms, and those of loops."""

from collections.abc import Collection, Hashable
from typing import Any, NoReturn

from ..core.number import Formula
from ..core.tensor import Tensor
from ..ir.context import here, setting
from ..ir.eager.history import Step
from ..ir.errors import UnsupportedError
from ..ir.graph import Graph
from ..ir.sizes import Size
from ..passes.autodiff.backward import Ancestry


class Nested:
    name: str
    outer_graph: Graph | None
    outer_tracer: Any

    def assume(self, formula: Formula, key: Hashable = None) -> Any:
        return self.outer_tracer.assume(formula, key)

    def number(self, tensor: Tensor) -> Any:
        with setting(graph=self.outer_graph, tracer=self.outer_tracer):
            return self.outer_tracer.number(tensor) if self.outer_tracer else tensor.item()

    def captures(self, array: Any) -> bool:
        return self.outer_tracer is None or self.outer_tracer.captures(array)

    def is_dynamic(self, state: Any) -> bool:
        return False

    def is_log(self, item: Any) -> bool:
        return bool(self.outer_tracer and self.outer_tracer.is_log(item))

    def outer_step(self, step: Step) -> Step | None:
        """The history outside that the step stands for, if any."""
        raise NotImplementedError

    def is_same_history(self, first: Step, second: Step) -> bool:
        a, b = self.outer_step(first), self.outer_step(second)
        return bool(a and b and (a is b or (self.outer_tracer and self.outer_tracer.is_same_history(a, b))))

    def position(self, tensor: Tensor) -> Size | None:
        return None

    @property
    def prints(self) -> NoReturn:
        self._refuse("print", "return the tensor, and print it outside")

    @staticmethod
    def _lies_behind(wanted: Collection[Step], others: Collection[Step]) -> bool:
        """Of histories outside: whether one of the wanted gets a part of its gradient through another."""
        ancestry = Ancestry([*others, *wanted] if wanted else ())
        return any(step in others or step in ancestry for step in wanted)

    def _refuse(self, what: str, help: str) -> NoReturn:
        raise UnsupportedError(f"a function under {self.name} cannot {what}", (here(), ""), help=help)
