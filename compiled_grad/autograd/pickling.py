"""`pickle` and `copy`. Tensors that share memory go on sharing it when they are copied together."""

import copy
import copyreg
from typing import Any

import numpy as np

from ..core.state import State
from ..core.tensor import Tensor, any_state, tensor_of
from ..ir.context import here
from ..ir.eager.storage import Storage
from ..ir.eager.trail import Kind, note
from ..ir.eager.value import Value
from ..ir.errors import ProgramError
from ..ir.layout import Layout
from ..ir.primitives import memory
from ..ir.types import Array, Type, dtype_of
from ..ops.exchange import array_of
from ..ops.registry import method


def _storage_of(array: Array) -> Storage:
    return Storage(np.array(array, order="C"), Type(array.shape, dtype_of(array.dtype)))


def _leaf(
    cls: type[Tensor], storage: Storage, layout: Layout, requires_grad: bool, is_complex: bool = False
) -> Tensor:
    storage.owned = True
    state = State.over(storage, layout, None, note(Kind.MADE, "copied here, without requires_grad"))
    state.require_grad(requires_grad)
    return tensor_of(state.paired(is_complex), cls)


# Pickle writes an object once however often it meets it, and that is what keeps a storage shared.
copyreg.pickle(Storage, lambda storage: (_storage_of, (storage.view(storage.whole),)))


@method()
def __reduce_ex__(self: Tensor, protocol: int) -> tuple[Any, ...]:
    """Without the history and the gradient."""
    array_of(self, "pickling")
    state = any_state(self)
    parts = type(self), state.variable.storage, state.layout, self.requires_grad, state.is_complex
    return _leaf, parts, vars(self) or None


@method()
def __deepcopy__(self: Tensor, memo: dict[int, Any]) -> Tensor:
    if self.grad_fn is not None:
        raise ProgramError(
            "only a leaf can be deep-copied, and this tensor is computed from others",
            (self.grad_fn.location, "computed here"),
            (here(), "copied here"),
            help="use detach().clone()",
        )
    state = any_state(self)
    storage = state.variable.storage
    if id(storage) not in memo:
        memo[id(storage)] = memory.copy(Value.over(storage)).storage
    result = _leaf(type(self), memo[id(storage)], state.layout, self.requires_grad, state.is_complex)
    memo[id(self)] = result
    if type(self) is Tensor:  # a copy of a parameter starts without a gradient
        result.grad = copy.deepcopy(self.grad, memo)
    vars(result).update(copy.deepcopy(vars(self), memo))
    return result
