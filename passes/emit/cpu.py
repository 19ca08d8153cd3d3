"""The large ops that a CPU has kernels for."""

from functools import cache

from ..target import Target
from .attention import attention_kernels
from .fourier import fourier_kernel
from .quantized import QUANTIZED_PRODUCT


@cache
def with_kernels(target: Target) -> Target:
    return target._replace(kernels=(*attention_kernels(target), fourier_kernel(target), QUANTIZED_PRODUCT))
