"""From a graph to code: the passes, then IREE's compiler, unless the disk has their result."""

import contextlib
import gc
import hashlib
import io
import pickle
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ..ir.graph import Graph
from ..ir.primitives.callbacks import Callback
from ..ir.sizes import Bounded, LoopIndex
from ..ir.types import Array, Type
from ..passes.emit.module import EmittedModule, constants, emit
from ..passes.pipeline import lower
from . import disk_cache
from .compiler import Backend, compile_mlir, settings


class Build(NamedTuple):
    """A graph's compiled code, and what its caller must know."""

    code: bytes
    stack_bytes: int
    module: EmittedModule  # without its text
    status: list[Type]  # the outputs that the passes added
    constants: list[tuple[Array, Type]]


_SOURCES = disk_cache.digest_of_sources("ir", "passes")


def build(graph: Graph, backend: Backend, fresh: Collection[int], stepwise: bool) -> Build:
    """A build holds no source lines, so moving code around in a file costs no compile."""
    symbols: list[Bounded | Callback] = []
    with _collector_paused():
        request = _dump((graph, sorted(fresh), stepwise, backend), symbols)
        key = disk_cache.key(
            hashlib.sha256(request).hexdigest(), _SOURCES, np.__version__, *settings(backend)
        )
        if entry := disk_cache.load(key):
            return _load(entry, symbols)
        kernels = lower(graph, backend.machine)
        module = emit(
            kernels, backend.machine, backend.device, fresh, stepwise, queued=backend.machine.is_gpu
        )
    result = Build(
        *compile_mlir(module.text, backend, module.shared),
        replace(module, text=""),
        [node.type for node in kernels.outputs[len(graph.outputs) :]],
        [(node.attrs["value"], node.type) for node in constants(kernels)],
    )
    disk_cache.save(key, _dump(result, symbols))
    return result


def _dump(item: Any, symbols: list[Bounded | Callback]) -> bytes:
    """A symbol or a callback equals only itself, so it is written as its place in `symbols`, which grows."""

    class Pickler(pickle.Pickler):
        """One that writes symbols by number, and graphs by their outline."""

        def persistent_id(self, item: Any) -> Any:
            if isinstance(item, Bounded | Callback):
                if item not in symbols:
                    symbols.append(item)
                if isinstance(item, Callback):
                    return (symbols.index(item),)
                name = "" if isinstance(item, LoopIndex) else str(item)  # an index's name is of no account
                facts = item.facts and (repr(item.facts), item.example)
                return symbols.index(item), name, item.least, item.most, facts
            return item.outline(dict) if isinstance(item, Graph) else None  # no recursion on its depth

    pickler = Pickler(file := io.BytesIO())
    pickler.fast = True  # no references to earlier objects, so that equal graphs give equal bytes
    pickler.dump(item)
    return file.getvalue()


def _load(entry: bytes, symbols: list[Bounded | Callback]) -> Build:
    class Unpickler(pickle.Unpickler):
        """One that reads each symbol as the caller's own."""

        def persistent_load(self, symbol: Any) -> Bounded | Callback:
            return symbols[symbol[0]]  # type: ignore[no-any-return]

    return Unpickler(io.BytesIO(entry)).load()  # type: ignore[no-any-return]


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Graphs have no cycles, and Python would search their many nodes for some again and again."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
