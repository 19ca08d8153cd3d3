"""A graph, compiled and loaded."""

import threading
import warnings
from collections.abc import Collection, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import iree.runtime as iree

from ..ir.context import Location
from ..ir.eager.storage import Storage
from ..ir.errors import Error, ProgramError, UnsupportedError
from ..ir.graph import Graph
from ..ir.primitives.control import failure, give_warning
from ..ir.sizes import substitute
from ..ir.specialize import bind_symbols, specialize
from ..ir.types import Array, Type, dtype_of
from ..passes.functionalize import functionalize
from ..passes.hoist_checks import checks
from . import denormals, team, vulkan
from .amx import ask_for_amx, has_use_for_amx, with_amx
from .building import build
from .call_lock import CallLock
from .callbacks import Callbacks, Raised
from .compiler import Backend
from .device import device, has_feature, instance, memory, usable_driver
from .queue import Queue, Resident, drop_host_copy
from .self_test import long_loop, multiplies_exactly, narrow_products
from .stack import require_stack
from .targets import backend, with_precision, without_64_bits

_OTHER_DTYPE = 'use a dtype that the device has, or target="cpu"'


class Kept(NamedTuple):
    """The buffers that stay the same from call to call, and the scratch memory that they need."""

    buffers: Any  # IREE's list, which keeps their memory alive
    scratch_bytes: int
    storages: Sequence[Storage]  # on a GPU, where the host may have taken some since the last call


class Executable:
    """Its buffers are the graph's inputs, then its outputs. `fresh` numbers those that vary by call."""

    _warnings: Sequence[tuple[dict[str, Any], Location]] = ()

    def __init__(
        self,
        graph: Graph,
        target: str,
        fresh: Collection[int] = (),
        stepwise: bool = False,
        config: Backend | None = None,
    ) -> None:
        if target == "vulkan" and graph is not long_loop():
            _require_long_loops()
        graph = functionalize(graph)
        self.memory = memory(target)
        queue = self.memory.queue
        self.input_types, self.output_types = (
            [node.type for node in nodes] for nodes in (graph.inputs, graph.outputs)
        )
        self._checks, self._warnings = (
            [(node.attrs, node.location) for node in checks(graph, warns) if not stepwise]
            for warns in (False, True)
        )
        self._warned = threading.local()
        self._target, self._fresh = target, frozenset(fresh)
        self._denormals = denormals.denormal_constants(graph)  # that no warning has named yet
        self._written = [position for position, node in enumerate(graph.inputs) if node in graph.updates]
        config = config or _backend_for(graph, target)
        if target == "vulkan" and _lacking({"f64", "i64"}):
            config = without_64_bits(config, graph)
        built = build(graph, config, self._fresh, stepwise)
        if target == "vulkan" and (lacking := _lacking(built.module.types)):
            raise UnsupportedError(lacking, help=_OTHER_DTYPE)
        self._module, self._driver = built.module, "local-sync" if target == "cpu" else target
        linked = team.link(built.code, built.module.shared)
        if built.module.has_kernels:
            linked = denormals.link(linked, config.architecture, config.denormals)
        code = iree.VmModule.copy_buffer(instance(), linked)
        self._callbacks = Callbacks(built.module.callbacks) if built.module.callbacks else None
        imported = [self._callbacks.module] if self._callbacks else []
        try:
            device(usable_driver(self._driver))  # or it raises
            hal = iree.create_hal_module(instance(), self.memory.device)
            self._context = iree.VmContext(instance(), [hal, *imported, code])
        except RuntimeError as error:
            if isinstance(error, Error) or target == "cpu":
                raise
            raise _refusal(graph, target, error) from None
        if self._module.shared:
            team.admit(self._context, self)
        self._main = code.lookup_function("main")
        self._status = list(map(self.memory.allocate, built.status))
        self._constants = [self.memory.copy_of(*constant) for constant in built.constants]
        self._results = iree.VmVariantList(0)
        self._calls, self._stack_bytes = queue.calls if queue else CallLock(), built.stack_bytes
        # For each buffer that `keep` lists, and then each fresh one, whether a call writes it.
        count = len(graph.inputs) + len(graph.outputs) + len(built.status)
        changed = {*self._written, *range(len(graph.inputs), count)}
        order = sorted(range(count), key=self._fresh.__contains__)
        self._is_changed = [position in changed for position in order]

    def keep(self, storages: Sequence[Storage], sizes: Mapping[str, int] = {}) -> Kept:
        """Prepare the buffers that are not fresh, for any number of calls."""
        if self._denormals and denormals.may_flush(self._target, denormals.kept.value):
            denormals.warn(self._denormals, self._target)
            self._denormals = {}
        if self._target == "vulkan":
            largest = max((int(substitute(size, sizes)) for size in self._module.buffers), default=0)
            if largest > vulkan.buffer_range():
                limit = f"keep each tensor within {vulkan.buffer_range():,} bytes"
                raise UnsupportedError(vulkan.too_large(f"{largest:,}"), help=limit)
        buffers = self.memory.buffer_list([*storages, *self._status, *self._constants])
        held = [*storages, *self._status] if self.memory.queue else []
        return Kept(buffers, self._module.scratch_bytes(sizes), held)

    def invoke(self, kept: Kept, fresh: Sequence[Storage], sizes: Mapping[str, int] = {}) -> None:
        require_stack(self._stack_bytes)
        buffers, arguments = self.memory.buffer_list(fresh), iree.VmVariantList(2)
        buffers.push_ref(self.memory.scratch(kept.scratch_bytes))
        arguments.push_list(kept.buffers)
        arguments.push_list(buffers)
        for name in self._module.symbols:
            arguments.push_int(sizes[name])
        queue = self.memory.queue
        with self._calls.lock:
            if callbacks := self._callbacks:
                callbacks.begin(sizes)
            if queue:
                self._enqueue(queue, arguments, [*kept.storages, *fresh])
            else:
                self._calls.invoke(self._context, self._main, arguments, self._results)
            if self._warnings:
                self._warned.status = self._status[1].data.tolist()
            if self._checks and (self._results.get_variant(0) if queue else self._status[0].data.item(0)):
                number, detail = self._status[0].data.tolist()
                attrs, location = self._checks[number - 1]
                if callbacks and callbacks.error and attrs["kind"] == "callback":
                    raise Raised(callbacks.error)
                raise failure(attrs, location, detail)
            if callbacks and callbacks.error:  # in an iteration that ran again, which has no checks
                raise RuntimeError(repr(callbacks.error))

    def _enqueue(self, queue: Queue, arguments: Any, storages: Sequence[Storage]) -> None:
        """The module waits for its checks, and for nothing after them."""
        usable_driver(self._driver)  # or it raises
        for storage, is_changed in zip(storages, self._is_changed, strict=True):
            if not isinstance(storage, Resident):
                queue.upload(storage)
            if is_changed:
                drop_host_copy(storage)
        arguments.push_list(queue.last)
        self._calls.invoke(self._context, self._main, arguments, self._results)
        queue.note_call()

    @property
    def may_warn(self) -> bool:
        return bool(self._warnings)

    def warn(self) -> None:
        """Of this thread's last call. A filter may make that an exception, so it waits until all is done."""
        number, detail = vars(self._warned).pop("status", (0, 0)) if self._warnings else (0, 0)
        if number:
            give_warning(*self._warnings[number - 1], detail)

    def run(self, inputs: Sequence[Storage]) -> list[Storage]:
        """Call it once, with new outputs."""
        sizes = (
            bind_symbols(self.input_types, [storage.type for storage in inputs])
            if self._module.symbols
            else {}
        )
        outputs = [self.memory.allocate(specialize(type, sizes)) for type in self.output_types]
        storages = list(enumerate([*inputs, *outputs]))
        kept = self.keep([storage for i, storage in storages if i not in self._fresh], sizes)
        self.invoke(kept, [storage for i, storage in storages if i in self._fresh], sizes)
        self.warn()
        return outputs

    def __call__(self, *arguments: Array) -> list[Array]:
        """As `ir.interpret` does, return the outputs and change the arguments that the graph writes."""
        types = [Type(argument.shape, dtype_of(argument.dtype)) for argument in arguments]
        bind_symbols(self.input_types, types)
        inputs = [self.memory.copy_of(argument, type) for argument, type in zip(arguments, types)]
        outputs = self.run(inputs)
        for position in self._written:
            arguments[position][...] = inputs[position].data
        return [storage.data for storage in outputs]


