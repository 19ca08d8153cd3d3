"""Rule 10: a compiled function is never stale, and is traced no more often than it must be."""

import contextvars
import functools
import itertools
import random
import threading
import types
import weakref

import numpy as np
import pytest
from modes import Counted, array, assert_close, leaf

import compiled_grad as cg
from compiled_grad import nn

SCALE = 2


def test_numbers_are_read_afresh_wherever_they_are_kept(monkeypatch):
    class Settings:
        shared = 1

        @property
        def doubled(self):
            return self.own * 2

    settings, table, nested, weights = (
        Settings(),
        {"a": 1},
        [[1], (types.SimpleNamespace(depth=1),)],
        np.ones(2),
    )
    settings.own, cell = 1, 1

    def numbers(default=1):
        return [
            SCALE,
            cell,
            table["a"],
            nested[0][-1],
            nested[1][0].depth,
            settings.doubled,
            settings.shared,
            weights.sum(),
        ]

    def total(x):
        return x * cg.tensor([float(n) for n in numbers()])

    compiled, x = cg.compile(functools.partial(total)), cg.ones(())
    changes = [
        lambda: None,
        lambda: monkeypatch.setitem(globals(), "SCALE", 5),
        lambda: table.update(a=5),
        lambda: nested[0].append(5),
        lambda: setattr(nested[1][0], "depth", 5),
        lambda: setattr(settings, "own", 5),
        lambda: setattr(Settings, "shared", 5),
        lambda: setattr(settings, "shared", 6),
        lambda: weights.fill(5),
    ]
    for change in changes:
        change()
        assert compiled(x).tolist() == numbers()
    cell = 7
    assert compiled(x).tolist() == numbers()


def test_numbers_are_read_afresh_through_objects_that_only_show_them():
    class Settings:
        number = 1

    tables, owners, raw = [{"a": 1}, {"a": 1}], [Settings(), Settings()], bytearray([1])
    frozen, values = types.MappingProxyType(tables[0]), tables[1].values()
    weak, proxy = weakref.ref(owners[0]), weakref.proxy(owners[1])
    variable, local, empty = (
        contextvars.ContextVar("v", default=1),
        threading.local(),
        types.SimpleNamespace(),
    )
    local.number = 1

    def numbers():
        shown = [frozen["a"], *values, weak().number, proxy.number, variable.get()]
        return [*shown, raw[0], local.number, getattr(empty, "number", 1)]

    compiled, x = cg.compile(lambda x: x * cg.tensor(numbers())), cg.ones(())
    changes = [
        lambda: None,
        *(functools.partial(table.update, a=5) for table in tables),
        *(functools.partial(setattr, owner, "number", 5) for owner in (*owners, local, empty)),
        lambda: variable.set(5),
        lambda: raw.insert(0, 5),
    ]
    for change in changes:
        change()
        assert compiled(x).tolist() == numbers()


def test_attributes_that_are_added_matched_or_kept_on_a_container_are_read_afresh():
    class Base:
        inherited = 1

    class Point(Base):
        __match_args__ = ("first",)

    class Options(dict):
        pass

    point, options = Point(), Options()
    point.first = point.second = options.depth = 1

    def numbers():
        match point:
            case Point(a, second=b):
                return [a, b, point.inherited, options.depth]

    compiled, x = cg.compile(lambda x: x * cg.tensor(numbers())), cg.ones(())
    compiled(x)
    for owner, name in [(point, "first"), (point, "second"), (Point, "inherited"), (options, "depth")]:
        setattr(owner, name, 5)
        assert compiled(x).tolist() == numbers()


def test_captured_tensors_are_read_afresh_without_a_new_trace():
    box = {"w": cg.ones(2)}
    counted = Counted(lambda: box["w"] * 2)
    counted.call()
    box["w"].add_(1)
    assert counted.call().tolist() == [4, 4]
    box["w"] = cg.full((2,), 3.0)
    assert counted.call().tolist() == [6, 6]
    box["w"].data = cg.full((2,), 4.0)
    assert counted.call().tolist() == [8, 8]
    box["w"].numpy()[:] = 5
    assert counted.call().tolist() == [10, 10]
    assert len(counted.traces) == 1


def test_offsets_floats_and_unmentioned_attributes_cause_no_new_trace():
    model, data = nn.Linear(2, 2), cg.arange(20.0).view(10, 2)
    counted = Counted(lambda x, gain: model(x) * (gain / 2) if gain > 0 else x)
    for start in range(5):
        model.epoch = start
        batch = data[start : start + 2]
        assert_close(counted.call(batch, start + 1.0), model(batch) * (start + 1) / 2)
    assert len(counted.traces) == 1
    assert counted.call(batch, -1.0) is batch


