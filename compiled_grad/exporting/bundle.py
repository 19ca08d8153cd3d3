"""What goes into a module: functional graphs, and the tensors that they share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from ..ir.context import Location
from ..ir.graph import Graph
from ..ir.layout import Layout
from ..ir.sizes import Size
from ..ir.types import Array
from ..passes.autodiff.split import split
from ..passes.functionalize import functionalize
from . import nesting
from .manifest import Role


@dataclass(eq=False)
class Slot:
    """A tensor that lives in the module. One without a role is a constant, and no part of the state."""

    name: str
    value: Array
    role: Role | None


class Saved(NamedTuple):
    """A value that the last call of a forward left for its backward."""

    forward: str
    number: int


class Guard(NamedTuple):
    slot: Slot
    layout: Layout
    location: Location


class Limit(NamedTuple):
    """A call fails if `size` is less than 0 ("slt"), or equal to it ("eq")."""

    size: Size
    predicate: Literal["slt", "eq"]
    message: str


@dataclass(eq=False)
class Function:
    """The graph's outputs are the results, the saved values, and the new contents of written arguments."""

    name: str
    graph: Graph
    inputs: Sequence[str | Slot | Saved]  # what feeds each of the graph's inputs; a string names an argument
    takes: dict[str, Any]
    returns: Any
    saves: int = 0
    forward: str | None = None
    guards: Sequence[Guard] = ()
    limits: Sequence[Limit] = ()
    written: list[int] = field(init=False)

    def __post_init__(self) -> None:
        # Arguments are never written in place: the caller may have passed one buffer twice.
        self.graph = graph = functionalize(self.graph)
        arguments = [node for node, feed in zip(graph.inputs, self.inputs) if isinstance(feed, str)]
        self.written = [number for number, node in enumerate(arguments) if node in graph.updates]
        graph.outputs += [graph.updates.pop(arguments[number]) for number in self.written]

    @property
    def arguments(self) -> list[str]:
        return [feed for feed in self.inputs if isinstance(feed, str)]

    @property
    def results(self) -> list[str]:
        names = nesting.names(self.returns, "result")
        return [name.removeprefix("result.") for name in names] if self.returns[0] == "dict" else names


class Bundle(NamedTuple):
    functions: list[Function]
    slots: list[Slot]

    @property
    def state(self) -> dict[str, Array]:
        return {slot.name: slot.value for slot in self.slots if slot.role}


def pair(
    name: str,
    joint: Graph,
    inputs: Sequence[str | Slot],
    takes: dict[str, Any],
    returns: Any,
    cotangents: Sequence[str],
    gradients: Sequence[str],
) -> list[Function]:
    """A forward and its backward. `joint` also takes the cotangents, and also returns the gradients."""
    slots = {position: feed for position, feed in enumerate(inputs) if isinstance(feed, Slot)}
    halves = split(joint, len(cotangents), len(joint.outputs) - len(gradients), slots)
    saved = [Saved(name, number) for number in range(len(halves.saved))]
    backward = Function(
        f"{name}_backward",
        halves.backward,
        [*saved, *(slots[position] for position in halves.borrowed), *cotangents],
        dict.fromkeys(cotangents, nesting.TENSOR),
        ["dict", [[gradient, nesting.TENSOR] for gradient in gradients]],
        forward=name,
        guards=[Guard(slots[position], layout, location) for position, layout, location in halves.guards],
    )
    return [Function(name, halves.forward, inputs, takes, returns, len(saved)), backward]
