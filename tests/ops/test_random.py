"""The samplers follow their distributions. The seeds are fixed, so the outcomes are."""

import numpy as np
import pytest
from scipy import stats

import compiled_grad as cg

COUNT = 20_000


@pytest.fixture(autouse=True)
def seeded():
    cg.manual_seed(0)


CONTINUOUS = {
    "rand": (lambda x: cg.rand_like(x), stats.uniform()),
    "randn": (lambda x: cg.randn_like(x), stats.norm()),
    "normal": (lambda x: cg.normal(x + 2, 3), stats.norm(2, 3)),
    "normal_": (lambda x: x.normal_(-1, 0.5), stats.norm(-1, 0.5)),
    "uniform_": (lambda x: x.uniform_(-2, 5), stats.uniform(-2, 7)),
    "exponential_": (lambda x: x.exponential_(4), stats.expon(scale=0.25)),
    "cauchy_": (lambda x: x.cauchy_(1, 2), stats.cauchy(1, 2)),
    "log_normal_": (lambda x: x.log_normal_(1, 0.5), stats.lognorm(0.5, scale=np.e)),
}
WEIGHTS = cg.tensor([0.0, 1, 0, 3, 4, 0])
DISCRETE = {
    "randint_like": (lambda x: cg.randint_like(x, 1, 3), [0, 0.5, 0.5]),
    "random_(to)": (lambda x: x.random_(4), [0.25] * 4),
    "random_(from, to)": (lambda x: x.random_(2, 4), [0, 0, 0.5, 0.5]),
    "random_()": (lambda x: x.bool().random_(), [0.5, 0.5]),
    "bernoulli_": (lambda x: x.bernoulli_(0.2), [0.8, 0.2]),
    "geometric_": (lambda x: x.geometric_(0.5).clamp(max=3), [0, 0.5, 0.25, 0.25]),
    "with replacement": (lambda x: WEIGHTS.multinomial(COUNT, True), [0, 1 / 8, 0, 3 / 8, 1 / 2]),
    "one each": (lambda x: WEIGHTS.expand(COUNT, 6).multinomial(1), [0, 1 / 8, 0, 3 / 8, 1 / 2]),
    "second of two": (lambda x: cg.tensor([1.0, 3]).expand(COUNT, 2).multinomial(2)[:, 1], [0.75, 0.25]),
}


@pytest.mark.parametrize("dtype", [cg.float32, cg.float64])
@pytest.mark.parametrize("name", CONTINUOUS)
def test_continuous(name, dtype):
    draw, distribution = CONTINUOUS[name]
    assert stats.kstest(draw(cg.zeros(COUNT, dtype=dtype)).numpy(), distribution.cdf).pvalue > 1e-3


@pytest.mark.parametrize("name", DISCRETE)
def test_discrete(name):
    draw, chances = DISCRETE[name]
    shares = np.bincount(draw(cg.zeros(COUNT)).long().flatten().numpy()) / COUNT
    np.testing.assert_allclose(shares, chances, rtol=0.06)


def test_uniform_never_reaches_its_upper_bound():
    assert cg.empty(COUNT, dtype=cg.bfloat16).uniform_(1, 2).max().item() < 2


def test_a_restored_state_repeats_its_numbers():
    state, first, second = cg.get_rng_state(), cg.rand(4), cg.rand(4)
    cg.set_rng_state(state)
    assert cg.rand(4).tolist() == first.tolist() != second.tolist()


def test_one_seed_gives_the_same_numbers_compiled():
    def draw():
        return [cg.zeros(8).exponential_(), cg.normal(1, 2, (8,)), WEIGHTS.multinomial(8, True)]

    expected = draw()
    cg.manual_seed(0)
    for got, wanted in zip(cg.compile(draw)(), expected):
        np.testing.assert_allclose(got.numpy(), wanted.numpy(), rtol=1e-5)
