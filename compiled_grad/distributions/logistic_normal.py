from typing import Any

from .constraints import simplex
from .normal import Normal
from .transformed_distribution import TransformedDistribution
from .transforms import StickBreakingTransform


class LogisticNormal(TransformedDistribution):
    """Probabilities of classes, by breaking a stick at normal draws."""

    arg_constraints, support = Normal.arg_constraints, simplex

    def __init__(self, loc: Any, scale: Any, validate_args: bool | None = None) -> None:
        normal = Normal(loc, scale, validate_args)
        normal = normal if normal.batch_shape else normal.expand([1])
        super().__init__(normal, StickBreakingTransform(), validate_args)
        self.loc, self.scale = normal.loc, normal.scale
