from typing import Any

from ..ops.arguments import repeated
from ..ops.creation import ones, zeros
from ..tensors import Tensor
from . import functional as F
from .module import Module
from .parameter import Parameter


def _uniform(fan_in: int, *shape: int) -> Parameter:
    return Parameter(zeros(shape).uniform_(-(fan_in**-0.5), fan_in**-0.5))


class Linear(Module):
    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        self.weight = _uniform(in_features, out_features, in_features)
        self.bias = _uniform(in_features, out_features) if bias else None

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(input, self.weight, self.bias)


class Conv2d(Module):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        bias: bool = True,
    ) -> None:
        self.stride, self.padding, self.dilation, self.groups = stride, padding, dilation, groups
        height, width = repeated(kernel_size, 2)
        fan_in = in_channels // groups * height * width
        self.weight = _uniform(fan_in, out_channels, in_channels // groups, height, width)
        self.bias = _uniform(fan_in, out_channels) if bias else None

    def forward(self, input: Tensor) -> Tensor:
        return F.conv2d(input, self.weight, self.bias, self.stride, self.padding, self.dilation, self.groups)


class Embedding(Module):
    def __init__(self, num_embeddings: int, embedding_dim: int) -> None:
        self.weight = Parameter(zeros(num_embeddings, embedding_dim).normal_())

    def forward(self, input: Tensor) -> Tensor:
        return F.embedding(input, self.weight)


class LayerNorm(Module):
    def __init__(self, normalized_shape: Any, eps: float = 1e-5) -> None:
        self.weight, self.bias = Parameter(ones(normalized_shape)), Parameter(zeros(normalized_shape))
        self.eps = eps

    def forward(self, input: Tensor) -> Tensor:
        return F.layer_norm(input, self.weight.shape, self.weight, self.bias, self.eps)


class Dropout(Module):
    def __init__(self, p: float = 0.5) -> None:
        self.p = p

    def forward(self, input: Tensor) -> Tensor:
        return F.dropout(input, self.p, self.training)
