"""Ways to fill a parameter."""

from ..autograd.modes import no_grad
from ..tensors import Tensor


def uniform_(tensor: Tensor, a: float = 0.0, b: float = 1.0) -> Tensor:
    with no_grad():
        return tensor.uniform_(a, b)  # type: ignore[no-any-return]


def normal_(tensor: Tensor, mean: float = 0.0, std: float = 1.0) -> Tensor:
    with no_grad():
        return tensor.normal_(mean, std)  # type: ignore[no-any-return]


def zeros_(tensor: Tensor) -> Tensor:
    with no_grad():
        return tensor.zero_()  # type: ignore[no-any-return]
