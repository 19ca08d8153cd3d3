"""Every family, transform and divergence against PyTorch's, and each sampler against its own moments."""

import math

import numpy as np
import pytest
import torch
from interpreted import interpreted
from mirror import assert_same

import compiled_grad as cg
from compiled_grad.distributions.kl import _RULES

# Of `a` and `b`, which are [2, 3] and positive.
FAMILIES = {
    **dict.fromkeys(
        ["Chi2", "Exponential", "HalfCauchy", "HalfNormal", "Dirichlet"], lambda D, a, b: [a * b]
    ),
    **dict.fromkeys(
        ["Beta", "Cauchy", "Gamma", "Gumbel", "Kumaraswamy", "Laplace", "Normal", "VonMises", "Weibull"],
        lambda D, a, b: [a, b[0]],
    ),
    **dict.fromkeys(["LogNormal", "LogisticNormal"], lambda D, a, b: [a, b / 8]),
    **dict.fromkeys(["FisherSnedecor", "InverseGamma", "Pareto"], lambda D, a, b: [a + 9, b + 12]),
    **dict.fromkeys(
        ["Categorical", "OneHotCategorical", "OneHotCategoricalStraightThrough"], lambda D, a, b: [a * b]
    ),
    **dict.fromkeys(["Bernoulli", "Geometric"], lambda D, a, b: [a / (a + b)]),
    **dict.fromkeys(["Binomial", "NegativeBinomial", "Multinomial"], lambda D, a, b: [11, None, a - b]),
    **dict.fromkeys(["RelaxedBernoulli", "RelaxedOneHotCategorical"], lambda D, a, b: [b[0, 0], None, a - b]),
    "ContinuousBernoulli": lambda D, a, b: [None, a - b],
    "GeneralizedPareto": lambda D, a, b: [a, b, (a - b) / 20],
    "Independent": lambda D, a, b: [D.Gamma(a, b), 1],
    "LKJCholesky": lambda D, a, b: [3, a[0] * b[0]],
    "LowRankMultivariateNormal": lambda D, a, b: [a, b.T, a[0]],
    "MixtureSameFamily": lambda D, a, b: [D.Categorical(a), D.Normal(a, b)],
    "MultivariateNormal": lambda D, a, b: [a, b.T @ b + a.diag_embed()],
    "Poisson": lambda D, a, b: [(a * b) ** 2],
    "StudentT": lambda D, a, b: [a + 9, a, b],
    "TransformedDistribution": lambda D, a, b: [
        D.Normal(a[0], 1),
        [D.TanhTransform(), D.AffineTransform(a, -b)],
    ],
    "Uniform": lambda D, a, b: [a - b, a + b],
    "Wishart": lambda D, a, b: [a[:, 0] + 5, b.T @ b + a.diag_embed()],
}


@pytest.fixture(autouse=True)
def in_float64():
    """Some of PyTorch's families mix the default dtype with that of their parameters."""
    torch.manual_seed(0)
    cg.manual_seed(1)
    torch.set_default_dtype(torch.float64)
    cg.set_default_dtype(cg.float64)
    yield
    torch.set_default_dtype(torch.float32)
    cg.set_default_dtype(cg.float32)


def make(T, name, seed=0):
    rng = np.random.default_rng(seed)
    leaves = [T.tensor(rng.uniform(0.4, 3, (2, 3)), requires_grad=True) for _ in range(2)]
    return getattr(T.distributions, name)(*FAMILIES[name](T.distributions, *leaves)), leaves


def with_gradients(T, result, leaves):
    if not result.requires_grad:
        return [result]
    total = result.where(result.isfinite(), 0).sin().sum()
    return [result, *T.autograd.grad(total, leaves, retain_graph=True, materialize_grads=True)]


