"""Activations as layers."""

from typing import Any

from ...core.tensor import Tensor
from ...ir.errors import ArgumentError
from ...ir.types import DType
from .. import functional as F
from .. import init
from .attention import MultiheadAttention as MultiheadAttention  # PyTorch has it here
from .layer import Functional, Layer, new_parameter


class ReLU(Functional, function=F.relu):
    """max(x, 0)."""


class ReLU6(Functional, function=F.relu6):
    """x, clipped to [0, 6]."""


class LeakyReLU(Functional, function=F.leaky_relu):
    """x, times `negative_slope` where it is negative."""

    _printed = "negative_slope="


class RReLU(Functional, function=F.rrelu):
    """A leaky ReLU whose slope is random while training."""

    _printed = "lower= upper="


class ELU(Functional, function=F.elu):
    """x, or alpha (exp(x) - 1) where it is negative."""

    _printed = "alpha="


class CELU(Functional, function=F.celu):
    """x, or alpha (exp(x / alpha) - 1) where it is negative."""


class SELU(Functional, function=F.selu):
    """An ELU scaled so that it keeps mean 0 and variance 1."""


class GELU(Functional, function=F.gelu):
    """x times the normal distribution function of x."""

    _printed = "approximate="


class SiLU(Functional, function=F.silu):
    """x sigmoid(x)."""


class Mish(Functional, function=F.mish):
    """x tanh(softplus(x))."""


class GLU(Functional, function=F.glu):
    """One half of a dimension times the sigmoid of the other."""


class Sigmoid(Functional, function=F.sigmoid):
    """1 / (1 + exp(-x))."""


class LogSigmoid(Functional, function=F.logsigmoid):
    """log(sigmoid(x)), without overflow."""


class Hardsigmoid(Functional, function=F.hardsigmoid):
    """x / 6 + 1 / 2, clipped to [0, 1]."""


class Hardswish(Functional, function=F.hardswish):
    """x hardsigmoid(x)."""


class Tanh(Functional, function=F.tanh):
    """The hyperbolic tangent."""


class Hardtanh(Functional, function=F.hardtanh):
    """x, clipped to [min_val, max_val]."""

    _printed = "min_val= max_val="


class Tanhshrink(Functional, function=F.tanhshrink):
    """x - tanh(x)."""


class Hardshrink(Functional, function=F.hardshrink):
    """x, or 0 within `lambd` of 0."""


class Softshrink(Functional, function=F.softshrink):
    """x, moved `lambd` towards 0 and no further."""


class Softplus(Functional, function=F.softplus):
    """log(1 + exp(beta x)) / beta."""

    _printed = "beta= threshold="


class Softsign(Functional, function=F.softsign):
    """x / (1 + abs(x))."""


class Threshold(Functional, function=F.threshold):
    """x above `threshold`, and `value` elsewhere."""


class Softmax(Functional, function=F.softmax):
    """exp(x), scaled to sum to 1 along `dim`."""


class Softmin(Functional, function=F.softmin):
    """softmax(-x)."""


class LogSoftmax(Functional, function=F.log_softmax):
    """log(softmax(x)), without overflow."""


class Softmax2d(Layer):
    """A softmax over the channels of an image."""

    def forward(self, input: Tensor) -> Tensor:
        if input.ndim not in (3, 4):
            raise ArgumentError(f"Softmax2d needs 3 or 4 dimensions, and the shape is {tuple(input.shape)}")
        return F.softmax(input, -3)


class PReLU(Layer):
    """A leaky ReLU that learns its slope, one in all or one for each channel."""

    _printed = "num_parameters="

    def __init__(
        self, num_parameters: int = 1, init: float = 0.25, device: Any = None, dtype: DType | None = None
    ) -> None:
        self.num_parameters, self.init = num_parameters, init
        self.weight = new_parameter([num_parameters], device, dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Give the parameters their initial values again."""
        init.constant_(self.weight, self.init)

    def forward(self, input: Tensor) -> Tensor:
        return F.prelu(input, self.weight)
