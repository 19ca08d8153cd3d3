"""An optimizer's groups and state are the caller's objects: an edit does to them what it does in PyTorch."""

import copy

import numpy as np
import pytest
import torch
from mirror import assert_same

import compiled_grad as cg

pytestmark = pytest.mark.filterwarnings("ignore:.*got no gradient")
both_ways = pytest.mark.parametrize("wrap", [lambda step: step, cg.compile], ids=["uncompiled", "compiled"])


class Run:
    """Three parameters in two groups, and a fourth that is in none."""

    def __init__(self, library, name, **options):
        self.library, self.kept = library, []
        self.params = [library.tensor([1.0 + n, -2.0], requires_grad=True) for n in range(4)]
        self.groups = [{"params": self.params[:2]}, {"params": self.params[2], "lr": 0.02}]
        self.optimizer = getattr(library.optim, name)(self.groups, 0.1, **options)

    @property
    def first(self):
        return self.optimizer.state[self.params[0]]

    def stepper(self):
        params, optimizer = self.params, self.optimizer

        def step():
            for param in params:
                param.grad = None
            sum(param.square().sum() for param in params).backward()
            optimizer.step()

        return step

    def snapshot(self):
        states = [dict(self.optimizer.state.get(param, {})) for param in self.params]
        return copy.deepcopy([[param.detach() for param in self.params], states, self.kept])


def clear(run):
    run.kept.append(run.first)
    run.optimizer.state.clear()


def clear_one(run):
    run.first.clear()


def write_the_count(run):
    run.first["step"].zero_()


def replace_the_count(run):
    run.kept += [run.first["step"], run.library.tensor(7.0)]
    run.first["step"] = run.kept[-1]


def count_in_integers(run):
    run.first["step"] = run.library.tensor(3)


def share_a_count(run):
    run.optimizer.state[run.params[1]]["step"] = run.first["step"]


def unshare_the_counts(run):
    for state in run.optimizer.state.values():
        state["step"] = state["step"].float().clone()


def write_to_the_given_dict(run):
    run.groups[0] |= {"lr": np.float64(0.2)}


def reorder(run):
    run.optimizer.param_groups.reverse()
    run.optimizer.param_groups[1]["params"].reverse()


def hand_the_state_on(run):
    run.optimizer.param_groups[0]["params"][0] = run.params[3]
    run.optimizer.state[run.params[3]] = run.optimizer.state.pop(run.params[2])
    run.optimizer.state.pop(run.params[0], None)


def append_a_parameter(run):
    run.optimizer.param_groups[1]["params"].append(run.params[3])


def load_its_own(run):
    run.optimizer.load_state_dict(copy.deepcopy(run.optimizer.state_dict()))
    run.groups[0]["lr"] = 9.0  # no longer one of its groups


def switch_momentum_on(run):
    for group in run.optimizer.param_groups:
        group["momentum"] = 0.9


def replace_the_buffer(run):
    run.first["momentum_buffer"] = run.library.ones(2)


def unset_the_buffer(run):
    run.first["momentum_buffer"] = None


def clear_and_give_a_buffer(run):
    clear(run)
    replace_the_buffer(run)


COUNTS = [write_the_count, replace_the_count, clear_one, count_in_integers, share_a_count, unshare_the_counts]
BUFFERS = [switch_momentum_on, replace_the_buffer, unset_the_buffer, clear_and_give_a_buffer]


@both_ways
@pytest.mark.parametrize(
    "name, options, edits",
    [
        ("Adam", {}, [*COUNTS, write_to_the_given_dict, clear, write_the_count, reorder, load_its_own]),
        ("Adagrad", {"lr_decay": 0.5}, [replace_the_count, hand_the_state_on, clear]),
        ("SGD", {"dampening": 0.5}, [*BUFFERS, load_its_own, clear_one, append_a_parameter]),
    ],
)
def test_edits_between_steps(name, options, edits, wrap):
    mine, theirs = Run(cg, name, **options), Run(torch, name, **options)
    steps = {mine: wrap(mine.stepper()), theirs: theirs.stepper()}
    for edit in [lambda run: None, *edits]:
        for run, step in steps.items():
            edit(run)
            for _ in range(3):
                step()
        assert_same(mine.snapshot(), theirs.snapshot(), 1e-5)


@both_ways
def test_a_number_as_the_count(wrap):
    def stepped(library, count, wrap):
        run = Run(library, "Adam")
        step = wrap(run.stepper())
        step()
        run.first["step"] = count
        step()
        return run.snapshot()

    assert_same(stepped(cg, 40, wrap), stepped(torch, torch.tensor(40.0), lambda step: step), 1e-5)


def test_a_compiled_step_may_read_and_write_the_count():
    def counts(library, wrap):
        run = Run(library, "Adam")
        step, optimizer, param = run.stepper(), run.optimizer, run.params[1]

        @wrap
        def step_and_skip():
            step()
            optimizer.state[param]["step"].mul_(2)
            return optimizer.state[param]["step"] + 0

        return [step_and_skip() for _ in range(3)], run.snapshot()

    assert_same(counts(cg, cg.compile), counts(torch, lambda step: step), 1e-5)


@pytest.mark.parametrize("name, options", [("Adam", {}), ("SGD", {"momentum": 0.9, "dampening": 0.5})])
def test_state_that_is_made_ahead_changes_nothing(name, options):
    mine, theirs = Run(cg, name, **options), Run(torch, name, **options)
    cg.trace(mine.stepper())
    assert mine.optimizer.state_dict()["state"] == {}
    for run in (mine, theirs):
        run.params[0].data = run.params[0].data.double()
        run.stepper()()
    assert_same(mine.snapshot(), theirs.snapshot(), 1e-5)


def test_a_subclass_with_a_step_of_its_own_finds_no_state():
    class Own(cg.optim.Adam):
        def step(self):
            return cg.tensor(len(self.state))

    assert cg.compile(Own([cg.ones(1, requires_grad=True)]).step)() == 0


def test_what_a_state_dict_loads():
    def loaded(library):
        weight = library.ones(2, 2, dtype=library.float64)
        optimizer = library.optim.AdamW([("weight", weight)], amsgrad=True)
        optimizer.param_groups[0]["initial_lr"] = 1.0
        moments = {"exp_avg": library.ones(2, 2), "exp_avg_sq": library.ones(2, 2)}
        group = {"params": [5], "lr": 0.5, "betas": (0.1, 0.2), "eps": 0.0, "weight_decay": 0.1}
        state = {5: {"step": 3, "scale": library.ones(())} | moments, "global": 4}
        optimizer.load_state_dict({"state": state, "param_groups": [group]})
        saved = optimizer.state_dict()
        names = "params", "param_names", "lr", "initial_lr", "amsgrad", "decoupled_weight_decay"
        return saved["state"], repr([saved["param_groups"][0].get(name) for name in names])

    assert_same(loaded(cg), loaded(torch), 0)
