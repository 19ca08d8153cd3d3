"""Random programs with loops, against PyTorch. COMPILED_GRAD_SEEDS=50 runs 50 times as many."""

import os
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
from interpreted import interpreted
from loop_programs import REFERENCE
from mirror import assert_same
from random_loops import LoopProgram

import compiled_grad as cg
from compiled_grad.passes.emit.whole_loops import WholeLoop
from compiled_grad.passes.loops import repeats, roll

SCALE = int(os.environ.get("COMPILED_GRAD_SEEDS", 1))
WAYS = ("inside", "outside", "twice inside", "twice outside")
DYNAMIC = {name: {0: "n"} for name in ("x", "z", "order")}


def outcome(T, call, n, seed):
    """All that the caller can see. Its buffer has a history, and may be a part of a larger one."""
    rng = np.random.default_rng(seed)
    x, w, p = (T.tensor(rng.normal(size=shape), requires_grad=True) for shape in [(n, 3), (3, 3), (n + 1, 4)])
    base = p * 1 if seed % 2 else p[1:, 1:] * 1
    results = call(x, w, base[1:, 1:] if seed % 2 else base, T.tensor(rng.integers(-n, n, n)))
    return results, base, [T.zeros_like(y) if y.grad is None else y.grad for y in (x, w, p)]


def calls(T, function, compile):
    """The ways to differentiate a program."""

    def step(x, w, z, order):
        loss, a = function(x, w, z, order)
        loss.backward()
        return loss, a

    def penalty(x, w, z, order):
        gradients = T.autograd.grad(function(x, w, z.detach() * x, order)[0], (x, w), create_graph=True)
        sum(g.sin().sum() for g in gradients).backward()
        return gradients

    forward = compile(lambda x, w, z, order: function(x, w, z, order))

    def outside(x, w, z, order, create_graph=False):
        loss, a = forward(x, w, z, order)
        loss = loss + (a * z).sum()
        with T.no_grad():
            w.mul_(2), z.neg_(), a.neg_()
        if create_graph:
            loss = sum(g.sin().sum() for g in T.autograd.grad(loss, (x, w), create_graph=True))
        loss.backward()
        return loss, a

    return {
        "inside": compile(step),
        "outside": outside,
        "twice inside": compile(penalty),
        "twice outside": lambda *arguments: outside(*arguments, create_graph=True),
    }


def check(program, seed, way, sizes, compile):
    ours = calls(cg, program.function(cg), compile)[way]
    theirs = calls(torch, program.function(REFERENCE), lambda f: f)[way]
    for n in sizes:
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda x: x):
            expected = outcome(torch, theirs, n, seed)
        try:
            assert_same(outcome(cg, ours, n, seed), expected, 1e-7)
        except Exception as error:
            error.add_note(f"seed {seed}, {way}, n = {n}: {program}")
            raise


def check_uncompiled(seed):
    check(LoopProgram(seed), seed, ["inside", "twice outside"][seed // 2 % 2], [1 + seed % 5], lambda f: f)


def check_compiled(seed, way, is_dynamic, **options):
    options["dynamic"] = DYNAMIC if is_dynamic else None
    sizes = [4, 1, 2] if is_dynamic else [[4, 5, 1, 3, 2][seed % 5]]
    check(LoopProgram(seed), seed, way, sizes, lambda f: cg.compile(f, **options))


def check_strict(seed, way):
    """Whether the program is refused. If not, it must give the same numbers."""
    try:
        check_compiled(seed, way, False, on_overwrite="error")
    except RuntimeError as error:
        if "overwritten here" not in str(error):
            raise
        return True
    return False


def check_transformed(seed):
    """Per-example gradients, a tangent and a checkpoint, against the same uncompiled and one by one."""
    function, rng = LoopProgram(seed).function(cg), np.random.default_rng(seed)
    xs, w = (cg.tensor(rng.normal(size=shape)) for shape in [(2, 3, 3), (3, 3)])
    order = cg.tensor(rng.integers(-3, 3, 3))

    def loss(x):
        return function(x, w, x.sin(), order)[0]

    each = cg.stack([cg.func.grad(loss)(x) for x in xs])
    transformed, expected = [
        (lambda: cg.vmap(cg.func.grad(loss))(xs), each),
        (lambda: cg.func.jvp(loss, (xs[0],), (xs[1],))[1], (each[0] * xs[1]).sum()),
        (lambda: cg.func.grad(partial(cg.utils.checkpoint.checkpoint, loss))(xs[0]), each[0]),
        (lambda: cg.func.grad(lambda xs: cg.vmap(loss)(xs).sum())(xs), each),
    ][seed % 4]
    assert_same(cg.compile(transformed)(), expected, 1e-7)


def check_rolled(seed, way):
    with mock.patch.multiple(
        repeats, _FEWEST_ITERATIONS=3, _MANY_ITERATIONS=3, _FARTHEST=2, _WASTE=[0, 1 << 16][seed % 2]
    ):
        check(LoopProgram(seed, unrolled=True), seed, way, [9 + seed % 7], cg.compile)


def seeds(count, salt):
    """Each test has programs of its own."""
    return range(salt * 100_000, salt * 100_000 + count * SCALE)


def short_ones():
    """For IREE, which takes a while. They still have several loops."""
    texts = {seed: repr(LoopProgram(seed)) for seed in seeds(20, 11)}
    return sorted((x for x in texts if texts[x].count("def ") > 2), key=lambda x: len(texts[x]))[:SCALE]


def test_uncompiled():
    for seed in seeds(40, 0):
        check_uncompiled(seed)


@pytest.mark.slow("outside-dynamic|inside-static")
@pytest.mark.parametrize("is_dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("way", WAYS)
@interpreted()
def test_through_the_passes(way, is_dynamic):
    count = (2 if "twice" in way else 8) // (1 + is_dynamic)
    for seed in seeds(count, 1 + 2 * WAYS.index(way) + is_dynamic):
        check_compiled(seed, way, is_dynamic)


@interpreted()
def test_overwrites_as_errors():
    assert {check_strict(seed, WAYS[seed // 2 % 2]) for seed in seeds(10, 9)} == {False, True}


@interpreted()
def test_transforms():
    for seed in seeds(4, 12):
        check_transformed(seed)


@interpreted()
def test_rolled_python_loops():
    with mock.patch.object(roll, "_Loop", wraps=roll._Loop) as loops:
        for seed in seeds(9, 10):
            check_rolled(seed, WAYS[seed // 2 % 3])
    assert loops.call_count >= 9


@pytest.mark.slow("cuda")
def test_machine_code_with_dynamic_sizes(target):
    for seed in short_ones():
        check_compiled(seed, WAYS[seed // 2 % 2], True, target=target)


def test_machine_code_as_for_large_states(monkeypatch, tmp_path):
    """The host then runs each loop on the CPU too."""
    monkeypatch.setenv("COMPILED_GRAD_CACHE", str(tmp_path))
    monkeypatch.setattr(WholeLoop, "is_small", False)
    test_machine_code_with_dynamic_sizes("cpu")


@pytest.mark.slow
def test_machine_code_with_whole_loops_as_kernels():
    for seed in seeds(6, 13):
        check_compiled(seed, WAYS[seed % 2], seed % 3 == 0)
