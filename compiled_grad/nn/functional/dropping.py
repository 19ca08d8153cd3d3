"""Dropout, of single elements or of whole channels."""

from ...core.options import require_probability
from ...core.tensor import Tensor
from ...ir.eager.value import Value
from ...ir.errors import ProgramError
from ...ir.primitives.elementwise import where
from ...ir.sizes import Shape
from ...ops.promotion import value_of
from ...ops.random import uniform
from .activations import LEAST_SELU, activate


def _drop(input: Tensor, shape: Shape, p: float, training: bool, inplace: bool) -> Tensor:
    """One draw for each element of `shape`, which broadcasts against the input."""
    require_probability("the dropout probability", p)
    if not training or p == 0:
        return input

    def compute(x: Value, gain: Value) -> Value:
        drawn = uniform(shape)
        return x * where(drawn < value_of(p, drawn.dtype), 0, gain)

    return activate(compute, input, 1 / (1 - p) if p < 1 else 0, inplace=inplace)


def _channels(input: Tensor, leading: int) -> Shape:
    if input.ndim < 2:
        raise ProgramError(f"an input of shape {tuple(input.shape)} has no channels to drop")
    return (*input.shape[:leading], *(1,) * (input.ndim - leading))


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """In training, zero each element with the probability `p`, and scale the rest to keep the mean."""
    return _drop(input, input.shape, p, training, inplace)


def dropout1d(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Like `dropout`, for whole channels of a batch of sequences."""
    return _drop(input, _channels(input, 2 if input.ndim == 3 else 1), p, training, inplace)


def dropout2d(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Like `dropout`, for whole channels of images.

    As in PyTorch, and unlike its kin, this takes every input for a batch.
    """
    return _drop(input, _channels(input, 2), p, training, inplace)


def dropout3d(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Like `dropout`, for whole channels of a batch of volumes."""
    return _drop(input, _channels(input, 2 if input.ndim == 5 else 1), p, training, inplace)


def _saturate(input: Tensor, shape: Shape, p: float, training: bool, inplace: bool) -> Tensor:
    if not training or not 0 < p < 1:
        return _drop(input, shape, p, training, inplace)

    def compute(x: Value, gain: Value, shift: Value) -> Value:
        drawn = uniform(shape)
        return (where(drawn < value_of(p, drawn.dtype), LEAST_SELU, x) - shift) * gain

    return activate(
        compute, input, ((1 - p) * (1 + p * LEAST_SELU**2)) ** -0.5, p * LEAST_SELU, inplace=inplace
    )


def alpha_dropout(input: Tensor, p: float = 0.5, training: bool = False, inplace: bool = False) -> Tensor:
    """Dropout after `selu`: it drops to that function's least value, and keeps mean 0 and variance 1."""
    return _saturate(input, input.shape, p, training, inplace)


def feature_alpha_dropout(
    input: Tensor, p: float = 0.5, training: bool = False, inplace: bool = False
) -> Tensor:
    """Like `alpha_dropout`, for whole channels of a batch."""
    return _saturate(input, _channels(input, 2) if training and 0 < p < 1 else (), p, training, inplace)
