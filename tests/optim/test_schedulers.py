"""Each schedule gives PyTorch's rates, also when it is resumed, and costs a compiled step no new trace."""

import functools
import io
import math

import numpy as np
import pytest
import torch
from interpreted import interpreted
from modes import Counted

import compiled_grad as cg


class Fading:
    """A schedule with a memory."""

    factor = 1.0

    def __call__(self, epoch):
        self.factor *= 0.9
        return self.factor


def subclassed(s, o):
    class Halving(s.LRScheduler):
        def get_lr(self):
            return [group["lr"] / 2 for group in o.param_groups]

        def _get_closed_form_lr(self):
            return [0.7, 0.9]

    return s.SequentialLR(o, [Halving(o), s.ConstantLR(o), Halving(o)], [3, 6])


def warm_cosine(step, warm, total=40):
    if step < warm:
        return float(step) / float(max(1, warm))
    return max(0.0, 0.5 + 0.5 * math.cos(math.pi * float(step - warm) / float(total - warm)))


def averaging(s, *args):
    return (torch if s is torch.optim.lr_scheduler else cg).optim.swa_utils.SWALR(*args)


SCHEDULES = {
    "by math": lambda s, o: s.LambdaLR(o, functools.partial(warm_cosine, warm=4)),
    "by numpy": lambda s, o: s.LambdaLR(o, lambda e: np.sqrt(2) * np.exp(-e / 9) / (1 + e**2)),
    "averaging": lambda s, o: averaging(s, o, [0.02, 0.5], 7),
    "averaging at once": lambda s, o: averaging(s, o, 0.02, 0, "linear"),
    "lambda": lambda s, o: s.LambdaLR(o, [lambda e: 1 / (e + 1), lambda e: e / 4]),
    "multiplicative": lambda s, o: s.MultiplicativeLR(o, lambda e: 1 - 0.01 * e),
    "step": lambda s, o: s.StepLR(o, 3, 0.5),
    "multistep": lambda s, o: s.MultiStepLR(o, [0, 2, 9, 9]),
    "constant": lambda s, o: s.ConstantLR(o),
    "linear": lambda s, o: s.LinearLR(o, 0.9, 0.0, 11),
    "exponential": lambda s, o: s.ExponentialLR(o, 0.9),
    "polynomial": lambda s, o: s.PolynomialLR(o, 12, 2),
    "cosine": lambda s, o: s.CosineAnnealingLR(o, 6, 0.01),
    "restarts": lambda s, o: s.CosineAnnealingWarmRestarts(o, 3, 2, 0.01),
    "even restarts": lambda s, o: s.CosineAnnealingWarmRestarts(o, 4),
    "cyclic": lambda s, o: s.CyclicLR(o, 0.01, [0.1, 0.2], 2, 3, "triangular2"),
    "fading cyclic": lambda s, o: s.CyclicLR(o, 0.01, 0.1, 3, mode="exp_range", gamma=0.9),
    "scaled cyclic": lambda s, o: s.CyclicLR(o, 0.01, 0.1, 2, scale_fn=lambda cycle: 1 / cycle),
    "one cycle": lambda s, o: s.OneCycleLR(o, [0.1, 1], 21),
    "three phases": lambda s, o: s.OneCycleLR(o, 0.1, None, 3, 7, 0.25, "linear", three_phase=True),
    "chained": lambda s, o: s.ChainedScheduler([s.LinearLR(o), s.CosineAnnealingLR(o, 15)]),
    "sequential": lambda s, o: s.SequentialLR(o, [s.LinearLR(o), s.ConstantLR(o), s.StepLR(o, 2)], [4, 11]),
    "no warm-up": lambda s, o: s.SequentialLR(o, [s.LinearLR(o, 0.1, 1, 0), s.CosineAnnealingLR(o, 30)], [0]),
    "then multiplied": lambda s, o: s.SequentialLR(
        o, [s.ConstantLR(o), s.MultiplicativeLR(o, lambda e: 0.9)], [2]
    ),
    "then cyclic": lambda s, o: s.SequentialLR(o, [s.LinearLR(o), s.CyclicLR(o, 0.01, 0.1, 2)], [3]),
    "chain first": lambda s, o: s.SequentialLR(
        o, [s.ChainedScheduler([s.LinearLR(o), s.StepLR(o, 2)]), s.StepLR(o, 3)], [5]
    ),
    "constant for good": lambda s, o: s.ConstantLR(o, 0.5, 0),
    "object": lambda s, o: s.LambdaLR(o, Fading()),
    "cyclic object": lambda s, o: s.CyclicLR(o, 0.01, 0.1, 2, scale_fn=functools.partial(pow, 0.5)),
    "subclassed": subclassed,
    "plateau": lambda s, o: s.ReduceLROnPlateau(o, patience=1, cooldown=2, min_lr=[0, 0.002]),
    "rising plateau": lambda s, o: s.ReduceLROnPlateau(o, "max", 0.5, 2, 0.3, "abs"),
}

