"""Where ops go while a graph is being built."""

from __future__ import annotations

from typing import Any

from ..context import context, setting
from ..graph import Graph
from ..iterations import caller
from ..sizes import Size
from ..types import Type
from .history import Leaf, Step


class Scope:
    """A graph that grows inside another, or at the top. Its history stops at *ends*, one for each outside."""

    index: Size = 0  # if it is a loop's body

    def __init__(self, name: str, graph: Graph) -> None:
        self.name, self.graph = name, graph
        self.outer_graph, self.parent = context.graph, context.trace
        self.caller: int = self.parent.caller if self.parent else caller()
        self.outer_steps: dict[Step, Step] = {}  # by end

    def making(self, state: Any) -> None:
        """Hears of each tensor that is made in it."""

    def inside(self) -> setting:
        return setting(graph=self.graph, trace=self)

    def outside(self) -> setting:
        return setting(graph=self.outer_graph, trace=self.parent)

    def new_end(self, outer: Step, type: Type, is_leaf: bool) -> Step:
        end = Leaf(type) if is_leaf else Step("argument", (), type)
        end.location, end.leaves, self.outer_steps[end] = outer.location, outer.leaves, outer
        return end