@pytest.mark.parametrize("name", FAMILIES)
def test_against_pytorch(name):
    (ours, our_leaves), (theirs, their_leaves) = make(cg, name), make(torch, name)
    drawn = ours.sample((4,))
    assert (drawn.shape, ours.has_rsample) == (theirs.sample((4,)).shape, theirs.has_rsample)
    questions = {
        "log_prob": lambda T, d: d.log_prob(T.tensor(drawn.numpy())),
        "expanded": lambda T, d: d.expand((4, *d.batch_shape)).log_prob(T.tensor(drawn[0].numpy())),
        "cdf": lambda T, d: d.cdf(T.tensor(drawn.numpy())).detach(),
        "icdf": lambda T, d: d.icdf(T.tensor([0.1, 0.5, 0.8], dtype=T.float64)),
        "entropy": lambda T, d: d.entropy(),
        "outcomes": lambda T, d: d.enumerate_support(),
        **{key: lambda T, d, key=key: getattr(d, key) for key in ("mean", "mode", "variance", "stddev")},
    }
    for question, ask in questions.items():
        try:
            expected = with_gradients(torch, ask(torch, theirs), their_leaves)
        except NotImplementedError:
            continue
        if question == "mode":  # where it is NaN, so is PyTorch's gradient
            expected = expected[:1]
        if (name, question) != ("Kumaraswamy", "mode"):  # PyTorch's is always NaN
            got = with_gradients(cg, ask(cg, ours), our_leaves)
            assert_same([x.double() for x in got[: len(expected)]], [x.double() for x in expected], 1e-6)


@pytest.mark.parametrize("name", FAMILIES)
def test_samples_fit_the_density(name):
    """The mean score of samples is 0, and so a parameter moves them as it moves the density."""
    family, leaves = make(cg, name)
    theirs = make(torch, name)[0]
    drawn = family.sample((2000,))
    if name != "LKJCholesky":  # PyTorch's own samples do not fit its density
        other = theirs.sample((2000,)).double().atan()
        assert_close_on_average(drawn.double().atan() - cg.tensor(other.numpy()))
    if name not in ("Uniform", "Pareto", "GeneralizedPareto", "TransformedDistribution"):  # whose ends move
        score = cg.func.jvp(
            lambda *x: getattr(cg.distributions, name)(*FAMILIES[name](cg.distributions, *x)).log_prob(drawn),
            tuple(leaves),
            (leaves[0], -leaves[1] / 2),
        )[1]
        assert_close_on_average(score)


def assert_close_on_average(gaps):
    assert (gaps.mean(0).abs() <= 4.5 * gaps.std(0) / math.sqrt(len(gaps)) + 1e-9).all()


@pytest.mark.parametrize("dtype", [cg.float32, cg.float64])
def test_a_gamma_sample_moves_along_its_quantile(dtype):
    shape = cg.tensor([0.2, 1, 2.5, 40, 3000], dtype=dtype).repeat(20).requires_grad_()
    drawn = cg.distributions.Gamma(shape, 1).rsample()
    a, x = (torch.tensor(y.tolist(), dtype=torch.float64) for y in (shape, drawn))
    expected = torch._standard_gamma_grad(a, x)  # good to about four digits
    np.testing.assert_allclose(cg.autograd.grad(drawn.sum(), shape)[0].numpy(), expected, 2e-3)


@interpreted()
def test_compiled_samplers_draw_the_same():
    def draw(a):
        D = cg.distributions
        smooth = D.Beta(a, 2).rsample()
        counts = D.Poisson(a * 20).sample(), D.Binomial(9, a / 4).sample()
        return smooth, cg.autograd.grad(smooth.sum(), a), counts, D.VonMises(0, a).sample()

    a = cg.tensor([0.5, 3.0], dtype=cg.float64, requires_grad=True)
    expected = draw(a)
    cg.manual_seed(1)
    assert_same(cg.compile(draw)(a), expected)


def test_divergences():
    pairs = {(p.__name__, q.__name__) for p, q in (*_RULES, *torch.distributions.kl._KL_REGISTRY)}
    for p, q in sorted(pairs):
        if p not in ("TransformedDistribution", "ExponentialFamily", "Wishart"):
            results = []
            for T in (cg, torch):
                (first, leaves), (second, others) = make(T, p), make(T, q, seed=1)
                results.append(
                    with_gradients(T, T.distributions.kl_divergence(first, second), leaves + others)
                )
            assert_same(*(x if results[1][0].isfinite().all() else x[0] for x in results), 1e-8)
    p, q = (cg.distributions.LogNormal(loc, 1.0) for loc in (0.0, 2.0))
    assert cg.distributions.kl_divergence(p, q).item() == 2


def test_the_divergence_of_two_wisharts():
    """PyTorch's can be negative."""
    p, q = make(cg, "Wishart")[0], make(cg, "Wishart", seed=1)[0]
    drawn = p.sample((4000,))
    assert_close_on_average(p.log_prob(drawn) - q.log_prob(drawn) - cg.distributions.kl_divergence(p, q))


