"""Pooling as layers."""

from typing import Any

from ...core.tensor import Tensor
from .. import functional as F
from .layer import Functional


class _MaxPool(Functional):
    """Max pooling of any rank."""

    _printed = "kernel_size= stride= padding= dilation= ceil_mode="

    def __init__(
        self,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        dilation: Any = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
    ) -> None:
        super().__init__(kernel_size, stride or kernel_size, padding, dilation, ceil_mode, return_indices)


class _AvgPool(Functional):
    """Average pooling of any rank."""

    _printed = "kernel_size= stride= padding="

    def __init__(self, kernel_size: Any, stride: Any = None, *args: Any, **keywords: Any) -> None:
        super().__init__(kernel_size, stride or kernel_size, *args, **keywords)


class _MaxUnpool(Functional):
    """Max unpooling of any rank."""

    _printed = "kernel_size= stride= padding="

    def __init__(self, kernel_size: Any, stride: Any = None, padding: Any = 0) -> None:
        super().__init__(kernel_size, stride or kernel_size, padding)

    def forward(self, input: Tensor, indices: Tensor, output_size: Any = None) -> Any:
        return type(self)._function(input, indices, self.kernel_size, self.stride, self.padding, output_size)


class MaxPool1d(_MaxPool, function=F.max_pool1d):
    """The largest element in each window of a sequence."""


class MaxPool2d(_MaxPool, function=F.max_pool2d):
    """The largest element in each window of an image."""


class MaxPool3d(_MaxPool, function=F.max_pool3d):
    """The largest element in each window of a volume."""


class AvgPool1d(_AvgPool, function=F.avg_pool1d):
    """The mean of each window of a sequence."""


class AvgPool2d(_AvgPool, function=F.avg_pool2d):
    """The mean of each window of an image."""


class AvgPool3d(_AvgPool, function=F.avg_pool3d):
    """The mean of each window of a volume."""


class AdaptiveMaxPool1d(Functional, function=F.adaptive_max_pool1d):
    """The maxima of `output_size` windows that cover a sequence."""


class AdaptiveMaxPool2d(Functional, function=F.adaptive_max_pool2d):
    """The maxima of `output_size` windows that cover an image."""


class AdaptiveMaxPool3d(Functional, function=F.adaptive_max_pool3d):
    """The maxima of `output_size` windows that cover a volume."""


class AdaptiveAvgPool1d(Functional, function=F.adaptive_avg_pool1d):
    """The means of `output_size` windows that cover a sequence."""


class AdaptiveAvgPool2d(Functional, function=F.adaptive_avg_pool2d):
    """The means of `output_size` windows that cover an image."""


class AdaptiveAvgPool3d(Functional, function=F.adaptive_avg_pool3d):
    """The means of `output_size` windows that cover a volume."""


class LPPool1d(Functional, function=F.lp_pool1d):
    """The norm of each window of a sequence."""


class LPPool2d(Functional, function=F.lp_pool2d):
    """The norm of each window of an image."""


class LPPool3d(Functional, function=F.lp_pool3d):
    """The norm of each window of a volume."""


class FractionalMaxPool2d(Functional, function=F.fractional_max_pool2d):
    """The maxima of windows at random steps over an image."""


class FractionalMaxPool3d(Functional, function=F.fractional_max_pool3d):
    """The maxima of windows at random steps over a volume."""


class MaxUnpool1d(_MaxUnpool, function=F.max_unpool1d, inputs=2):
    """Puts the maxima of a sequence back, among zeros."""


class MaxUnpool2d(_MaxUnpool, function=F.max_unpool2d, inputs=2):
    """Puts the maxima of an image back, among zeros."""


class MaxUnpool3d(_MaxUnpool, function=F.max_unpool3d, inputs=2):
    """Puts the maxima of a volume back, among zeros."""
