"""The guard on the tensors whose values Python has seen. Before each call, NumPy computes them again."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..core.dimensions import Sizes
from ..core.number import Formula
from ..core.state import State
from ..core.trace import NoValue
from ..ir.graph import PRIMITIVES, Graph, Node
from ..ir.interpreter import interpret
from ..ir.layout import contiguous
from ..ir.sizes import Size, substitute
from ..ir.specialize import specialize
from ..ir.types import Array, Type

_MOST_WORK = 1 << 22  # elements, for all the conditions of a trace: a few milliseconds
_LEAST_WORK = 1 << 10  # what any op counts for
_FREE_PASSES = 16  # over the arguments, which may be as large as they like
_view = PRIMITIVES["view"].evaluate


class GuardedInput(NamedTuple):
    """Where an input of the graph lies: it starts `before` elements ahead of one of a call's states."""

    state: int
    before: Size
    is_argument: bool

    def read(self, states: Sequence[State], type: Type, sizes: Sizes) -> Array:
        state = states[self.state]
        storage, start = state.variable.storage, state.layout.offset - substitute(self.before, sizes)
        if storage.damage or storage.graph:
            storage.require_usable()
        return _view(storage.data, layout=contiguous(type.shape).shift(start))  # type: ignore[no-any-return]


def _runner(graph: Graph, sources: dict[Node, GuardedInput], sizes: Sizes) -> Formula:
    sized = specialize(graph, sizes) if sizes else graph
    inputs = [(sources[node], own.type) for node, own in zip(graph.inputs, sized.inputs)]
    return lambda states: interpret(sized, *(x.read(states, type, sizes) for x, type in inputs))


class ValueGuard:
    """One graph for all of them, so that what they share is computed once."""

    def __init__(self) -> None:
        self.sources: dict[Node, GuardedInput] = {}
        self._nodes: dict[Node, None] = {}
        self._answers: dict[Node, Array] = {}

    def add(
        self, graph: Graph, sources: dict[Node, GuardedInput], states: Sequence[State], sizes: Sizes
    ) -> Array:
        """The graph's output now. The guard holds while it stays the same."""
        nodes, all_sources = self._nodes | dict.fromkeys(graph.nodes), self.sources | sources
        if any(node.op in ("contract", "iterate") for node in graph.all_nodes()):
            raise NoValue("comes from a matrix product or a loop, which is too much to do before each call")
        work = sum(_work(node, sizes) for node in nodes if node.op != "view")
        arguments = sum(_work(node, sizes) for node, source in all_sources.items() if source.is_argument)
        if work > _MOST_WORK + _FREE_PASSES * arguments:
            raise NoValue("takes more work than can be done before each call")
        self._nodes, self.sources = nodes, all_sources
        self._answers[graph.outputs[0]] = _runner(graph, sources, sizes)(states)[0]
        return self._answers[graph.outputs[0]]

    def conditions(self, sizes: Sizes) -> list[Formula]:
        if not self._answers:
            return []
        run = _runner(Graph(list(self.sources), list(self._nodes), list(self._answers)), self.sources, sizes)
        return [lambda states: all(map(np.array_equal, run(states), self._answers.values()))]


def _work(node: Node, sizes: Sizes) -> int:
    return max(_LEAST_WORK, *(int(substitute(x.type.size, sizes)) for x in (node, *node.args)))
