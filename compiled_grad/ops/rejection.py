"""Samples that take a loop: gamma, binomial, Poisson and von Mises. Each round hashes the bits anew."""

import math
from collections.abc import Callable
from typing import Any

from ..core.tensor import Tensor, wrap
from ..ir.eager.checks import require_none
from ..ir.eager.value import Value, full, with_derivative
from ..ir.primitives.elementwise import (
    atan,
    exp,
    floor,
    log,
    log1p,
    maximum,
    scale,
    sqrt,
    where,
)
from ..ir.sizes import Size
from ..ir.types import bool_
from .floats import negated_where
from .iteration import anywhere, for_each
from .pointwise import differentiated
from .promotion import result_type, value_of, working
from .random import bits, fraction_of, gaussian_of, rehashed
from .reductions import require_float
from .registry import function
from .special import digamma
from .transcendental import gamma_tail, no_derivative
from .trigonometry import tan

_ROUNDS = 1 << 12  # enough to halve the largest float down to 1


def _accepted(propose: Callable[..., tuple[Value, Value]], seeds: Value, *parameters: Value) -> Value:
    """`propose` takes bits and the parameters, and gives a draw and whether to reject it."""

    def attempt(k: Size, is_open: Value, drawn: Value, seeds: Value, *parameters: Value) -> list[Value]:
        proposal, is_rejected = propose(rehashed(seeds, k), *parameters)
        return [is_open & is_rejected, where(is_open, proposal, drawn)]

    start = full(True, bool_, seeds.shape), full(0, parameters[0].dtype, seeds.shape)
    return for_each(_ROUNDS, attempt, *start, given=[seeds, *parameters], holds=anywhere)[1]


def _gamma_from_one(shape: Value, seeds: Value) -> Value:
    """Marsaglia and Tsang (2000), for a shape of 1 or more."""

    def propose(seeds: Value, d: Value) -> tuple[Value, Value]:
        normal = gaussian_of(seeds, d.dtype)
        step = normal / sqrt(9 * d)
        growth = step * (3 + step * (3 + step))  # of the cube, without the 1 that would swallow its digits
        limit = normal * normal / 2 + d * (3 * log1p(step) - growth)
        is_rejected = (step <= -1) | (log(1 - fraction_of(rehashed(seeds, 0), d.dtype)) > limit)
        return d * ((1 + step) * (1 + step) * (1 + step)), is_rejected

    return _accepted(propose, seeds, shape - 1 / 3)


@differentiated(*[lambda g: no_derivative("a gamma sample's gradient")] * 2)
def _gamma_slope(shape: Value, logarithm: Value) -> Value:
    """Of a draw's logarithm, at a constant quantile: Figurnov, Mohamed and Mnih (2018)."""
    is_lower, ratio, slope = gamma_tail(shape, exp(logarithm))
    return negated_where(is_lower, ratio * (logarithm - digamma(shape)) + slope)


def log_gamma_sample(concentration: Tensor) -> Tensor:
    """The logarithms of draws, which do not underflow. Gradients flow through them."""
    shape = value_of(concentration, working(concentration.dtype))
    plain, seeds = shape.with_step(None), bits(shape.shape, None)
    shrinking = log(1 - fraction_of(seeds, shape.dtype)) / plain
    drawn = log(_gamma_from_one(where(plain < 1, plain + 1, plain), seeds)) + where(plain < 1, shrinking, 0)
    return wrap(with_derivative("gamma", drawn, [shape], lambda g, x, out: scale(g, _gamma_slope(x, out))))


def _binomial(trials: Value, chance: Value, seeds: Value) -> Value:
    """The middle one of n uniform draws has a beta distribution, and settles half of the trials."""

    def halve(k: Size, trials: Value, chance: Value, count: Value, seeds: Value) -> list[Value]:
        rank = maximum(floor((trials + 1) / 2), 1)
        below = _gamma_from_one(rank, rehashed(seeds, 2 * k))
        middle = below / (below + _gamma_from_one(maximum(trials + 1 - rank, 1), rehashed(seeds, 2 * k + 1)))
        are_won = (trials > 0) & ((middle < chance) | (chance >= 1))
        chance = where(chance >= 1, chance, where(are_won, (chance - middle) / (1 - middle), chance / middle))
        return [where(are_won, trials - rank, rank - 1), chance, where(are_won, count + rank, count)]

    start = (x.expand(seeds.shape) for x in (trials, chance, full(0, chance.dtype)))
    return for_each(_ROUNDS, halve, *start, given=[seeds], holds=lambda trials, *_: anywhere(trials > 0))[2]


@function()
def binomial(count: Tensor, prob: Tensor, generator: Any = None) -> Tensor:
    """The numbers of successes in `count` trials, each of which has the probability `prob`."""
    require_float(dtype := result_type(count, prob), "binomial")
    trials, chance = (value_of(x.detach(), working(dtype)) for x in (count, prob))
    is_valid = (trials >= 0) & (trials < math.inf) & (chance >= 0) & (chance <= 1)
    require_none(~is_valid, "binomial needs finite counts of 0 or more, and probabilities between 0 and 1")
    return wrap(_binomial(floor(trials), chance, bits(is_valid.shape, generator)).cast(dtype))


@function()
def poisson(input: Tensor, generator: Any = None) -> Tensor:
    """Draws from Poisson distributions with these rates."""
    require_float(input.dtype, "poisson")
    rate, seeds = value_of(input.detach(), working(input.dtype)), bits(input.shape, generator)
    require_none(~((rate >= 0) & (rate < math.inf)), "poisson needs finite rates of 0 or more")

    def wait(k: Size, left: Value, count: Value, trials: Value, chance: Value, seeds: Value) -> list[Value]:
        """For several arrivals at once. If the last is too late, those before it are uniform up to it."""
        arrivals = maximum(floor(left * 0.875), 1)
        time = _gamma_from_one(arrivals, rehashed(seeds, k + 1))
        is_in_time, is_late = time < left, (time >= left) & (left > 0)
        ends = where(is_late, arrivals - 1, trials), where(is_late, left / time, chance)
        return [where(is_in_time, left - time, 0), where(is_in_time, count + arrivals, count), *ends]

    start = rate, *[full(0, rate.dtype, rate.shape)] * 3
    _, count, *rest = for_each(
        _ROUNDS, wait, *start, given=[seeds], holds=lambda left, *_: anywhere(left > 0)
    )
    return wrap((count + _binomial(rest[0], rest[1], rehashed(seeds, 0))).cast(input.dtype))


def von_mises_sample(concentration: Tensor) -> Tensor:
    """Angles around 0. The tangent of half of a proposal is Cauchy's, as with Best and Fisher (1979)."""

    def propose(seeds: Value, kappa: Value) -> tuple[Value, Value]:
        root = sqrt(1 + 4 * kappa * kappa)
        excess = (1 + 1 / (root + 2 * kappa)) / 2  # κ (r - 1), in their terms
        half = tan((fraction_of(seeds, kappa.dtype) - 0.5) * math.pi) * sqrt(excess / (excess + 2 * kappa))
        c = excess + 2 * kappa * (half * half / (1 + half * half))
        return 2 * atan(half), fraction_of(rehashed(seeds, 0), kappa.dtype) > c * exp(1 - c)

    kappa = value_of(concentration.detach(), working(concentration.dtype))
    return wrap(_accepted(propose, bits(kappa.shape, None), kappa).cast(concentration.dtype))
