"""What the distributions share."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from ..autograd.modes import enable_grad
from ..core.tensor import Tensor
from ..ops.creation import as_tensor
from ..ops.diagonals import tril_indices
from ..ops.floats import finfo
from ..ops.promotion import floating, result_type
from ..ops.stacking import broadcast_tensors

__all__ = [
    "broadcast_all",
    "clamp_probs",
    "lazy_property",
    "logits_to_probs",
    "probs_to_logits",
    "tril_matrix_to_vec",
    "vec_to_tril_matrix",
]


def broadcast_all(*values: Any) -> tuple[Tensor, ...]:
    """Tensors of one shape. Numbers take the first tensor's dtype."""
    dtype = next((x.dtype for x in values if isinstance(x, Tensor)), result_type(1.0))
    return tuple(broadcast_tensors(*(x if isinstance(x, Tensor) else as_tensor(x, dtype) for x in values)))


def parameters(*values: Any) -> tuple[Tensor, ...]:
    """Of one shape and one floating dtype."""
    return tuple(broadcast_tensors(*(as_tensor(x, floating(result_type(*values))) for x in values)))


def clamp_probs(probs: Tensor) -> Tensor:
    """Probabilities that are neither 0 nor 1."""
    least = finfo(probs.dtype).eps
    return probs.clamp(least, 1 - least)


def logits_to_probs(logits: Tensor, is_binary: bool = False) -> Tensor:
    """Of log-odds, or of the log-weights of the classes along the last dimension."""
    return logits.sigmoid() if is_binary else logits.softmax(-1)


def probs_to_logits(probs: Tensor, is_binary: bool = False) -> Tensor:
    """The inverse of `logits_to_probs`, which stays finite."""
    return clamp_probs(probs).logit() if is_binary else clamp_probs(probs).log()


class lazy_property:
    """A property that is computed on first use, with history, and then kept."""

    def __init__(self, wrapped: Callable[[Any], Any]) -> None:
        self._compute, self.__doc__ = wrapped, wrapped.__doc__

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        if instance is None:
            return self
        with enable_grad():
            setattr(instance, self._compute.__name__, value := self._compute(instance))
        return value


def tril_matrix_to_vec(mat: Tensor, diag: int = 0) -> Tensor:
    """The lower triangle of each matrix, row by row, up to the diagonal `diag`."""
    return mat[(..., *tril_indices(mat.shape[-1], mat.shape[-1], diag))]


def vec_to_tril_matrix(vec: Tensor, diag: int = 0) -> Tensor:
    """The inverse of `tril_matrix_to_vec`, with zeros above."""
    count = vec.shape[-1]
    size = next(n for n in itertools.count(max(-diag, 0)) if len(np.tril_indices(n, diag)[0]) >= count)
    matrix = vec.new_zeros(*vec.shape[:-1], size, size)
    matrix[(..., *tril_indices(size, size, diag))] = vec
    return matrix


def sum_last(x: Tensor, count: int) -> Tensor:
    return x.sum(tuple(range(-count, 0))) if count else x


def log_beta(a: Tensor, b: Tensor) -> Tensor:
    return a.lgamma() + b.lgamma() - (a + b).lgamma()


def log_diagonal(matrix: Tensor) -> Tensor:
    return matrix.diagonal(0, -2, -1).log()
