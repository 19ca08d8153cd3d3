"""Measure what `compare.py` does not, each as a ratio to a peer in the same run.

    python costs.py [products] [call] [memory] [cached] [uncompiled]

Every figure comes from a process of its own, so that no thread pool or allocator disturbs another.
"""

import resource
import sys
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


def product_rates(lib: str) -> list[float]:
    T, rates = library(lib), []
    for rows, depth, columns in PRODUCTS:
        for left, right in FORMS.values():
            a = T.randn(depth, rows).T if left else T.randn(rows, depth)
            b = T.randn(columns, depth).T if right else T.randn(depth, columns)
            multiply = T.compile(T.matmul) if lib == "ours" else T.matmul
            rates.append(2e-9 * rows * depth * columns / best_seconds(partial(multiply, a, b)))
    return rates


def products() -> None:
    names = [f"{'x'.join(map(str, shape)):15}{form:8}" for shape in PRODUCTS for form in FORMS]
    for name, ours, torch in zip(names, alone(product_rates, "ours"), alone(product_rates, "torch")):
        print(f"{name} ours {ours:5.0f} GFLOP/s  torch {torch:5.0f}  {ours / torch:.2f}x")


def call_seconds(lib: str) -> float:
    T = library(lib)
    make = T.tensor if lib == "ours" else T.numpy.asarray
    params, x = [make(np.ones(4, np.float32)) for _ in range(100)], make(np.ones(4, np.float32))
    if lib == "ours":
        run = T.compile(lambda x: sum(params, x))
        return best_seconds(lambda: run(x))
    run = T.jit(lambda params, x: sum(params, x))
    return best_seconds(lambda: run(params, x).block_until_ready())


def call() -> None:
    ours, jax = alone(call_seconds, "ours"), alone(call_seconds, "jax")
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


def uncompiled_seconds(name: str, lib: str) -> float:
    library(lib).compile = lambda function: function
    return best_seconds(compare.tensor_step(name, lib))


def uncompiled() -> None:
    for name in ("mlp", "gpt"):
        ours, torch = (alone(uncompiled_seconds, name, lib) for lib in ("ours", "torch"))
        print(f"{name} uncompiled: ours {ours * 1e3:.1f} ms  torch {torch * 1e3:.1f} ms  {torch / ours:.2f}x")


if __name__ == "__main__":
    for measure in sys.argv[1:] or ["products", "call", "memory", "cached", "uncompiled"]:
        globals()[measure]()
