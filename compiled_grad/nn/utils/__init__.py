"""Gradient clipping and other helpers, as in `torch.nn.utils`."""

from typing import TYPE_CHECKING, Any

from ...core.names import unknown_name
from . import rnn
from .parameters import clip_grad_norm_, clip_grad_value_, parameters_to_vector, vector_to_parameters
from .reparametrize import spectral_norm, weight_norm

__all__ = [
    "clip_grad_norm_",
    "clip_grad_value_",
    "parameters_to_vector",
    "rnn",
    "spectral_norm",
    "vector_to_parameters",
    "weight_norm",
]


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        raise unknown_name(__name__, name, __all__)