@pytest.mark.parametrize("q", ["Beta", "ContinuousBernoulli", "Exponential", "Gamma", "Pareto"])
def test_divergences_of_a_uniform_that_lies_within(q):
    def divergence(T):
        D, ends = T.distributions, T.tensor([0.3, 0.8], requires_grad=True)
        other = D.Pareto(0.25, 3.0) if q == "Pareto" else make(T, q)[0]
        return with_gradients(T, D.kl_divergence(D.Uniform(*ends), other), [ends])

    assert_same(divergence(cg), divergence(torch), 1e-8)
    assert divergence(cg)[0].isfinite().all()


def test_an_exponential_family_of_ones_own():
    D = cg.distributions

    class Bell(D.ExponentialFamily):
        arg_constraints = {"loc": D.constraints.dependent}  # noqa: RUF012
        _mean_carrier_measure = 0

        def __init__(self, loc, scale):
            self.loc, self.scale = loc, scale
            super().__init__(loc.shape)

        @D.utils.lazy_property
        def _natural_params(self):
            return self.loc / self.scale**2, -0.5 / self.scale**2

        def _log_normalizer(self, x, y):
            return -x * x / (4 * y) + (-math.pi / y).log() / 2

    def results(T, family):
        a, b = leaves = make(T, "Normal")[1]
        p, q = family(a, b), family(b, a * a)
        return [with_gradients(T, x, leaves) for x in (p.entropy(), T.distributions.kl_divergence(p, q))]

    assert_same(results(cg, Bell), results(torch, torch.distributions.Normal))
    assert isinstance(D.Chi2(1.0), D.ExponentialFamily)
    with pytest.raises(NotImplementedError, match="no divergence of a Normal from a Poisson"):
        D.kl_divergence(D.Normal(0, 1), D.Poisson(1))


@pytest.mark.parametrize("diagonal", [-1, 0, 1])
def test_a_triangle_as_a_vector(diagonal):
    utils, matrix = cg.distributions.utils, cg.rand(2, 4, 4).tril(diagonal)
    vector = utils.tril_matrix_to_vec(matrix, diagonal)
    assert_same(vector, torch.distributions.utils.tril_matrix_to_vec(torch.tensor(matrix.numpy()), diagonal))
    assert_same(utils.vec_to_tril_matrix(vector, diagonal), matrix)


TRANSFORMS = [
    *(
        lambda D, name=name: getattr(D, f"{name}Transform")()
        for name in ["Exp", "Sigmoid", "Softplus", "Tanh"]
    ),
    *(lambda D, name=name: getattr(D, f"{name}Transform")() for name in ("StickBreaking", "CorrCholesky")),
    lambda D: D.ComposeTransform([D.ExpTransform(), D.PowerTransform(-2.0), D.AffineTransform(1, -2, 1)]),
    lambda D: D.IndependentTransform(D.ReshapeTransform((3,), (1, 3)), 1),
    lambda D: D.CumulativeDistributionTransform(D.Normal(0.0, 2.0)),
    lambda D: D.biject_to(D.constraints.independent(D.constraints.interval(-1, 3), 1)),
    lambda D: D.CatTransform([D.ExpTransform(), D.TanhTransform()], -1, [1, 2]),
    lambda D: D.StackTransform([D.ExpTransform(), D.TanhTransform()]),
    lambda D: D.biject_to(D.constraints.less_than(2)),
    lambda D: D.transform_to(D.constraints.positive_definite),
    lambda D: D.transform_to(D.constraints.simplex),
]


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transforms(transform):
    def results(T):
        x, t = T.arange(18.0).double().sin().reshape(2, 3, 3), transform(T.distributions)
        y = t(x)
        assert t.codomain.check(y).all() and tuple(t.forward_shape(x.shape)) == y.shape
        return y, t.inv(y), t.inv.log_abs_det_jacobian(y, x) if t.bijective else y

    assert_same(results(cg), results(torch), 1e-6)


def test_a_cache_undoes_a_saturated_tanh():
    D = cg.distributions
    policy = D.TransformedDistribution(D.Normal(30.0, 1.0), D.TanhTransform(cache_size=1))
    assert policy.log_prob(policy.rsample()).isfinite()


def test_what_lies_outside_a_constraint_is_refused():
    with pytest.raises(ValueError, match="rate within greater_than"):
        cg.distributions.Gamma(1, -1)
    with pytest.raises(ValueError, match="values within simplex"):
        cg.distributions.Dirichlet(cg.ones(2)).log_prob(cg.ones(2))
