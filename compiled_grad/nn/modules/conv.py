"""Convolutions as layers."""

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from ...core.options import require_one_of
from ...core.tensor import Tensor
from ...ir.errors import ArgumentError
from ...ir.types import DType
from ...ops.arguments import repeated
from .. import functional as F
from ..functional.windows import sliding
from .layer import Layer, new_parameter, reset_uniformly


class _ConvNd(Layer):
    """A convolution of any rank."""

    _printed = "in_channels out_channels kernel_size= stride="
    _rank: ClassVar[int]
    _convolve: ClassVar[Callable[..., Tensor]]

    def __init_subclass__(cls, function: Callable[..., Tensor] | None = None, rank: int = 0) -> None:
        if function:
            cls._convolve, cls._rank = staticmethod(function), rank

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
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: DType | None = None,
    ) -> None:
        require_one_of("padding_mode", padding_mode, ("zeros", "reflect", "replicate", "circular"))
        if groups < 1 or in_channels % groups or out_channels % groups:
            raise ArgumentError(
                f"{in_channels} and {out_channels} channels do not divide into {groups} groups"
            )
        self.in_channels, self.out_channels = in_channels, out_channels
        self.kernel_size, self.stride = repeated(kernel_size, self._rank), repeated(stride, self._rank)
        self.padding = padding if isinstance(padding, str) else repeated(padding, self._rank)
        self.dilation, self.groups, self.padding_mode = repeated(dilation, self._rank), groups, padding_mode
        self.weight = new_parameter(self._channel_axes() + self.kernel_size, device, dtype)
        self.bias = new_parameter([out_channels], device, dtype) if bias else None
        self.reset_parameters()

    def _channel_axes(self) -> tuple[int, int]:
        return self.out_channels, self.in_channels // self.groups

    def reset_parameters(self) -> None:
        """Give the parameters their initial values again."""
        reset_uniformly(math.prod(self.weight.shape[1:]), self.weight, self.bias)

    def forward(self, input: Tensor) -> Tensor:
        return self._conv_forward(input, self.weight, self.bias)

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Subclasses that change the weight call this, under PyTorch's name."""
        padding = self.padding
        if self.padding_mode != "zeros":
            windows = reversed(sliding(self.kernel_size, self.stride, padding, self.dilation))
            input = F.pad(input, [n for w in windows for n in (w.before, w.after)], self.padding_mode)
            padding = "valid"
        return type(self)._convolve(input, weight, bias, self.stride, padding, self.dilation, self.groups)


class _ConvTransposeNd(_ConvNd):
    """A transposed convolution of any rank."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        padding: Any = 0,
        output_padding: Any = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Any = 1,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: DType | None = None,
    ) -> None:
        require_one_of("padding_mode", padding_mode, ["zeros"])
        window = kernel_size, stride, padding, dilation
        super().__init__(in_channels, out_channels, *window, groups, bias, padding_mode, device, dtype)
        self.output_padding = repeated(output_padding, self._rank)

    def _channel_axes(self) -> tuple[int, int]:
        return self.in_channels, self.out_channels // self.groups

    def forward(self, input: Tensor, output_size: Sequence[int] | None = None) -> Tensor:
        extra = self.output_padding
        if output_size is not None:
            windows = sliding(self.kernel_size, self.stride, self.padding, self.dilation)
            sizes = zip(windows, input.shape[-self._rank :], output_size[-self._rank :])
            extra = tuple(wanted - window.span(given) for window, given, wanted in sizes)
        options = self.stride, self.padding, extra, self.groups, self.dilation
        return type(self)._convolve(input, self.weight, self.bias, *options)


class Conv1d(_ConvNd, function=F.conv1d, rank=1):
    """Slides learned filters over a sequence."""


class Conv2d(_ConvNd, function=F.conv2d, rank=2):
    """Slides learned filters over an image."""


class Conv3d(_ConvNd, function=F.conv3d, rank=3):
    """Slides learned filters over a volume."""


class ConvTranspose1d(_ConvTransposeNd, function=F.conv_transpose1d, rank=1):
    """The adjoint of `Conv1d`: a stride enlarges the result."""


class ConvTranspose2d(_ConvTransposeNd, function=F.conv_transpose2d, rank=2):
    """The adjoint of `Conv2d`: a stride enlarges the result."""


class ConvTranspose3d(_ConvTransposeNd, function=F.conv_transpose3d, rank=3):
    """The adjoint of `Conv3d`: a stride enlarges the result."""
