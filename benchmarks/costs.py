"""Measure what `compare.py` does not, each as a ratio to a peer in the same run.

    python costs.py [products] [call] [memory] [cached] [uncompiled] [passes] [scaling] [loops]

Every figure comes from a process of its own, so that no thread pool or allocator disturbs another.
Where times are compared, the two libraries take turns.
"""

import gc
import itertools
import math
import os
import random
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial

import compare
import numpy as np
import workloads
from compare import alone, library

PRODUCTS = [(1024, 1024, 1024), (127, 131, 509), (64, 768, 5003)]
FORMS = {"a @ b": (False, False), "a.T @ b": (True, False), "a @ b.T": (False, True)}


def best_seconds(run: Callable) -> float:
    """The best of five rounds' medians, as in compare.py."""
    run()
    return min(compare.median_seconds(run, 0.1) for _ in range(compare.ROUNDS))


def side_by_side(make: Callable, peer: str, *args) -> tuple[float, float]:
    """Our seconds and the peer's, from many short turns."""
    ours, theirs = compare.take_turns([partial(make, lib, *args) for lib in ("ours", peer)], 15, 0.1)
    return ours.best, theirs.best


def product(lib: str, rows: int, depth: int, columns: int, left: bool, right: bool) -> Callable:
    T = library(lib)
    a = T.randn(depth, rows).T if left else T.randn(rows, depth)
    b = T.randn(columns, depth).T if right else T.randn(depth, columns)
    multiply = T.compile(T.matmul) if lib == "ours" else T.matmul

    def run() -> None:
        multiply(a, b)

    return run


def products() -> None:
    for shape, form in itertools.product(PRODUCTS, FORMS):
        times = side_by_side(product, "torch", *shape, *FORMS[form])
        ours, torch = (2e-9 * math.prod(shape) / seconds for seconds in times)
        name = f"{'x'.join(map(str, shape)):15}{form:8}"
        print(f"{name} ours {ours:5.0f} GFLOP/s  torch {torch:5.0f}  {ours / torch:.2f}x")


def small_call(lib: str) -> Callable:
    T = library(lib)
    make = T.tensor if lib == "ours" else T.numpy.asarray
    params, x = [make(np.ones(4, np.float32)) for _ in range(100)], make(np.ones(4, np.float32))
    add = T.compile(lambda x: sum(params, x)) if lib == "ours" else T.jit(lambda params, x: sum(params, x))

    def run() -> None:
        add(x) if lib == "ours" else add(params, x).block_until_ready()

    return run


def call() -> None:
    ours, jax = side_by_side(small_call, "jax")
    print(f"a call with 100 parameters: ours {ours * 1e6:.0f} us  jax {jax * 1e6:.0f} us  {jax / ours:.2f}x")


def step_megabytes(name: str, lib: str) -> float:
    """How far three steps at ten times the batch raise the peak resident memory."""
    work = workloads.gpt(batch=80) if name == "gpt" else workloads.convnet()
    work.batch = work.batch if name == "gpt" else [np.concatenate([x] * 10) for x in work.batch]
    compare.WORKLOADS[name] = lambda: work
    run = compare.tensor_step(name, lib)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    for _ in range(3):
        run()
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024


def memory() -> None:
    for name in ("gpt", "convnet"):
        ours, torch = (alone(step_megabytes, name, lib) for lib in ("ours", "torch"))
        print(f"peak memory of {name} at ten times the batch: ours {ours:.0f} MB  torch {torch:.0f} MB")


def first_seconds(name: str) -> float:
    return compare.seconds(compare.tensor_step(name, "ours"))


def cached() -> None:
    for name in workloads.WORKLOADS:
        alone(first_seconds, name)
        print(f"first call of {name} in a new process, cached: {alone(first_seconds, name):.2f} s")


def uncompiled_step(lib: str, name: str) -> Callable:
    library(lib).compile = lambda function: function
    return compare.tensor_step(name, lib)


