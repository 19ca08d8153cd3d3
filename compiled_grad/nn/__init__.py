"""Modules and layers, as in `torch.nn`."""

from typing import Any

from ..names import unknown_name
from . import functional, init
from .activations import GELU, Identity, ReLU, Sigmoid, Tanh
from .containers import ModuleList, Sequential
from .layers import Conv2d, Dropout, Embedding, LayerNorm, Linear
from .module import Module
from .parameter import Parameter

__all__ = [
    "GELU",
    "Conv2d",
    "Dropout",
    "Embedding",
    "Identity",
    "LayerNorm",
    "Linear",
    "Module",
    "ModuleList",
    "Parameter",
    "ReLU",
    "Sequential",
    "Sigmoid",
    "Tanh",
    "functional",
    "init",
]


def __getattr__(name: str) -> Any:
    raise unknown_name("compiled_grad.nn", name, __all__)
