"""Padding as layers."""

from typing import Any, ClassVar

from ...core.tensor import Tensor
from ...ops.arguments import repeated
from .. import functional as F
from .layer import Layer


class _Pad(Layer):
    """A layer that pads the last axes."""

    _printed = "padding"
    _form: ClassVar[tuple[str, int]]  # the mode, and how many dimensions are padded
    value: float | None = None

    def __init__(self, padding: Any) -> None:
        self.padding = repeated(padding, 2 * self._form[1]) if isinstance(padding, int) else tuple(padding)

    def forward(self, input: Tensor) -> Tensor:
        return F.pad(input, self.padding, self._form[0], self.value)


class _ConstantPad(_Pad):
    """A layer that pads with one value."""

    def __init__(self, padding: Any, value: float) -> None:
        super().__init__(padding)
        self.value = value


class ConstantPad1d(_ConstantPad):
    """Pads a sequence with `value`."""

    _form = "constant", 1


class ConstantPad2d(_ConstantPad):
    """Pads an image with `value`."""

    _form = "constant", 2


class ConstantPad3d(_ConstantPad):
    """Pads a volume with `value`."""

    _form = "constant", 3


class ZeroPad1d(_Pad):
    """Pads a sequence with zeros."""

    _form = "constant", 1


class ZeroPad2d(_Pad):
    """Pads an image with zeros."""

    _form = "constant", 2


class ZeroPad3d(_Pad):
    """Pads a volume with zeros."""

    _form = "constant", 3


class ReflectionPad1d(_Pad):
    """Pads a sequence with its mirror image."""

    _form = "reflect", 1


class ReflectionPad2d(_Pad):
    """Pads an image with its mirror image."""

    _form = "reflect", 2


class ReflectionPad3d(_Pad):
    """Pads a volume with its mirror image."""

    _form = "reflect", 3


class ReplicationPad1d(_Pad):
    """Pads a sequence with copies of its edge."""

    _form = "replicate", 1


class ReplicationPad2d(_Pad):
    """Pads an image with copies of its edge."""

    _form = "replicate", 2


class ReplicationPad3d(_Pad):
    """Pads a volume with copies of its edge."""

    _form = "replicate", 3


class CircularPad1d(_Pad):
    """Pads a sequence with its opposite edge."""

    _form = "circular", 1


class CircularPad2d(_Pad):
    """Pads an image with its opposite edge."""

    _form = "circular", 2


class CircularPad3d(_Pad):
    """Pads a volume with its opposite edge."""

    _form = "circular", 3
