"""Probability distributions, as in `torch.distributions`."""

from typing import TYPE_CHECKING, Any

from ..core.names import unknown_name
from . import kl as kl
from .bernoulli import Bernoulli
from .categorical import Categorical
from .distribution import Distribution, kl_divergence
from .independent import Independent
from .multivariate_normal import MultivariateNormal
from .normal import Normal
from .uniform import Uniform

__all__ = [
    "Bernoulli",
    "Categorical",
    "Distribution",
    "Independent",
    "MultivariateNormal",
    "Normal",
    "Uniform",
    "kl_divergence",
]


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        raise unknown_name(__name__, name, __all__)
