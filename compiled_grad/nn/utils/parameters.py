"""Many parameters, or their gradients, treated as one vector."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from ...autograd.modes import no_grad
from ...core.state import State
from ...core.tensor import Tensor, any_state, read
from ...ir.context import context, here
from ...ir.eager.blocks import runs_on_arrays
from ...ir.eager.checks import require_none
from ...ir.types import Array
from ...ops.creation import tensor, zeros
from ...ops.joining import cat, stack
from ...ops.promotion import working

Tensors = Tensor | Iterable[Tensor]
_ROW = 1 << 10


def _listed(tensors: Tensors) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def _gradients(parameters: Tensors) -> list[Tensor]:
    return [gradient for parameter in _listed(parameters) if (gradient := parameter.grad) is not None]


def _plain_states(tensors: list[Tensor]) -> list[State]:
    """Theirs, if NumPy can work on all in one dtype: an op costs more than a small tensor's arithmetic."""
    states = list(map(any_state, tensors))
    is_plain = set(map(type, tensors)) == {Tensor} and all(
        runs_on_arrays(x.variable.storage) and not (x.is_complex or x.variable.links) for x in states
    )
    return (
        states
        if is_plain and len({x.variable.storage.type.dtype for x in states}) == 1 and not context.anomalies
        else []
    )


def _array(state: State) -> Array:
    return state.variable.storage.view(state.layout)  # type: ignore[no-any-return]


def _sum_of_squares(x: Array) -> Any:
    """Short rows take one pass over memory, and are about as accurate as a pairwise sum."""
    if x.size % _ROW:
        return np.add.reduce(np.square(x), None)
    rows = x.reshape(-1, _ROW)
    return np.add.reduce(np.vecdot(rows, rows))


def clip_grad_norm_(
    parameters: Tensors,
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Scale the gradients down until their norm is at most `max_norm`, and return the norm that they had."""
    gradients = _gradients(parameters)
    total = get_total_norm(gradients, norm_type, error_if_nonfinite)
    _clip(gradients, max_norm, total)
    return total


def get_total_norm(
    tensors: Tensors, norm_type: float = 2.0, error_if_nonfinite: bool = False, foreach: bool | None = None
) -> Tensor:
    """The norm of all their elements."""
    tensors = _listed(tensors)
    with no_grad(), np.errstate(all="ignore"):
        if norm_type == 2 and (states := _plain_states(tensors)):
            total = tensor(np.sqrt(np.sum([_sum_of_squares(_array(x)) for x in states])))
        else:
            norms = [x.norm(float(norm_type), dtype=working(x.dtype)) for x in tensors]
            total = stack(norms).norm(float(norm_type)) if norms else zeros(())
    if error_if_nonfinite:
        require_none(read(~total.isfinite()), "the gradients' norm is not finite, so it cannot be clipped")
    return total


def clip_grads_with_norm_(
    parameters: Tensors, max_norm: float, total_norm: Tensor, foreach: bool | None = None
) -> None:
    """`clip_grad_norm_`, given the norm that the gradients have."""
    _clip(_gradients(parameters), max_norm, total_norm)


def _clip(gradients: list[Tensor], max_norm: float, total_norm: Tensor) -> None:
    with no_grad(), np.errstate(all="ignore"):
        factor = (max_norm / (total_norm + 1e-6)).clamp(max=1)
        if factor.ndim == 0 and (states := _plain_states([factor, *gradients])):
            return _scale_arrays(states[1:], _array(states[0]))
        for gradient in gradients:
            gradient.mul_(factor)


def _scale_arrays(states: list[State], factor: Array) -> None:
    writer, changes = here(), factor != 1
    for state in states:
        state.prepare_write()
        state.variable.storage.evict(state.layout, writer)
        if changes:
            np.multiply(array := _array(state), factor, out=array)


def clip_grad_value_(parameters: Tensors, clip_value: float, foreach: bool | None = None) -> None:
    """Clamp each element of the gradients to within `clip_value` of zero."""
    with no_grad():
        for gradient in _gradients(parameters):
            gradient.clamp_(-clip_value, clip_value)


def parameters_to_vector(parameters: Iterable[Tensor]) -> Tensor:
    """All the parameters' elements, in order, as one new vector."""
    return cat([parameter.reshape(-1) for parameter in parameters])


def vector_to_parameters(vec: Tensor, parameters: Iterable[Tensor]) -> None:
    """Copy a vector that `parameters_to_vector` laid out into the parameters."""
    parameters = list(parameters)
    with no_grad():
        for parameter, part in zip(parameters, vec.split([parameter.numel() for parameter in parameters])):
            parameter.copy_(part.view_as(parameter))
