"""Layers that rearrange or resample their input."""

from collections.abc import Sequence
from typing import Any

from ...core.tensor import Tensor
from ...ops import views
from .. import functional as F
from .layer import Functional, Layer


class Flatten(Layer):
    """Merges a range of dimensions, by default all but the batch."""

    _printed = "start_dim= end_dim="

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        self.start_dim, self.end_dim = start_dim, end_dim

    def forward(self, input: Tensor) -> Tensor:
        return views.flatten(input, self.start_dim, self.end_dim)


class Unflatten(Layer):
    """Splits one dimension into several."""

    def __init__(self, dim: int, unflattened_size: Sequence[int]) -> None:
        self.dim, self.unflattened_size = dim, tuple(unflattened_size)

    def forward(self, input: Tensor) -> Tensor:
        return views.unflatten(input, self.dim, self.unflattened_size)


class Upsample(Functional, function=F.interpolate):
    """Resizes the dimensions after the channels."""


class UpsamplingNearest2d(Upsample):
    """`Upsample` in the mode "nearest"."""

    def __init__(self, size: Any = None, scale_factor: Any = None) -> None:
        super().__init__(size, scale_factor)


class UpsamplingBilinear2d(Upsample):
    """`Upsample` in the mode "bilinear", with aligned corners."""

    def __init__(self, size: Any = None, scale_factor: Any = None) -> None:
        super().__init__(size, scale_factor, "bilinear", True)


class PixelShuffle(Functional, function=F.pixel_shuffle):
    """Trades channels for resolution."""


class PixelUnshuffle(Functional, function=F.pixel_unshuffle):
    """Trades resolution for channels."""


class Unfold(Functional, function=F.unfold):
    """Each window of an image as a column."""


class Fold(Functional, function=F.fold):
    """Adds each column to its window of an image."""


class ChannelShuffle(Functional, function=F.channel_shuffle):
    """Interleaves the groups of channels."""
