"""Samples of distributions that have parameters."""

import math
from typing import Any

from ..core.tensor import Tensor, wrap
from ..ir.eager.checks import require_none
from ..ir.eager.value import Value
from ..ir.errors import ArgumentTypeError, ProgramError
from ..ir.primitives import elementwise as prim
from ..ir.sizes import Shape
from ..ir.types import DType, broadcast_shapes, float32, limits_of
from .arguments import shape_of
from .creation import new
from .floats import finfo
from .promotion import floating, result_type, value_of, working
from .random import Generator, gaussian, uniform, uniform_integers, waiting_times
from .registry import function, method, op
from .trigonometry import tan
from .writes import copy_


@function()
def normal(
    mean: Any = 0.0,
    std: Any = 1.0,
    size: Any = None,
    *,
    generator: Any = None,
    dtype: DType | None = None,
    **options: Any,
) -> Tensor:
    """Draws from normal distributions.

    The result has no history: to differentiate a sample, write `mean + std * randn_like(std)`.
    """
    shapes = [x.shape for x in (mean, std) if isinstance(x, Tensor)]
    if bool(shapes) == (size is not None):
        raise ArgumentTypeError("normal needs either a tensor for mean or std, or a size")
    dtype = dtype or floating(result_type(mean, std))
    shape = broadcast_shapes(*shapes) if shapes else shape_of([size])
    return new(_normal(shape, dtype, mean, std, generator).cast(dtype), **options)


def _normal(shape: Shape, dtype: DType, mean: Any, std: Any, generator: Generator | None) -> Value:
    centre, spread = (value_of(x, working(dtype)) for x in (mean, std))
    if isinstance(std, Tensor) or std < 0:
        require_none(spread < 0, "a standard deviation cannot be negative")
    return gaussian(shape, dtype, generator) * spread + centre


def _require(holds: bool, name: str, condition: str) -> None:
    if not holds:
        raise ProgramError(f"{name} needs {condition}")


@method()
def uniform_(self: Tensor, start: float = 0, /, to: float = 1, *, generator: Any = None) -> Tensor:
    """Fill with uniform draws, by default from 0 up to 1."""
    _require(start <= to, "uniform_", "its lower bound first")
    fraction = uniform(self.shape, self.dtype, generator)
    low, high = (value_of(x, self.dtype) for x in (start, to))
    width, origin = (value_of(x, fraction.dtype) for x in (to - start, start))
    drawn = (fraction * width + origin).cast(self.dtype)
    return copy_(self, wrap(prim.where(drawn < high, drawn, low)))  # rounding can reach the open end


@method()
def normal_(self: Tensor, mean: float = 0, std: float = 1, *, generator: Any = None) -> Tensor:
    """Fill with draws from a normal distribution."""
    return copy_(self, wrap(_normal(self.shape, self.dtype, mean, std, generator)))


@method()
def log_normal_(self: Tensor, mean: float = 1, std: float = 2, *, generator: Any = None) -> Tensor:
    """Fill with draws whose logarithms have this mean and standard deviation."""
    _require(std > 0, "log_normal_", "a positive std")
    return copy_(self, wrap(prim.exp(_normal(self.shape, self.dtype, mean, std, generator))))


@method()
def exponential_(self: Tensor, lambd: float = 1, *, generator: Any = None) -> Tensor:
    """Fill with draws from an exponential distribution of the rate `lambd`."""
    _require(lambd > 0, "exponential_", "a positive rate")
    return copy_(self, wrap(waiting_times(self.shape, self.dtype, generator)) / lambd)


@method()
def cauchy_(self: Tensor, median: float = 0, sigma: float = 1, *, generator: Any = None) -> Tensor:
    """Fill with draws from a Cauchy distribution."""
    _require(sigma > 0, "cauchy_", "a positive sigma")
    angle = (uniform(self.shape, working(self.dtype), generator) - 0.5) * math.pi
    return copy_(self, wrap(tan(angle)) * sigma + median)


@method()
def geometric_(self: Tensor, p: float, *, generator: Any = None) -> Tensor:
    """Fill with the numbers of trials up to a first success, whose probability is `p`."""
    _require(0 < p < 1, "geometric_", "p between 0 and 1")
    waits = waiting_times(self.shape, float32, generator)
    return copy_(self, wrap(-prim.floor(waits / prim.log1p(-value_of(p, float32)))))


@method()
def random_(self: Tensor, *bounds: Any, to: int | None = None, generator: Any = None) -> Tensor:
    """`random_(to)` or `random_(from, to)`. By default, as far as the dtype holds every integer."""
    given: tuple[Any, ...] = bounds if bounds and to is None else (*bounds, to)
    low, high = [0, *given][-2:]
    if high is None:
        largest = 2 / finfo(self.dtype).eps if self.dtype.is_floating_point else limits_of(self.dtype)[1]
        high = int(largest) + 1
    return copy_(self, wrap(uniform_integers(self.shape, self.dtype, low, high, generator)))


@op()
def bernoulli(input: Tensor, p: Any = None, *, generator: Any = None) -> Tensor:
    """Ones with the given probabilities, and otherwise zeros."""
    chance = value_of(input if p is None else p, float32)
    require_none(~((chance >= 0) & (chance <= 1)), "bernoulli needs probabilities between 0 and 1")
    return wrap((uniform(input.shape, float32, generator) < chance).cast(input.dtype))


@method()
def bernoulli_(self: Tensor, p: Any = 0.5, *, generator: Any = None) -> Tensor:
    """Fill with ones at the probability `p`, and otherwise zeros."""
    return copy_(self, bernoulli(self, p, generator=generator))
