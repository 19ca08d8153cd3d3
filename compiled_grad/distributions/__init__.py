"""Probability distributions, as in `torch.distributions`."""

from typing import Any

from ..names import unknown_name
from .categorical import Categorical
from .distribution import Distribution, kl_divergence
from .normal import Normal

__all__ = ["Categorical", "Distribution", "Normal", "kl_divergence"]


def __getattr__(name: str) -> Any:
    raise unknown_name(__name__, name, __all__)
