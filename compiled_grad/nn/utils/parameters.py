"""Many parameters, or their gradients, treated as one vector."""

from collections.abc import Iterable

from ...autograd.modes import no_grad
from ...core.tensor import Tensor, read
from ...ir.eager.checks import require_none
from ...ops.creation import zeros
from ...ops.joining import cat, stack
from ...ops.promotion import working

Tensors = Tensor | Iterable[Tensor]


def _gradients(parameters: Tensors) -> list[Tensor]:
    listed = [parameters] if isinstance(parameters, Tensor) else parameters
    return [parameter.grad for parameter in listed if parameter.grad is not None]


def clip_grad_norm_(
    parameters: Tensors,
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Scale the gradients down until their norm is at most `max_norm`, and return the norm that they had."""
    gradients, p = _gradients(parameters), float(norm_type)
    if not gradients:
        return zeros(())
    with no_grad():
        norms = [gradient.norm(p, dtype=working(gradient.dtype)) for gradient in gradients]
        total: Tensor = stack(norms).norm(p)
        if error_if_nonfinite:
            require_none(
                read(~total.isfinite()), "the gradients' norm is not finite, so it cannot be clipped"
            )
        factor = (max_norm / (total + 1e-6)).clamp(max=1)
        for gradient in gradients:
            gradient.mul_(factor)
    return total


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
