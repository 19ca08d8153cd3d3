"""One call of a compiled graph from PyTorch: its tensors come in, and go out, without a copy."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ..autograd.engine import grad
from ..core.state import State
from ..core.tensor import Tensor, tensor_of
from ..ir.context import setting
from ..ir.eager.history import Step
from ..ir.eager.storage import Storage
from ..ir.errors import UnsupportedError
from ..ir.layout import Layout
from ..ir.placement import HOST
from ..ir.types import Type
from ..ops.capsules import capsule_of
from ..ops.exchange import array_of
from ..passes.emit.prefetch import LINE_BYTES
from ..runtime.device import memory
from .wrappers import our_constant

_SOLE_USER = 2  # of a storage: its tensor, and whoever asks


class TorchCall:
    """One call from PyTorch. Backward borrows PyTorch's memory, which its version counters guard."""

    def __init__(self, inputs: Sequence[Any]) -> None:
        self._inputs, self._storages = inputs, dict[Any, Storage]()
        self.arguments = [self._argument(x) if isinstance(x, torch.Tensor) else x for x in inputs]
        tensors = {i: x._state for i, x in enumerate(self.arguments) if isinstance(x, Tensor)}
        # By position, the inputs that get a gradient, with the history that they have now.
        self._ends = {
            i: State.over(x.variable.storage, x.layout, x.step).paired(x.is_complex)
            for i, x in tensors.items()
            if x.step
        }
        self._outputs: list[Tensor] = []

    def _argument(self, tensor: Any) -> Tensor:
        if not tensor.is_cpu:
            raise UnsupportedError(f"this backend takes tensors on the CPU, and got one on {tensor.device}")
        our_constant(tensor.layout)
        if isinstance(tensor, torch.nn.Parameter) and tensor.data_ptr() % LINE_BYTES:
            _align(tensor)
        has_history, is_complex = tensor.requires_grad and torch.is_grad_enabled(), tensor.is_complex()
        tensor = _as_real(tensor.resolve_conj().resolve_neg())
        key = tensor.untyped_storage().data_ptr(), tensor.dtype
        if key not in self._storages or not key[0]:
            self._storages[key] = _storage_over(tensor)
        storage = self._storages[key]
        layout = Layout(tuple(tensor.shape), tensor.stride(), tensor.storage_offset())
        step = Step("argument", (), Type(layout.shape, storage.type.dtype)) if has_history else None
        return tensor_of(State.over(storage, layout, step).paired(is_complex))

    def finish(self, results: list[Any], written: list[int]) -> list[Any]:
        """PyTorch's tensors for ours. What the graph did to the inputs gets its place in their history."""
        inputs, homes = self._inputs, set(self._storages.values())
        if any(inputs[i].is_conj() or inputs[i].is_neg() for i in written):
            raise UnsupportedError("the graph writes to a conjugate view", help="call resolve_conj() first")
        torch.autograd.graph.increment_version([inputs[i] for i in written])
        finals = {i: self._final(i) for i in written if self._has_new_history(i)}
        new = (x for x in results if isinstance(x, Tensor) and x._state.variable.storage not in homes)
        self._outputs = [*dict.fromkeys(new), *finals.values()]
        made = dict(zip(self._outputs, _Compiled.apply(*(inputs[i] for i in self._ends), self)))
        for i, final in finals.items():
            inputs[i].copy_(made[final])
        results = [
            made[x] if x in made else self._view_of_input(x) if isinstance(x, Tensor) else x for x in results
        ]
        self._inputs = ()  # they may hold the history that holds this
        return results

    def _has_new_history(self, position: int) -> bool:
        end = self._ends.get(position)
        return self.arguments[position]._state.uncut_history() is not (end and end.step)

    def _final(self, position: int) -> Tensor:
        """What to write into an input again, so that PyTorch sees it."""
        storage, layout = (state := self.arguments[position]._state).variable.storage, state.layout
        if any(end.variable.storage is storage for i, end in self._ends.items() if i != position):
            raise UnsupportedError(
                "the graph writes to an input that shares its memory and history with another"
            )
        storage.evict(layout, None)
        with setting(recording=True):
            return self.arguments[position].clone()

    def _view_of_input(self, view: Tensor) -> Any:
        state = view._state
        pairs = [(x, y) for x, y in zip(self.arguments, self._inputs) if isinstance(x, Tensor)]
        kin = [(x, y) for x, y in pairs if x._state.variable.storage is state.variable.storage]
        base = next((y for x, y in kin if x._state.variable is state.variable), kin[0][1])
        if any(x is view for x, _ in kin):
            return base
        return _viewed(_as_real(base if view.requires_grad else base.detach()), state)

    def forward(self, ctx: Any) -> tuple[Any, ...]:
        tensors = _exported(self._outputs)
        ctx.mark_non_differentiable(*(y for x, y in zip(self._outputs, tensors) if not x.requires_grad))
        ctx.set_materialize_grads(False)
        pairs = [*zip(self.arguments, self._inputs), *zip(self._outputs, tensors)]
        ctx.save_for_backward(*(y for x, y in pairs if isinstance(x, Tensor) and _is_borrowed(x._state)))
        return tuple(tensors)

    def backward(self, gradients: Sequence[Any], retain: bool) -> list[Any]:
        given = {x: g.contiguous() for x, g in zip(self._outputs, gradients) if g is not None}
        if not given:
            return [None] * len(self._ends)
        seeds = TorchCall(list(given.values()))
        ends = list(map(tensor_of, self._ends.values()))
        found = grad(list(given), ends, seeds.arguments, retain, allow_unused=True)
        theirs = {*seeds._storages.values(), *self._storages.values()}
        parts = [x.clone() if x._state.variable.storage in theirs else x for x in found if x is not None]
        exported = iter(_exported(parts))
        return [None if x is None else next(exported) for x in found]


