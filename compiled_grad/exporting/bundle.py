"""What goes into a module: functional graphs, and the tensors that they share."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from ..ir.alias import may_overlap
from ..ir.effects import updates
from ..ir.errors import Place, render
from ..ir.graph import Graph, Node
from ..ir.primitives.control import failure, is_warning
from ..ir.sizes import Size
from ..ir.types import Array, Type
from ..passes.autodiff.split import Borrowed, split
from ..passes.emit.callbacks import needs_python
from ..passes.functionalize import functionalize
from ..passes.hoist_checks import checks
from . import nesting
from .manifest import Role


@dataclass(eq=False)
class Slot:
    """A tensor that lives in the module. One without a role is a constant, and no part of the state."""

    name: str
    value: Array
    role: Role | None
    is_complex: bool = False  # then `value` holds its pairs

    @cached_property
    def is_empty_cache(self) -> bool:
        """Whether it is a buffer of zeros, which no file need hold. Statistics, with one axis, are saved."""
        is_blank = self.value.ndim > 1 and not self.value.reshape(-1).view(np.uint8).any()
        return self.role == "buffer" and is_blank

    def __str__(self) -> str:
        return self.name


class Saved(NamedTuple):
    """A value that the last call of a forward left for its backward."""

    forward: str
    number: int


class Limit(NamedTuple):
    """A call fails if `size` is less than 0 ("slt"), or equal to it ("eq")."""

    size: Size
    predicate: Literal["slt", "eq"]
    message: str


@dataclass(eq=False)
class ModuleFunction:
    """A module's function. Its graph returns the results, the saved values and the written arguments."""

    name: str
    graph: Graph
    inputs: Sequence[str | Slot | Saved]  # what feeds each of the graph's inputs; a string names an argument
    takes: dict[str, Any]
    returns: Any
    written: list[int]  # among the arguments
    checks: list[tuple[str, str]]  # the kind and the message of each of the graph's
    limits: Sequence[Limit] = ()
    saves: int = 0
    forward: str | None = None
    guards: Sequence[Borrowed] = ()  # what a backward borrows of its inputs
    spoilers: dict[str, str] = field(default_factory=dict)  # the functions that trip those, with the message
    complex_arguments: Sequence[int] = ()  # the graph has their pairs
    complex_results: Sequence[int] = ()
    cases: list[ModuleFunction] = field(default_factory=list)  # the first that fits a call runs instead
    fixed: dict[str, int] = field(default_factory=dict)  # the sizes that a case is for

    @classmethod
    def of(
        cls,
        name: str,
        graph: Graph,
        inputs: Sequence[str | Slot | Saved],
        takes: dict[str, Any],
        returns: Any,
    ) -> ModuleFunction:
        # Arguments are never written in place: the caller may have passed one buffer twice.
        graph = functionalize(graph)
        arguments = [node for node, feed in zip(graph.inputs, inputs) if isinstance(feed, str)]
        written = [number for number, node in enumerate(arguments) if node in graph.updates]
        graph.outputs += [graph.updates.pop(arguments[number]) for number in written]
        for node in (node for node in graph.all_nodes() if node.op == "callback"):
            raise needs_python(node, "an exported module")
        graph = replace(graph, nodes=[x for x in graph.nodes if not is_warning(x)]).without_dead_nodes()
        return cls(name, graph, inputs, takes, returns, written, list(map(_check, checks(graph))))

    @property
    def bodies(self) -> list[ModuleFunction]:
        return [self, *self.cases]

    def advice(self) -> str:
        """The help of the error that a backward gives when it cannot run."""
        return f"call `{self.forward}`, then `{self.name}`"

    @property
    def arguments(self) -> list[str]:
        return [feed for feed in self.inputs if isinstance(feed, str)]

    @property
    def results(self) -> list[str]:
        names = nesting.names(self.returns, "result")
        return [name.removeprefix("result.") for name in names] if self.returns[0] == "dict" else names


Ports = Sequence[tuple[str, Type]]


def ports(function: ModuleFunction) -> tuple[Ports, Ports]:
    """The name and type of each argument, and of each value that a caller gets."""
    graph, results = function.graph, function.results
    arguments = [(feed, n.type) for feed, n in zip(function.inputs, graph.inputs) if isinstance(feed, str)]
    outputs = [(name, node.type) for name, node in zip(results, graph.outputs)]
    return arguments, outputs + [arguments[number] for number in function.written]


class Bundle(NamedTuple):
    """A module before it is compiled: its functions, and the slots of its state."""

    functions: list[ModuleFunction]
    slots: list[Slot]
    keeps_denormals: bool = False  # on the CPU
    unused: Sequence[str] = ()  # the models' tensors that no function uses, which loading a checkpoint skips

    @property
    def bodies(self) -> list[ModuleFunction]:
        """All that has a graph: the functions, and their cases."""
        return [body for function in self.functions for body in function.bodies]

    @property
    def state(self) -> dict[str, Array]:
        return {slot.name: slot.value for slot in self.slots if slot.role}

    @property
    def weights(self) -> dict[str, Array]:
        return {slot.name: slot.value for slot in self.slots if slot.role and not slot.is_empty_cache}


def pair(
    name: str,
    joint: Graph,
    inputs: Sequence[str | Slot],
    takes: dict[str, Any],
    returns: Any,
    cotangents: Sequence[str],
    gradients: Sequence[str],
) -> list[ModuleFunction]:
    """A forward and its backward. `joint` also takes the cotangents, and also returns the gradients."""
    slots = {position: feed for position, feed in enumerate(inputs) if isinstance(feed, Slot)}
    halves = split(joint, len(cotangents), len(joint.outputs) - len(gradients), slots)
    saved = [Saved(name, number) for number in range(len(halves.saved))]
    forward = ModuleFunction.of(name, halves.forward, inputs, takes, returns)
    backward = ModuleFunction.of(
        f"{name}_backward",
        halves.backward,
        [*saved, *(slots[position] for position in halves.borrowed), *cotangents],
        dict.fromkeys(cotangents, nesting.TENSOR),
        ["dict", [[gradient, nesting.TENSOR] for gradient in gradients]],
    )
    forward.saves, backward.forward = len(saved), name
    backward.guards = [x._replace(input=backward.inputs.index(slots[x.input])) for x in halves.guards]
    return [forward, backward]


def find_spoilers(functions: Sequence[ModuleFunction]) -> None:
    """Tell each backward which calls overwrite what it borrows."""
    for function in (body for each in functions for body in each.bodies):
        feeds = dict(zip(function.graph.inputs, function.inputs))
        writes = [(feeds[write.storage], write) for write in updates(function.graph)]
        for backward in functions:
            hits = (
                (slot, guard, write)
                for body in backward.bodies
                for guard in body.guards
                for slot, write in writes
                if slot is body.inputs[guard.input] and may_overlap(guard.layout, write.layout)
            )
            if hit := next(hits, None):
                slot, guard, write = hit
                backward.spoilers[function.name] = _message(
                    f"`{function.name}` overwrote `{slot}`, which `{backward.name}` needs",
                    [(guard.location, "saved here"), (write.location, "overwritten here")],
                    backward.advice(),
                )


def _check(node: Node) -> tuple[str, str]:
    error = failure(node.attrs, node.location, 0)
    return node.attrs["kind"], _message(node.attrs["message"], error.places, error.help)


def _message(message: str, places: Sequence[Place], help: str) -> str:
    text = render(message, places, help)
    for location, _ in places:  # the folders of the machine that exported mean nothing where it runs
        text = text.replace(
            f"--> {location}", f"--> {location._replace(file=os.path.basename(location.file))}"
        )
    return text
