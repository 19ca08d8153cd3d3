"""Kullback-Leibler divergences."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from ..core.tensor import Tensor, read
from ..ir.eager.checks import require_none
from ..ir.errors import ArgumentError, UnsupportedError
from ..nn.functional import logsigmoid
from ..ops.creation import as_tensor
from .bernoulli import Bernoulli
from .beta import Beta
from .binomial import Binomial
from .categorical import Categorical
from .cauchy import Cauchy
from .continuous_bernoulli import ContinuousBernoulli
from .dirichlet import Dirichlet
from .distribution import ByChance, Distribution
from .exponential import Exponential
from .gamma import Gamma
from .geometric import Geometric
from .gumbel import Gumbel
from .half_normal import HalfNormal
from .independent import Independent
from .inverse_gamma import InverseGamma
from .laplace import Laplace
from .lowrank_multivariate_normal import LowRankMultivariateNormal
from .multivariate_normal import MultivariateNormal
from .normal import Normal
from .one_hot_categorical import OneHotCategorical
from .pareto import Pareto
from .poisson import Poisson
from .transformed_distribution import TransformedDistribution
from .uniform import Uniform
from .utils import sum_last

__all__ = ["kl_divergence", "register_kl"]
F = TypeVar("F", bound=Callable[[Any, Any], Tensor])
_RULES: dict[tuple[type, type], Callable[[Any, Any], Tensor]] = {}


def register_kl(type_p: type, type_q: type) -> Callable[[F], F]:
    """Decorates the function that `kl_divergence` calls for these two classes, and their subclasses."""

    def register(rule: F) -> F:
        _RULES[type_p, type_q] = rule
        return rule

    return register


def kl_divergence(p: Distribution, q: Distribution) -> Tensor:
    """The Kullback-Leibler divergence KL(p || q), by the rule for the nearest classes."""
    for pair in itertools.product(type(p).__mro__, type(q).__mro__):
        if pair in _RULES:
            return _RULES[pair](p, q)
    raise UnsupportedError(
        f"there is no divergence of a {type(p).__name__} from a {type(q).__name__}",
        help="give one with register_kl, or average p.log_prob(x) - q.log_prob(x) over samples of p",
    )


def _for(kinds: Sequence[type], others: Sequence[type]) -> Callable[[F], F]:
    def register(rule: F) -> F:
        _RULES.update(dict.fromkeys(itertools.product(kinds, others), rule))
        return rule

    return register


def _of_masses(p: Tensor, q: Tensor, log_ratios: Tensor) -> Tensor:
    return p * log_ratios.where(q > 0, math.inf).where(p > 0, 0)


@register_kl(Categorical, Categorical)
@register_kl(OneHotCategorical, OneHotCategorical)
def _classes(p: Categorical, q: Categorical) -> Tensor:
    return _of_masses(p.probs, q.probs, p.logits - q.logits).sum(-1)


@register_kl(Bernoulli, Bernoulli)
def _coins(p: ByChance, q: ByChance) -> Tensor:
    heads = _of_masses(p.probs, q.probs, logsigmoid(p.logits) - logsigmoid(q.logits))
    return heads + _of_masses(1 - p.probs, 1 - q.probs, logsigmoid(-p.logits) - logsigmoid(-q.logits))


@register_kl(Geometric, Geometric)
def _geometric(p: Geometric, q: Geometric) -> Tensor:
    return _coins(p, q) / p.probs


@register_kl(Binomial, Binomial)
def _binomial(p: Binomial, q: Binomial) -> Tensor:
    require_none(
        read(p.total_count < q.total_count), "there is no divergence from a Binomial with more trials"
    )
    return (p.total_count * _coins(p, q)).where(p.total_count == q.total_count, math.inf)


@register_kl(Poisson, Poisson)
def _poisson(p: Poisson, q: Poisson) -> Tensor:
    return p.rate.xlogy(p.rate / q.rate) - p.rate + q.rate


@register_kl(Normal, Normal)
@register_kl(HalfNormal, HalfNormal)
def _normal(p: Normal, q: Normal) -> Tensor:
    ratio, gap = p.scale / q.scale, (p.mode - q.mode) / q.scale
    return (ratio**2 + gap**2 - 1) / 2 - ratio.log()


@_for([MultivariateNormal, LowRankMultivariateNormal], [MultivariateNormal, LowRankMultivariateNormal])
def _multivariate(p: MultivariateNormal, q: MultivariateNormal) -> Tensor:
    return q._whitened_square(p.scale_tril) / 2 - q.log_prob(p.loc) - p.entropy()


@register_kl(Dirichlet, Dirichlet)
def _dirichlet(p: Dirichlet, q: Dirichlet) -> Tensor:
    return p._cross_entropy(q) - p.entropy()


@register_kl(Beta, Beta)
def _beta(p: Beta, q: Beta) -> Tensor:
    return _dirichlet(p._dirichlet, q._dirichlet)


@register_kl(Cauchy, Cauchy)
def _cauchy(p: Cauchy, q: Cauchy) -> Tensor:
    return (((p.scale - q.scale) ** 2 + (p.loc - q.loc) ** 2) / (4 * p.scale * q.scale)).log1p()


@register_kl(Laplace, Laplace)
def _laplace(p: Laplace, q: Laplace) -> Tensor:
    ratio, gap = p.scale / q.scale, (p.loc - q.loc).abs()
    return gap / q.scale + ratio * (-gap / p.scale).exp() - 1 - ratio.log()


@register_kl(Gumbel, Gumbel)
def _gumbel(p: Gumbel, q: Gumbel) -> Tensor:
    gap: Tensor = p.mean - q.loc
    tail = ((q.loc - p.loc) / q.scale + (1 + p.scale / q.scale).lgamma()).exp()
    return q.scale.log() + gap / q.scale + tail - p.entropy()


@register_kl(Pareto, Pareto)
def _pareto(p: Pareto, q: Pareto) -> Tensor:
    ratio = q.alpha / p.alpha
    return (q.alpha * (p.scale / q.scale).log() - ratio.log() + ratio - 1).where(p.scale >= q.scale, math.inf)


@_for([Beta, ContinuousBernoulli, Uniform], [Uniform])
def _from_uniform(p: Distribution, q: Uniform) -> Tensor:
    is_within = (q.low <= p.support.lower_bound) & (q.high >= p.support.upper_bound)
    return (q.entropy() - p.entropy()).where(is_within, math.inf)


# The logarithms of these densities are linear or quadratic, so that a few moments give their means.


@_for([Beta, ContinuousBernoulli, Exponential, Gamma, Gumbel, Laplace, Pareto, Uniform], [Normal])
def _from_normal(p: Distribution, q: Normal) -> Tensor:
    return (p.variance + (p.mean - q.loc) ** 2) / (2 * q.variance) + q.entropy() - 0.5 - p.entropy()


@_for([Beta, ContinuousBernoulli, Exponential, Gamma, Pareto, Uniform], [Exponential])
def _from_exponential(p: Distribution, q: Exponential) -> Tensor:
    return (-q._log_prob(p.mean) - p.entropy()).masked_fill(as_tensor(p.support.lower_bound < 0), math.inf)


@register_kl(ContinuousBernoulli, ContinuousBernoulli)
@register_kl(Beta, ContinuousBernoulli)
def _from_continuous_bernoulli(p: Distribution, q: ContinuousBernoulli) -> Tensor:
    return -q._log_prob(p.mean) - p.entropy()


@_for([Exponential, Gamma], [Gamma])
def _from_gamma(p: Exponential | Gamma, q: Gamma) -> Tensor:
    logarithm: Tensor = (p.mean * p.rate).digamma() - p.rate.log()
    a = q.concentration
    return a.lgamma() - a * q.rate.log() - (a - 1) * logarithm + q.rate * as_tensor(p.mean) - p.entropy()


@register_kl(Independent, Independent)
def _independent(p: Independent, q: Independent) -> Tensor:
    if p.reinterpreted_batch_ndims != q.reinterpreted_batch_ndims:
        raise ArgumentError("there is no divergence between events of different ranks")
    return sum_last(kl_divergence(p.base_dist, q.base_dist), p.reinterpreted_batch_ndims)


@register_kl(TransformedDistribution, TransformedDistribution)
def _transformed(p: TransformedDistribution, q: TransformedDistribution) -> Tensor:
    if (
        p.transforms != q.transforms
        or not all(x.bijective for x in p.transforms)
        or p.event_shape != q.event_shape
    ):
        raise UnsupportedError("there is no divergence unless both distributions have the same bijections")
    return kl_divergence(p.base_dist, q.base_dist)


@register_kl(InverseGamma, InverseGamma)
def _inverse_gamma(p: InverseGamma, q: InverseGamma) -> Tensor:
    return _from_gamma(p.base_dist, q.base_dist)
