"""What the distributions share."""

from typing import Any

from ..core.tensor import Tensor
from ..ops.creation import as_tensor
from ..ops.floats import finfo
from ..ops.promotion import floating, result_type
from ..ops.stacking import broadcast_tensors

__all__ = ["broadcast_all", "clamp_probs", "logits_to_probs", "probs_to_logits"]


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


def sum_last(x: Tensor, count: int) -> Tensor:
    return x.sum(tuple(range(-count, 0))) if count else x


def log_beta(a: Tensor, b: Tensor) -> Tensor:
    return a.lgamma() + b.lgamma() - (a + b).lgamma()


def log_diagonal(matrix: Tensor) -> Tensor:
    return matrix.diagonal(0, -2, -1).log()
