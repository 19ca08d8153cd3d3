"""Where eigenvalues or singular values are equal, their vectors have no derivative.

The rules divide by the gap between two values, and take 0 / 0 for 0. That is right if neither vector is
used. But 0 / 0 also comes from `V @ diag(f(w)) @ V.T`, whose limit needs `f`. There the result must be NaN.

A factorization is packed into one matrix, since the derivative of each part needs the others: the vectors as
columns, a row of their values, and a spare row. The gradient of that row tells whether any vector was used,
which theirs cannot: where `f(w)` is 0, so is their gradient.
"""

import math

from ..core.tensor import Tensor, any_state, paired, wrap
from ..ir.eager.value import Value, full, with_derivative
from ..ir.types import bool_
from .creation import eye
from .joining import cat, concatenate


def packed(*vectors: Tensor, values: Tensor) -> Tensor:
    return cat([*vectors, values, values.new_zeros(values.shape)], -2)


def values_of(pack: Tensor) -> Tensor:
    return pack[..., -2:-1, :]


def vectors_of(pack: Tensor) -> Tensor:
    axis, x = pack.ndim - 2, any_state(pack).read()

    def backward(g: Value) -> Value:
        row = g.slice(axis, 0, 1).shape
        return concatenate([g, full(0, g.dtype, row), full(1, g.dtype, row)], axis)

    vectors = wrap(with_derivative("vectors", x.slice(axis, 0, x.shape[axis] - 2), [x], backward))
    return paired(vectors) if pack.is_complex() else vectors


def nan_if_undefined(g: Tensor, pack: Tensor, zero_is_tied: bool = False) -> Tensor:
    """For each matrix, 0 or a NaN to add to its gradient. A tall matrix has further singular values of 0."""
    values, g = values_of(pack.detach()), g.detach()
    slopes = values_of(g) * (g[..., -1:, :] != 0)
    is_used = (g[..., :-2, :] != 0).any(-2, keepdim=True)
    is_tied = (values == values.mT) & ~eye(values.shape[-1], dtype=bool_, device=values.device)
    is_undefined = is_tied & (is_used | (slopes != slopes.mT))
    if zero_is_tied:
        is_undefined = is_undefined | (values == 0) & (slopes != 0)
    return values.real.new_zeros(()).masked_fill(is_undefined.any((-2, -1), keepdim=True), math.nan)
