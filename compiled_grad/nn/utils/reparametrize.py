"""Weights that are computed from other parameters before each call of their module."""

import functools
from typing import Any, TypeVar

from ...autograd.modes import no_grad
from ...core.tensor import Tensor
from ...ir.errors import ArgumentError
from ...ops.arguments import axis_of
from ..functional import normalize
from ..module import Module
from ..modules import ConvTranspose1d, ConvTranspose2d, ConvTranspose3d
from ..parameter import Parameter

M = TypeVar("M", bound=Module)


def _lengths(weight: Tensor, dim: int | None) -> Any:
    """Of each slice along `dim`. As in PyTorch, -1 means the whole tensor."""
    if dim is None or dim == -1:
        return weight.norm()
    others = [axis for axis in range(weight.ndim) if axis != axis_of(dim, weight.ndim)]
    return weight.norm(2, others, keepdim=True) if others else weight.abs()


def _set_scaled_direction(name: str, dim: int | None, module: Module, args: Any = ()) -> None:
    length, direction = getattr(module, f"{name}_g"), getattr(module, f"{name}_v")
    setattr(module, name, direction * (length / _lengths(direction, dim)))


def weight_norm(module: M, name: str = "weight", dim: int | None = 0) -> M:
    """Train the weight's length, `weight_g`, apart from its direction, `weight_v`."""
    weight = module.get_parameter(name).detach()
    length = _lengths(weight, dim)
    delattr(module, name)
    module.register_parameter(f"{name}_g", Parameter(length))
    module.register_parameter(f"{name}_v", Parameter(weight))
    hook = functools.partial(_set_scaled_direction, name, dim)
    with no_grad():
        hook(module)
    module.register_forward_pre_hook(hook)
    return module


def _as_matrix(weight: Tensor, dim: int) -> Any:
    return weight.movedim(dim, 0).reshape(weight.shape[dim], -1)


def _set_bounded(name: str, dim: int, iterations: int, eps: float, module: Module, args: Any) -> None:
    weight, u, v = (getattr(module, f"{name}_{part}") for part in ("orig", "u", "v"))
    matrix = _as_matrix(weight, dim)
    with no_grad():
        for _ in range(iterations if module.training else 0):
            v.copy_(normalize(matrix.T.mv(u), dim=0, eps=eps))
            u.copy_(normalize(matrix.mv(v), dim=0, eps=eps))
    setattr(module, name, weight / u.dot(matrix.mv(v)))


def spectral_norm(
    module: M, name: str = "weight", n_power_iterations: int = 1, eps: float = 1e-12, dim: int | None = None
) -> M:
    """Divide the weight by its largest singular value, whose estimate each call in training improves."""
    if n_power_iterations < 1:
        raise ArgumentError(f"n_power_iterations must be positive, and is {n_power_iterations}")
    if dim is None:
        dim = int(isinstance(module, ConvTranspose1d | ConvTranspose2d | ConvTranspose3d))
    weight = module.get_parameter(name)
    sizes = _as_matrix(weight, dim).shape
    delattr(module, name)
    module.register_parameter(f"{name}_orig", weight)
    for part, size in zip("uv", sizes):
        module.register_buffer(f"{name}_{part}", normalize(weight.new_empty(size).normal_(), dim=0, eps=eps))
    setattr(module, name, weight.detach())
    module.register_forward_pre_hook(functools.partial(_set_bounded, name, dim, n_power_iterations, eps))
    return module
