"""Pooling."""

from typing import Any

from ...ir.primitives.elementwise import eq, ne, where
from ...ir.primitives.memory import iota
from ...ir.primitives.reductions import amax, amin
from ...ir.sizes import product
from ...ir.types import int32
from ...ir.value import Value, with_derivative
from ...ops.arguments import repeated
from ...tensors import Tensor, read, wrap
from .convolution import Window, channels_first, windows_of


def _first_largest(g: Value, x: Value, out: Value, axes: tuple[int, ...]) -> Value:
    window = x.shape[axes[0] :]
    tap = iota(size=product(window)).reshape(window).cast(int32)
    first = amin(where(eq(x, out) | ne(x, x), tap, product(window)), axes=axes)
    return where(eq(tap, first), g, 0)


def max_pool2d(
    input: Tensor, kernel_size: Any, stride: Any = None, padding: Any = 0, dilation: Any = 1
) -> Tensor:
    options = (repeated(x, 2) for x in (kernel_size, stride or kernel_size, dilation, padding, padding))
    patches = windows_of(read(input), list(map(Window, *options)), input.dtype.limits[0])
    largest = with_derivative(
        "max_pool", amax(patches.with_step(None), axes=(4, 5)), [patches], _first_largest, axes=(4, 5)
    )
    return wrap(channels_first(largest.reshape(largest.shape[:4]), 2))
