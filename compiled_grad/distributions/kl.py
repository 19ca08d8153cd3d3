"""Kullback-Leibler divergences."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from ..core.tensor import Tensor, read
from ..ir.eager.checks import require_none
from ..ir.errors import ArgumentError, UnsupportedError
from ..ir.types import broadcast_shapes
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
from .exp_family import ExponentialFamily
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
from .utils import log_beta, sum_last
from .wishart import Wishart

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
    raise _no_rule(p, q)


def _no_rule(p: Distribution, q: Distribution) -> UnsupportedError:
    return UnsupportedError(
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


@register_kl(Normal, Laplace)
def _normal_from_laplace(p: Normal, q: Laplace) -> Tensor:
    gap = (p.loc - q.loc) / (p.scale * math.sqrt(2))
    distance = p.scale * math.sqrt(2) * ((-gap * gap).exp() / math.sqrt(math.pi) + gap * gap.erf())
    return (2 * q.scale).log() + distance / q.scale - p.entropy()


@register_kl(Bernoulli, Poisson)
def _coin_from_poisson(p: Bernoulli, q: Poisson) -> Tensor:
    return q.rate - p.probs.xlogy(q.rate) - p.entropy()


@register_kl(Wishart, Wishart)
def _wishart(p: Wishart, q: Wishart) -> Tensor:
    spread: Tensor = p.mean.cholesky_solve(q.scale_tril).diagonal(0, -2, -1).sum(-1)
    power = q.df - q.event_shape[0] - 1
    return (spread - power * p._mean_log_determinant()) / 2 + q._log_partition() - p.entropy()


@register_kl(ExponentialFamily, ExponentialFamily)
def _bregman(p: ExponentialFamily, q: ExponentialFamily) -> Tensor:
    if type(p) is not type(q):
        raise _no_rule(p, q)
    return q._log_normalizer(*q._natural_params) - p._tangent_plane(q._natural_params)


@_for([Exponential, Gamma, Gumbel, Normal, Uniform], [Gumbel])
def _from_gumbel(p: Any, q: Gumbel) -> Tensor:
    tail = (q.loc / q.scale + _log_mean_decay(p, 1 / q.scale)).exp()
    return q.scale.log() + as_tensor(p.mean - q.loc) / q.scale + tail - as_tensor(p.entropy())


def _log_mean_decay(p: Distribution, rate: Tensor) -> Tensor:
    """The logarithm of the mean of `exp(-rate * x)`."""
    if isinstance(p, Gumbel):
        return (1 + rate * p.scale).lgamma() - rate * p.loc
    if isinstance(p, Normal):
        return (rate * p.scale) ** 2 / 2 - rate * p.loc
    if isinstance(p, Uniform):
        width = rate * (p.high - p.low)
        return (-(-width).expm1() / width).log() - rate * p.low
    assert isinstance(p, Exponential | Gamma)
    return -(rate / p.rate).log1p() * p.rate * as_tensor(p.mean)


def _mean_log(p: Distribution) -> Tensor:
    """Of x."""
    if isinstance(p, Beta):
        return p.concentration1.digamma() - (p.concentration1 + p.concentration0).digamma()
    if isinstance(p, Pareto):
        return p.scale.log() + 1 / p.alpha
    if isinstance(p, Uniform):
        return _mean_log_between(p.low, p.high)
    assert isinstance(p, Exponential | Gamma)
    return (p.rate * as_tensor(p.mean)).digamma() - p.rate.log()


def _mean_log_between(low: Tensor, high: Tensor) -> Tensor:
    return (high.xlogy(high) - low.xlogy(low)) / (high - low) - 1


def _if_within(p: Distribution, q: Distribution, divergence: Tensor) -> Tensor:
    """It is infinite if `p` has values that `q` cannot have. Each has a lower bound."""
    inner, outer = (getattr(x.support, "upper_bound", math.inf) for x in (p, q))
    is_within = as_tensor(p.support.lower_bound >= q.support.lower_bound) & as_tensor(inner <= outer)
    return divergence.where(is_within, math.inf)


@_for([Beta, ContinuousBernoulli], [Pareto])
@_for([Exponential, Gamma], [Beta, ContinuousBernoulli, Pareto, Uniform])
@_for([Gumbel, Laplace, Normal], [Beta, ContinuousBernoulli, Exponential, Gamma, Pareto, Uniform])
@_for([Pareto], [Beta, ContinuousBernoulli, Uniform])
@_for([Poisson], [Bernoulli, Binomial])
def _never_within(p: Distribution, q: Distribution) -> Tensor:
    return as_tensor(p.mean).new_full(broadcast_shapes(p.batch_shape, q.batch_shape), math.inf)


@register_kl(Uniform, Beta)
def _uniform_from_beta(p: Uniform, q: Beta) -> Tensor:
    a, b = q.concentration1, q.concentration0
    mean = (a - 1) * _mean_log(p) + (b - 1) * _mean_log_between(1 - p.high, 1 - p.low) - log_beta(a, b)
    return _if_within(p, q, -mean - p.entropy())


@register_kl(Uniform, Pareto)
def _uniform_from_pareto(p: Uniform, q: Pareto) -> Tensor:
    mean = q.alpha.log() + q.alpha * q.scale.log() - (q.alpha + 1) * _mean_log(p)
    return _if_within(p, q, -mean - p.entropy())


@register_kl(Pareto, Pareto)
def _pareto(p: Pareto, q: Pareto) -> Tensor:
    ratio = q.alpha / p.alpha
    return (q.alpha * (p.scale / q.scale).log() - ratio.log() + ratio - 1).where(p.scale >= q.scale, math.inf)


@_for([Beta, ContinuousBernoulli, Uniform], [Uniform])
def _from_uniform(p: Distribution, q: Uniform) -> Tensor:
    return _if_within(p, q, q.entropy() - p.entropy())


# The logarithms of these densities are linear or quadratic, so that a few moments give their means.


@_for([Beta, ContinuousBernoulli, Exponential, Gamma, Gumbel, Laplace, Pareto, Uniform], [Normal])
def _from_normal(p: Distribution, q: Normal) -> Tensor:
    return (p.variance + (p.mean - q.loc) ** 2) / (2 * q.variance) + q.entropy() - 0.5 - p.entropy()


@_for([Beta, ContinuousBernoulli, Exponential, Gamma, Pareto, Uniform], [Exponential])
def _from_exponential(p: Distribution, q: Exponential) -> Tensor:
    return _if_within(p, q, -q._log_prob(p.mean) - p.entropy())


@_for([Beta, ContinuousBernoulli, Uniform], [ContinuousBernoulli])
def _from_continuous_bernoulli(p: Distribution, q: ContinuousBernoulli) -> Tensor:
    return _if_within(p, q, -q._log_prob(p.mean) - p.entropy())


@_for([Beta, Exponential, Gamma, Pareto, Uniform], [Gamma])
def _from_gamma(p: Distribution, q: Gamma) -> Tensor:
    a = q.concentration
    mean = a * q.rate.log() + (a - 1) * _mean_log(p) - q.rate * p.mean - a.lgamma()
    return _if_within(p, q, -mean - p.entropy())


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
