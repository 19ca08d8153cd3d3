"""`torch.compile(model, backend="compiled_grad")`: each of Dynamo's graphs is a compiled function of ours.

It works in PyTorch's own memory. To PyTorch it is one `autograd.Function`, whose backward is ours too.
"""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ..compiling.compiled import compile
from ..core.tensor import Tensor, any_state, current_trace
from ..ir.context import setting
from ..ir.errors import Error
from ..ir.placement import HOST
from ..ops.exchange import array_of
from ..ops.random import default_state
from .bodies import GraphFunction
from .exchange import TorchCall
from .wrappers import our_constant


def backend(graph: torch.fx.GraphModule, example_inputs: Sequence[Any]) -> _Backend:
    """The entry point that PyTorch finds by the name "compiled_grad"."""
    return _Backend(graph)


class _Graph:
    """A function of the graph's inputs, by name. It also says which of them it writes."""

    def __init__(self, module: torch.fx.GraphModule) -> None:
        inputs = module.graph.find_nodes(op="placeholder")
        self.floats = [position for position, node in enumerate(inputs) if _is_float(node)]
        for item in (user for position in self.floats for user in list(inputs[position].users)):
            item.replace_all_uses_with(item.args[0])
            module.graph.erase_node(item)
        self._body, self.__name__ = GraphFunction(module), "graph"
        self.names = [f"x{i}" for i, _ in enumerate(inputs)]
        examples = [node.meta.get("example_value") for node in inputs]
        self.axes = {
            name: {axis: str(size) for axis, size in enumerate(x.shape) if _is_symbol(size)}
            for name, x in zip(self.names, examples)
            if isinstance(x, torch.Tensor) and any(map(_is_symbol, x.shape))
        }
        homes = {symbol: (name, axis) for name, axes in self.axes.items() for axis, symbol in axes.items()}
        # The inputs that are sizes of others.
        self.sizes = {
            name: homes[str(x)] for name, x in zip(self.names, examples) if _is_symbol(x) and str(x) in homes
        }

    def __call__(self, **given: Any) -> tuple[Any, list[str]]:
        given |= {name: given[owner].shape[axis] for name, (owner, axis) in self.sizes.items()}
        tensors = {name: x for name, x in given.items() if isinstance(x, Tensor)}
        before = {name: self._contents(x) for name, x in tensors.items()}
        results = self._body(*map(given.get, self.names))
        return list(results), [name for name, x in tensors.items() if self._contents(x) is not before[name]]

    @staticmethod
    def _contents(tensor: Tensor) -> Any:
        return current_trace().contents.current(any_state(tensor).variable.storage.data)


def _is_float(input: torch.fx.Node) -> bool:
    """Dynamo passes a float that has changed as a tensor, and takes its `item()`."""
    return bool(input.users) and all(user.target == "item" for user in input.users)


def _is_symbol(size: Any) -> bool:
    return isinstance(size, torch.SymInt) and size.node.expr.is_Symbol


class _Backend:
    """What Dynamo calls in place of one of its graphs."""

    def __init__(self, module: torch.fx.GraphModule) -> None:
        self._graph = graph = _Graph(module)
        self._static = compile(graph)
        self._compiled = compile(graph, dynamic=graph.axes) if graph.axes else self._static

    def __call__(self, *inputs: Any) -> list[Any]:
        call = TorchCall([x.item() if i in self._graph.floats else x for i, x in enumerate(inputs)])
        half = torch.is_autocast_enabled(HOST) and our_constant(torch.get_autocast_dtype(HOST))
        modes = setting(recording=torch.is_grad_enabled(), autocast=((HOST, half),) if half else ())
        with modes, _seeded_by_torch():
            results, written = self._run(call.arguments)
        return call.finish(results, [self._graph.names.index(name) for name in written])

    def _run(self, arguments: Sequence[Any]) -> Any:
        graph = self._graph
        given = {name: x for name, x in zip(graph.names, arguments) if name not in graph.sizes}
        try:
            return self._compiled(**given)
        except Error:
            if self._compiled is self._static:
                raise
        result = self._static(**given)  # an op could not take a dynamic size, so each gets its own program
        self._compiled = self._static
        return result


@contextlib.contextmanager
def _seeded_by_torch() -> Iterator[None]:
    """Seed our generator from PyTorch's, which moves on only if the graph has drawn."""
    state = array_of(default_state())
    before, state[:] = state.copy(), (zlib.crc32(torch.get_rng_state().numpy()), 0)
    try:
        yield
    finally:
        state = array_of(default_state())  # the first compiled call moves it
        if state[1]:
            torch.rand(())
        state[:] = before
