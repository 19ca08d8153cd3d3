"""Parametrizations train as PyTorch's do, uncompiled and compiled."""

import copy
import pickle

import pytest
import torch
from interpreted import interpreted
from mirror import assert_same, ours, twins

import compiled_grad as cg
from compiled_grad import nn
from compiled_grad.nn.utils import parametrizations, parametrize


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def stacked(T):
    class Symmetric(T.nn.Module):
        def forward(self, x):
            return x.triu() + x.triu(1).T

    class Positive(T.nn.Module):
        def forward(self, x):
            return x.sigmoid()

    layer = T.nn.utils.parametrize.register_parametrization(T.nn.Linear(3, 3), "weight", Symmetric())
    return T.nn.utils.parametrize.register_parametrization(layer, "weight", Positive())


def ready(name, outputs, **options):
    return lambda T: getattr(T.nn.utils.parametrizations, name)(T.nn.Linear(3, outputs), **options)


MODELS = {
    "stacked": stacked,
    "weight norm": ready("weight_norm", 2),
    "spectral norm": ready("spectral_norm", 4),
    "exponential": ready("orthogonal", 3),
    "cayley": ready("orthogonal", 2, orthogonal_map="cayley"),
    "householder": ready("orthogonal", 5),
    "no base": ready("orthogonal", 2, use_trivialization=False),
}


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_training_and_removal(name, compiled):
    def train(T, model, compile):
        optimizer = T.optim.SGD(model.parameters(), 0.5)

        @compile
        def step(x):
            optimizer.zero_grad()
            with T.nn.utils.parametrize.cached():
                loss = (model(x) * model(x.cos())).sin().sum()
            (loss + model.weight[0, 1]).backward()
            optimizer.step()

        for _ in range(3):
            step(T.arange(6).double().view(2, 3))
        trained = copy.deepcopy(dict(model.state_dict()))
        T.nn.utils.parametrize.remove_parametrizations(model, "weight")
        return list(trained), trained, list(model.state_dict()), dict(model.state_dict())

    mine, theirs = twins(MODELS[name])
    with interpreted(passes=False):
        got = train(cg, mine, lambda step: cg.compile(step, disable=not compiled))
    assert_same(got, train(torch, theirs, lambda step: step), 1e-8)


@pytest.mark.parametrize("name", list(MODELS)[1:])
def test_assignment(name):
    layer = pickle.loads(pickle.dumps(MODELS[name](cg)))
    layer.weight = value = nn.init.orthogonal_(cg.empty(layer.weight.shape))
    assert_same(layer.weight, value, 1e-5)


def test_a_value_that_is_cached_outside_holds_in_a_compiled_call():
    layer = parametrizations.weight_norm(nn.Linear(1, 1))
    layer.weight, read = cg.ones(1, 1), cg.compile(lambda: layer.weight * 1)
    with interpreted(passes=False):
        assert read().item() == 1
        with parametrize.cached():
            assert read().item() == 1
            layer.weight = cg.full((1, 1), 2.0)
            assert read().item() == layer.weight.item() == 1
        assert read().item() == 2


def test_a_recurrent_layer_takes_its_weight_once():
    cg.manual_seed(1)
    rnn = parametrize.register_parametrization(nn.RNN(1, 4), "weight_hh_l0", nn.Dropout())
    plain, x = nn.RNN(1, 4), cg.ones(5, 1)
    with cg.random.fork_rng():
        plain.load_state_dict({name: getattr(rnn, name) for name in plain.state_dict()})
    assert_same(rnn(x), plain(x))


def test_a_checkpoint_of_the_older_weight_norm_loads():
    old, new = nn.utils.weight_norm(nn.Linear(2, 2)), parametrizations.weight_norm(nn.Linear(2, 2))
    new.load_state_dict(old.state_dict())
    assert_same(new.weight, old.weight)


def test_a_change_of_shape_is_refused_and_leaves_the_module_alone():
    with pytest.raises(ValueError, match="unsafe=True"):
        parametrize.register_parametrization(layer := nn.Linear(2, 2), "weight", nn.Flatten(0))
    assert not parametrize.is_parametrized(layer) and layer.weight.shape == (2, 2)


def test_the_spectral_norm_of_a_complex_weight():
    torch.manual_seed(0)
    mine, theirs = (
        T.nn.utils.parametrizations.spectral_norm(T.nn.Linear(2, 3, dtype=T.cdouble)) for T in (cg, torch)
    )
    mine.load_state_dict(theirs.state_dict())
    x = torch.randn(2, 2, dtype=torch.cdouble)
    assert_same(mine(ours(x)), theirs(x))
    mine(ours(x)).abs().sum().backward(), theirs(x).abs().sum().backward()
    assert_same(*([p.grad for p in layer.parameters()] for layer in (mine, theirs)))


def test_an_inverse_that_cannot_run_is_not_skipped():
    class Negated(nn.Module):
        def forward(self, x):
            return -x

        def right_inverse(self, x):
            return -x.to(cg.float16.to_complex())

    with pytest.raises(cg.Error, match="no complex numbers of float16"):
        parametrize.register_parametrization(nn.Linear(1, 1), "weight", Negated())
    with pytest.raises(cg.Error, match="orthogonal does not take complex"):
        parametrizations.orthogonal(nn.Linear(2, 2, dtype=cg.cfloat))
