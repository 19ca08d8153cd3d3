from typing import Any

from ..core.tensor import Tensor
from .constraints import positive
from .distribution import derived
from .normal import Normal
from .transformed_distribution import TransformedDistribution
from .transforms import ExpTransform


class LogNormal(TransformedDistribution):
    """The exponential of a normal draw."""

    arg_constraints, support = Normal.arg_constraints, positive

    def __init__(self, loc: Any, scale: Any, validate_args: bool | None = None) -> None:
        normal = Normal(loc, scale, validate_args)
        super().__init__(normal, ExpTransform(), validate_args)
        self.loc, self.scale = normal.loc, normal.scale

    mean = derived(lambda self: (self.loc + self.scale**2 / 2).exp())
    mode = derived(lambda self: (self.loc - self.scale**2).exp())
    variance = derived(lambda self: (self.scale**2).expm1() * self.mean**2)

    def entropy(self) -> Tensor:
        return self.base_dist.entropy() + self.loc
