"""Each optimizer takes the steps that PyTorch's takes, and their state_dicts fit each other."""

import copy
import pickle
from pathlib import Path

import pytest
import torch
from interpreted import interpreted
from mirror import assert_same, ours, twins
from torch.utils._pytree import tree_map_only

import compiled_grad as cg

SETTINGS = [
    ("SGD", {"lr": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
    ("SGD", {"lr": 0.01, "momentum": 0.9, "nesterov": True, "maximize": True}),
    ("Adam", {}),
    ("Adam", {"lr": 0.1, "betas": (0.5, 0.6), "weight_decay": 0.1, "amsgrad": True, "maximize": True}),
    ("AdamW", {"lr": 0.1}),
    ("RMSprop", {}),
    ("RMSprop", {"alpha": 0.8, "momentum": 0.5, "centered": True, "weight_decay": 0.1}),
    ("Adagrad", {"lr_decay": 0.1, "weight_decay": 0.1, "initial_accumulator_value": 0.5}),
    ("Adadelta", {}),
    ("Adadelta", {"lr": 2.0, "rho": 0.5, "weight_decay": 0.1, "maximize": True}),
    ("Adamax", {"weight_decay": 0.1, "maximize": True}),
    ("NAdam", {"weight_decay": 0.1, "momentum_decay": 0.5}),
    ("RAdam", {"betas": (0.5, 0.99), "weight_decay": 0.1, "decoupled_weight_decay": True}),
    ("ASGD", {"lambd": 0.1, "t0": 1, "weight_decay": 0.1}),
    ("Rprop", {"lr": 0.3, "step_sizes": (0.04, 0.4)}),
    ("Adafactor", {"lr": 0.6, "weight_decay": 0.1, "d": 1.01}),
]
X = torch.linspace(-2, 2, 24, dtype=torch.float64).reshape(8, 3).sin()


def network(library):
    nn = library.nn
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 4))


def trainer(library, model, name, options):
    groups = [{"params": model[0].parameters(), "lr": 0.05}, {"params": model[2].parameters()}]
    optimizer = getattr(library.optim, name)(groups, **options)
    x = ours(X) if library is cg else X

    def step(whole=True):
        optimizer.zero_grad()
        hidden = model[0](x)
        (model[1:](hidden) if whole else hidden + model[2].bias).square().mean().backward()
        optimizer.step()

    return optimizer, step


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def exact_scalars(request):
    """PyTorch keeps the scalars of these two in its default dtype, and its counts too."""
    if any(name in request.node.name for name in ("NAdam", "ASGD")):
        torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.mark.filterwarnings("ignore:.*got no gradient")
@pytest.mark.parametrize("name, options", SETTINGS)
def test_steps_with_a_parameter_that_is_sometimes_left_out(name, options):
    mine, theirs = twins(network)
    (my_optimizer, my_step), (their_optimizer, their_step) = map(
        trainer, (cg, torch), (mine, theirs), [name] * 2, [options] * 2
    )
    for whole in (False, True, True, False, True, True, True, True):
        my_step(whole)
        their_step(whole)
        assert_same(list(mine.parameters()), list(theirs.parameters()))
        state, expected = my_optimizer.state_dict()["state"], their_optimizer.state_dict()["state"]
        assert {key: list(entry) for key, entry in state.items()} == {
            key: list(entry) for key, entry in expected.items()
        }
        for key, entry in expected.items():
            assert_same(state[key], {name: x.float() if name == "step" else x for name, x in entry.items()})


@pytest.mark.parametrize("name, options", [SETTINGS[i] for i in (1, 4, 7, 9, *range(11, 17))])
def test_compiled_steps_go_on_from_a_state_dict_of_pytorch(name, options):
    mine, theirs = twins(network)
    their_optimizer, their_step = trainer(torch, theirs, name, options)
    my_optimizer, my_step = trainer(cg, mine, name, options)
    my_step = cg.compile(my_step)
    for loaded in (False, True):
        if loaded:
            their_step()
            mine.load_state_dict(theirs.state_dict())
            my_optimizer.load_state_dict(their_optimizer.state_dict())
        for _ in range(3):
            my_step()
            their_step()
        assert_same(list(mine.parameters()), list(theirs.parameters()))


