"""Rule 10: each call repeats what the function changes and constructs, or the function is refused."""

import collections
import contextlib
import contextvars
import dataclasses
import itertools
import random
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from modes import Counted, alike

import compiled_grad as cg
from compiled_grad import nn
from compiled_grad.compiling.binding import Binding
from compiled_grad.guards import foreign, origins

ONE = cg.ones(())


@alike
def test_flags_are_changed_on_each_call(compile):
    state = types.SimpleNamespace(first=True, phase="a", history=())

    def step():
        factor = 1 if state.first else 2
        state.first, state.phase = False, "b" if state.phase == "a" else "a"
        return ONE * factor

    step, seen = compile(step), []
    for _ in range(2):
        state.first = True
        seen += [(step().item(), state.first, state.phase) for _ in range(3)]
    return seen


@alike
def test_an_assignment_of_the_value_that_was_there_is_repeated_too(compile):
    class State:
        pass

    state, other, x = State(), State(), cg.ones(())
    state.flag, state.partner, state.last = True, other, x

    @compile
    def step(x):
        state.flag, state.partner, state.last = True, other, x

    seen = []
    for name in ("flag", "partner", "last", "flag"):
        step(x)
        setattr(state, name, None)
        step(x)
        seen.append((state.flag, state.partner is other, state.last is x))
    step(y := cg.ones(()))
    return seen, state.last is y