def test_a_numpy_scalar_keeps_the_arithmetic_of_its_type():
    def function(array, share):
        computed = cg.tensor([1 - share * 3, np.sqrt(share), np.float32(3) / share], dtype=cg.float64)
        return cg.ones(int(share * 10)), share == 0.7, cg.tensor(share), array * share, computed, share / 3

    compiled, array = cg.compile(function), np.ones(2, np.float32)
    for kind in (float, np.float32, np.float64):
        found, expected = (f(array, kind(0.7)) for f in (compiled, function))
        for x, y in zip(map(np.asarray, found), map(np.asarray, expected), strict=True):
            np.testing.assert_array_equal(x, y, strict=True)


def test_a_counter_that_becomes_a_numpy_scalar_is_still_a_counter():
    clock, expected = types.SimpleNamespace(time=0.0), 0.0

    def tick(step):
        clock.time += step
        return cg.tensor(clock.time)

    counted = Counted(tick)
    for step in np.float32([0.1, 0.2, 0.3, 0.4, 0.5]):
        expected += step
        assert counted.call(step).item() == float(clock.time) == float(expected)
    assert type(clock.time) is np.float32
    assert len(counted.traces) <= 3


def test_a_float_that_python_needs_is_never_frozen():
    compiled = cg.compile(lambda x, angle: x * np.cos(angle) + int(angle))
    for angle in (0.5, 1.5):
        assert_close(compiled(cg.ones(()), angle), np.cos(angle) + int(angle))


def test_a_learning_rate_is_a_run_time_value_and_the_first_step_is_like_the_rest():
    w = cg.zeros(2, requires_grad=True)
    optimizer = cg.optim.SGD([w], lr=1.0, momentum=0.5)

    def step():
        optimizer.zero_grad()
        w.sum().backward()
        optimizer.step()

    counted = Counted(step)
    for rate in (1.0, 0.0, 10.0):
        optimizer.param_groups[0]["lr"] = rate
        counted.call()
    assert w.tolist() == [-(1 + 0 + 17.5)] * 2
    assert len(counted.traces) == 1


def test_modes_flags_and_replaced_parameters_reach_a_compiled_module():
    model, x = nn.Sequential(nn.Linear(50, 50), nn.Dropout(0.5)), cg.ones(50)
    compiled = cg.compile(model)
    assert (compiled(x) == 0).any() and compiled(x).requires_grad
    compiled.eval()
    assert not model.training and not (compiled(x) == 0).any()
    model[0].weight = nn.Parameter(cg.zeros(50, 50))
    assert_close(compiled(x), model[0].bias)
    with cg.no_grad():
        assert not compiled(x).requires_grad
    for parameter in compiled.parameters():
        parameter.requires_grad = False
    assert not compiled(x).requires_grad


def test_gradients_accumulate_and_a_gradient_that_was_read_is_not_reused():
    w = leaf(2)

    def backward(x, fresh):
        if fresh:
            w.grad = None
        (w * x).sum().backward()

    compiled, kept = cg.compile(backward), []
    for value in (1.0, 2.0, 3.0):
        compiled(cg.full((2,), value), False)
    assert w.grad.tolist() == [6, 6]
    for value in (1.0, 2.0, 3.0, 4.0):
        compiled(cg.full((2,), value), True)
        kept += [w.grad] * (value > 1)
    assert [grad[0].item() for grad in kept] == [2, 3, 4]


def test_what_the_function_constructs_is_new_on_each_call():
    compiled = cg.compile(lambda: (cg.zeros(2).add_(1), cg.ones(2, requires_grad=True)))
    (first, w), (second, v) = compiled(), compiled()
    first += 1
    w.sum().backward()
    assert second.tolist() == [1, 1] and v.is_leaf and v.grad is None and w.grad.tolist() == [1, 1]


def test_a_tensor_left_on_a_module_is_an_output():
    class Running(nn.Module):
        def __init__(self):
            super().__init__()
            self.w, self.h, self.log = nn.Parameter(cg.tensor(2.0)), None, {}

        def forward(self, x):
            self.h = x if self.h is None else self.h * self.w + x
            self.log["last"] = self.h.detach() + 1

    compiled = cg.compile(model := Running())
    for _ in range(4):
        compiled(cg.ones(()))
    model.h.backward()
    assert (model.h.item(), model.log["last"].item(), model.w.grad.item()) == (15, 16, 17)


def test_state_carried_in_an_argument_or_assigned_to_data():
    def advance(state, w):
        state["h"] = state["h"] + 1
        w.data = w.data * 2

    compiled, state, w = cg.compile(advance), {"h": cg.zeros(())}, cg.ones((), requires_grad=True)
    for _ in range(3):
        compiled(state, w)
    assert (state["h"].item(), w.item(), w.is_leaf, w.requires_grad) == (3, 8, True, True)


