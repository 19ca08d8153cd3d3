"""Several threads that trace, compile and call at once."""

import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import compiled_grad as cg
from compiled_grad.runtime import compiler

THREADS = 8


@pytest.fixture
def in_threads():
    """Runs a function of the thread's number in each, with Python switching between them eagerly."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor(THREADS) as pool:
        yield lambda work: list(pool.map(work, range(THREADS), timeout=300))
    sys.setswitchinterval(interval)


def test_each_thread_trains_its_own_model(in_threads):
    def train(number):
        w = cg.full((3 + number % 2,), float(number), requires_grad=True)
        optimizer = cg.optim.SGD([w], lr=0.25)

        @cg.compile
        def step(goal):
            optimizer.zero_grad()
            loss = ((w - goal) ** 2).sum()
            loss.backward()
            optimizer.step()
            return loss

        return [step(cg.tensor(-1.0)).item() / len(w) for _ in range(12)]

    assert in_threads(train) == [[((n + 1) / 2**k) ** 2 for k in range(12)] for n in range(THREADS)]


def test_threads_share_a_function_in_different_grad_modes(in_threads):
    w = cg.full((3,), 2.0, requires_grad=True)
    shared = cg.compile(lambda x: (x * x * w).sum())

    def call(number):
        with cg.set_grad_enabled(number % 2 == 0):
            for turn in range(30):
                x = cg.full((3,), float(number + turn), requires_grad=True)
                y = shared(x)
                assert (y.item(), y.requires_grad) == (6 * (number + turn) ** 2, number % 2 == 0)
                if y.requires_grad:
                    assert cg.autograd.grad(y, x)[0].tolist() == [4 * (number + turn)] * 3

    in_threads(call)


def test_a_trace_is_unseen_by_other_threads():
    w = cg.ones(2, requires_grad=True)

    tracing, done = os.pipe(), os.pipe()  # a trace may not give work to a pool

    def elsewhere():
        os.read(tracing[0], 1)
        try:
            return (w * 3).sum()
        finally:
            os.write(done[1], b".")

    def traced(x):
        with cg.no_grad():
            os.write(tracing[1], b".")
            os.read(done[0], 1)
            return x + w

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(elsewhere)
        assert cg.compile(traced)(cg.ones(2)).tolist() == [2, 2]
    assert (future.result().item(), future.result().requires_grad) == (6, True)


def test_one_compile_does_not_wait_for_another(in_threads, monkeypatch, tmp_path):
    monkeypatch.setenv("COMPILED_GRAD_CACHE", str(tmp_path))
    everyone, run, modules = threading.Barrier(THREADS, timeout=60), compiler.run_compiler, []

    def together(*args):
        if everyone.wait() == 0:
            modules.append(run(*args))
        everyone.wait()
        return modules[0]

    monkeypatch.setattr(compiler, "run_compiler", together)
    assert in_threads(lambda n: cg.compile(lambda x: -x)(cg.tensor(n)).item()) == [-n for n in range(THREADS)]


def test_only_the_thread_with_a_bad_index_gets_the_error(in_threads):
    table = cg.arange(4)
    look_up = cg.compile(lambda index: table[index])

    def call(number):
        answers = set()
        for _ in range(50):
            try:
                answers.add(look_up(cg.tensor([number])).item())
            except IndexError:
                answers.add(None)
        return answers

    assert in_threads(call) == [{0}, {1}, {2}, {3}, *[{None}] * 4]
