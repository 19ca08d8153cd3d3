"""Later calls take shorter ways than the first, and must not differ from it."""

import numpy as np
import pytest
import torch

import compiled_grad as cg
from compiled_grad.compiling.binding import Binding


def test_each_step_returns_tensors_of_its_own():
    def train(T):
        w = T.ones(2, 3, requires_grad=True)
        optimizer = T.optim.SGD([w], lr=0.125)

        def step(x):
            optimizer.zero_grad()
            y = (w * x).T
            loss = (y * y).sum()
            loss.backward()
            optimizer.step()
            return {"loss": loss, "more": (y.detach() + 1, None, 3)}

        step = cg.compile(step) if T is cg else step
        results = [step(T.full((3,), n / 4)) for n in range(6)]
        results[4]["more"][0][0] = 0
        with pytest.raises(RuntimeError, match="second time"):
            results[-1]["loss"].backward()
        seen = [
            (r["loss"].item(), r["more"][0].tolist(), r["more"][0].stride(), r["more"][1:]) for r in results
        ]
        return results, (seen, w.tolist(), w.grad.tolist())

    (results, ours), (_, theirs) = train(cg), train(torch)
    torch.testing.assert_close(ours, theirs)
    assert [(r["loss"].requires_grad, r["loss"].grad.item()) for r in results] == [(True, 1)] * 6


def test_results_that_alias_do_so_on_every_call():
    def twice(x):
        y = x + 1
        return y, y, y[1:]

    compiled = cg.compile(twice)
    for n in range(5):
        y, same, tail = compiled(cg.zeros(2))
        tail += n
        assert same is y and y.tolist() == [1, 1 + n]


def test_a_step_preserves_what_a_pending_backward_saved():
    w, x = cg.ones(2), cg.ones(2, requires_grad=True)
    double, losses = cg.compile(lambda: w.mul_(2).sum()), []
    for _ in range(5):
        losses.append((w * x).sum())
        double()
    assert [cg.autograd.grad(loss, x)[0][0].item() for loss in losses] == [1, 2, 4, 8, 16]


def test_each_call_joins_the_history_of_its_own_argument():
    w = cg.tensor(3.0, requires_grad=True)
    scale, xs = cg.compile(lambda x: w * x), [cg.tensor(float(n), requires_grad=True) for n in range(4)]
    sum(n * scale(x) for n, x in enumerate(xs)).backward()
    assert ([x.grad.item() for x in xs], w.grad.item()) == ([0, 3, 6, 9], 14)


def test_two_models_in_turn_keep_their_bindings_and_a_gradient_that_was_read(monkeypatch):
    def model():
        w = cg.ones(2, requires_grad=True)

        def step(x):
            w.grad = None
            (w * x).sum().backward()

        return w, cg.compile(step)

    (w, first), (_, second) = model(), model()
    bound, bind = [], Binding.__init__
    monkeypatch.setattr(Binding, "__init__", lambda *args: bound.append(bind(*args)))
    for n in range(5):
        first(cg.full((2,), float(n)))
        second(cg.ones(2))
    assert len(bound) == 2
    held = w.grad
    second(cg.ones(2))
    first(cg.zeros(2))
    assert (held.tolist(), w.grad.tolist()) == ([4, 4], [0, 0])


def test_each_call_saves_its_own_values_for_backward():
    def gradient(T):
        w, data = T.tensor([0.5, -1.0], requires_grad=True), T.arange(12.0) / 8

        def model(x):
            hidden = (w * x).tanh()
            return hidden, (hidden * w).exp()

        model = cg.compile(model) if T is cg else model
        results = [model(data[n : n + 2]) for n in range(0, 12, 2)]
        sum(n * (hidden + out).sum() for n, (hidden, out) in enumerate(results)).backward()
        return w.grad.tolist()

    assert gradient(cg) == pytest.approx(gradient(torch), rel=1e-5)


def test_a_forward_stays_bound_while_its_parameters_are_trained(monkeypatch):
    weight = cg.ones(2, requires_grad=True)
    forward, optimizer = cg.compile(lambda: (weight * weight).sum()), cg.optim.SGD([weight], lr=0.25)
    forward()
    monkeypatch.setattr(type(forward), "_find", None)
    for expected in (2, 0.5, 0.125, 0.03125):
        optimizer.zero_grad()
        (loss := forward()).backward()
        optimizer.step()
        assert loss.item() == expected


@pytest.mark.parametrize("create_graph", [False, True])
def test_a_backward_stays_bound_and_each_has_gradients_of_its_own(create_graph, monkeypatch):
    def gradients(T, wrap):
        w = T.tensor([0.5, -1.0], requires_grad=True)
        model, rows = wrap(lambda x: (w * x).sin().sum()), T.arange(12.0).view(6, 2)
        found = [T.autograd.grad(model(x), w, create_graph=create_graph)[0] for x in rows]
        return [x.tolist() for x in found], create_graph and T.autograd.grad(found[4].sum(), w)[0].tolist()

    bound, bind = [], Binding.__init__
    monkeypatch.setattr(Binding, "__init__", lambda *args: bound.append(bind(*args)))
    torch.testing.assert_close(gradients(cg, cg.compile), gradients(torch, lambda f: f), rtol=1e-5, atol=1e-5)
    assert len(bound) == (4 if create_graph else 2)  # a second derivative goes back through both


