"""Norms that take their statistics from each sample."""

from collections.abc import Sequence
from typing import Any

from ...core.tensor import Tensor
from ...ir.errors import ArgumentError
from ...ir.types import DType
from ...ops.arguments import integers
from .. import functional as F
from .. import init
from ..parameter import Parameter
from .layer import Functional, Layer, new_parameter


class Affine(Layer):
    """The scale and shift that a norm learns."""

    def __init__(
        self, shape: Sequence[int], affine: bool, bias: bool, device: Any, dtype: DType | None
    ) -> None:
        self.weight: Parameter | Any = new_parameter(shape, device, dtype) if affine else None
        self.bias: Parameter | Any = new_parameter(shape, device, dtype) if affine and bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Give the parameters their initial values again."""
        for parameter, value in ((self.weight, 1), (self.bias, 0)):
            if parameter is not None:
                init.constant_(parameter, value)


class LayerNorm(Affine):
    """Normalizes over the last dimensions."""

    _printed = "normalized_shape eps= elementwise_affine= bias="

    def __init__(
        self,
        normalized_shape: Any,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: Any = None,
        dtype: DType | None = None,
    ) -> None:
        self.normalized_shape, self.eps = integers([normalized_shape]), eps
        self.elementwise_affine = elementwise_affine
        super().__init__(self.normalized_shape, elementwise_affine, bias, device, dtype)

    def forward(self, input: Tensor) -> Tensor:
        return F.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(Affine):
    """Divides by the root mean square over the last dimensions."""

    _printed = "normalized_shape eps= elementwise_affine="

    def __init__(
        self,
        normalized_shape: Any,
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: Any = None,
        dtype: DType | None = None,
    ) -> None:
        self.normalized_shape, self.eps = integers([normalized_shape]), eps
        self.elementwise_affine = elementwise_affine
        super().__init__(self.normalized_shape, elementwise_affine, False, device, dtype)

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.normalized_shape, self.weight, self.eps)


class GroupNorm(Affine):
    """Normalizes over each group of channels."""

    _printed = "num_groups num_channels eps= affine= bias="

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: Any = None,
        dtype: DType | None = None,
        *,
        bias: bool = True,
    ) -> None:
        if num_groups < 1 or num_channels % num_groups:
            raise ArgumentError(f"{num_channels} channels do not divide into {num_groups} groups")
        self.num_groups, self.num_channels, self.eps, self.affine = num_groups, num_channels, eps, affine
        super().__init__([num_channels], affine, bias, device, dtype)

    def forward(self, input: Tensor) -> Tensor:
        return F.group_norm(input, self.num_groups, self.weight, self.bias, self.eps)


class LocalResponseNorm(Functional, function=F.local_response_norm):
    """Divides by a power of the mean square of the neighbouring channels."""