@pytest.mark.parametrize("name, options", SETTINGS)
def test_pytorch_goes_on_from_our_state_dict(name, options):
    mine, theirs = twins(network)
    my_optimizer, my_step = trainer(cg, mine, name, options)
    their_optimizer, their_step = trainer(torch, theirs, name, {})
    my_step()
    states = tree_map_only(
        cg.Tensor, lambda x: torch.tensor(x.numpy()), [mine.state_dict(), my_optimizer.state_dict()]
    )
    theirs.load_state_dict(states[0])
    their_optimizer.load_state_dict(states[1])
    my_step()
    their_step()
    assert_same(list(mine.parameters()), list(theirs.parameters()))


def test_a_state_dict_that_does_not_fit_is_listed_and_changes_nothing():
    optimizer, step = trainer(cg, network(cg).double(), "Adam", {})
    step()
    before = copy.deepcopy(optimizer.state_dict())
    wrong = copy.deepcopy(before)
    wrong["param_groups"][0]["lr"] = 7.0
    wrong["state"][1]["exp_avg"] = cg.zeros(9)
    del wrong["state"][3]["exp_avg_sq"]
    with pytest.raises(
        ValueError, match=r"exp_avg is of shape \(9,\) for parameter 1.*\n.*exp_avg_sq is missing"
    ):
        optimizer.load_state_dict(wrong)
    assert_same(optimizer.state_dict(), before, 0)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_updates_the_copied_parameters(duplicate):
    weight = cg.nn.Parameter(cg.ones(2))
    other, optimizer = duplicate((weight, cg.optim.SGD([weight], lr=0.25)))
    other.sum().backward()
    optimizer.step()
    assert (weight.tolist(), other.tolist()) == ([1, 1], [0.75, 0.75])


def test_a_subclass_written_for_pytorch_reads_its_rate_at_run_time():
    class Sign(cg.optim.Optimizer):
        def step(self):
            for group in self.param_groups:
                self.update(**group)

        @cg.no_grad()
        def update(self, params, lr):
            for param in params:
                param -= lr * param.sign()

    weight = cg.nn.Parameter(cg.ones(1))
    optimizer = Sign([weight], {"lr": 0.5})
    step = cg.compile(optimizer.step)
    step()
    optimizer.param_groups[0]["lr"] = 0.125
    step()
    assert weight.item() == 0.375


@pytest.mark.parametrize(
    "options, compiled",
    [
        ({"lr": 0.3, "history_size": 2}, False),
        ({"line_search_fn": "strong_wolfe"}, True),
        ({"line_search_fn": "strong_wolfe", "lr": 30, "max_eval": 15}, False),
        ({"line_search_fn": "strong_wolfe", "lr": 0.001}, False),
    ],
)
def test_lbfgs_evaluates_the_same_points(options, compiled):
    traces = []

    def visited(library):
        x = library.tensor([-1.2, 1.0, 0.3], dtype=library.float64, requires_grad=True)
        optimizer, points = library.optim.LBFGS([x], max_iter=6, **options), []

        def rosenbrock():
            traces.append(library)
            optimizer.zero_grad()
            loss = (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()
            loss.backward()
            return loss

        evaluate = cg.compile(rosenbrock) if compiled and library is cg else rosenbrock

        def closure():
            points.append(x.detach().clone())
            return evaluate()

        for _ in range(3):
            optimizer.step(closure)
            optimizer.load_state_dict(optimizer.state_dict())
        return points, x

    assert_same(visited(cg), visited(torch), 1e-7)
    assert not compiled or traces.count(cg) <= 2


@pytest.mark.parametrize(
    "options, compiled", [({}, True), ({"nesterov": False, "adjust_lr_fn": "match_rms_adamw"}, False)]
)
def test_muon(options, compiled):
    def moved(library, model, compiled):
        weights = [model[0].weight, model[2].weight]
        before, optimizer = [x.detach().clone() for x in weights], library.optim.Muon(weights, 0.1, **options)

        def step():
            optimizer.zero_grad()
            model(ours(X) if library is cg else X).square().mean().backward()
            optimizer.step()

        step = cg.compile(step) if compiled else step
        step(), step()
        return [(x - old) * 5 for x, old in zip(weights, before)]

    mine, theirs = twins(network)
    with interpreted():
        assert_same(moved(cg, mine, compiled), moved(torch, theirs, False), 0.05)  # it works in bfloat16


@pytest.mark.parametrize("compiled", [False, True])
def test_hooks(compiled):
    def run(library, compile):
        class Twice(library.optim.Optimizer):
            def step(self, times=1):
                weight.data.mul_(2**times)

        weight = library.ones(1, requires_grad=True)
        own, sgd = Twice([weight], {}), library.optim.SGD([weight], 0.5)
        step = compile(lambda: (weight.sum().backward(), own.step(), sgd.step()))
        step()
        own.register_step_pre_hook(lambda optimizer, args, keywords: (args, {"times": 2}))
        handle = sgd.register_step_post_hook(lambda optimizer, args, keywords: optimizer.zero_grad())
        step(), step(), handle.remove(), step(), step()
        sgd.register_state_dict_post_hook(lambda optimizer, state: state | {"rate": 0.25})
        sgd.register_load_state_dict_pre_hook(
            lambda _, state: state["param_groups"][0].update(lr=state["rate"])
        )
        sgd.load_state_dict(sgd.state_dict())
        step()
        return weight.item()

    with interpreted(passes=False):
        assert run(cg, lambda step: cg.compile(step, disable=not compiled)) == run(torch, lambda step: step)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        lambda swa: {},
        lambda swa: {"multi_avg_fn": swa.get_ema_multi_avg_fn(0.75), "use_buffers": True},
        lambda swa: {"avg_fn": lambda average, current, count: average + current / count},
    ],
)
def test_averaged_model(options, compiled):
    def run(library, model, compile):
        swa, x = library.optim.swa_utils, ours(X) if library is cg else X
        average = swa.AveragedModel(model, **options(swa))

        @compile
        def step():
            with library.no_grad():
                model[0].weight.add_(model(x).square().mean(0))
            average.update_parameters(model)

        step(), step(), step()
        before = copy.deepcopy(dict(average.state_dict()))
        swa.update_bn([[x], [x[:4]]], average)
        return before, average.eval()(x)

    mine, theirs = twins(lambda T: T.nn.Sequential(T.nn.Linear(3, 3), T.nn.BatchNorm1d(3)))
    with interpreted(passes=False):
        got = run(cg, mine, lambda step: cg.compile(step, disable=not compiled))
    assert_same(got, run(torch, theirs, lambda step: step), 1e-6)