@alike
def test_methods_count_by_what_they_do_and_not_by_their_names(compile):
    class Cache:
        def __init__(self):
            self.keys, self.rows = cg.zeros(0), cg.zeros(2)

        def append(self, key):
            self.keys = cg.cat([self.keys, key])

    def store(cache, t, key):
        cache.append(key)
        cache.rows[t] = key[0]

    store, caches = compile(store), [Cache(), Cache()]
    for turn in range(4):
        store(caches[turn % 2], cg.tensor(turn // 2), cg.tensor([turn + 1.0]))
    return [(cache.keys.tolist(), cache.rows.tolist()) for cache in caches]


@alike
def test_containers_are_changed_whether_given_captured_or_both(compile):
    @dataclasses.dataclass
    class Average:
        total: cg.Tensor

    def change(table, items, average, x):
        table.move_to_end(next(iter(table)))
        shared["last"] = items.pop(0)
        items.append(shared["last"] + x)
        recent.appendleft(x * 2)
        names.symmetric_difference_update("ab")
        average.total, x.mark = average.total + len(shared), "seen"
        return table, items is queue

    change, seen, average = compile(change), [], Average(cg.zeros(()))
    shared, queue = collections.OrderedDict(a=1, b=2), [cg.zeros(()), cg.ones(())]
    recent, names = collections.deque(maxlen=2), {"a"}
    for table, items in itertools.product([shared, collections.OrderedDict(c=1, d=2)], [queue, [ONE], queue]):
        returned, is_same = change(table, items, average, x := cg.tensor(len(seen) + 1.0))
        seen.append((returned is table, is_same, list(table), sorted(names), x.mark, average.total.item()))
        seen.append([x.item() for x in (*items, *recent, shared["last"])])
    return seen


@alike
def test_variables_slots_and_classes_are_changed(compile):
    class Slotted:
        __slots__ = ("extra", "value")
        made = 0

    item, turn = Slotted(), "left"

    @compile
    def step(x):
        nonlocal turn
        turn, Slotted.made, item.value = turn[::-1], Slotted.made + 1, x + 1
        if hasattr(item, "extra"):
            del item.extra
        else:
            item.extra = None

    return [(step(ONE * n), turn, Slotted.made, item.value.item(), hasattr(item, "extra")) for n in range(4)]


@alike
def test_what_is_constructed_is_new_on_each_call(compile):
    @dataclasses.dataclass(slots=True)
    class Slotted:
        y: object

    class Output(dict):
        pass

    owner = nn.Module()

    @compile
    def make(x):
        y, shared = x * 2, []
        y.note = shared
        owner.kept = Slotted(shared)
        made = Slotted(y), Output(y=y), collections.defaultdict(list, y=y), cg.distributions.Normal(y, 1.0)
        return *made, lambda: y + x, shared, np.zeros(1)

    seen = []
    for value in (1.0, 2.0, 3.0):
        slotted, output, table, normal, closure, shared, array = make(cg.tensor(value))
        seen += [normal.mean.item(), closure().item(), list(shared), array.item(), table["other"]]
        seen += [slotted.y is output["y"] is table["y"], shared is owner.kept.y is slotted.y.note]
        shared.append(value)
        array += 1
    return seen


def test_a_generator_cannot_be_returned():
    with pytest.raises(cg.Error, match="cannot be made anew"):
        cg.compile(lambda x: (x * n for n in range(2)))(ONE)


def test_a_counter_is_read_at_run_time():
    state, totals = types.SimpleNamespace(count=0, decay=1.0), []

    def step(x):
        state.count += 1
        state.decay *= 0.5
        return x * state.decay / state.count + (100 if state.count % 3 == 0 else 0) + state.count // 2

    counted = Counted(step)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int)  # so that there is another thread, which might have changed the numbers
        for count in range(1, 20):
            totals.append(0.5**count / count + 100 * (count % 3 == 0) + count // 2)
            assert counted.call(ONE).item() == pytest.approx(totals[-1])
    assert (state.count, type(state.count), state.decay, len(counted.traces)) == (19, int, 0.5**19, 2)


@alike
def test_a_counter_is_still_pythons_integer(compile):
    state, table = {"n": 1, "seed": 7}, cg.arange(8)

    @compile
    def step():
        state["n"] += 1
        n = state["n"]
        state["seed"] = (state["seed"] * 6364136223846793005 + 1) % 2**64
        values = table[n], table[:n].sum(), cg.arange(n).sum(), table * n, cg.tensor(n), ONE * 2**-n
        return values, [n, -n // 2, n << 1, f"{n:02d}", isinstance(n, int), [0, 1][n & 1], state["seed"]]

    return [([(x.tolist(), x.dtype) for x in values], rest) for values, rest in (step() for _ in range(4))]


@alike
def test_a_counter_goes_on_after_an_exception(compile):
    state, seen = types.SimpleNamespace(count=0), []

    @compile
    def step():
        state.count += 1
        if state.count == 3:
            raise ValueError
        return ONE * state.count

    for _ in range(5):
        with contextlib.suppress(ValueError):
            seen.append(step().item())
    return seen


def test_calls_that_count_take_turns(monkeypatch):
    state, invoke = types.SimpleNamespace(count=0), Binding._invoke

    @cg.compile
    def step():
        state.count += 1
        return ONE * state.count

    def interrupted(*args):
        monkeypatch.undo()
        other.start()
        other.join(0.2)  # in vain, since it must wait for this call
        invoke(*args)

    step()
    other = threading.Thread(target=step)
    monkeypatch.setattr(Binding, "_invoke", interrupted)
    assert step().item() == 2
    other.join()
    assert state.count == 3


def test_work_for_another_thread_is_refused_at_its_line():
    def pooled(x):
        return sum(pool.map(lambda k: x * k, [1, 2]))

    def started(x):
        threading.Thread(target=x.add_, args=[1]).start()

    with ThreadPoolExecutor(1) as pool:
        for function in (pooled, started):
            with pytest.raises(cg.Error, match="another thread") as caught:
                cg.compile(function)(cg.ones(()))
            assert caught.value.places[0][0].line == function.__code__.co_firstlineno + 1


def test_another_threads_count_is_not_the_functions():
    state, stop = types.SimpleNamespace(ticks=0, gain=2), threading.Event()

    def tick():
        while not stop.wait(0.001):
            state.ticks += 1

    def gain_of(settings):
        time.sleep(0.02)
        return settings.gain

    step, thread = cg.compile(lambda: ONE * gain_of(state)), threading.Thread(target=tick)
    thread.start()
    try:
        step()
    finally:
        stop.set()
        thread.join()
    state.ticks = -1
    assert (step().item(), state.ticks) == (2, -1)


@alike
def test_the_attributes_of_a_compiled_function_are_state(compile):
    @compile
    def step():
        step.calls += 1
        return ONE * step.calls * step.gain

    step.calls = 0
    return [(step().item(), step.calls) for step.gain in (2, 2, 3)]


@alike
def test_a_computed_name_is_assigned_on_each_call(compile):
    state = types.SimpleNamespace(a=0, b=0)
    bump = compile(lambda name: setattr(state, name, getattr(state, name) + 1) or ONE * state.a)
    return [(bump(name).item(), state.b) for name in "aababb"]


def test_a_name_that_a_loop_computes_reaches_no_more_than_the_function_does():
    state, weight = Countdown(), nn.Parameter(cg.ones(()))
    state.optimizer, name = cg.optim.Adam([weight]), "left"
    loop = cg.compile(lambda x: cg.fori_loop(0, 2, lambda t, y: y + getattr(state, name), x))
    assert [loop(ONE).item() for state.left in (1, 2)] == [3, 5] and not state.optimizer.state
    with pytest.raises(cg.Error, match="changes `left`"):
        cg.compile(lambda: cg.fori_loop(0, 2, lambda t: setattr(state, name, 0)))()


def test_a_carried_tensor_needs_no_new_walk(monkeypatch):
    cell = nn.Module()
    cell.state = cg.zeros(()), cg.ones(())

    @cg.compile
    def step():
        cell.state = cell.state[1], cell.state[0] + cell.state[1]
        return cell.state[0] * 1

    assert [step().item() for _ in range(3)] == [1, 1, 2]
    cell.state = cell.state[1] * 1, cell.state[1] * 1
    with monkeypatch.context() as patch:
        patch.setattr("compiled_grad.compiling.programs.walk", None)
        assert [step().item() for _ in range(3)] == [3, 6, 9]
    cell.state = ONE, ONE
    assert [step().item() for _ in range(3)] == [1, 2, 3]


@alike
def test_modes_that_are_left_changed_are_changed_on_each_call(compile):
    off, seen = compile(lambda: cg.set_grad_enabled(False) and None), []
    for _ in range(3):
        with cg.enable_grad():
            off()
            seen.append(cg.is_grad_enabled())
    return seen


@alike
def test_a_hook_that_is_left_on_a_tensor_stays_there(compile):
    layer = nn.Module()
    layer.weight, layer.handle = nn.Parameter(cg.ones(())), None

    @compile
    def forward():
        layer.handle = layer.handle or layer.weight.register_hook(lambda grad: grad * 3)
        return layer.weight * 2

    seen = []
    for turn in range(4):
        forward().backward()
        seen.append(layer.weight.grad.item())
        if turn == 2:
            layer.handle.remove()
    return seen


def forever(items):
    while True:
        yield from items


def ones(items):
    """From its second item on, nothing in it changes but the place in its list."""
    for one in [1 for _ in items]:  # noqa: UP028
        yield one


class Countdown:
    def __init__(self):
        self.left = 9

    def __next__(self):
        self.left -= 1
        return self.left

    def __iter__(self):
        return self


@pytest.mark.parametrize(
    "make",
    [
        *(itertools.cycle, itertools.chain, forever, ones, enumerate, reversed, zip),
        *(lambda x: itertools.islice(x, 9), lambda x: map(abs, x), lambda x: itertools.tee(x)[0]),
        lambda x: open(__file__),  # noqa: SIM115
    ],
)
def test_advancing_any_iterator_is_refused_at_its_line(make):
    items = make([1, 2, 3, 4])
    next(items)

    def step():
        next(items)

    with pytest.raises(cg.Error, match="advances an iterator") as caught:
        cg.compile(step)()
    assert caught.value.places[0][0] == (__file__, step.__code__.co_firstlineno + 1)


@alike
def test_an_iterator_that_is_written_in_python_advances(compile):
    items = map(abs, Countdown())
    step = compile(lambda: ONE * next(items))
    return [step().item() for _ in range(3)]


@pytest.mark.parametrize(
    "draw",
    [
        lambda: torch.rand(1).item(),
        lambda: np.random.default_rng().random(),
        lambda: random.Random().random(),
        random.SystemRandom().random,
    ],
)
def test_any_other_librarys_draw_is_refused(draw):
    with pytest.raises(cg.Error, match="draws from a generator"):
        cg.compile(lambda: ONE * draw())()


def test_a_function_whose_class_hides_its_module_is_known_to_draw():
    """As `default_rng` of NumPy 2.2 is, which Cython 3.1 made."""
    members = {"__module__": property(lambda _: "numpy.random"), "__call__": random.SystemRandom().random}
    draw = type("cython_function_or_method", (), members | {"__slots__": ()})()
    assert origins.module_of(draw) == "numpy.random" and foreign.may_use_entropy(draw)


def test_a_generator_that_is_made_inside_draws_as_it_would_uncompiled():
    seeded = cg.compile(lambda: ONE * np.random.default_rng(3).random())
    assert seeded().item() == pytest.approx(np.random.default_rng(3).random())
    unseeded = cg.compile(lambda: cg.rand(4, generator=cg.Generator()))
    assert unseeded().tolist() != unseeded().tolist()


def test_training_a_pytorch_model_is_refused_and_leaves_its_weights():
    model = torch.nn.Linear(1, 1)
    optimizer, before = torch.optim.SGD(model.parameters(), lr=0.1), model.bias.item()

    def step():
        model(torch.ones(1)).sum().backward()
        optimizer.step()

    with pytest.raises(cg.Error, match="another library's tensor"):
        cg.compile(step)()
    assert model.bias.item() == before


def test_a_refused_change_loses_nothing():
    counts, flags, variable = np.zeros(2), {"ready": False}, contextvars.ContextVar("v")

    def count():
        flags["ready"] = True
        counts[0] += 1

    with pytest.raises(cg.Error, match="changes a NumPy array that it captured, `counts`"):
        cg.compile(count)()
    assert counts.tolist() == [0, 0] and flags == {"ready": False}
    with pytest.raises(cg.Error, match="changes `variable`, a ContextVar"):
        cg.compile(lambda: variable.set(1) and None)()


def test_an_object_whose_state_cannot_be_seen_is_refused():
    reader = torch._C.FileCheck()
    with pytest.raises(cg.Error, match=r"uses `reader`.* cannot be seen"):
        cg.compile(lambda: ONE * len(str(reader)))()


def test_a_loop_may_append_only_to_a_list_that_the_whole_function_never_reads():
    def mean(x, seen):
        return cg.fori_loop(0, 7, lambda t, total: seen.append(1) or total + x, x * 0) / len(seen)

    with pytest.raises(cg.Error, match="changes `seen`"):
        cg.compile(lambda x: mean(x, []))(ONE)
    log = []
    assert cg.compile(lambda x: cg.fori_loop(0, 7, lambda t, y: log.append(1) or y + x, x))(ONE).item() == 8


def test_export_refuses_a_flag_at_its_line(tmp_path):
    state = types.SimpleNamespace(first=True)

    def step(x):
        state.first = not state.first
        return x + 1

    with pytest.raises(cg.Error, match="assigns `first`") as caught:
        cg.export(tmp_path / "m.vmfb", {"step": (step, (ONE,))})
    assert caught.value.places[0][0].line == step.__code__.co_firstlineno + 1 and state.first


def test_export_takes_a_weight_that_a_hook_computes_unless_the_old_one_is_read(tmp_path):
    layer, x = nn.utils.weight_norm(nn.Linear(3, 2)), cg.ones(3)
    with pytest.raises(cg.Error, match="assigns `weight`"):
        cg.export(tmp_path / "m.vmfb", {"f": (layer, (x,)), "g": (lambda: layer.weight * 2, ())})
    cg.export(tmp_path / "m.vmfb", {"f": (layer, (x,))})
    np.testing.assert_allclose(cg.load_module(tmp_path / "m.vmfb").f(x), layer(x).tolist(), rtol=1e-5)


def test_numpy_cannot_read_an_array_that_the_function_writes_through_a_tensor():
    counts = np.zeros(2)
    with pytest.raises(cg.Error, match="would not see that write"):
        cg.compile(lambda: cg.from_numpy(counts).add_(1) * float(counts.sum()))()
    assert counts.tolist() == [0, 0]


@alike
def test_a_parameter_is_assigned_though_it_was_there_at_first(compile):
    first, second = (cg.nn.Parameter(cg.tensor(x)) for x in (1.0, 2.0))
    holder = types.SimpleNamespace(weight=first)

    def assign(weight):
        holder.weight = weight

    run = compile(assign)
    return [(run(x), holder.weight.item()) for x in (first, second)]
