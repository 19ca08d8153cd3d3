"""Optimizers, as in `torch.optim`."""

from typing import Any

from ..names import unknown_name
from .adam import Adam, AdamW
from .optimizer import Optimizer
from .sgd import SGD

__all__ = ["SGD", "Adam", "AdamW", "Optimizer"]


def __getattr__(name: str) -> Any:
    raise unknown_name("compiled_grad.optim", name, __all__)