def uncompiled() -> None:
    for name in ("mlp", "gpt"):
        ours, torch = side_by_side(uncompiled_step, "torch", name)
        print(f"{name} uncompiled: ours {ours * 1e3:.1f} ms  torch {torch * 1e3:.1f} ms  {torch / ours:.2f}x")


def build_seconds(name: str) -> tuple[float, float]:
    """Our passes, emit included, and IREE's compiler, in a first call with nothing cached."""
    from compiled_grad.runtime import building

    spent = dict.fromkeys(["lower", "emit", "compile_mlir"], 0.0)

    def timed(stage: str, run: Callable, *args, **keywords):
        start = time.perf_counter()
        result = run(*args, **keywords)
        spent[stage] += time.perf_counter() - start
        return result

    for stage in spent:
        setattr(building, stage, partial(timed, stage, getattr(building, stage)))
    with tempfile.TemporaryDirectory() as empty:
        os.environ["COMPILED_GRAD_CACHE"] = empty
        compare.tensor_step(name, "ours")()
    return spent["lower"] + spent["emit"], spent["compile_mlir"]


def passes() -> None:
    for name in workloads.WORKLOADS:
        ours, iree = map(min, zip(*(alone(build_seconds, name) for _ in range(3))))
        print(f"compiling {name}: our passes {ours:.2f} s  IREE {iree:.2f} s  {ours / (ours + iree):.0%}")


def irregular(x, weight, length: int) -> None:
    """Products, reductions and writes in an order that never repeats, and so cannot become a loop."""
    draw, values = random.Random(0), [x]
    history = x.new_zeros(length, *x.shape)

    def noted(a, b):
        history[len(values) - 1] = a
        return b + history[draw.randrange(len(values))]

    steps = [
        lambda a, b: a * b,
        lambda a, b: a.tanh() + b,
        lambda a, b: a @ weight,
        lambda a, b: a - b.sum(1, keepdim=True),
    ]
    for _ in range(length):
        a, b = values[-1], draw.choice(values[-8:])
        values.append(a + draw.choice([*steps, noted])(a, b))
    values[-1].sum().backward()


def lowering_seconds(length: int) -> tuple[int, float]:
    from compiled_grad.passes.emit.module import emit
    from compiled_grad.passes.pipeline import lower
    from compiled_grad.runtime.targets import backend

    T, cpu = library("ours"), backend("cpu")
    graph = T.trace(irregular, T.ones(8, 16), T.ones(16, 16, requires_grad=True), length)
    gc.disable()  # as a compile does
    return len(graph.nodes), compare.seconds(lambda: emit(lower(graph, cpu.machine), cpu.machine, cpu.device))


def scaling() -> None:
    for length in (120, 1200, 12_000):
        nodes, seconds = alone(lowering_seconds, length)
        print(f"our passes on {nodes:,} nodes: {seconds:.2f} s  {seconds / nodes * 1e6:.0f} us a node")


def loop_costs(name: str, steps: int) -> tuple[float, float, float]:
    """The first call with nothing cached, a later one, and how far they raise the peak resident memory."""
    compare.WORKLOADS[name] = partial(getattr(workloads, name), steps)
    with tempfile.TemporaryDirectory() as empty:
        os.environ["COMPILED_GRAD_CACHE"] = empty
        run, before = compare.tensor_step(name, "ours"), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        first = compare.seconds(run)
    return first, best_seconds(run), (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024


def loops() -> None:
    for name in ("chain", "wave"):
        for steps in (250, 1000):
            first, later, megabytes = alone(loop_costs, name, steps)
            times = f"first call {first:.1f} s  then {later * 1e3:.1f} ms"
            print(f"{name}, {steps} steps: {times}  {megabytes:.0f} MB")


MEASURES = {f.__name__: f for f in (products, call, memory, cached, uncompiled, passes, scaling, loops)}

if __name__ == "__main__":
    for name in sys.argv[1:] or MEASURES:
        MEASURES[name]()