def _backend_for(graph: Graph, target: str) -> Backend:
    uses_amx = target == "cpu" and has_use_for_amx(graph) and _amx_works()
    return with_precision(with_amx(backend(target)) if uses_amx else backend(target), graph)


def _lacking(types: Collection[str]) -> str | None:
    """Why the Vulkan device cannot run kernels of these types, if it cannot."""
    needs = vulkan.needs(types).items()
    return next((why for feature, why in needs if not has_feature("vulkan", vulkan.FEATURES, feature)), None)


def _refusal(graph: Graph, target: str, error: RuntimeError) -> UnsupportedError:
    """IREE does not say why. The likeliest cause is a dtype that is not 32 bits wide."""
    dtypes = {node.type.dtype for node in (*graph.inputs, *graph.all_nodes()) if node.type.size != 0}
    optional = ", ".join(sorted(dtype.name for dtype in dtypes if dtype.itemsize != 4))
    needs = f", which needs {optional}" if optional else ""
    return UnsupportedError(
        f"the {target} device cannot load this program{needs}: {error}",
        help=_OTHER_DTYPE,
    )


@cache
def _require_long_loops() -> None:
    test = Executable(long_loop(), "vulkan")
    try:
        test()
    except ProgramError as error:
        raise UnsupportedError(error.message, help='use Mesa 26 or later, or target="cpu"') from None


@cache
def _amx_works() -> bool:
    if not ask_for_amx():
        return False
    config = with_amx(backend("cpu"))._replace(denormals="flushed")  # or the units would stay idle
    if multiplies_exactly(Executable(narrow_products(), "cpu", config=config)):
        return True
    warnings.warn("compiled_grad does not use this CPU's AMX, since a test of it failed", stacklevel=1)
    return False
