"""A function or a module in a Python file, as a command's program."""

import contextlib
import functools
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import typer

from ..compiling.compiled import compile
from ..compiling.compiled import trace as graph_of
from ..compiling.dynamic import parameters_of
from ..compiling.explain import examine
from ..compiling.findings import Findings
from ..compiling.profiling import profile
from ..core.tensor import Tensor
from ..exporting import nesting
from ..exporting.build import is_free_name
from ..exporting.bundle import Bundle
from ..exporting.capture import capture, module_graph
from ..exporting.cases import SpecialSizes
from ..exporting.joint import trace_joint
from ..exporting.naming import Labels
from ..exporting.refusals import require_repeatable
from ..exporting.slots import Slots
from ..exporting.traces import name_arguments, trace
from ..guards.reach import tensors_of, walk
from ..ir.context import Location, is_library_file
from ..ir.errors import ArgumentError, Error, ProgramError
from ..ir.graph import Graph
from ..ir.types import Type
from ..ops.creation import tensor
from ..passes.autodiff.split import split
from .sources import differentiable
from .stages import NamedPair
from .values import read_inputs


class PythonProgram:
    """A function or a module from a Python file, traced with the given inputs."""

    def __init__(self, path: str, name: str, inputs: Sequence[str], wrt: Sequence[str] | None) -> None:
        self._path, self._name, self._wrt = Path(path).resolve(strict=True), name.rpartition(".")[2], wrt
        with self._user_code():
            self._function = self._import(name)
        signature = parameters_of(self._function)
        self._values = read_inputs(inputs, list(signature.parameters))
        try:
            signature.bind(*self._values)
        except TypeError as error:
            raise typer.BadParameter(f"`{name}`: {error}", param_hint="--input") from None
        self._args = [tensor(x) if isinstance(x, np.ndarray) else x for x in self._values]
        self._examples = name_arguments(self._function, self._args)
        has_parameters = any(found.item.requires_grad for found in tensors_of(walk(self._function)))
        if wrt or (wrt is not None and not has_parameters):
            floats = [isinstance(x, Tensor) and x.dtype.part.is_floating_point for x in self._args]
            for position in differentiable(list(self._examples), floats, wrt):
                self._args[position].requires_grad_()

    def _import(self, name: str) -> Any:
        """As Python would run the file, but not as `__main__`."""
        sys.path.insert(0, str(self._path.parent))
        spec: Any = importlib.util.spec_from_file_location("__model__", self._path)
        found: Any = importlib.util.module_from_spec(spec)
        sys.modules[spec.name] = found
        spec.loader.exec_module(found)
        for part in name.split("."):
            found = getattr(found, part, None)
        if not callable(found) or inspect.isclass(found):
            raise ArgumentError(f"{self._path.name} has no function or module instance named {name!r}")
        return found

    @contextlib.contextmanager
    def _user_code(self) -> Iterator[None]:
        """What the file prints is no result, and what it raises is the user's mistake."""
        try:
            with contextlib.redirect_stdout(sys.stderr):
                yield
        except Error:
            raise
        except SyntaxError as error:
            place = Location(error.filename or str(self._path), error.lineno or 1)
            raise ProgramError(f"SyntaxError: {error.msg}", (place, "")) from None
        except Exception as error:
            frames = [x for x in traceback.extract_tb(error.__traceback__) if not is_library_file(x.filename)]
            if not (own := [x for x in frames if Path(x.filename).is_relative_to(self._path.parent)]):
                raise
            place = Location(own[-1].filename, own[-1].lineno or 1)
            raise ProgramError(f"{type(error).__name__}: {error}", (place, "")) from None

    @functools.cached_property
    def graph(self) -> Graph:
        with self._user_code():
            graph: Graph = graph_of(self._function, *self._args)
        return graph

    def signature(self) -> str:
        with self._user_code():
            traced = trace(self._name, self._function, self._examples)
        arguments = (f"{name}: {state.tensor_type}" for name, state in zip(traced.arguments, traced.states))
        stored = (Type(layout.shape, node.type.dtype) for node, layout, _ in traced.results())
        results = (str(x.paired if is_complex else x) for x, is_complex in zip(stored, traced.are_complex[1]))
        return f"{self._name}({', '.join(arguments)}) -> ({', '.join(results)})"

    def values(self) -> list[Any]:
        return [value for value in self._values if not isinstance(value, int)]  # those are compiled in

    def bundle(self, special: SpecialSizes) -> Bundle:
        name = self._name if is_free_name(self._name) else "main"
        with self._user_code():
            grad = [] if self._wrt is None else [name]
            return capture({name: (self._function, self._args)}, grad, special=special)

    def pair(self) -> NamedPair:
        with self._user_code():
            labels = Labels([self._function])
            forward, both, cotangents, gradients = trace_joint(
                self._name, self._function, self._examples, labels
            )
        require_repeatable([both], labels)
        joint, feeds = module_graph(both, Slots([both], labels))
        inputs = [feed if isinstance(feed, str) else feed.name for feed in feeds[: -len(cotangents)]]
        results = nesting.names(forward.returns, "result")
        halves = split(joint, len(cotangents), len(results), range(len(inputs)))
        return NamedPair(halves, inputs, results, cotangents, gradients)

    def findings(self) -> Findings:
        with self._user_code():
            return examine(self._function, *self._args)

    def profile(self, target: str) -> str:
        with self._user_code():
            return profile(compile(self._function, target=target), *self._args)
