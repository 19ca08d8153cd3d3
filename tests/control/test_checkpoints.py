"""A loop with `checkpoints`, or under forward mode, keeps no tape, and gives the same numbers."""

import math
import os
import tracemalloc
from dataclasses import replace
from functools import partial

import pytest
import torch
from interpreted import interpreted
from loop_programs import PROGRAMS, REFERENCE, leaves
from mirror import assert_same
from modes import MODES, assert_close, leaf, run

import compiled_grad as cg
from compiled_grad.passes.pipeline import lower
from compiled_grad.passes.target import AVX2

FULL = os.environ.get("COMPILED_GRAD_FULL") == "1"


@pytest.fixture
def two_checkpoints(monkeypatch):
    for name in ("scan", "fori_loop"):
        monkeypatch.setattr(cg, name, partial(getattr(cg, name), checkpoints=2))


def expected(name):
    x, w = leaves(torch)
    loss = PROGRAMS[name](REFERENCE, x, w)
    return loss, *torch.autograd.grad(loss, (x, w))


@pytest.mark.parametrize(("number", "name"), list(enumerate(PROGRAMS))[:: 1 if FULL else 2])
@interpreted(passes=False)
def test_values_and_gradients(number, name, two_checkpoints):
    for mode in MODES if FULL else [MODES[number % 3]]:
        x, w = leaves(cg)
        loss = run(mode, partial(PROGRAMS[name], cg), x, w)
        assert_same((loss, x.grad, w.grad), expected(name))


def test_machine_code(target, two_checkpoints):
    def gradients(x, w):
        loss = PROGRAMS["reversed_scan"](cg, x, w)
        return loss, *cg.autograd.grad(loss, (x, w))

    assert_same(cg.compile(gradients, target=target)(*leaves(cg)), expected("reversed_scan"))


@pytest.mark.parametrize("name", ["custom_derivatives", *["recurrence", "carried_buffer"] * FULL])
@interpreted(passes=False)
def test_second_derivatives_and_transforms(name, two_checkpoints):
    def derivatives(T, x, w):
        gradients = T.autograd.grad(PROGRAMS[name](T, x, w), (x, w), create_graph=True)
        return T.autograd.grad(sum((g * g).sum() for g in gradients), (x, w))

    def transformed(x, w):
        gradient = cg.func.grad(partial(PROGRAMS[name], cg), (0, 1))
        first = cg.vmap(gradient, (0, None))(x[None], w)
        return tuple(2 * y for y in cg.func.jvp(gradient, (x, w), (first[0][0], first[1][0]))[1])

    right = derivatives(REFERENCE, *leaves(torch))
    assert_same(derivatives(cg, *leaves(cg)), right, 1e-8)
    assert_same(cg.compile(transformed)(*leaves(cg)), right, 1e-8)


def sines(x, steps, checkpoints=None):
    return cg.fori_loop(0, steps, lambda t, y: y.sin() + t * 0.01, x, checkpoints=checkpoints)


@interpreted()
def test_the_count_may_be_known_only_at_run_time_and_differ_between_examples():
    x, counts = leaf(4, dtype=cg.float64), cg.tensor([7, 0, -2, 3])
    got = cg.compile(cg.vmap(cg.func.grad(partial(sines, checkpoints=2))))(x.detach(), counts)
    assert_close(got, cg.autograd.grad(sum(map(sines, x, counts)), x)[0], 1e-12)


@interpreted()
def test_dynamic_lengths():
    def total(xs, checkpoints=None):
        return cg.scan(lambda h, x: ((h * x).cos(), h), xs[0], xs, checkpoints=checkpoints)[1].sum()

    compiled = cg.compile(partial(total, checkpoints=3), dynamic={"xs": {0: "n"}})
    for xs in (leaf(9, 2), leaf(2, 2)):
        assert_close(*(cg.autograd.grad(f(xs), xs)[0] for f in (compiled, total)))


@interpreted(passes=False)
def test_backward_sees_the_same_random_numbers_and_can_be_repeated():
    def gradients(x, checkpoints):
        y = cg.fori_loop(0, 6, lambda t, y: (y * cg.rand(3)).exp(), x, checkpoints=checkpoints).sum()
        return cg.stack([*(cg.autograd.grad(y, x, retain_graph=True)[0] for _ in range(2)), cg.rand(3)])

    right = gradients(leaf(3) / 4, None)
    for function in (gradients, cg.compile(gradients)):
        cg.manual_seed(0)
        assert_close(function(leaf(3) / 4, 2), right)


