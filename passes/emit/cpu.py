"""The large ops that a CPU has kernels for."""

from functools import cache

from ..target import Target
from .attention import attention_kernels
from .complex_matrices import complex_kernels
from .fourier import fourier_kernel
from .quantized import QUANTIZED_PRODUCT
from .reflections import QR
from .scattered_maxima import SCATTER_MAXIMUM
from .small_matrices import small_matrix_kernels
from .spectra import EIGH, SVD
from .triangles import triangle_kernels


@cache
def with_kernels(target: Target) -> Target:
    return target._replace(
        kernels=(
            *attention_kernels(target),
            *small_matrix_kernels(target),
            *triangle_kernels(target),
            *complex_kernels(target),
            *(QR, EIGH, SVD),
            fourier_kernel(target),
            QUANTIZED_PRODUCT,
            SCATTER_MAXIMUM,
        )
    )
