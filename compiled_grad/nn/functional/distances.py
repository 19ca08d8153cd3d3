"""How near two vectors are."""

import numpy as np

from ...core.autocast import SINGLE_ON_GPU, autocasting
from ...core.tensor import Tensor
from ...ir.errors import ProgramError
from ...ir.types import broadcast_shapes
from ...ops import reductions
from .normalization import normalize


@autocasting(SINGLE_ON_GPU)
def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    """The cosine of the angle between the vectors along `dim`."""
    shape = broadcast_shapes(x1.shape, x2.shape)
    first, second = (normalize(x.expand(shape), 2, dim, eps) for x in (x1, x2))
    return reductions.sum(first * second, dim)


def pairwise_distance(
    x1: Tensor, x2: Tensor, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False
) -> Tensor:
    """The `p`-norm of the difference, along the last dimension."""
    distance: Tensor = (x1 - x2 + eps).norm(p, -1, keepdim)
    return distance


def pdist(input: Tensor, p: float = 2) -> Tensor:
    """The `p`-norm of the difference of each two rows, in the order of a matrix's upper triangle."""
    if input.ndim != 2 or p < 0:
        raise ProgramError(f"pdist needs a matrix and p >= 0, and got shape {tuple(input.shape)} and {p}")
    first, second = np.triu_indices(len(input), 1)
    return pairwise_distance(input[first], input[second], p, 0)