@pytest.mark.parametrize(
    ("steps", "slots", "repeats"), [(1, 3, 1), (6, 1, 6), (9, 3, 2), (19, 3, 3), (5, 9, 1)]
)
@interpreted(passes=False)
def test_the_schedule_is_binomial(steps, slots, repeats, monkeypatch):
    assert steps < math.comb(slots + repeats, repeats)
    runs, primitive = [], cg.ir.graph.PRIMITIVES["floor"]
    counting = replace(primitive, evaluate=lambda t: runs.append(int(t)) or t)
    monkeypatch.setitem(cg.ir.graph.PRIMITIVES, "floor", counting)

    def simulate(x):
        return cg.fori_loop(0, steps, lambda t, y: (y + t.float().floor()).sin(), x, checkpoints=slots)

    cg.compile(cg.func.grad(simulate))(cg.ones(()))
    assert max(map(runs.count, range(steps))) == repeats + 1
    # Griewank's least number of advances, for one step more, and then each step's run for its backward.
    assert len(runs) == repeats * (steps + 1) - math.comb(slots + repeats, repeats - 1) + steps


def states_in_memory(function, x):
    graph = lower(cg.trace(function, x), AVX2)
    return sum(node.type.nbytes for node in graph.all_nodes() if node.op == "empty") / (4 * x.numel())


def test_compiled_memory_does_not_grow_with_the_steps():
    x, traces = cg.ones(64, 64), cg.zeros(10_000)

    def simulate(x, checkpoints=None):
        def step(t, u):
            traces[t] = u[0, 0]  # only written, so no part of a state
            return u + x * (u.roll(1, 0) - u).sin()

        return cg.fori_loop(0, 10_000, step, x, checkpoints=checkpoints).sum()

    assert states_in_memory(cg.func.grad(simulate), x) > 10_000
    assert 50 < states_in_memory(cg.func.grad(partial(simulate, checkpoints=50)), x) < 75
    assert states_in_memory(lambda x: cg.func.jvp(simulate, (x,), (x,)), x) < 25


def test_uncompiled_memory_does_not_either():
    x = cg.ones(300, 300, requires_grad=True)
    tracemalloc.start()
    sines(x, 40, 8).sum().backward()
    cg.func.jvp(partial(sines, steps=40, checkpoints=1), (x.detach(),), (cg.ones_like(x),))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 35 * 4 * x.numel()


def test_explain_says_what_a_loop_will_keep():
    x = cg.ones(256, requires_grad=True)
    assert "`fori_loop` keeps 1024000000000 bytes in all: rows for" in cg.explain(sines, x, 10**9)
    assert "`fori_loop` keeps 51200 bytes in all: 50 checkpoints of 1024" in cg.explain(sines, x, 10**9, 50)


def test_no_checkpoints_is_refused():
    with pytest.raises(ValueError, match="None or positive"):
        sines(leaf(), 3, 0)


@interpreted()
def test_forward_mode_needs_no_bound():
    def root(x):
        return cg.while_loop(lambda r: (r * r - x).abs().amax() > 1e-5, lambda r: (r + x / r) / 2, x)

    assert_close(cg.compile(cg.func.jacfwd(root))(cg.tensor([4.0, 25.0])), [[0.25, 0], [0, 0.1]], 1e-4)


@interpreted(passes=False)
def test_a_functions_own_jvp_counts_in_a_loop_around_and_within_compile():
    class Steep(cg.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_forward(x)
            return x + 1

        @staticmethod
        def jvp(ctx, tangent):
            return tangent * ctx.saved_tensors[0]

    def tangent(function, x):
        return cg.func.jvp(function, (x,), (cg.ones(()),))[1]

    def loop(x):
        return cg.fori_loop(0, 3, lambda t, y: Steep.apply(y), x)

    x = cg.tensor(2.0)
    got = tangent(loop, x), tangent(cg.compile(loop), x), cg.compile(partial(tangent, loop))(x)
    assert [y.item() for y in got] == [2 * 3 * 4] * 3


def test_an_exported_module_has_the_gradient(tmp_path):
    def gradient(x, checkpoints):
        return cg.func.grad(lambda x: sines(x, 7, checkpoints).sum())(x)

    x = leaf(3).detach()
    cg.export(tmp_path / "model.vmfb", {"gradient": (partial(gradient, checkpoints=2), (x,))}, cpu="host")
    assert_close(gradient(x, None), cg.load_module(tmp_path / "model.vmfb").gradient(x.numpy()))


@pytest.mark.slow
def test_ten_thousand_steps_run_at_most_four_times_each():
    runs = [0] * 10_000

    class Counted(cg.autograd.Function):
        @staticmethod
        def outputs_like(t):
            return t

        @staticmethod
        def forward(ctx, t):
            runs[int(t)] += 1
            return t.clone()

    def simulate(x):
        return cg.fori_loop(0, len(runs), lambda t, y: (y + Counted.apply(t)).sin(), x, checkpoints=50)

    cg.compile(cg.func.grad(simulate))(cg.ones(()))
    assert max(runs) == 4
