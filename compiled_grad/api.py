"""The public names of the package."""

import math as _math

from . import (
    accelerator,
    amp,
    autograd,
    backends,
    compiler,
    cuda,
    distributed,
    distributions,
    fft,
    func,
    jit,
    linalg,
    nn,
    onnx,
    optim,
    serialization,
    signal,
    sparse,
    special,
    utils,
)
from . import random as random  # not in __all__, where it would hide Python's
from .amp import GradScaler, autocast, get_autocast_dtype, is_autocast_enabled
from .autograd.missing import why_no_grad
from .autograd.modes import (
    enable_grad,
    inference_mode,
    is_anomaly_enabled,
    is_grad_enabled,
    no_grad,
    on_overwrite,
    set_grad_enabled,
)
from .compiling.compiled import compile, trace
from .compiling.explain import explain
from .compiling.profiling import profile
from .control import cond, fori_loop, scan, while_loop
from .control.printing import print as print  # not in __all__, where it would hide Python's
from .core.devices import (
    device,
    get_default_device,
    get_float32_matmul_precision,
    get_num_threads,
    set_default_device,
    set_float32_matmul_precision,
    set_flush_denormal,
    set_num_interop_threads,
    set_num_threads,
    use_deterministic_algorithms,
)
from .core.tensor import Size, Tensor
from .exporting.capture import export
from .exporting.loader import load_module
from .func import vmap
from .importing import from_torch
from .ir.errors import Error
from .ir.types import TENSOR_DTYPES as _DTYPES
from .ir.types import DType as dtype
from .nn.functional import (  # PyTorch has these at the top too, with the same arguments
    adaptive_avg_pool1d,
    avg_pool1d,
    bilinear,
    celu,
    conv1d,
    conv2d,
    conv3d,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
    cosine_similarity,
    group_norm,
    hardshrink,
    layer_norm,
    max_pool1d,
    max_pool2d,
    max_pool3d,
    pairwise_distance,
    pdist,
    pixel_shuffle,
    pixel_unshuffle,
    prelu,
    relu_,
    rms_norm,
    selu,
    threshold,
)
from .nn.quantization import quantize
from .ops import FUNCTIONS as _FUNCTIONS
from .ops.assertions import _assert as _assert  # these three are private in PyTorch too
from .ops.assertions import _assert_async as _assert_async
from .ops.assertions import _check as _check
from .ops.convert import DTYPE_ALIASES as _DTYPE_ALIASES
from .ops.foreach import table as _foreach_table
from .ops.formats import layout, memory_format
from .ops.random import Generator, default_generator
from .serialization import load, save

__all__ = [
    "Error",
    "Generator",
    "GradScaler",
    "Size",
    "Tensor",
    "accelerator",
    "adaptive_avg_pool1d",
    "amp",
    "autocast",
    "autograd",
    "avg_pool1d",
    "backends",
    "bilinear",
    "celu",
    "compile",
    "compiler",
    "cond",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "cosine_similarity",
    "cuda",
    "default_generator",
    "device",
    "distributed",
    "distributions",
    "dtype",
    "enable_grad",
    "explain",
    "export",
    "fft",
    "fori_loop",
    "from_torch",
    "func",
    "get_autocast_dtype",
    "get_default_device",
    "get_float32_matmul_precision",
    "get_num_threads",
    "group_norm",
    "hardshrink",
    "inference_mode",
    "is_anomaly_enabled",
    "is_autocast_enabled",
    "is_grad_enabled",
    "jit",
    "layer_norm",
    "layout",
    "linalg",
    "load",
    "load_module",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
    "memory_format",
    "newaxis",
    "nn",
    "no_grad",
    "on_overwrite",
    "onnx",
    "optim",
    "pairwise_distance",
    "pdist",
    "pixel_shuffle",
    "pixel_unshuffle",
    "prelu",
    "profile",
    "quantize",
    "relu_",
    "rms_norm",
    "save",
    "scan",
    "selu",
    "serialization",
    "set_default_device",
    "set_float32_matmul_precision",
    "set_flush_denormal",
    "set_grad_enabled",
    "set_num_interop_threads",
    "set_num_threads",
    "signal",
    "sparse",
    "special",
    "threshold",
    "trace",
    "use_deterministic_algorithms",
    "utils",
    "vmap",
    "while_loop",
    "why_no_grad",
]

newaxis = None

_GENERATED = (
    _FUNCTIONS | _DTYPES | _DTYPE_ALIASES | {name: getattr(_math, name) for name in ("e", "inf", "nan", "pi")}
)
_GENERATED |= {constant.name: constant for constant in (*layout, *memory_format)}
globals().update(_GENERATED)
__all__ += list(_GENERATED)

FOREACH = _foreach_table()  # not in __all__, since PyTorch's names for them look private
globals().update(FOREACH)