def same_tensor(x, y):
    return x, x


def transposed(x, y):
    return x.T, y


def other_rows_of_a_base(x, y):
    return cg.cat([y, x])[2:], y


def other_dtype(x, y):
    return x.double(), y


def written_through_numpy(x, y):
    array = x.numpy()
    array += 1
    return cg.from_numpy(array), y


def with_history(x, y):
    x += cg.ones(2, 2, requires_grad=True)
    return x, y


def leaf_that_requires_grad(x, y):
    return x.requires_grad_(), y


def rebound(x, y):
    x.data = cg.full((2, 2), 5.0)
    return x, y


@pytest.mark.parametrize(
    "change",
    [
        *(same_tensor, transposed, other_rows_of_a_base, other_dtype),
        *(written_through_numpy, with_history, leaf_that_requires_grad, rebound),
    ],
)
def test_a_run_of_like_calls_notices_an_argument_that_is_not(change):
    def function(x, y):
        return x * y + (x is y)

    compiled, x, y = cg.compile(function), cg.arange(4.0).view(2, 2), cg.full((2, 2), 3.0)
    for _ in range(4):
        compiled(x, y)
    assert compiled._local.recent.shortcut.accepts((x, y), compiled._modes())
    x, y = change(x, y)
    found, expected = compiled(x, y), function(x, y)
    assert found.tolist() == expected.tolist()
    assert (found.dtype, found.requires_grad) == (expected.dtype, expected.requires_grad)


def test_a_run_of_calls_with_arrays_floats_and_rows_reads_each_afresh():
    w, table = cg.ones(2), np.arange(24, dtype=np.float32).reshape(12, 2)
    rows = cg.tensor(table)

    def function(array, rate, row):
        w.add_(1)
        return cg.as_tensor(array) * rate + row

    compiled = cg.compile(function)
    calls = [(table[n], n / 4, rows[n]) for n in range(8)]
    assert [compiled(*call).tolist() for call in calls] == [(x * (r + 1)).tolist() for x, r, _ in calls]
    assert compiled._local.recent.shortcut.accepts(calls[0], compiled._modes())
    for unlike in (table[:2, 0], table[1].astype(np.float64), table[:2]):
        for call in (*calls[:4], (unlike, 0.5, rows[0])):
            found = compiled(*call).numpy()
        assert found.dtype == unlike.dtype and found.tolist() == (unlike * 0.5 + table[0]).tolist()
    for call in (*calls[:4], (w.numpy(), 1.0, rows[0])):
        found = compiled(*call)
    assert found.tolist() == (w + rows[0]).tolist()  # the array shows the write


def test_a_run_of_like_calls_notices_modes_and_captured_values():
    w, factor = cg.ones(2, requires_grad=True), [2]
    compiled, x = cg.compile(lambda x: x * w * factor[0]), cg.ones(2)
    assert all(compiled(x).requires_grad for _ in range(4))
    with cg.no_grad():
        assert not any(compiled(x).requires_grad for _ in range(4))
        factor[0] = 3
        assert compiled(x).tolist() == [3, 3]


@pytest.mark.parametrize("size", [4, 50_000])
@pytest.mark.parametrize(
    "keep",
    [
        lambda y: y,
        lambda y: y[1:].detach(),
        lambda y: y.numpy()[::2],
        lambda y: memoryview(y.numpy()),
        lambda y: torch.from_dlpack(y),
    ],
)
def test_a_results_memory_is_used_again_only_when_nothing_can_reach_it(keep, size):
    double, places = cg.compile(lambda x: x * 2), set()
    kept = [keep(double(cg.full((size,), float(n)))) for n in range(6)]
    for _ in range(6):
        y = double(cg.full((size,), -1.0))
        places.add(id(y._state.variable.storage.buffer))
    assert [float(x[1]) for x in kept] == [0, 2, 4, 6, 8, 10] and len(places) == 2


def test_a_result_that_only_a_pending_backward_needs_is_not_overwritten():
    double, w = cg.compile(lambda x: x * 2), cg.ones(3, requires_grad=True)
    sum((double(cg.full((3,), float(n))) * w).sum() for n in range(6)).backward()
    assert w.grad.tolist() == [30] * 3


def test_sharing_a_result_with_numpy_leaves_the_function_bound(monkeypatch):
    w, bindings, bind = cg.ones(2), [], Binding.__init__
    monkeypatch.setattr(Binding, "__init__", lambda *args: bindings.append(bind(*args)))
    times = cg.compile(lambda x: w * x)
    arrays = [times(cg.full((2,), float(n))).numpy() for n in range(5)]
    assert [array.tolist() for array in arrays] == [[n, n] for n in range(5)] and len(bindings) == 1
    w.numpy()[:] = 3
    assert times(cg.ones(2)).tolist() == [3, 3]
