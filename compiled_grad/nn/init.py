"""Ways to fill a parameter, as in `torch.nn.init`. Each returns the tensor that it filled."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from ..autograd.modes import no_grad
from ..core.names import unknown_name
from ..core.options import require_one_of
from ..core.tensor import Tensor
from ..ir.errors import ArgumentError, UnsupportedError
from ..ops import creation
from ..ops.creation import zeros

__all__ = [
    "calculate_gain",
    "constant_",
    "dirac_",
    "eye_",
    "kaiming_normal_",
    "kaiming_uniform_",
    "normal_",
    "ones_",
    "orthogonal_",
    "sparse_",
    "trunc_normal_",
    "uniform_",
    "xavier_normal_",
    "xavier_uniform_",
    "zeros_",
]

_LINEAR = ("linear", "sigmoid", *(f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)))
_FAR_TAIL = 7  # beyond so many deviations, float64 cannot tell the distribution function from 1


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The factor that makes up for the variance that a nonlinearity takes away."""
    slope = 0.01 if param is None else param
    gains = {"tanh": 5 / 3, "relu": math.sqrt(2), "leaky_relu": math.sqrt(2 / (1 + slope**2)), "selu": 0.75}
    require_one_of("nonlinearity", nonlinearity, (*_LINEAR, *gains))
    return gains.get(nonlinearity, 1)


def _calculate_fan_in_and_fan_out(tensor: Tensor) -> tuple[int, int]:
    """Under PyTorch's private name, because many layers in the wild call it."""
    if tensor.ndim < 2:
        raise ArgumentError(f"a weight needs 2 or more dimensions, and its shape is {tuple(tensor.shape)}")
    outputs, inputs, *window = tensor.shape
    return inputs * math.prod(window), outputs * math.prod(window)


def _calculate_correct_fan(tensor: Tensor, mode: str) -> int:
    require_one_of("mode", mode, ("fan_in", "fan_out"))
    return _calculate_fan_in_and_fan_out(tensor)[mode == "fan_out"]


def _fill(tensor: Tensor, values: Any) -> Tensor:
    with no_grad():
        tensor[...] = values
    return tensor


def constant_(tensor: Tensor, val: float) -> Tensor:
    """Fill with `val`."""
    return _fill(tensor, val)


def zeros_(tensor: Tensor) -> Tensor:
    """Fill with zeros."""
    return _fill(tensor, 0)


def ones_(tensor: Tensor) -> Tensor:
    """Fill with ones."""
    return _fill(tensor, 1)


def eye_(tensor: Tensor) -> Tensor:
    """Fill a matrix with ones on its diagonal, and zeros elsewhere."""
    if tensor.ndim != 2:
        raise ArgumentError(f"eye_ needs a matrix, and the shape is {tuple(tensor.shape)}")
    return _fill(tensor, creation.eye(*tensor.shape))


def uniform_(tensor: Tensor, a: float = 0.0, b: float = 1.0, generator: Any = None) -> Tensor:
    """Fill with uniform draws between `a` and `b`."""
    with no_grad():
        tensor.uniform_(a, b, generator=generator)
    return tensor


def normal_(tensor: Tensor, mean: float = 0.0, std: float = 1.0, generator: Any = None) -> Tensor:
    """Fill with draws from a normal distribution."""
    with no_grad():
        tensor.normal_(mean, std, generator=generator)
    return tensor


def trunc_normal_(
    tensor: Tensor,
    mean: float = 0.0,
    std: float = 1.0,
    a: float = -2.0,
    b: float = 2.0,
    generator: Any = None,
) -> Tensor:
    """Normal values between a and b, by inverting the distribution function."""
    if max(a - mean, mean - b) > _FAR_TAIL * std:
        raise UnsupportedError(f"the range from {a} to {b} lies over {_FAR_TAIL} deviations from the mean")
    low, high = (math.erf((bound - mean) / (std * math.sqrt(2))) for bound in (a, b))
    drawn = uniform_(zeros(tensor.shape).double(), low, high, generator)
    return _fill(tensor, (drawn.erfinv() * (std * math.sqrt(2)) + mean).clamp(a, b))