def test_arguments_that_overlap_only_sometimes():
    def add_then_sum(a, b):
        a += 1
        return b.sum()

    compiled = cg.compile(add_then_sum)
    for make in (cg.zeros, lambda size: np.zeros(size, np.float32)):
        for first, second, expected in [(0, 2, 0), (0, 1, 1), (1, 1, 2), (2, 0, 0), (2, 1, 1)]:
            base = make(4)
            assert compiled(base[first : first + 2], base[second : second + 2]).item() == expected
            assert base.tolist() == [first <= i < first + 2 for i in range(4)]
    assert compiled(same := cg.zeros(2), same).item() == 2


def test_a_returned_view_is_a_view_of_the_argument():
    base = cg.zeros(3, 2)
    cg.compile(lambda x: x[:, 1])(base[1:]).fill_(1)
    assert base.tolist() == [[0, 0], [0, 1], [0, 1]]


def test_random_numbers_are_fresh_and_the_same_as_uncompiled():
    def draw():
        return cg.rand(3) + cg.randn(3)

    runs = []
    for function in (draw, cg.compile(draw)):
        cg.manual_seed(3)
        runs.append([array(function()) for _ in range(2)])
    np.testing.assert_allclose(*runs, atol=1e-5)
    assert not np.allclose(*runs[0])


@pytest.mark.parametrize(
    "draw", [lambda: random.random(), lambda: np.random.rand(), np.random.default_rng(0).random]
)
def test_a_draw_from_python_or_numpy_is_refused(draw):
    with pytest.raises(cg.Error, match="draws from a generator"):
        cg.compile(lambda x: x * draw())(cg.ones(1))


def test_repeated_traces_warn_with_the_cause():
    level = 0
    with pytest.warns(UserWarning, match="level was 6, and is now 7"):
        compiled = cg.compile(lambda: level)
        for level in range(8):
            assert compiled() == level


def test_nested_arguments_results_and_methods():
    class Thing:
        gain = 3

        @cg.compile
        def scale(self, items, *, offset):
            return {"sum": items[0] * self.gain + items[1]["b"] + offset, "rest": (None, "text", 2)}

    result = Thing().scale([cg.ones(()), {"b": np.full((), 2, np.float32)}], offset=4)
    assert result["sum"].item() == 9 and result["rest"] == (None, "text", 2)


def test_print_prints_on_every_call(capsys):
    compiled = cg.compile(lambda x: cg.print("x is", x))
    for value in (1, 2):
        compiled(cg.tensor(value))
    assert capsys.readouterr().out == "x is tensor(1)\nx is tensor(2)\n"


@pytest.mark.parametrize("make", [lambda: iter([1, 2, 3]), itertools.count, lambda: (n for n in range(3))])
def test_advancing_a_captured_iterator_is_refused(make):
    numbers = make()
    with pytest.raises(cg.Error, match="advances an iterator"):
        cg.compile(lambda x: x * next(numbers))(cg.ones(1))


def test_a_write_reaches_a_captured_array():
    counts = np.zeros(3, np.float32)
    compiled = cg.compile(lambda: cg.from_numpy(counts[1:]).add_(1).sum())
    assert [compiled().item() for _ in range(2)] == [2, 4]
    assert counts.tolist() == [0, 2, 2]


def test_a_hook_on_an_argument_is_part_of_the_function():
    compiled, plain, hooked = cg.compile(lambda x: x.sum().backward()), leaf(1), leaf(1)
    hooked.register_hook(lambda grad: grad * 5)
    for x in (plain, hooked):
        compiled(x)
    assert (plain.grad.item(), hooked.grad.item()) == (1, 5)


def test_getattr_reads_the_attribute_that_it_names_or_else_any():
    config = types.SimpleNamespace(gain1=1, epoch=0)
    named = Counted(lambda: cg.tensor(getattr(config, "gain1", 0)))
    computed = cg.compile(lambda layer: cg.tensor(getattr(config, f"gain{layer}")))
    for config.gain1, config.epoch in [(1, 0), (1, 1), (2, 1)]:
        assert named.call().item() == computed(1).item() == config.gain1
    assert len(named.traces) == 2


def test_a_tensor_that_is_stored_and_read_again_is_an_output():
    cache, trainer = {}, types.SimpleNamespace()

    def step(x):
        if "ramp" not in cache:
            cache["ramp"] = cg.arange(2.0)
        trainer.loss = (x * cache["ramp"]).sum()
        return trainer.loss + 1

    compiled = cg.compile(step)
    assert [compiled(cg.full((2,), value)).item() for value in (1.0, 2.0, 3.0)] == [2, 3, 4]
    assert trainer.loss.item() == 3


def test_tensors_are_appended_to_a_modules_list_on_each_call():
    module = nn.Module()
    module.outputs, module.traces = [], []

    def record(x):
        module.outputs.append(x + 1)
        module.traces.append(None)

    compiled = cg.compile(record)
    for value in range(3):
        compiled(cg.tensor(value))
    assert [x.item() for x in module.outputs] == [1, 2, 3] and len(module.traces) == 1
