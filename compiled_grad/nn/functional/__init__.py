"""Layers as functions, as in `torch.nn.functional`."""

from typing import Any

from ...names import unknown_name
from ...ops.reductions import log_softmax, softmax
from .activations import dropout, gelu, relu
from .attention import scaled_dot_product_attention
from .convolution import conv1d, conv2d, conv3d
from .dense import embedding, linear
from .losses import cross_entropy, mse_loss, nll_loss
from .normalization import batch_norm, layer_norm
from .pooling import max_pool2d

__all__ = [
    "batch_norm",
    "conv1d",
    "conv2d",
    "conv3d",
    "cross_entropy",
    "dropout",
    "embedding",
    "gelu",
    "layer_norm",
    "linear",
    "log_softmax",
    "max_pool2d",
    "mse_loss",
    "nll_loss",
    "relu",
    "scaled_dot_product_attention",
    "softmax",
]


def __getattr__(name: str) -> Any:
    raise unknown_name("compiled_grad.nn.functional", name, __all__)
