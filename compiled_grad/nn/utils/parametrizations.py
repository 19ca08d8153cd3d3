"""Ready-made parametrizations."""

import functools
from typing import Any, TypeVar

import numpy as np

from ...autograd.modes import no_grad
from ...core.options import require_one_of
from ...core.tensor import Tensor, read
from ...ir.eager.checks import require_none
from ...ir.errors import ArgumentError
from ...ir.types import no_complex
from ...ops import linalg
from ...ops.creation import eye
from ...ops.joining import cat
from ..functional import normalize, pad
from ..module import Module
from .parametrize import NoInverse, register_parametrization
from .reparametrize import as_matrix, lengths, output_dim, random_directions

__all__ = ["orthogonal", "spectral_norm", "weight_norm"]

M = TypeVar("M", bound=Module)

_MOST_SQUARINGS = 16


class _WeightNorm(Module):
    """A weight as a length times a direction."""

    def __init__(self, dim: int | None) -> None:
        self.dim = dim

    def forward(self, length: Tensor, direction: Tensor) -> Any:
        return direction * (length / lengths(direction, self.dim))

    def right_inverse(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        return lengths(weight, self.dim), weight


def _rename_older_keys(name: str, module: Module, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    for number, key in enumerate([f"{prefix}{name}_g", f"{prefix}{name}_v"]):
        if key in state_dict:
            state_dict[f"{prefix}parametrizations.{name}.original{number}"] = state_dict.pop(key)


def weight_norm(module: M, name: str = "weight", dim: int | None = 0) -> M:
    """Train the weight's length apart from its direction. Checkpoints of `utils.weight_norm` load too."""
    register_parametrization(module, name, _WeightNorm(dim), unsafe=True)
    module.register_load_state_dict_pre_hook(functools.partial(_rename_older_keys, name))
    return module


class _SpectralNorm(Module):
    """A weight over its largest singular value."""

    def __init__(self, weight: Tensor, n_power_iterations: int, dim: int, eps: float) -> None:
        self.n_power_iterations, self.dim, self.eps = n_power_iterations, dim, eps
        if weight.ndim > 1:
            for name, direction in zip(("_u", "_v"), random_directions(as_matrix(weight, dim), eps)):
                self.register_buffer(name, direction)
            self._improve(as_matrix(weight, dim), 15)

    def _improve(self, matrix: Any, iterations: int) -> None:
        with no_grad():
            for _ in range(iterations):
                self._u.copy_(normalize(matrix.mv(self._v), dim=0, eps=self.eps))
                self._v.copy_(normalize(matrix.mH.mv(self._u), dim=0, eps=self.eps))

    def forward(self, weight: Tensor) -> Any:
        if weight.ndim == 1:
            return normalize(weight, dim=0, eps=self.eps)
        self._improve(matrix := as_matrix(weight, self.dim), self.n_power_iterations * self.training)
        return weight / self._u.clone().vdot(matrix.mv(self._v.clone()))

    def right_inverse(self, weight: Tensor) -> Tensor:
        return weight


def spectral_norm(
    module: M, name: str = "weight", n_power_iterations: int = 1, eps: float = 1e-12, dim: int | None = None
) -> M:
    """Divide the weight by its largest singular value, whose estimate each use in training improves."""
    if n_power_iterations < 1:
        raise ArgumentError(f"n_power_iterations must be positive, and is {n_power_iterations}")
    step = _SpectralNorm(getattr(module, name), n_power_iterations, output_dim(module, dim), eps)
    return register_parametrization(module, name, step)


def _identity(x: Tensor) -> Tensor:
    return eye(*x.shape[-2:], dtype=x.dtype, device=x.device)


def _skew(x: Any) -> Any:
    lower = pad(x.tril(), (0, x.shape[-2] - x.shape[-1]))
    return lower - lower.mT


def _exponential(x: Any) -> Any:
    """By a series for a small multiple, and squarings. Their number is fixed, and the needless are masked."""
    skew = _skew(x)
    halvings = (skew.detach().abs().sum(-1, True).amax(-2, True) * 4).log2().ceil().clamp_min(0)
    require_none(read(halvings > _MOST_SQUARINGS), "this matrix is too large for its exponential to be taken")
    small, result = skew / 2**halvings, _identity(skew)
    for power in range(12, 0, -1):
        result = _identity(skew) + small @ result / power
    for done in range(_MOST_SQUARINGS):
        result = (result @ result).where(done < halvings, result)
    return result[..., : x.shape[-1]]


def _cayley(x: Any) -> Any:
    half = _skew(x) / 2
    return linalg.solve(_identity(half) - half, _identity(half) + half)[..., : x.shape[-1]]


def _householder(x: Any) -> Any:
    """The product of a reflection for each column, all at once. The diagonal holds the columns' signs."""
    normals = x.tril(-1) + _identity(x)
    overlaps = normals.mT @ normals
    upper = overlaps.triu() - overlaps * _identity(overlaps) / 2
    mixed = linalg.solve_triangular(upper, normals[..., : x.shape[-1], :].mT, upper=True)
    return (_identity(x) - normals @ mixed) * x.detach().diagonal(0, -2, -1).sign()[..., None, :]


_MAPS = {"matrix_exp": _exponential, "cayley": _cayley, "householder": _householder}


class _Orthogonal(Module):
    """A weight with orthonormal rows or columns."""

    def __init__(self, weight: Tensor, orthogonal_map: str, use_trivialization: bool) -> None:
        self.shape, self.orthogonal_map, self._has_base = weight.shape, orthogonal_map, use_trivialization
        self.register_buffer("base", None)

    def _tall(self, x: Any) -> Any:
        """Transpose a wide matrix. Applied again, this restores the shape."""
        return x.mT if self.shape[-2] < self.shape[-1] else x

    def forward(self, x: Tensor) -> Any:
        columns = _MAPS[self.orthogonal_map](self._tall(x))
        return self._tall(self.base @ columns if self._has_base else columns)

    def right_inverse(self, weight: Tensor) -> Any:
        if weight.shape != self.shape:
            raise ArgumentError(f"the shape must be {tuple(self.shape)}, and is {tuple(weight.shape)}")
        x = self._tall(weight)
        if self._has_base:  # which takes the value, so that what is trained starts at the identity
            q, r = linalg.qr(cat([x, x.new_empty(*x.shape[:-1], x.shape[-2] - x.shape[-1]).normal_()], -1))
            self.base = q * r.diagonal(0, -2, -1).sign()[..., None, :]
            return weight.new_zeros(weight.shape) - _identity(weight)
        if self.orthogonal_map != "householder":
            raise NoInverse(f"{self.orthogonal_map} has no inverse without use_trivialization")
        packed, scales = np.linalg.qr(np.array(x.double()), "raw")
        normals = x.new_tensor(packed).mT
        diagonal = normals.diagonal(0, -2, -1)
        diagonal.copy_(diagonal.sign() * x.new_tensor(np.where(scales == 0, -1, 1)))  # 0 reflects nothing
        return self._tall(normals).contiguous()


def orthogonal(
    module: M, name: str = "weight", orthogonal_map: str | None = None, *, use_trivialization: bool = True
) -> M:
    """Keep a matrix's rows or columns orthonormal, by "matrix_exp", "cayley" or "householder"."""
    weight = getattr(module, name)
    if weight.ndim < 2:
        raise ArgumentError(f"orthogonal needs matrices, and the shape is {tuple(weight.shape)}")
    if weight.is_complex():
        raise no_complex("orthogonal")
    chosen = orthogonal_map or ("matrix_exp" if weight.shape[-2] == weight.shape[-1] else "householder")
    require_one_of("orthogonal_map", chosen, _MAPS)
    return register_parametrization(
        module, name, _Orthogonal(weight, chosen, use_trivialization), unsafe=True
    )
