"""Ways to check compiled code without running it."""

from unittest import mock

from compiled_grad.ir import interpret
from compiled_grad.ir.errors import ProgramError
from compiled_grad.ir.specialize import specialize
from compiled_grad.passes.functionalize import functionalize
from compiled_grad.passes.pipeline import lower
from compiled_grad.passes.target import AVX2
from compiled_grad.runtime.device import memory
from compiled_grad.runtime.executable import Executable


class _Interpreted(Executable):
    _lower = staticmethod(lambda graph: lower(graph, AVX2))

    def __init__(self, graph, target, fresh):
        self._graph = graph = functionalize(graph)
        self.memory, self._fresh, self._lowered = memory(target), frozenset(fresh), self._lower(graph)
        self.input_types, self.output_types = ([x.type for x in xs] for xs in (graph.inputs, graph.outputs))
        self._module = mock.Mock(symbols=True)

    def keep(self, storages, sizes=None):
        return list(storages)

    def invoke(self, kept, fresh, sizes=None):
        types, kept, fresh = self.input_types + self.output_types, iter(kept), iter(fresh)
        arrays = [
            next(fresh if i in self._fresh else kept).data.reshape(specialize(type, sizes or {}).shape)
            for i, type in enumerate(types)
        ]
        inputs = arrays[: len(self.input_types)]
        try:
            results = interpret(specialize(self._lowered, sizes) if sizes else self._lowered, *inputs)
        except ProgramError:  # only the first graph's checks still have their messages
            interpret(specialize(self._graph, sizes or {}), *inputs)
            raise
        for output, result in zip(arrays[len(inputs) :], results):
            output[...] = result


class _Unlowered(_Interpreted):
    _lower = staticmethod(lambda graph: graph)


def interpreted(passes=True):
    """Compiled calls without IREE: the graph goes through every pass, or none, and NumPy runs the kernels."""
    return mock.patch("compiled_grad.compiling.program.Executable", _Interpreted if passes else _Unlowered)
