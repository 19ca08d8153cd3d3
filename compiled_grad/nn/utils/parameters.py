"""Many parameters, or their gradients, treated as one vector."""

from collections.abc import Iterable

from ...autograd.modes import no_grad
from ...core.tensor import Tensor, read
from ...ir.eager.checks import require_none
from ...ops.creation import zeros
from ...ops.joining import cat, stack
from ...ops.promotion import working

Tensors = Tensor | Iterable[Tensor]


def _listed(tensors: Tensors) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def _gradients(parameters: Tensors) -> list[Tensor]:
    return [parameter.grad for parameter in _listed(parameters) if parameter.grad is not None]


def clip_grad_norm_(
    parameters: Tensors,
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Scale the gradients down until their norm is at most `max_norm`, and return the norm that they had."""
    parameters = _listed(parameters)
    total = get_total_norm(_gradients(parameters), norm_type, error_if_nonfinite)
    clip_grads_with_norm_(parameters, max_norm, total)
    return total


def get_total_norm(
    tensors: Tensors, norm_type: float = 2.0, error_if_nonfinite: bool = False, foreach: bool | None = None
) -> Tensor:
    """The norm of all their elements."""
    with no_grad():
        norms = [tensor.norm(float(norm_type), dtype=working(tensor.dtype)) for tensor in _listed(tensors)]
        total: Tensor = stack(norms).norm(float(norm_type)) if norms else zeros(())
    if error_if_nonfinite:
        require_none(read(~total.isfinite()), "the gradients' norm is not finite, so it cannot be clipped")
    return total


def clip_grads_with_norm_(
    parameters: Tensors, max_norm: float, total_norm: Tensor, foreach: bool | None = None
) -> None:
    """`clip_grad_norm_`, given the norm that the gradients have."""
    with no_grad():
        factor = (max_norm / (total_norm + 1e-6)).clamp(max=1)
        for gradient in _gradients(parameters):
            gradient.mul_(factor)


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
