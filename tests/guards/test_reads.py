"""Rule 10: whatever a function reads is guarded, however it gets there, and little else is."""

import argparse
import collections
import copy
import dataclasses
import enum
import functools
import importlib
import inspect
import itertools
import logging
import operator
import sys
import types

import numpy as np
import pytest
import torch
from modes import Counted, alike

import compiled_grad as cg
import compiled_grad.nn.functional as F
from compiled_grad import nn
from compiled_grad.guards import origins

ONE = cg.ones(())
GAIN = 1


class Settings:
    def __init__(self):
        self.gain = 1


@dataclasses.dataclass
class Record:
    gain: int = 1


class Forwarding:
    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)


def by_position(settings):
    match settings:
        case Record(value):
            return value
    return settings.gain


NAME = "".join(["ga", "in"])
READERS = {
    "attrgetter": operator.attrgetter(NAME),
    "methodcaller": operator.methodcaller("__getattribute__", NAME),
    "vars": lambda x: vars(x)[NAME],
    "__dict__": lambda x: sum(x.__dict__.values()),
    "format": lambda x: int("{0.gain}".format(x)),  # noqa: UP030, UP032
    "copy": lambda x: copy.copy(x).gain,
    "a forwarding object": lambda x: Forwarding(x).gain,
    "a container": lambda x: next(y.gain for y in {"a": [x]}["a"]),
    "a pattern": by_position,
    "a conditional": lambda x: (x if GAIN else None).gain,
}


@pytest.mark.parametrize("make", [Settings, Record, lambda: argparse.Namespace(gain=1)])
@pytest.mark.parametrize("read", READERS.values(), ids=READERS)
def test_an_attribute_is_guarded_however_it_is_read(read, make):
    settings = make()
    captured, given = cg.compile(lambda: ONE * read(settings)), cg.compile(lambda x: ONE * read(x))
    for settings.gain in (1, 2, 1):
        assert captured().item() == given(settings).item() == settings.gain


@alike
def test_a_module_is_guarded_against_writes_that_pass_by_its_setattr(compile):
    layer = nn.LeakyReLU(1.0)
    run, seen = compile(layer), []
    for write in (
        lambda: None,
        lambda: vars(layer).update(negative_slope=2.0),
        lambda: object.__setattr__(layer, "negative_slope", 3.0),
        lambda: setattr(layer, "__dict__", vars(layer) | {"negative_slope": 4.0}),
        lambda: setattr(layer, "__class__", nn.ReLU) or setattr(layer, "inplace", False),
    ):
        write()
        seen.append(run(-ONE).item())
    return seen


def test_code_that_is_replaced_is_traced_again(monkeypatch):
    def scale(x, factor=1):
        return x * factor

    layer = nn.Linear(1, 1)
    run = cg.compile(lambda: [scale(ONE), F.relu(ONE), ONE.neg(), layer(ONE[None])[0] * 0 + abs(-1)])
    assert [x.item() for x in run()] == [1, 1, -1, 1]
    changes = [
        (scale, "__defaults__", (2,), [2, 1, -1, 1]),
        (scale, "__code__", (lambda x, factor: x * factor * 2).__code__, [4, 1, -1, 1]),
        (F, "relu", lambda x: x * 5, [4, 5, -1, 1]),
        (cg.Tensor, "neg", lambda x: x * 6, [4, 5, 6, 1]),
        (sys.modules[__name__], "abs", lambda x: 7, [4, 5, 6, 7]),
    ]
    for owner, name, value, expected in changes:
        monkeypatch.setattr(owner, name, value, raising=False)
        assert [x.item() for x in run()] == expected
    run = cg.compile(layer)
    run(ONE[None])
    monkeypatch.setattr(F, "linear", lambda x, *_: x * 8)
    assert run(ONE[None]).item() == 8


