"""Weights that are computed from other parameters before each call of their module."""

import functools
from collections.abc import Sequence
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


def lengths(weight: Tensor, dim: int | None) -> Any:
    """Of each slice along `dim`. As in PyTorch, -1 means the whole tensor."""
    if dim is None or dim == -1:
        return weight.norm()
    others = [axis for axis in range(weight.ndim) if axis != axis_of(dim, weight.ndim)]
    return weight.norm(2, others, keepdim=True) if others else weight.abs()


def _set_scaled_direction(name: str, dim: int | None, module: Module, args: Any = ()) -> None:
    length, direction = getattr(module, f"{name}_g"), getattr(module, f"{name}_v")
    setattr(module, name, direction * (length / lengths(direction, dim)))


def weight_norm(module: M, name: str = "weight", dim: int | None = 0) -> M:
    """Train the weight's length, `weight_g`, apart from its direction, `weight_v`."""
    weight = module.get_parameter(name).detach()
    length = lengths(weight, dim)
    delattr(module, name)
    module.register_parameter(f"{name}_g", Parameter(length))
    module.register_parameter(f"{name}_v", Parameter(weight))
    hook = functools.partial(_set_scaled_direction, name, dim)
    with no_grad():
        hook(module)
    module.register_forward_pre_hook(hook)
    return module


def as_matrix(weight: Tensor, dim: int) -> Any:
    return weight.movedim(dim, 0).reshape(weight.shape[dim], -1)


def output_dim(module: Module, dim: int | None) -> int:
    is_transposed = isinstance(module, ConvTranspose1d | ConvTranspose2d | ConvTranspose3d)
    return int(is_transposed) if dim is None else dim


def random_directions(matrix: Tensor, eps: float) -> list[Tensor]:
    """One among the columns, and one among the rows."""
    return [normalize(matrix.new_empty(size).normal_(), dim=0, eps=eps) for size in matrix.shape]


def _set_bounded(name: str, dim: int, iterations: int, eps: float, module: Module, args: Any) -> None:
    weight, u, v = (getattr(module, f"{name}_{part}") for part in ("orig", "u", "v"))
    matrix = as_matrix(weight, dim)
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
    weight, dim = module.get_parameter(name), output_dim(module, dim)
    directions = random_directions(as_matrix(weight, dim), eps)
    delattr(module, name)
    module.register_parameter(f"{name}_orig", weight)
    for part, direction in zip("uv", directions):
        module.register_buffer(f"{name}_{part}", direction)
    setattr(module, name, weight.detach())
    module.register_forward_pre_hook(functools.partial(_set_bounded, name, dim, n_power_iterations, eps))
    return module


def _take_hook(module: Module, function: Any, name: str) -> Any:
    for key, hook in module._forward_pre_hooks.items():
        if getattr(hook, "func", None) is function and hook.args[0] == name:
            return module._forward_pre_hooks.pop(key)
    raise ArgumentError(f"{name!r} of this {type(module).__name__} has no such norm")


def _settle(module: M, name: str, parts: Sequence[str]) -> M:
    weight = getattr(module, name)
    for attribute in (name, *(f"{name}_{part}" for part in parts)):
        delattr(module, attribute)
    module.register_parameter(name, Parameter(weight))
    return module


def remove_weight_norm(module: M, name: str = "weight") -> M:
    """Make the weight one parameter again, with its present value."""
    _take_hook(module, _set_scaled_direction, name)(module)
    return _settle(module, name, ["g", "v"])


def remove_spectral_norm(module: M, name: str = "weight") -> M:
    """Make the weight one parameter again, with its present value."""
    _, dim, _, eps = _take_hook(module, _set_bounded, name).args
    _set_bounded(name, dim, 0, eps, module, ())
    return _settle(module, name, ["orig", "u", "v"])