def test_refusals():
    weight = cg.nn.Parameter(cg.ones(2))
    with pytest.raises(NotImplementedError, match="differentiable"):
        cg.optim.Adam([weight], differentiable=True)
    with pytest.raises(ValueError, match="invalid lr"):
        cg.optim.RMSprop([weight], lr=-1)
    with pytest.raises(RuntimeError, match="compile only its closure"):
        cg.compile(lambda: cg.optim.LBFGS([weight]).step(weight.sum))()


def test_options_that_arrive_through_a_group_or_a_state_dict_are_checked():
    weight = cg.nn.Parameter(cg.ones(2))
    weight.grad, optimizer = cg.ones(2), cg.optim.SGD([weight])
    theirs = torch.optim.SGD([torch.ones(2)], differentiable=True)
    with pytest.raises(NotImplementedError, match="differentiable"):
        optimizer.load_state_dict(theirs.state_dict())
    optimizer.param_groups[0]["differentiable"] = True
    with pytest.raises(NotImplementedError, match="differentiable"):
        optimizer.step()
    with pytest.raises(ValueError, match="line_search_fn"):
        cg.optim.LBFGS([{"params": [weight], "line_search_fn": "armijo"}])


def test_pickles_of_the_first_release_go_on():
    """Each has taken two steps from ones, on the sum of squares."""
    pickled = pickle.loads((Path(__file__).parents[1] / "data" / "optimizers1.pickle").read_bytes())

    def stepped(optimizer, times):
        (weight,) = optimizer.param_groups[0]["params"]
        for _ in range(times):
            optimizer.zero_grad()
            weight.square().sum().backward()
            optimizer.step()
        return weight, optimizer.state[weight]

    for mine, options in zip(pickled, [{}, {"momentum": 0.9, "dampening": 0.5}], strict=True):
        theirs = getattr(torch.optim, type(mine).__name__)(
            [torch.ones(2, requires_grad=True)], 0.1, **options
        )
        assert type(mine.param_groups[0]) is dict
        assert_same(stepped(mine, 1), stepped(theirs, 3), 1e-6)


def test_the_options_that_are_read_at_run_time():
    group = {"params": [cg.ones(1)], "lr": 0, "eps": 0.0, "betas": [0.0, 0.9], "own": 0.5, "layer": -1}
    live = cg.optim.Adam([group]).__live_entries__()
    assert [name for holder, name in live if holder is group] == ["lr", "betas", "own"]
