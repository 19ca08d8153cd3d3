"""The two kinds of program that a command takes: a graph's text, and a Python function."""

import contextlib
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import typer

from ..compiling.findings import Findings
from ..exporting import nesting
from ..exporting.bundle import Bundle, ModuleFunction, pair
from ..exporting.cases import SpecialSizes
from ..ir.context import setting
from ..ir.errors import ProgramError
from ..ir.graph import Graph
from ..ir.parser import parse, read_text
from ..ir.specialize import bind_symbols, specialize
from ..ir.types import Type, dtype_of
from ..passes.autodiff import differentiate
from ..passes.autodiff.split import split
from ..runtime.profiler import profile_graph
from .findings import of_pair
from .stages import NamedPair
from .values import read_inputs

_PYTHON = re.compile(r"(.+\.py)(?::(.*))?", re.DOTALL)


class ProgramSource(Protocol):
    """What the commands need of a source."""

    @property
    def graph(self) -> Graph: ...

    def signature(self) -> str: ...

    def values(self) -> list[Any]:
        """The inputs that the compiled function takes."""

    def bundle(self, special: SpecialSizes) -> Bundle: ...

    def pair(self) -> NamedPair: ...

    def findings(self) -> Findings: ...

    def profile(self, target: str) -> str: ...


def load(
    source: str, inputs: Sequence[str], wrt: Sequence[str] | None = None, runs: bool = False
) -> ProgramSource:
    """`wrt` is None for no gradients, and empty for those of all floating-point arguments."""
    if python := _PYTHON.fullmatch(source):
        from .python import PythonProgram

        if not python[2]:
            raise typer.BadParameter(f"name a function, as in {python[1]}:forward", param_hint="SOURCE")
        return PythonProgram(python[1], python[2], inputs, wrt)
    if source.endswith(".vmfb"):
        raise typer.BadParameter(
            "only run, inspect, compile, and bench without --profile take a compiled module",
            param_hint="SOURCE",
        )
    if inputs and not runs:
        raise typer.BadParameter(
            "a graph states its own types, so only run and bench take it", param_hint="--input"
        )
    return TextProgram(source, inputs, wrt)


def name_of(source: str) -> str:
    """That of its file."""
    python = _PYTHON.fullmatch(source)
    return "model" if source == "-" else Path(python[1] if python else source).stem


def differentiable(names: Sequence[str], floats: Sequence[bool], wrt: Sequence[str]) -> list[int]:
    """The positions of the arguments that get a gradient."""
    allowed = [name for name, is_float in zip(names, floats) if is_float]
    if unknown := [name for name in wrt if name not in allowed]:
        choices = ", ".join(allowed) or "there are none"
        raise typer.BadParameter(
            f"{unknown[0]!r} is no floating-point argument ({choices})", param_hint="--wrt"
        )
    return [position for position, name in enumerate(names) if name in (wrt or allowed)]


class TextProgram:
    """Its function is `main`. It has no state."""

    def __init__(self, source: str, inputs: Sequence[str], wrt: Sequence[str] | None) -> None:
        path = "<stdin>" if source == "-" else source
        with contextlib.nullcontext(sys.stdin.buffer) if source == "-" else open(path, "rb") as file:
            text = read_text(file, path)
        self.graph = parse(text, path)
        # A graph keeps no names, but its inputs are the first that the text mentions.
        code = re.sub(r"#[^\r\n]*", "", text)
        self._names: list[str] = re.findall(r"%([\w.]+)", code)[: len(self.graph.inputs)]
        count = len(self.graph.outputs)
        self._returns = nesting.TENSOR if count == 1 else ["tuple", [nesting.TENSOR] * count]
        self._results = nesting.names(self._returns, "result")
        self._inputs, self._wrt = inputs, wrt

    def signature(self) -> str:
        arguments = ", ".join(f"{name}: {node.type}" for name, node in zip(self._names, self.graph.inputs))
        return f"main({arguments}) -> ({', '.join(str(node.type) for node in self.graph.outputs)})"

    def values(self) -> list[Any]:
        return read_inputs(self._inputs, self._names)

    def _joint(self) -> tuple[Graph, list[str], list[str]]:
        """Forward and backward in one graph, and the names of its cotangents and gradients."""
        inputs, outputs = self.graph.inputs, self.graph.outputs
        floats = [node.type.dtype.is_floating_point for node in inputs]
        positions = differentiable(self._names, floats, self._wrt or [])
        seeded = [number for number, node in enumerate(outputs) if node.type.dtype.is_floating_point]
        if not positions or not seeded:
            raise ProgramError(f"the graph has no floating-point {'result' if positions else 'input'}")
        with setting(location=inputs[0].location):
            joint = differentiate(self.graph, positions)
        joint.inputs[len(inputs) :] = [joint.inputs[len(inputs) + number] for number in seeded]
        return joint, [f"grad_{self._results[n]}" for n in seeded], [self._names[p] for p in positions]

    def bundle(self, special: SpecialSizes) -> Bundle:
        if special:
            raise typer.BadParameter("a graph is not traced, so it has none", param_hint="--special-sizes")
        takes = dict.fromkeys(self._names, nesting.TENSOR)
        if self._wrt is None:
            return Bundle([ModuleFunction.of("main", self.graph, self._names, takes, self._returns)], [])
        joint, cotangents, gradients = self._joint()
        return Bundle(pair("main", joint, self._names, takes, self._returns, cotangents, gradients), [])

    def pair(self) -> NamedPair:
        joint, cotangents, gradients = self._joint()
        halves = split(joint, len(cotangents), len(self._results), range(len(self._names)))
        return NamedPair(halves, self._names, self._results, cotangents, gradients)

    def findings(self) -> Findings:
        return of_pair(self.pair())

    def profile(self, target: str) -> str:
        if len(values := self.values()) != len(self.graph.inputs):
            raise typer.BadParameter(f"got {len(values)} for {self.signature()}", param_hint="--input")
        types = (node.type.dtype.numpy for node in self.graph.inputs)
        arrays = [x if isinstance(x, np.ndarray) else np.asarray(x, type) for x, type in zip(values, types)]
        given = [Type(array.shape, dtype_of(array.dtype)) for array in arrays]
        sizes = bind_symbols([node.type for node in self.graph.inputs], given)
        return profile_graph(specialize(self.graph, sizes), target, arrays)
