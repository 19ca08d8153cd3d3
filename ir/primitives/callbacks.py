"""A call from a graph into Python."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..batching import Batcher
from ..context import printable
from ..graph import Node
from ..types import Array, Several, Type, bool_, int64
from .define import define

# The last two results of a callback: a number by which it can find this run again, and whether it returned.
TICKET, RETURNED = Type((), int64), Type((), bool_)


class Callback(ABC):
    """A Python function of arrays. No pass merges two, or moves one out of a loop."""

    name: str

    @abstractmethod
    def run(self, operands: Sequence[Array], results: Sequence[Type], keep: list[Any] | None) -> list[Array]:
        """Compute the results. If the graph reads the ticket there is a `keep`, kept until its next call."""

    def __repr__(self) -> str:
        return f'"{printable(self.name)}"'


@dataclass(eq=False, repr=False)
class _EachExample(Callback):
    """One run for each index of a first axis."""

    function: Callback
    name: str

    def run(self, operands: Sequence[Array], results: Sequence[Type], keep: list[Any] | None) -> list[Array]:
        types = [Type(x.shape[1:], x.dtype) for x in results]
        runs = [self.function.run(list(map(np.asarray, example)), types, keep) for example in zip(*operands)]
        return list(map(np.stack, zip(*runs)))


def _callback_type(*operands: Type, function: Callback, results: tuple[Type, ...]) -> Type:
    return Several.of(*results)


def _batch(batcher: Batcher, node: Node) -> Node:
    function, results = node.attrs["function"], node.type.results
    return batcher.add(
        "callback",
        *map(batcher.spread, node.args),
        function=_EachExample(function, function.name),
        results=tuple(Type((batcher.size, *x.shape), x.dtype) for x in results),
    )


define(
    "callback",
    _callback_type,
    lambda *operands, function, results: function.run(operands, results, None),
    batch=_batch,
    takes_halves=True,
)