pytestmark = pytest.mark.filterwarnings("ignore:Detected call", "ignore:The epoch parameter")


def make(library, name, kind="SGD"):
    groups = [{"params": [library.ones(1).double().requires_grad_()], "lr": lr} for lr in (0.1, 0.3)]
    optimizer = getattr(library.optim, kind)(groups)
    return optimizer, SCHEDULES[name](library.optim.lr_scheduler, optimizer)


def advance(scheduler, name, epoch):
    scheduler.step(*[math.sin(epoch / 2)] * ("plateau" in name))


def settings(optimizer, scheduler):
    momenta = [
        group["betas"][0] if "betas" in group else group["momentum"] for group in optimizer.param_groups
    ]
    return [group["lr"] for group in optimizer.param_groups] + scheduler.get_last_lr() + momenta


@pytest.mark.parametrize("kind", ["SGD", "Adam"])
@pytest.mark.parametrize("name", SCHEDULES)
def test_rates_across_a_checkpoint(name, kind):
    mine, theirs = make(cg, name, kind), make(torch, name, kind)
    for epoch in range(20):
        if epoch == 8:
            cg.save([part.state_dict() for part in mine], file := io.BytesIO())
            mine = make(cg, name, kind)
            for part, state in zip(mine, cg.load(io.BytesIO(file.getvalue()))):
                part.load_state_dict(state)
        assert settings(*mine) == pytest.approx(settings(*theirs), rel=1e-9, abs=1e-15)
        advance(mine[1], name, epoch)
        advance(theirs[1], name, epoch)


@pytest.mark.parametrize("last_epoch", [0, 1, 2, 4])
@pytest.mark.parametrize(
    "kind, arguments",
    [
        ("StepLR", [3]),
        ("MultiStepLR", [[2, 3]]),
        ("ConstantLR", []),
        ("LinearLR", []),
        ("ExponentialLR", [0.5]),
        ("PolynomialLR", [9]),
        ("CosineAnnealingLR", [9]),
        ("MultiplicativeLR", [lambda e: 0.5]),
        ("LambdaLR", [math.sqrt]),
        ("CosineAnnealingWarmRestarts", [7]),
        ("CyclicLR", [0.1, 2.0, 3]),
    ],
)
def test_resuming_from_last_epoch(kind, arguments, last_epoch):
    def rates(library):
        optimizer = library.optim.SGD([{"params": [library.ones(1)], "lr": 0.3, "initial_lr": 1.0}])
        scheduler = getattr(library.optim.lr_scheduler, kind)(optimizer, *arguments, last_epoch=last_epoch)
        return scheduler.get_last_lr() + [scheduler.step() or scheduler.get_last_lr()[0] for _ in range(3)]

    assert rates(cg) == pytest.approx(rates(torch))


@pytest.mark.parametrize("name", ["plateau", "step", "lambda"])
def test_a_group_that_is_added_later_is_scheduled_or_refused(name):
    def rates(library):
        optimizer, scheduler = make(library, name)
        if name == "plateau":
            scheduler = library.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
        optimizer.add_param_group({"params": [library.ones(1)]})
        try:
            for epoch in range(4):
                advance(scheduler, name, epoch)
        except ValueError:
            return []
        return settings(optimizer, scheduler)

    assert rates(cg) == pytest.approx(rates(torch))


def test_one_cycle_resumes_with_the_momenta_of_its_groups():
    def resumed(library):
        optimizer, _ = make(library, "one cycle")
        optimizer.param_groups[0]["max_momentum"] = 0.99
        return settings(optimizer, library.optim.lr_scheduler.OneCycleLR(optimizer, 1, 21, last_epoch=2))

    assert resumed(cg) == pytest.approx(resumed(torch))


