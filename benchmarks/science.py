"""Time and memory of simulations and linear algebra. Usage: python benchmarks/science.py [NAME ...]

`checkpoints` takes several minutes, and runs only if it is named.
"""

import os
import resource
import subprocess
import sys
import time
import timeit
from functools import partial

import spectral

import compiled_grad as cg


def wave(speed, steps, checkpoints=None):
    def step(t, state):
        before, now = state
        bend = (
            sum(now.roll(shift, axis) for axis in range(now.ndim) for shift in (-1, 1)) - 2 * now.ndim * now
        )
        return now, 2 * now - before + speed * bend

    start = cg.rand_like(speed)
    return cg.fori_loop(0, steps, step, (start, start), checkpoints=checkpoints)[1].square().sum()


def once(function, *args):
    """With its compile. The memory is the whole process's."""
    seconds = timeit.timeit(lambda: cg.compile(function)(*args), number=1)
    return f"{seconds:.1f} s, {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10} MB at most"


def checkpoints():
    """The gradient of 10,000 steps on a 128³ grid, with 50 checkpoints."""
    return once(cg.func.grad(lambda speed: wave(speed, 10_000, 50)), cg.full((128,) * 3, 0.1))


def forward_mode():
    """The tangent of 4,000 steps on a 128² grid."""
    return once(lambda x: cg.func.jvp(lambda speed: wave(speed, 4000), (x,), (x,)), cg.full((128, 128), 0.1))


def against_pytorch(make, repeat=20):
    """`make(library)` gives a function without arguments."""
    import torch

    ours, theirs = (
        min(timeit.repeat(f, number=1, repeat=repeat)) for f in (cg.compile(make(cg)), make(torch))
    )
    return f"{ours * 1e3:.2f} ms, {theirs / ours:.2f}x as fast as PyTorch"


def gaussian_process():
    """The value and gradient of the marginal likelihood of 500 points."""

    def make(T):
        x, y, length = T.randn(500, 1), T.randn(500, 1), T.ones((), requires_grad=True)

        def run():
            lower = T.linalg.cholesky((-(((x - x.T) / length) ** 2)).exp() + 0.1 * T.eye(500))
            loss = (y * T.cholesky_solve(y, lower)).sum() / 2 + lower.diagonal().log().sum()
            return loss.detach(), T.autograd.grad(loss, length)

        return run

    return against_pytorch(make)


def large_system():
    """One system of 500 unknowns."""

    def make(T):
        a, b = T.randn(500, 500), T.randn(500, 1)
        return lambda: T.linalg.solve(a, b)

    return against_pytorch(make)


def sparse_product():
    """The gradient of a product of 13,000 entries in 2,700 rows, as in a citation graph, with 16 columns."""

    def make(T):
        places, x = T.randint(2700, (2, 13_000)), T.randn(2700, 16, requires_grad=True)
        matrix = T.sparse_coo_tensor(places, T.randn(13_000), (2700, 2700), check_invariants=True).coalesce()
        return lambda: T.autograd.grad(T.sparse.mm(matrix, x).square().sum(), x)

    return against_pytorch(make)


def small_systems():
    """4,096 systems each of 4, 8, 16 and 32 unknowns."""

    def make(T, size):
        a, b = T.randn(4096, size, size) + size * T.eye(size), T.randn(4096, size, 1)
        return lambda: T.linalg.solve(a, b)

    return "; ".join(against_pytorch(lambda T, size=size: make(T, size)) for size in (4, 8, 16, 32))


def factorizations():
    """1,024 matrices of 8 rows, and one each of 64, 256 and 512. LU's are complex."""

    def make(T, name, shape):
        a = T.randn(shape, dtype=T.complex64 if name == "lu_factor" else T.float32)
        return lambda: getattr(T.linalg, name)(a)

    shapes = (1024, 8, 8), (64, 64), (256, 256), (512, 512)
    return "".join(
        f"\n  {name}: " + "; ".join(against_pytorch(partial(make, name=name, shape=x), 5) for x in shapes)
        for name in ("qr", "eigh", "svd", "eig", "lu_factor")
    )


def against_both(make):
    """`make(library)` gives a function that returns a number. On one core, only the process's time counts."""
    import jax
    import torch

    timer = time.process_time if len(os.sched_getaffinity(0)) == 1 else time.perf_counter
    functions = cg.compile(make(cg)), make(torch), make(jax)
    first, *others = (f().item() for f in functions)
    assert all(abs(first / other - 1) < 1e-4 for other in others), (first, others)
    ours, *peers = (min(timeit.repeat(f, timer=timer, number=1, repeat=10)) * 1e3 for f in functions)
    return f"{ours:.1f} ms; PyTorch {peers[0]:.1f}, JAX {peers[1]:.1f}: {min(peers) / ours:.2f}x the faster"


def fourier_operator():
    """A training step of a Fourier neural operator: 4 layers of 32 channels, on 8 grids of 64²."""
    return against_both(spectral.operator_step)


def spectral_flow():
    """The gradient through 20 steps of a pseudo-spectral Navier-Stokes solver, on 64², 128² and 256²."""
    return " | ".join(against_both(lambda T, n=n: spectral.flow_gradient(T, n)) for n in (64, 128, 256))


if __name__ == "__main__":
    jobs = checkpoints, forward_mode, gaussian_process, small_systems, large_system, sparse_product
    every = {f.__name__: f for f in (*jobs, factorizations, fourier_operator, spectral_flow)}
    names = sys.argv[1:] or list(every)[1:]
    if len(names) == 1:
        print(every[names[0]].__doc__, every[names[0]]())
    for name in names if len(names) > 1 else ():
        subprocess.run([sys.executable, __file__, name], check=True)
