"""Random numbers: a hash of a seed, a draw counter and the element's position.

The seed and the counter are a tensor, so a compiled function draws afresh on each call, and draws what
the same code would uncompiled.
"""

import math
import secrets
from typing import Any

import numpy as np

from ..devices import check_device
from ..ir.context import setting
from ..ir.errors import ProgramError
from ..ir.primitives import elementwise as prim
from ..ir.primitives import reductions
from ..ir.primitives.memory import iota
from ..ir.sizes import Shape, product
from ..ir.types import DType, float32, float64, int64
from ..ir.value import Value
from ..tensors import Tensor, read, wrap
from .arguments import shape_of
from .arithmetic import require_none
from .creation import new, tensor, with_like
from .promotion import default, value_of, working
from .registry import function, method, op


def _signed(bits: int) -> int:
    return (bits + 2**63) % 2**64 - 2**63


_GOLDEN = _signed(0x9E3779B97F4A7C15)


def _shifted(x: Value, count: int) -> Value:
    return x >> count & (1 << 64 - count) - 1


def _mix(x: Value) -> Value:
    """The finalizer of SplitMix64."""
    x = (x ^ _shifted(x, 30)) * _signed(0xBF58476D1CE4E5B9)
    x = (x ^ _shifted(x, 27)) * _signed(0x94D049BB133111EB)
    return x ^ _shifted(x, 31)


class Generator:
    """A stream of random numbers. A seed does not give the numbers that it gives in PyTorch."""

    def __init__(self, device: Any = None) -> None:
        check_device(device)
        self._seed_and_counter = tensor([secrets.randbits(63), 0])

    def manual_seed(self, seed: int) -> "Generator":
        return self.set_state(tensor(np.array([_signed(int(seed)), 0])))

    def initial_seed(self) -> int:
        return int(self._seed_and_counter[0]) % 2**64

    def get_state(self) -> Tensor:
        return self._seed_and_counter.clone()  # type: ignore[no-any-return]

    def set_state(self, new_state: Tensor) -> "Generator":
        self._seed_and_counter.copy_(new_state)
        return self

    def _bits(self, shape: Shape) -> Value:
        with setting(recording=False):
            seed, counter = map(read, self._seed_and_counter)
            stream = _mix(_mix(seed) + counter * _GOLDEN)
            self._seed_and_counter[1] += 1
        stream.trail = ()
        return _mix(stream + iota(size=product(shape)).reshape(shape) * _GOLDEN)


default_generator = Generator()


@function()
def manual_seed(seed: int) -> Generator:
    return default_generator.manual_seed(seed)


def bits(shape: Shape, generator: Generator | None) -> Value:
    return (generator or default_generator)._bits(shape)


def _fraction(bits: Value, dtype: DType) -> Value:
    """In [0, 1), from the top bits."""
    digits = {"float16": 11, "bfloat16": 8, "float32": 24, "float64": 53}.get(dtype.name)
    if digits is None:
        raise ProgramError(f"this distribution needs a floating-point dtype, not {dtype.name}")
    return _shifted(bits, 64 - digits).cast(working(dtype)) * 2.0**-digits


def uniform(shape: Shape, dtype: DType = float32, generator: Generator | None = None) -> Value:
    return _fraction(bits(shape, generator), dtype)


def gaussian(shape: Shape, dtype: DType = float32, generator: Generator | None = None) -> Value:
    """By the Box-Muller transform."""
    first = bits(shape, generator)
    second = _mix(first) if dtype is float64 else first << 32
    radius = prim.sqrt(prim.log(1 - _fraction(first, working(dtype))) * -2)
    return radius * prim.cos(_fraction(second, working(dtype)) * (2 * math.pi))


def _sampler(name: str, draw: Any) -> None:
    def make(
        *sizes: Any, size: Any = None, generator: Any = None, dtype: DType | None = None, **options: Any
    ) -> Tensor:
        dtype = dtype or default.dtype
        return new(draw(shape_of(sizes or [size]), dtype, generator).cast(dtype), **options)

    make.__name__ = name
    with_like(make)


_sampler("rand", uniform)
_sampler("randn", gaussian)


def _integers(shape: Shape, low: int, high: int, generator: Generator | None) -> Value:
    if low >= high:
        raise ProgramError(f"there are no integers from {low} up to {high}")
    return prim.rem(_shifted(bits(shape, generator), 1), min(high - low, 2**63 - 1)) + low


@function()
def randint(
    *bounds_and_size: Any,
    low: int = 0,
    high: Any = None,
    size: Any = None,
    generator: Any = None,
    dtype: DType | None = None,
    **options: Any,
) -> Tensor:
    """`randint(high, size)` or `randint(low, high, size)`."""
    given = [*bounds_and_size, *(x for x in (high, size) if x is not None)]
    low, high, size = [low, *given][-3:]
    return new(_integers(shape_of([size]), low, high, generator).cast(dtype or int64), **options)


@function()
def randperm(n: int, *, generator: Any = None, dtype: DType = int64, **options: Any) -> Tensor:
    return new(reductions.argsort(bits(shape_of([n]), generator), axis=0).cast(dtype), **options)


@method()
def uniform_(self: Tensor, a: float = 0, b: float = 1, *, generator: Any = None) -> Tensor:
    drawn = uniform(self.shape, self.dtype, generator)
    return self.copy_(wrap(drawn * value_of(b - a, drawn.dtype) + value_of(a, drawn.dtype)))  # type: ignore[no-any-return]


@method()
def normal_(self: Tensor, mean: float = 0, std: float = 1, *, generator: Any = None) -> Tensor:
    return self.copy_(wrap(gaussian(self.shape, self.dtype, generator)) * std + mean)  # type: ignore[no-any-return]


@op()
def bernoulli(input: Tensor, p: Any = None, *, generator: Any = None) -> Tensor:
    chance = input.detach() if p is None else p
    return (wrap(uniform(input.shape, float32, generator)) < chance).to(input.dtype)  # type: ignore[no-any-return]


@method()
def bernoulli_(self: Tensor, p: Any = 0.5, *, generator: Any = None) -> Tensor:
    return self.copy_(bernoulli(self, p, generator=generator))  # type: ignore[no-any-return]


@op()
def multinomial(
    input: Tensor, num_samples: int, replacement: bool = False, *, generator: Any = None
) -> Tensor:
    if input.ndim not in (1, 2) or num_samples < 1 or (not replacement and num_samples > input.shape[-1]):
        raise ProgramError(f"cannot draw {num_samples} samples from weights of shape {tuple(input.shape)}")
    weights = input.detach().to(working(input.dtype))
    invalid = ~((weights >= 0) & (weights < math.inf)).all(-1) | (weights.sum(-1) <= 0)
    require_none(read(invalid), "multinomial needs weights that are finite, not negative and not all zero")
    if replacement or num_samples == 1:
        ends = weights.cumsum(-1)[..., None, :]
        drawn = wrap(uniform((*input.shape[:-1], num_samples, 1), weights.dtype, generator)) * ends[..., -1:]
        return ((ends > drawn) & (weights[..., None, :] > 0)).argmax(-1)  # type: ignore[no-any-return]
    # The winners of a race with exponential waiting times are a sample without replacement.
    waits = wrap(-prim.log1p(-uniform(input.shape, weights.dtype, generator))) / weights
    return wrap(reductions.argsort(read(waits), axis=input.ndim - 1).slice(input.ndim - 1, 0, num_samples))
