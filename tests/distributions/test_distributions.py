import math

import pytest
import torch
from mirror import assert_same

import compiled_grad as cg
from compiled_grad.distributions import Categorical, Normal


def normal(library, a, b):
    p, q = library.distributions.Normal(a, b.exp()[0]), library.distributions.Normal(0.5, b.exp())
    return [p.log_prob(b), p.entropy(), p.cdf(b), p.icdf(b.sigmoid()), p.variance], p, q


def categorical(library, a, b):
    hidden = library.tensor([False, True, False])
    p = library.distributions.Categorical(logits=a.masked_fill(hidden, -math.inf))
    q, value = library.distributions.Categorical(b.exp()), library.tensor([[0], [2]])
    return [p.log_prob(value), q.log_prob(value), p.entropy(), q.entropy(), p.probs, q.logits], q, q


def others(library, a, b):
    D = library.distributions
    coin, range_ = D.Bernoulli(logits=a), D.Uniform(a - 2, b + 2)
    results = [coin.log_prob((b > 0).double()), D.Bernoulli(b.sigmoid()).entropy(), coin.variance]
    results += [range_.log_prob(a), range_.mean, range_.variance]
    p, q = (D.Independent(D.Normal(x, y.exp()), 1) for x, y in ((a, b), (b, a)))
    return [*results, p.log_prob(b), p.entropy(), p.stddev], p, q


def multivariate(library, a, b):
    matrix, make = b.T @ b + library.eye(3), library.distributions.MultivariateNormal
    p, q, r = make(a, matrix), make(b[0], scale_tril=a.exp().diag_embed()), make(a, precision_matrix=matrix)
    return [p.log_prob(b[:, None]), q.entropy(), p.variance, r.covariance_matrix], p, q


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("family", [normal, categorical, others, multivariate])
def test_values_and_gradients(family, compiled):
    def run(library):
        a, b = (library.arange(i, i + 6).double().sin().reshape(2, 3).requires_grad_() for i in (0, 7))
        results, p, q = family(library, a, b)
        results.append(library.distributions.kl_divergence(p, q))
        return results, library.autograd.grad(sum(x.cos().sum() for x in results), [a, b])

    assert_same((cg.compile(lambda: run(cg)) if compiled else lambda: run(cg))(), run(torch))


def test_divergence_of_categoricals_with_zeros():
    def divergence(library):
        p, q = ([[0.5, 0.5, 0], [0.2, 0.3, 0.5]], [[0.1, 0.9, 0], [0.5, 0.5, 0]])
        return library.distributions.kl_divergence(
            *(library.distributions.Categorical(library.tensor(x)) for x in (p, q))
        )

    assert_same(divergence(cg), divergence(torch), 1e-6)


def test_samples():
    cg.manual_seed(0)
    loc = cg.tensor([1.0, -2.0], requires_grad=True)
    drawn = Normal(loc, 3).rsample((4000,))
    assert drawn.mean(0).tolist() == pytest.approx([1, -2], abs=0.2)
    assert drawn.std(0).tolist() == pytest.approx([3, 3], abs=0.2)
    assert drawn.requires_grad and not Normal(loc, 3).sample().requires_grad
    classes = Categorical(cg.tensor([[1.0, 3, 0], [0, 0, 2]])).sample((40, 100))
    assert classes.shape == (40, 100, 2)
    assert classes.float().mean((0, 1)).tolist() == pytest.approx([0.75, 2], abs=0.03)
    assert Categorical(logits=cg.zeros(3)).sample().shape == ()


def test_samples_of_the_others():
    D, covariance = cg.distributions, cg.tensor([[2.0, -1], [-1, 1]])
    assert D.Bernoulli(0.2).sample((4000,)).mean().item() == pytest.approx(0.2, abs=0.03)
    assert [x.item() for x in D.Uniform(2, 5).sample((4000,)).aminmax()] == pytest.approx([2, 5], abs=0.01)
    assert_same(D.MultivariateNormal(cg.ones(2), covariance).sample((4000,)).T.cov(), covariance, 0.08)


def test_invalid_arguments_raise_also_when_compiled():
    entropy = cg.compile(lambda scale: Normal(0, scale).entropy())
    with pytest.raises(ValueError, match="positive scale"):
        entropy(cg.tensor(-1.0))
    assert Normal(0, -1, validate_args=False).entropy().isnan()
    with pytest.raises(ValueError, match="classes from 0 to 1"):
        Categorical(cg.ones(2)).log_prob(cg.tensor(2))


def test_a_multivariate_normal_refuses_what_it_would_misread():
    with pytest.raises(ValueError, match="symmetric"):
        cg.distributions.MultivariateNormal(cg.zeros(2), cg.tensor([[1, 0.9], [0, 1]]))
    with pytest.raises(ValueError, match="event"):
        cg.distributions.MultivariateNormal(cg.zeros(2), cg.eye(2)).log_prob(cg.zeros(1))


def test_the_support_of_a_mixture():
    def inside(T):
        D, low = T.distributions, T.tensor([0.0, 1])
        mixture = D.MixtureSameFamily(D.Categorical(low + 1), D.Uniform(low, low + 2))
        return mixture.support.check(T.tensor([0.5, 1.5, 2.5])).tolist()

    assert inside(cg) == inside(torch) == [False, True, False]


def test_the_families_and_methods_that_stand_behind_others():
    def run(T):
        D, x = T.distributions, T.tensor([0.3, 1.2, 2.0])
        pareto, heat = D.GeneralizedPareto(0 * x, x, x / 4), T.tensor(0.7)
        behind = D.relaxed_bernoulli.LogitRelaxedBernoulli, D.relaxed_categorical.ExpRelaxedCategorical
        densities = [family(heat, logits=x).log_prob(-x) for family in behind]
        return *densities, pareto.log_cdf(x), pareto.log_survival_function(x)

    assert_same(run(cg), run(torch), 1e-5)


def test_registries_of_transforms():
    def run(T):
        D, C, x = T.distributions, T.distributions.constraints, T.tensor([0.3, -1.2])
        own = D.constraint_registry.ConstraintRegistry()
        own.register(C.simplex)(lambda constraint: D.SoftmaxTransform())
        own.register(C.less_than, lambda constraint: D.AffineTransform(constraint.upper_bound, -1))
        with pytest.raises(NotImplementedError):
            own(C.real)
        parts = [C.positive, C.unit_interval]
        found = own(C.simplex), own(C.less_than(3)), D.biject_to(C.cat(parts)), D.transform_to(C.stack(parts))
        return [transform(x) for transform in found]

    assert_same(run(cg), run(torch), 1e-6)
