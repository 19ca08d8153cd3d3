"""A loop's index and its carried numbers act as Python's do. The oracle is a Python loop."""

import math

import numpy as np
import pytest
import torch
from interpreted import interpreted
from modes import array, assert_close, every_mode, leaf, run

import compiled_grad as cg
from compiled_grad.ir.primitives.control import UNBOUNDED
from compiled_grad.utils.checkpoint import checkpoint

DT, N, EXACT = 0.013, 7, 1e-13
either = pytest.mark.parametrize("compile", [lambda f: f, cg.compile], ids=["uncompiled", "compiled"])


def advanced(t):
    before = t
    t += 2
    return t - before


FORCES = [
    (lambda t: cg.sin(50 * (t * DT)) * DT, lambda t: math.sin(50 * (t * DT)) * DT),
    (lambda t: t / N + (t + 0.5) * DT - 0.1 * (t % 3) ** 1.5,) * 2,
    (lambda t: (t > 2) * 0.1 + 1.1**t + t // 0.7,) * 2,
    (lambda t: (t > 1) + (t > 2) - ((t > 4) - (t > 3)) + (t + 1) ** -2 + 2**t + (-1) ** -t,) * 2,
    (advanced,) * 2,
    (lambda t: cg.where(t * 0.1 <= 0.3, 0.1, t.sqrt()), lambda t: 0.1 if t * 0.1 <= 0.3 else math.sqrt(t)),
    (lambda t: cg.stack([t * DT, cg.exp(t * DT)]).sum(), lambda t: t * DT + math.exp(t * DT)),
    (lambda t: (t * DT).expand(2, 3).T[1].clone().detach().max(), lambda t: t * DT),
    (lambda t: cg.nn.functional.softplus(t / 3), lambda t: math.log1p(math.exp(t / 3))),
    (lambda t: cg.cond(t > 2, lambda: t * DT, lambda: 0.1), lambda t: t * DT if t > 2 else 0.1),
    (
        lambda t: cg.fori_loop(0, t, lambda s, x: x + s / 3 + t * DT, 0.1),
        lambda t: 0.1 + t * (t - 1) / 6 + t * t * DT,
    ),
    (lambda t: checkpoint(lambda x: x / 3, t * DT), lambda t: t * DT / 3),
    (lambda t: cg.vmap(lambda x: x / 3)((t * DT).expand(2))[0], lambda t: t * DT / 3),
    (cg.compile(lambda t: t / 3), lambda t: t / 3),
]


@either
@interpreted()
def test_a_power_that_python_would_make_a_float_is_refused(compile):
    with pytest.raises(cg.Error, match="negative power"):
        compile(lambda y: cg.fori_loop(0, 3, lambda t, y: y + 2**-t, y))(cg.ones(()))


@either
@interpreted()
def test_a_float64_simulation_loses_nothing(compile):
    def step(t, states):
        return [y + force(t) for y, (force, _) in zip(states, FORCES)]

    states = compile(lambda y: cg.fori_loop(0, N, step, [y] * len(FORCES)))(cg.zeros((), dtype=cg.float64))
    assert_close(cg.stack(states), [sum(map(force, range(N))) for _, force in FORCES], EXACT)


@either
@interpreted()
@pytest.mark.parametrize("shape", [(), (2,)])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_narrower_simulation_keeps_its_dtype(compile, dtype, shape):
    def step(t, carry):
        y, time = carry
        return y * (1 - t * DT) + time, time + DT

    got = compile(lambda y: cg.fori_loop(0, N, step, (y, 0.5))[0])(cg.ones(shape, dtype=getattr(cg, dtype)))
    expected = torch.ones(shape, dtype=getattr(torch, dtype)), 0.5
    for t in range(N):
        expected = step(t, expected)
    assert got.dtype.name == dtype
    assert_close(got, expected[0], cg.finfo(got.dtype).eps * 2)


def oscillator(T, y, k):
    def step(t, carry):
        y, time, count, loss = carry
        time += DT
        y = y + k * (T.sin(50 * time) if T is cg else math.sin(50 * time)) * (count / N)
        loss += (y * y).sum() * (t * DT)
        return y, time, count + 1, loss

    if T is cg:
        return cg.fori_loop(0, N, step, (y, 0.0, 0, 0.0))[3]
    carry = y, 0.0, 0, 0.0
    for t in range(N):
        carry = step(t, carry)
    return carry[3]


@every_mode
@interpreted()
@pytest.mark.parametrize("dtype, tolerance", [("float64", EXACT), ("float32", 1e-5)])
def test_carried_numbers_and_their_gradients(mode, dtype, tolerance):
    y, k = (leaf(2, seed=seed, dtype=getattr(cg, dtype)) for seed in range(2))
    theirs = [torch.tensor(array(x), dtype=getattr(torch, dtype), requires_grad=True) for x in (y, k)]
    (expected := oscillator(torch, *theirs)).backward()
    loss = run(mode, lambda y: oscillator(cg, y, k), y)
    assert loss.dtype.name == dtype
    for got, right in zip((loss, y.grad, k.grad), (expected, *(x.grad for x in theirs))):
        assert_close(got, right, tolerance)


def test_every_target_computes_them_in_float64(target):
    def simulate(y):
        def step(t, carry):
            return carry[0] + cg.sin(50 * (t * DT)) * carry[1], carry[1] + DT

        return cg.fori_loop(0, N, step, (y, 0.0))

    y, time = cg.compile(simulate, target=target)(cg.zeros((), dtype=cg.float64))
    assert_close(y, sum(math.sin(50 * t * DT) * t * DT for t in range(N)), EXACT)
    assert_close(time, N * DT, EXACT)


@either
@interpreted()
def test_numbers_leave_a_loop_with_their_digits(compile):
    def program(start):
        time, times = cg.scan(lambda time, _: (time + DT, time), start, length=N)
        return cg.while_loop(lambda x: x < 0.25, lambda x: x + DT, time), times

    end, times = compile(program)(0.1)
    assert end.dtype is times.dtype is cg.float32
    for read in (end.item(), float(end), end.numpy(), np.array(end), end.double().item(), (end * 1).item()):
        assert read == pytest.approx(0.1 + 12 * DT, abs=EXACT)
    assert_close(times, 0.1 + DT * np.arange(N), EXACT)
    assert end.float().item() == float(np.float32(0.1 + 12 * DT))


@interpreted()
def test_they_pass_through_compiled_calls():
    time = cg.fori_loop(0, 1, lambda t, time: time + DT, 0.0)
    later, captured = cg.compile(lambda time: time + DT), cg.compile(lambda y: y + time)
    for iterations in (2, 3):
        time = later(time)
        assert_close(captured(cg.zeros((), dtype=cg.float64)), iterations * DT, EXACT)
    assert (later(cg.tensor(1.0)) * cg.ones((), dtype=cg.bfloat16)).dtype is cg.float32


def test_an_exported_number_has_the_default_dtype(tmp_path):
    def clock(x):
        return cg.fori_loop(0, N, lambda t, time: time + DT, 0.0)

    cg.export(tmp_path / "clock.vmfb", {"clock": (clock, (cg.ones(1),))})
    assert cg.load_module(tmp_path / "clock.vmfb").clock(np.ones(1, np.float32)) == np.float32(N * DT)


FEEDS = [
    lambda time, y: cg.cat([y[:1], time.reshape(1)]),
    lambda time, y: cg.stack([time, y[0]]),
    lambda time, y: cg.stack([time.sin(), time.cos()]),
    lambda time, y: cg.tensor([time, 0.1], dtype=y.dtype),
    lambda time, y: time.expand(2) @ cg.eye(2, dtype=y.dtype),
    lambda time, y: cg.full_like(y, time),
    lambda time, y: y.clone().fill_(time),
    lambda time, y: y.lerp(y * 2, time),
]


@either
@interpreted()
@pytest.mark.parametrize("dtype, tolerance", [(cg.float64, EXACT), (cg.float32, 1e-5), (cg.bfloat16, 0.05)])
def test_a_layer_can_be_fed_from_the_time(compile, dtype, tolerance):
    layer, y = cg.nn.Linear(2, 2).to(dtype), cg.ones(2, dtype=dtype)

    def rows(time):
        y[1] = time
        return cg.stack([layer(feed(time, y)) for feed in FEEDS])

    got = compile(lambda: cg.scan(lambda t, _: (t + 1, rows(t * DT)), 0, length=3)[1])()
    assert got.dtype is dtype
    assert_close(got, cg.stack([rows(cg.tensor(t * DT, dtype=dtype)) for t in range(3)]), tolerance)


@either
@interpreted()
def test_code_that_takes_the_time_for_float32_still_runs(compile):
    norm, layer = cg.nn.LayerNorm(2), cg.nn.Linear(2, 2)

    def embedded(time):
        scaled = cg.arange(2, dtype=time.dtype) * time + cg.zeros_like(time)
        row = time.repeat(2)
        row[1:].mul_(3)
        row[0] = 2
        return layer(scaled) + norm(row) + row + cg.zeros(2).index_add(0, cg.tensor([1]), time[None])

    got = compile(lambda: cg.fori_loop(0, N, lambda t, total: total + embedded(t * DT).sum(), 0.0))()
    assert got.dtype is cg.float32
    assert_close(got, sum(embedded(cg.tensor(t * DT)).sum() for t in range(N)))


@either
@interpreted()
def test_a_number_takes_the_dtype_of_the_tensor_in_its_place(compile):
    def program(x):
        chosen = [cg.cond(x > 0, *pair) for pair in [(lambda: 0.1, lambda: x), (lambda: x, lambda: 0.1)]]
        last, before = cg.scan(lambda total, _: (total + x, total), 0, length=2)
        return cg.stack([*chosen, last, *before, cg.fori_loop(0, 2, lambda t, y: t * DT, x)])

    assert_close(compile(program)(cg.tensor(0.7, dtype=cg.float64)), [0.1, 0.7, 1.4, 0, 0.7, DT], EXACT)
    with pytest.raises(RuntimeError, match=r"got float32\[\], and returned float64\[\]"):
        compile(lambda x: cg.fori_loop(0, 2, lambda t, y: y.double(), x))(cg.ones(()))


@every_mode
@interpreted()
def test_a_function_keeps_the_digits_of_what_it_saves(mode):
    class Scaled(cg.autograd.Function):
        @staticmethod
        def forward(ctx, x, factor):
            ctx.save_for_backward(factor)
            return x * factor

        @staticmethod
        def backward(ctx, g):
            return g * ctx.saved_tensors[0], None

    x = leaf(dtype=cg.float64)
    run(mode, lambda x: cg.fori_loop(0, N, lambda t, x: Scaled.apply(x, 1 + t * DT), x), x)
    assert_close(x.grad, math.prod(1 + t * DT for t in range(N)), EXACT)


@either
@interpreted()
def test_a_bound_past_the_limit_is_refused(compile):
    def count(y, first, stop):
        cg.fori_loop(first, stop, lambda t: y.add_(1))

    count, y, far = compile(count), cg.zeros(()), 2**62 + 5
    for ends in [(0, UNBOUNDED + 1), (0, 2**32 + 3), (-far, far)]:
        for given in (ends, map(cg.tensor, ends)):
            with pytest.raises(ValueError, match=r"(?s)at most 2,147,483,647 iterations.*fori_loop"):
                count(y, *given)
    for ends in [(far, -far), (far, far + 2)]:
        count(y, *map(cg.tensor, ends))
    assert y.item() == 2


@pytest.mark.parametrize(
    "iterations", [lambda n: n * n, lambda n: n * 2**16 - 2**17 + 4], ids=["square", "linear"]
)
def test_so_is_one_that_follows_from_a_dynamic_size(iterations):
    count = cg.compile(
        lambda x: cg.fori_loop(0, iterations(x.size(0)), lambda t, n: n + 1, 0), dynamic={"x": {0: "n"}}
    )
    assert count(cg.ones(2)).item() == 4
    for size in (50_000, 2**16 + 2):
        with pytest.raises(ValueError, match="at most 2,147,483,647 iterations"):
            count(cg.ones(size))


@either
@interpreted()
def test_a_while_loop_is_not_cut_short_at_the_limit(compile, monkeypatch):
    monkeypatch.setattr("compiled_grad.control.UNBOUNDED", 5)
    count = compile(lambda n: cg.while_loop(lambda i: i < n, lambda i: i + 1, 0))
    assert count(cg.tensor(5)).item() == 5
    with pytest.raises(RuntimeError, match="still holds after the limit of 5 steps"):
        count(cg.tensor(6))
