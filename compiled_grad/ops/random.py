"""Random numbers: a hash of a seed, a draw counter and the element's position.

The seed and the counter are a tensor, so a compiled function draws afresh on each call, and draws what
the same code would uncompiled.
"""

import math
import secrets
from functools import partial
from typing import Any

import numpy as np

from ..core.devices import check_device
from ..core.state import Region
from ..core.tensor import Tensor, read, state_of, wrap
from ..ir.context import context, setting
from ..ir.eager.blocks import blockwise
from ..ir.eager.checks import require_none
from ..ir.eager.value import Value, full
from ..ir.errors import ArgumentTypeError, ProgramError
from ..ir.primitives import elementwise as prim
from ..ir.primitives import reductions
from ..ir.primitives.memory import iota
from ..ir.sizes import Shape, Size, product
from ..ir.types import DType, float32, float64, int64
from .arguments import shape_of
from .convert import clone
from .creation import as_tensor, new, tensor, with_like
from .extremes import argmin
from .floats import finfo
from .promotion import default, floating, require_range, value_of, working
from .registry import function, op
from .sorting import insertion_points


def _signed(bits: int) -> int:
    return (bits + 2**63) % 2**64 - 2**63


_GOLDEN = _signed(0x9E3779B97F4A7C15)
_FIRST_FACTOR, _SECOND_FACTOR = _signed(0xBF58476D1CE4E5B9), _signed(0x94D049BB133111EB)


def _shifted(x: Value, count: int) -> Value:
    """A right shift that fills with zeros."""
    return (x >> count) & ((1 << (64 - count)) - 1)


_on_integers = partial(blockwise, dtypes=[int64])


@_on_integers
def _mix(x: Value) -> Value:
    """The finalizer of SplitMix64."""
    x = (x ^ _shifted(x, 30)) * _FIRST_FACTOR
    x = (x ^ _shifted(x, 27)) * _SECOND_FACTOR
    return x ^ _shifted(x, 31)


@_on_integers
def _element(stream: Value, position: Value) -> Value:
    return _mix(stream + position * _GOLDEN)


@_on_integers
def _stream(seed: Value, number: Value) -> Value:
    return _element(_mix(seed), number)


class Generator:
    """A stream of random numbers. A seed does not give the numbers that it gives in PyTorch."""

    def __init__(self, device: Any = None) -> None:
        check_device(device)
        if context.graph is None:
            self._seed_and_counter = tensor([secrets.randbits(63), 0])
        else:  # a seed that is chosen now would be the same on each call
            self._seed_and_counter = wrap(_seeds._bits((2,))) * tensor([1, 0])

    def manual_seed(self, seed: int) -> "Generator":
        """Begin the stream of this seed."""
        return self.set_state(tensor(np.array([_signed(int(seed)), 0])))

    def seed(self) -> int:
        """Seed from the operating system's randomness."""
        return self.manual_seed(secrets.randbits(63)).initial_seed()

    def initial_seed(self) -> int:
        """The seed that the stream began with."""
        return int(self._seed_and_counter[0]) % 2**64

    def get_state(self) -> Tensor:
        """A copy of the seed and of the count of draws."""
        return clone(self._seed_and_counter)

    def set_state(self, new_state: Tensor) -> "Generator":
        """Go back to where `get_state` was called."""
        if (given := state_of(as_tensor(new_state)).type) != ((2,), int64):
            raise ArgumentTypeError(f"a generator's state is the int64[2] that get_state gives, not {given}")
        self._seed_and_counter.copy_(new_state)
        return self

    def _bits(self, shape: Shape) -> Value:
        with setting(recording=False):
            state = state_of(self._seed_and_counter)
            seed, counter = (Value(state.variable.storage, state.layout.select(0, i)) for i in (0, 1))
            stream, following = _stream(seed, counter), counter + 1
            for example in context.examples:
                stream = _stream(stream, example())
            del counter  # or the write would keep a copy for it
            state.write(following, Region(state.layout.select(0, 1)))
        stream.trail = ()
        return _element(stream, iota(size=product(shape)).reshape(shape))


default_generator, _seeds = Generator(), Generator()


def default_state() -> Tensor:
    """The tensor that the default generator advances, and not a copy."""
    return default_generator._seed_and_counter


@function()
def manual_seed(seed: int) -> Generator:
    """Seed the default generator, for every device. The numbers are not PyTorch's."""
    return default_generator.manual_seed(seed)


@function()
def seed() -> int:
    """Seed the default generator from the operating system, and return the seed."""
    return default_generator.seed()


@function()
def initial_seed() -> int:
    """The seed of the default generator."""
    return default_generator.initial_seed()


@function()
def get_rng_state() -> Tensor:
    """A copy of the default generator's state."""
    return default_generator.get_state()


@function()
def set_rng_state(new_state: Tensor) -> None:
    """Put the default generator back to what `get_rng_state` returned."""
    default_generator.set_state(new_state)


def generator_or_default(given: Any) -> Generator:
    if given is not None and not isinstance(given, Generator):
        raise ArgumentTypeError(
            f"expected a compiled_grad.Generator, and got {type(given).__module__}.{type(given).__name__}",
            help="make one with compiled_grad.Generator().manual_seed(seed)",
        )
    return given or default_generator


def bits(shape: Shape, generator: Generator | None) -> Value:
    return generator_or_default(generator)._bits(shape)