@pytest.mark.parametrize(
    "name, epoch",
    [("multiplicative", 5), ("constant", 6), ("step", 7), ("cosine", 4), ("linear", 5), ("restarts", 10.5)],
)
def test_a_jump_to_an_epoch(name, epoch):
    mine, theirs = make(cg, name), make(torch, name)
    mine[1].step(epoch)
    theirs[1].step(epoch)
    assert settings(*mine) == pytest.approx(settings(*theirs))


@pytest.mark.parametrize("name, kind", [("one cycle", "AdamW"), ("lambda", "SGD"), ("cyclic", "SGD")])
def test_a_compiled_step_follows_without_a_new_trace(name, kind):
    traces = []

    def train(library, compile):
        optimizer, scheduler = make(library, name, kind)
        weights = [group["params"][0] for group in optimizer.param_groups]

        @compile
        def step():
            traces.append(library)
            optimizer.zero_grad()
            (weights[0] * weights[1]).sin().backward()
            optimizer.step()

        for epoch in range(10):
            step()
            advance(scheduler, name, epoch)
        return [weight.item() for weight in weights]

    assert train(cg, cg.compile) == pytest.approx(train(torch, lambda step: step), rel=1e-5)
    assert traces.count(cg) == 1


def stepped_inside(library, compile, name, is_first=False, as_rate=float):
    optimizer, scheduler = make(library, name)
    weights = [group["params"][0] for group in optimizer.param_groups]
    for group in optimizer.param_groups:
        group["lr"] = as_rate(group["lr"])

    def step(metric):
        for part in (optimizer, scheduler)[:: -1 if is_first else 1]:
            optimizer.zero_grad()
            (weights[0] * weights[1]).sin().backward()
            part.step(*[metric] * (part is scheduler and "plateau" in name))
        return scheduler.get_last_lr()

    step, seen = compile(step), []
    for epoch in range(20):
        rates = getattr(step, "call", step)(library.tensor(math.sin(epoch / 2)))
        seen += [float(x) for x in (*rates, *settings(optimizer, scheduler), *(x.item() for x in weights))]
    return seen, len(getattr(step, "traces", ()))


@pytest.mark.parametrize("name", SCHEDULES)
def test_a_step_inside_needs_a_trace_only_for_each_phase(name):
    is_first = len(name) % 2
    with interpreted(passes=False):
        got, traces = stepped_inside(cg, Counted, name, is_first)
    assert got == pytest.approx(stepped_inside(torch, lambda step: step, name, is_first)[0], rel=1e-7)
    assert traces <= (7 if name in ("sequential", "subclassed", "chain first", "then cyclic") else 3)


@pytest.mark.parametrize("name", ["cosine", "plateau"])
def test_a_rate_that_is_a_tensor_is_stepped_inside(name):
    got, traces = stepped_inside(cg, Counted, name, True, lambda x: cg.tensor(x, dtype=cg.float64))
    assert got == pytest.approx(stepped_inside(torch, lambda step: step, name, True)[0], rel=1e-7)
    assert traces <= 2


def test_python_cannot_read_what_a_traced_metric_decides():
    optimizer, scheduler = make(cg, "plateau")
    with pytest.raises(RuntimeError, match="only after the call"):
        cg.compile(lambda loss: scheduler.step(loss) or optimizer.param_groups[0]["lr"] < 0.1)(cg.ones(()))
    assert scheduler.last_epoch == 0


def test_float_and_math_keep_their_meaning_in_a_function_that_counts():
    counts = [2]

    def step(x):
        counts[0] -= 1
        return x * {float: abs}[float](math.log(float(counts[0]) + math.e))

    def falling(x):
        counts[0] -= 1
        return x * math.sqrt(counts[0])

    with interpreted(passes=False):
        code, run = step.__code__, cg.compile(step)
        assert [run(cg.ones(())).item() for _ in range(2)] == pytest.approx([math.log(1 + math.e), 1])
        assert step.__code__ is code
        counts[0], run = 2, cg.compile(falling)
        assert [run(cg.ones(())).item() for _ in range(2)] == [1, 0]
        with pytest.raises(ValueError, match=r"math domain|nonnegative"):
            run(cg.ones(()))