class _Compiled(torch.autograd.Function):
    """A compiled call as one node of PyTorch's history."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Any:
        ctx.call = args[-1]
        return ctx.call.forward(ctx)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *gradients: Any) -> Any:
        _ = ctx.saved_tensors  # raises if one has been written, or if this is a second backward
        call, retain = ctx.call, torch._C._autograd._get_current_graph_task_keep_graph()
        if call is None:
            raise RuntimeError("Trying to backward through the graph a second time: pass retain_graph=True")
        ctx.call = call if retain else None
        with setting(autocast=()):
            return *call.backward(gradients, retain), None


def _as_real(tensor: Any) -> Any:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _viewed(base: Any, state: State) -> Any:
    view = base.as_strided(*state.layout)
    return torch.view_as_complex(view) if state.is_complex else view


def _is_borrowed(state: State) -> bool:
    return bool(state.variable.storage.borrowers(state.layout))


def _align(parameter: Any) -> None:
    """Weights that were mapped from a file lie anywhere. They move once, if nothing else looks at them."""
    if torch._C._storage_Use_Count(parameter.untyped_storage()._cdata) <= _SOLE_USER:
        parameter.data = parameter.data.clone()


def _storage_over(tensor: Any) -> Storage:
    dtype = our_constant(tensor.dtype)
    raw = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).numpy()
    elements = raw[: raw.size - raw.size % dtype.itemsize].view(dtype.numpy)
    storage = Storage(elements, Type(elements.shape, dtype))
    storage.owned, storage.shared = True, not raw.size or raw.ctypes.data % LINE_BYTES != 0
    if not storage.shared:  # else each call copies it
        storage.buffer = memory(HOST), memory(HOST).buffer_over(raw)
    return storage


def _exported(tensors: Sequence[Tensor]) -> list[Any]:
    """Those that share memory are views of one tensor, so PyTorch refuses a write that it cannot track."""
    counts, bases = Counter(x._state.variable.storage for x in tensors), dict[Storage, Any]()
    results = []
    for tensor in tensors:
        storage = tensor._state.variable.storage
        if counts[storage] == 1:
            array = array_of(tensor)
            results.append(
                torch.from_dlpack(capsule_of(array if min(array.strides, default=0) >= 0 else array.copy()))
            )
        else:
            if storage not in bases:
                bases[storage] = torch.from_dlpack(capsule_of(np.asarray(storage.data)))
            results.append(_viewed(bases[storage], tensor._state))
    return results