def rehashed(bits: Value, number: Size) -> Value:
    """Other bits for each number, which take no further draw."""
    return _element(bits, full(number + 1, int64))


def fraction_of(bits: Value, dtype: DType) -> Value:
    """In [0, 1), from the top bits."""
    digits = {"float16": 11, "bfloat16": 8, "float32": 24, "float64": 53}.get(dtype.name)
    if digits is None:
        raise ProgramError(f"this distribution needs a floating-point dtype, not {dtype.name}")
    return _fraction(bits, digits=digits, dtype=working(dtype))


@_on_integers
def _fraction(bits: Value, *, digits: int, dtype: DType) -> Value:
    return prim.cast(_shifted(bits, 64 - digits), dtype=dtype) * 2.0**-digits


def uniform(shape: Shape, dtype: DType = float32, generator: Generator | None = None) -> Value:
    return fraction_of(bits(shape, generator), dtype)


def gaussian(shape: Shape, dtype: DType = float32, generator: Generator | None = None) -> Value:
    return gaussian_of(bits(shape, generator), dtype)


def gaussian_of(first: Value, dtype: DType) -> Value:
    return _box_muller(first, dtype=working(dtype))


@_on_integers
def _box_muller(first: Value, *, dtype: DType) -> Value:
    second = _mix(first) if dtype is float64 else first << 32
    radius = prim.sqrt(prim.log(1 - fraction_of(first, dtype)) * -2)
    return radius * prim.cos(fraction_of(second, dtype) * (2 * math.pi))


def _sampler(name: str, draw: Any, doc: str) -> None:
    def make(
        *sizes: Any, size: Any = None, generator: Any = None, dtype: DType | None = None, **options: Any
    ) -> Tensor:
        dtype = dtype or default.dtype
        return new(draw(shape_of(sizes or [size]), dtype, generator).cast(dtype), **options)

    make.__name__, make.__doc__ = name, doc
    with_like(make)


_sampler("rand", uniform, "Uniform draws from 0 up to 1.")
_sampler("randn", gaussian, "Draws from the standard normal distribution.")


def uniform_integers(shape: Shape, dtype: DType, low: int, high: int, generator: Generator | None) -> Value:
    if low >= high:
        raise ProgramError(f"there are no integers from {low} up to {high}")
    require_range(low, high - 1, dtype)
    return (prim.rem(_shifted(bits(shape, generator), 1), min(high - low, 2**63 - 1)) + low).cast(dtype)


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
    if len(given) not in (2, 3):
        raise ArgumentTypeError("randint takes (high, size) or (low, high, size)")
    low, high, size = [low, *given][-3:]
    return new(uniform_integers(shape_of([size]), dtype or int64, low, high, generator), **options)


@function()
def randperm(n: int, *, generator: Any = None, dtype: DType = int64, **options: Any) -> Tensor:
    """The integers below `n`, in random order."""
    return new(reductions.argsort(bits(shape_of([n]), generator), axis=0).cast(dtype), **options)


@function()
def randint_like(input: Tensor, *bounds: Any, dtype: DType | None = None, **options: Any) -> Tensor:
    """`randint_like(x, high)` or `randint_like(x, low, high)`."""
    order, options["device"] = state_of(input).layout.order, options.get("device") or input.device
    return randint(*bounds, size=input.shape, dtype=dtype or input.dtype, order=order, **options)


def waiting_times(shape: Shape, dtype: DType, generator: Generator | None) -> Value:
    """Exponentially distributed, and never 0, so that they can be divided by and their logarithm taken."""
    fraction = uniform(shape, working(dtype), generator)
    return -prim.log1p(-prim.maximum(fraction, finfo(fraction.dtype).eps / 2))


@op()
def multinomial(
    input: Tensor, num_samples: int, replacement: bool = False, *, generator: Any = None
) -> Tensor:
    """Draw `num_samples` indices from each row, in proportion to its weights."""
    if input.ndim not in (1, 2) or num_samples < 1 or (not replacement and num_samples > input.shape[-1]):
        raise ProgramError(f"cannot draw {num_samples} samples from weights of shape {tuple(input.shape)}")
    weights = input.detach().to(working(input.dtype))
    x, row = value_of(weights, floating(weights.dtype)), (input.ndim - 1,)
    invalid = reductions.amax(~((x >= 0) & (x < math.inf)), axes=row) | (x.sum(row) <= 0)
    require_none(invalid, "multinomial needs weights that are finite, not negative and not all zero")
    if replacement and num_samples > 1:
        # Rounding can move a parallel running sum at a zero weight, so there it repeats the end before.
        ends = read(weights.cumsum(-1).masked_fill(weights == 0, 0).cummax(-1).values)
        total = ends.slice(input.ndim - 1, input.shape[-1] - 1, 1)
        drawn = uniform((*input.shape[:-1], num_samples), weights.dtype, generator) * total
        return wrap(insertion_points(ends, drawn, right=True))
    # The winners of a race with exponential waiting times are a sample without replacement.
    waits = wrap(waiting_times(input.shape, weights.dtype, generator)) / weights
    if num_samples == 1:
        return argmin(waits, -1, keepdim=True)
    return wrap(reductions.argsort(read(waits), axis=input.ndim - 1).slice(input.ndim - 1, 0, num_samples))
