"""`torch.compile(model, backend="compiled_grad")`: each of Dynamo's graphs is a compiled function of ours.

It works in PyTorch's own memory. To PyTorch it is one `autograd.Function`, whose backward is ours too.
"""

from __future__ import annotations

import contextlib
import re
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ..autograd.engine import grad
from ..compiling.compiled import compile
from ..core.state import State
from ..core.tensor import Tensor, current_trace, read, state_of, tensor_of
from ..ir.context import Location, setting
from ..ir.eager.storage import Storage
from ..ir.errors import Error, UnsupportedError
from ..ir.layout import Layout
from ..ir.placement import HOST
from ..ir.types import Type
from ..ops.capsules import capsule_of
from ..ops.exchange import array_of
from ..ops.random import default_state
from ..runtime.device import memory
from .boundary import call_torch, current_interpreter
from .wrappers import our_constant

_FRAME = re.compile(r'File "(.*)", line (\d+)')


def backend(graph: torch.fx.GraphModule, example_inputs: Sequence[Any]) -> _Backend:
    """The entry point that PyTorch finds by the name "compiled_grad"."""
    return _Backend(graph)


class _Located(torch.fx.Interpreter):
    """Errors and profiles name the line that a node came from."""

    def run_node(self, node: torch.fx.Node) -> Any:
        frames = [x for x in _FRAME.findall(node.stack_trace or "") if not x[0].startswith(torch.__path__[0])]
        if frames:
            current_interpreter().location = Location(frames[-1][0], int(frames[-1][1]))
        return super().run_node(node)


class _Graph:
    """A function of the graph's inputs, by name. It also says which of them it writes."""

    def __init__(self, module: torch.fx.GraphModule) -> None:
        self._module, self.__name__ = module, "graph"
        self.names = [f"x{i}" for i, _ in enumerate(module.graph.find_nodes(op="placeholder"))]
        examples = [node.meta.get("example_value") for node in module.graph.find_nodes(op="placeholder")]
        self.axes = {
            name: {axis: str(size) for axis, size in enumerate(x.shape) if _is_symbol(size)}
            for name, x in zip(self.names, examples)
            if isinstance(x, torch.Tensor) and any(map(_is_symbol, x.shape))
        }
        homes = {symbol: (name, axis) for name, axes in self.axes.items() for axis, symbol in axes.items()}
        # The inputs that are sizes of others.
        self.sizes = {name: homes[str(x)] for name, x in zip(self.names, examples) if _is_symbol(x) and str(x) in homes}

    def __traced__(self) -> tuple[()]:
        return ()  # Dynamo has guarded all that it depends on

    def __call__(self, **given: Any) -> tuple[Any, list[str]]:
        given |= {name: given[owner].shape[axis] for name, (owner, axis) in self.sizes.items()}
        tensors = {name: x for name, x in given.items() if isinstance(x, Tensor)}
        before = {name: self._contents(x) for name, x in tensors.items()}
        interpreter = _Located(self._module)
        interpreter.extra_traceback = False
        results = call_torch(lambda *inputs: _Located.run(self._keep(interpreter), *inputs), *map(given.get, self.names))
        return list(results), [name for name, x in tensors.items() if self._contents(x) is not before[name]]

    @staticmethod
    def _contents(tensor: Tensor) -> Any:
        return current_trace().contents.current(state_of(tensor).variable.storage.data)


def _is_symbol(size: Any) -> bool:
    return isinstance(size, torch.SymInt) and size.node.expr.is_Symbol