@pytest.mark.parametrize(
    "read",
    [
        lambda: globals()["GA" + "IN"],
        lambda: eval("GAIN"),
        lambda: sys.modules["the_settings"].GAIN,
        lambda: importlib.import_module("the_settings").GAIN,
    ],
)
def test_a_variable_is_guarded_though_no_code_names_it(read, monkeypatch):
    for name in [name for name in sys.modules if name.startswith("tests.")]:
        monkeypatch.delitem(sys.modules, name)  # such a function can reach all of the user's modules
    module = types.ModuleType("the_settings")
    monkeypatch.setitem(sys.modules, "the_settings", module)
    vars(module).update(sys=sys, importlib=importlib)
    read = types.FunctionType(read.__code__, vars(module))
    run = cg.compile(lambda: ONE * read())
    for module.GAIN in (1, 2):
        assert run().item() == module.GAIN


def test_the_public_variables_of_an_installed_package_are_guarded(tmp_path, monkeypatch):
    source = "LEVEL = 1\ndef _level(): return LEVEL\ndef level(): return _level()\n"
    source += (
        "class Box:\n    def __init__(self): self._x = [1]\n    def __getitem__(self, i): return self._x[i]\n"
    )
    (tmp_path / "installed_settings.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(origins, "_FOLDERS", (*origins._FOLDERS, str(tmp_path)))

    def read():
        from installed_settings import level

        return ONE * level()

    run = cg.compile(read)
    assert run().item() == 1
    package = sys.modules.pop("installed_settings")
    monkeypatch.setitem(sys.modules, "installed_settings", package)
    box = package.Box()
    boxed = cg.compile(lambda: ONE * box[0])
    for package.LEVEL in (2, 3):
        box._x[0] = package.LEVEL
        assert run().item() == boxed().item() == package.LEVEL


@alike
def test_arguments_are_guarded_like_captures(compile):
    class Step(int):
        pass

    class Mode(enum.Enum):
        LOW, HIGH = 1, 2

    class Point(collections.namedtuple("Point", "x")):
        gain = 1

    def scaled(scale):
        codes = cg.ones(())
        codes.scale = scale
        return codes

    times, first = compile(lambda x: ONE * x), compile(lambda x: ONE * x["k"])
    seen = [times(Step(n)) for n in (1, 2)]
    seen += [first(collections.defaultdict(lambda n=n: n)) for n in (1, 2)]
    seen += [first(collections.UserDict(k=cg.tensor(n))) for n in (3, 4)]
    seen += map(compile(lambda mode: ONE * mode.value), Mode)
    seen += map(compile(lambda x: x * getattr(x, "scale", 1)), [ONE, scaled(2), scaled(cg.tensor(3)), ONE])
    seen += map(compile(lambda x: x * isinstance(x, nn.Parameter)), [ONE, nn.Parameter(ONE, False)])
    seen += map(compile(lambda x: ONE * (type(x) is float)), [1.5, 1])
    gained = compile(lambda point: point.x * point.gain)
    for Point.gain in (1, 2):
        seen.append(gained(Point(ONE)))
    return [x.item() for x in seen]


@alike
def test_an_attribute_of_a_captured_tensor_is_guarded(compile):
    weight = nn.Parameter(cg.ones(()))
    run = compile(lambda: weight * getattr(weight, "gain", 1))
    return [run().item(), setattr(weight, "gain", 2), run().item(), delattr(weight, "gain"), run().item()]


@alike
def test_identities_are_guarded(compile):
    first, second = Settings(), Settings()
    by_id, by_tensor = {id(first): 1, id(second): 2}, {ONE: 3}
    seen = list(map(compile(lambda x: ONE * by_id[id(x)]), (first, second)))
    seen += map(compile(lambda x: x * by_tensor.get(x, 4)), (cg.ones(()), ONE, cg.ones(())))
    seen += map(compile(lambda x: ONE * (x is first)), (first, second))
    return [x.item() for x in seen]


@alike
def test_an_iterator_that_comes_full_circle_is_guarded(compile):
    numbers = itertools.cycle([1, 2])
    list(itertools.islice(numbers, 4))
    run = compile(lambda: ONE * (10 * next(numbers) + next(numbers)))
    return [run().item(), next(numbers), run().item()]


@alike
def test_a_pytorch_model_that_is_only_read_is_guarded(compile):
    model = torch.nn.Linear(1, 1).requires_grad_(False)
    model.bias.zero_()
    run, seen = compile(lambda: cg.as_tensor(model(torch.ones(1))) * 2), []
    for value in (1, 2):
        model.weight.data.fill_(value)
        seen.append(run().item())
    return seen


@alike
def test_what_a_cache_holds_is_computed_once_and_guarded(compile):
    weight = cg.ones(())

    @functools.lru_cache(4)
    def doubled(n):
        return weight * n

    @functools.cache
    def settings():
        return Settings()

    run, seen = compile(lambda x: x * doubled(2) * settings().gain), []
    for change in (
        weight.neg_,
        lambda: setattr(settings(), "gain", 3),
        doubled.cache_clear,
        settings.cache_clear,
    ):
        seen += [run(cg.ones(size)).tolist() for size in (1, 2)]
        change()
    return seen, run(ONE).item(), doubled(2).item()


def test_what_is_not_read_causes_no_new_trace():
    class Net(nn.Module):
        def __init__(self, args):
            super().__init__()
            self.args = args

        def forward(self, x):
            logging.getLogger("net").info("traced with %s", np.prod(x.shape))
            return x.log() * self.args.gain if isinstance(self, Net) else type(self).__name__

    class Trainer:
        def __init__(self, args):
            self.net, self.batches, self.step, self.traces = Net(args), itertools.count(), 0, []

        def log(self):  # the name of a tensor's method
            return self.step, next(self.batches)

        @cg.compile
        def loss(self, x, args):
            self.traces.append(None)
            self.last = self.net(x) * args.gain
            return x + 1

    args = argparse.Namespace(gain=2, epoch=0)
    trainer = Trainer(args)
    for args.epoch in range(4):
        trainer.step = trainer.net.epoch = trainer.log()[1]
        trainer.loss(cg.tensor(np.e), args)
    assert len(trainer.traces) == 1 and trainer.last.item() == pytest.approx(4)


def test_a_computed_name_guards_only_what_it_names(monkeypatch):
    state = Settings()
    counted = Counted(lambda: ONE * getattr(state, NAME) * vars(state)[NAME] * globals()[NAME.upper()])
    counted.call()
    before = len(counted.traces)
    for state.epoch in range(3):
        monkeypatch.setitem(globals(), "EPOCH", state.epoch)
        assert counted.call().item() == 1
    assert len(counted.traces) == before and "getattr" not in globals()
    state.gain = 2
    assert counted.call().item() == 4
    monkeypatch.setitem(globals(), "GAIN", 3)
    assert counted.call().item() == 12


def test_a_number_that_only_an_installed_package_might_read_costs_no_trace_for_each_value():
    state = Settings()
    counted = Counted(lambda: ONE * copy.copy(state).gain)
    for state.epoch in range(6):
        assert counted.call().item() == 1
    assert len(counted.traces) <= 3


def test_a_loggers_level_and_a_method_that_is_given_to_tensors_are_guarded(monkeypatch):
    parent, logger = logging.getLogger("guarded"), logging.getLogger("guarded.child")
    step = cg.compile(lambda x: x.mine() + logger.isEnabledFor(logging.DEBUG))
    for level, gain in [(logging.INFO, 2), (logging.DEBUG, 2), (logging.DEBUG, 4)]:
        parent.setLevel(level)
        if level == logging.INFO or gain == 4:
            monkeypatch.setattr(cg.Tensor, "mine", lambda x, gain=gain: x * gain, raising=False)
        assert step(ONE).item() == gain + (level == logging.DEBUG)


@alike
def test_the_id_of_an_argument_is_guarded(compile):
    tensors = [cg.ones(()) for _ in range(2)]
    gains = {id(x): gain for gain, x in enumerate(tensors)}
    scale = compile(lambda x: x * gains[id(x)])
    return [scale(tensors[which]).item() for which in (0, 0, 0, 0, 1, 0)]


@alike
def test_the_id_of_a_list_argument_is_guarded(compile):
    lists = [[cg.ones(())] for _ in range(2)]
    gains = {id(x): gain for gain, x in enumerate(lists)}
    scales = compile(lambda xs: xs[0] * gains[id(xs)]), compile(lambda xs: xs[0] * gains.get(id(xs), 7))
    return [scale(lists[which]).item() for scale in scales for which in (0, 0, 1, 0)]


@alike
def test_arithmetic_with_a_float_argument_raises_as_pythons_does(compile):
    @compile
    def scale(divisor, base):
        try:
            return ONE * (1 / divisor + abs(base**0.5))
        except ZeroDivisionError:
            return ONE * 0

    return [scale(*x).item() for x in [(4.0, 4.0), (0.0, 4.0), (2.0, -4.0), (2.0, 9.0)]]


def test_objects_of_one_form_share_a_trace():
    counted = Counted(lambda model, batch: model(batch["x"]))
    for value in range(3):
        model = nn.Linear(1, 1, bias=False)
        nn.init.constant_(model.weight, value)
        assert counted.call(model, collections.UserDict(x=cg.ones(1))).item() == value
    assert len(counted.traces) == 1


@pytest.mark.parametrize("by_environment", [False, True])
def test_check_finds_what_no_guard_sees(tmp_path, monkeypatch, by_environment):
    monkeypatch.setenv("COMPILED_GRAD_CHECK", str(int(by_environment)))
    path, total = str(tmp_path / "gain"), cg.zeros(())

    def add():
        with open(path) as file:
            total.add_(int(file.read()))

    checked = cg.compile(add, check=not by_environment)
    (tmp_path / "gain").write_text("1")
    for _ in range(4):
        checked()
    (tmp_path / "gain").write_text("2")
    with pytest.raises(RuntimeError, match="is stale") as caught:
        checked()
    assert caught.value.places[0][0].line == add.__code__.co_firstlineno + 2 and total.item() == 4


def test_a_cached_function_cannot_read_what_the_trace_has_written():
    weight = cg.ones(())
    doubled = functools.cache(lambda: weight * 2)
    with pytest.raises(cg.Error, match="has written"):
        cg.compile(lambda: weight.add_(1) * doubled())()
    assert weight.item() == 1 and doubled.cache_info().currsize == 0


def test_a_nan_that_a_package_might_read_is_no_counter():
    class Settings:
        def __init__(self):
            self.best, self.gain = np.nan, 2

    settings, signature = [Settings()], inspect.signature(len)
    run = cg.compile(lambda x: x * settings[0].gain * len(signature.parameters))
    assert [run(cg.ones(n)).sum().item() for n in (1, 2)] == [2, 4]
    assert not run._programs.counts


@alike
def test_a_slot_that_is_not_set_yet_is_guarded(compile):
    class Slotted:
        __slots__ = ("gain",)

    def read(items):
        return ONE * getattr(items[0], "gain", 3) * len(items[0].__class__.__dict__.keys() & {"gain"})

    item, run = Slotted(), compile(read)
    first = run([item]).item()
    item.gain = 5
    return first, run([item]).item()


@alike
def test_what_a_functions_forward_reads(compile):
    factor = [2]

    class Scale(cg.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * factor[0]

    scaled = compile(lambda x: Scale.apply(x))
    first, factor[0] = scaled(cg.ones(())).item(), 3
    return first, scaled(cg.ones(())).item()
