"""Gradient clipping and other helpers, as in `torch.nn.utils`."""

from typing import Any

from ...names import unknown_name
from . import rnn
from .parameters import clip_grad_norm_, clip_grad_value_, parameters_to_vector, vector_to_parameters

__all__ = ["clip_grad_norm_", "clip_grad_value_", "parameters_to_vector", "rnn", "vector_to_parameters"]


def __getattr__(name: str) -> Any:
    raise unknown_name(__name__, name, __all__)