def _uniform_with_std(tensor: Tensor, std: float, generator: Any) -> Tensor:
    return uniform_(tensor, -math.sqrt(3) * std, math.sqrt(3) * std, generator)


def _xavier_std(tensor: Tensor, gain: float) -> float:
    return gain * math.sqrt(2 / (sum(_calculate_fan_in_and_fan_out(tensor)) or 1))


def xavier_uniform_(tensor: Tensor, gain: float = 1.0, generator: Any = None) -> Tensor:
    """Uniform values with the variance of `xavier_normal_`."""
    return _uniform_with_std(tensor, _xavier_std(tensor, gain), generator)


def xavier_normal_(tensor: Tensor, gain: float = 1.0, generator: Any = None) -> Tensor:
    """Normal values with the variance `2 * gain**2 / (fan_in + fan_out)`."""
    return normal_(tensor, 0, _xavier_std(tensor, gain), generator)


def _kaiming_std(tensor: Tensor, slope: float, mode: str, nonlinearity: str) -> float:
    return calculate_gain(nonlinearity, slope) / math.sqrt(_calculate_correct_fan(tensor, mode) or 1)


def kaiming_uniform_(
    tensor: Tensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Any = None,
) -> Tensor:
    """Uniform values with the variance of `kaiming_normal_`."""
    return _uniform_with_std(tensor, _kaiming_std(tensor, a, mode, nonlinearity), generator)


def kaiming_normal_(
    tensor: Tensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Any = None,
) -> Tensor:
    """Normal values that keep the variance of activations, or for "fan_out", of gradients."""
    return normal_(tensor, 0, _kaiming_std(tensor, a, mode, nonlinearity), generator)


def orthogonal_(tensor: Tensor, gain: float = 1, generator: Any = None) -> Tensor:
    """Orthonormal rows or columns, whichever are fewer, with the axes after the first counted as one."""
    rows, columns = tensor.size(0), _calculate_fan_in_and_fan_out(tensor)[0]
    drawn = zeros(max(rows, columns), min(rows, columns), dtype=tensor.dtype if tensor.is_complex() else None)
    normal_(drawn, generator=generator)
    q, r = np.linalg.qr(np.array(drawn, np.complex128 if drawn.is_complex() else np.float64))
    q = q * np.sign(r.diagonal()) * gain  # without these signs, q would not be uniformly distributed
    return _fill(tensor, (q.T if rows < columns else q).reshape(tensor.shape))


def dirac_(tensor: Tensor, groups: int = 1) -> Tensor:
    """The weight of a convolution that passes on as many of each group's channels as it can."""
    if tensor.ndim not in (3, 4, 5) or len(tensor) % groups:
        raise ArgumentError(f"shape {tuple(tensor.shape)} is not that of a convolution with {groups} groups")
    outputs, inputs, *window = tensor.shape
    centre = (size // 2 for size in window)
    with no_grad():
        zeros_(tensor)[..., *centre] = creation.eye(outputs // groups, inputs).repeat(groups, 1)
    return tensor


def sparse_(tensor: Tensor, sparsity: float, std: float = 0.01, generator: Any = None) -> Tensor:
    """Normal values, of which the share `sparsity` in each column is zero."""
    if tensor.ndim != 2:
        raise ArgumentError(f"sparse_ needs a matrix, and the shape is {tuple(tensor.shape)}")
    order = uniform_(zeros(tensor.shape), generator=generator).argsort(0)
    return _fill(
        tensor, normal_(tensor, 0, std, generator).where(order >= math.ceil(sparsity * len(tensor)), 0)
    )


# Their older names.
constant, dirac, eye, normal, orthogonal, sparse = constant_, dirac_, eye_, normal_, orthogonal_, sparse_
kaiming_normal, kaiming_uniform, uniform = kaiming_normal_, kaiming_uniform_, uniform_
xavier_normal, xavier_uniform = xavier_normal_, xavier_uniform_


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        raise unknown_name(__name__, name, __all__)
