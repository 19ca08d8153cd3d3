"""Measure small work, where fixed costs decide: each as a ratio to a peer in the same run, or in seconds.

    python small.py [loops] [compiles] [uncompiled] [model_only] [call] [exported]

As in costs.py, every figure comes from a process of its own, and two libraries take turns.
"""

import math
import os
import sys
import tempfile
from collections.abc import Callable
from functools import partial

import compare
import numpy as np
from compare import alone, library


def floats(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape).astype(np.float32)


def lorenz(T, p, y):
    return T.stack([p[0] * (y[1] - y[0]), y[0] * (p[1] - y[2]) - y[1], y[0] * y[1] - p[2] * y[2]])


def euler(T, scan, p, xs):
    """20,000 steps of the Lorenz system, below the onset of chaos."""
    return (scan(lambda y, x: (y + 1e-3 * lorenz(T, p, y), None), xs[0], xs)[0] ** 2).sum()


def runge_kutta(T, scan, p, xs):
    """The same by the classical method, fitted to a whole trajectory."""

    def step(y, x, dt=1e-3):
        a = lorenz(T, p, y)
        b = lorenz(T, p, y + dt / 2 * a)
        c = lorenz(T, p, y + dt / 2 * b)
        y = y + dt / 6 * (a + 2 * b + 2 * c + lorenz(T, p, y + dt * c))
        return y, y

    return ((scan(step, xs[0], xs)[1] - xs) ** 2).mean()


def pendulums(T, scan, p, xs):
    """20,000 steps of three driven, damped pendulums."""

    def step(state, x):
        angle, speed = state
        speed = speed + 1e-2 * (x - p * T.sin(angle) - speed)
        return (angle + 1e-2 * speed, speed), None

    return (scan(step, (xs[0], xs[1]), xs)[0][0] ** 2).sum()


def kalman(T, scan, A, xs):
    """The likelihood of 200 observations of two of four variables."""
    H, Q, R = T.eye(4)[:2], 0.1 * T.eye(4), 0.5 * T.eye(2)

    def step(state, x):
        mean, P = A @ state[0], A @ state[1] @ A.T + Q
        S, error = H @ P @ H.T + R, x - H @ mean
        gain = T.linalg.solve(S, H @ P).T
        surprise = error @ T.linalg.solve(S, error) + T.linalg.slogdet(S)[1]
        return (mean + gain @ error, P - gain @ H @ P), surprise

    return scan(step, (T.zeros(4), T.eye(4)), xs)[1].sum()


RATES = np.array([10, 12, 8 / 3], np.float32)
LOOPS = dict.fromkeys([euler, runge_kutta, pendulums], (RATES, floats(20_000, 3)))
LOOPS[kalman] = floats(4, 4) / 3, floats(200, 2)


def value_and_gradient(lib: str, loss: Callable) -> Callable:
    T = library(lib)
    if lib == "jax":
        run = T.jit(T.value_and_grad(partial(loss, T.numpy, T.lax.scan)))
    else:
        run = T.compile(T.func.grad_and_value(partial(loss, T, T.scan)))
    arguments = list(map(T.numpy.asarray if lib == "jax" else T.tensor, LOOPS[loss]))
    return lambda: sum(np.asarray(x).sum() for x in run(*arguments))


def against(peer: str, name: str, make: Callable, *args) -> None:
    """`make(lib, *args)` gives a function to time. If that returns a number, the two must agree."""
    ours, theirs = compare.take_turns([partial(make, lib, *args) for lib in ("ours", peer)], 5, 0.1)
    if ours.result is not None and not math.isclose(ours.result, theirs.result, rel_tol=1e-2):
        raise SystemExit(f"{name}: the results differ: {ours.result} and {theirs.result}")
    times = f"ours {ours.best * 1e6:8.1f} us  {peer} {theirs.best * 1e6:8.1f} us"
    print(f"{name:24}{times}  {theirs.best / ours.best:.2f}x", flush=True)


def loops() -> None:
    for loss in LOOPS:
        against("jax", loss.__name__, value_and_gradient, loss)


def gpt(T, layers: int, width: int, length: int = 64, vocabulary: int = 65):
    """As in nanoGPT, with the same weights in any library."""
    nn, F = T.nn, T.nn.functional

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.LayerNorm(width), nn.LayerNorm(width)
            self.qkv, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
            self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

        def forward(self, x):
            parts = self.qkv(self.first(x)).split(width, 2)
            heads = (part.view(len(x), length, 4, -1).transpose(1, 2) for part in parts)
            attended = F.scaled_dot_product_attention(*heads, is_causal=True)
            x = x + self.mix(attended.transpose(1, 2).flatten(2))
            return x + self.mlp(self.second(x))

    class GPT(nn.Module):
        def __init__(self):
            super().__init__()
            self.tokens, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(length, width)
            self.blocks = nn.Sequential(*(Block() for _ in range(layers)), nn.LayerNorm(width))

        def forward(self, tokens, targets):
            x = self.blocks(self.tokens(tokens) + self.positions.weight)
            return F.cross_entropy(F.linear(x, self.tokens.weight).flatten(0, 1), targets.flatten())

    model = GPT()
    for parameter in (x for x in model.parameters() if x.ndim == 2):
        parameter.data = T.tensor(0.02 * floats(*parameter.shape))
    for layer in (x for x in model.modules() if isinstance(x, nn.Linear)):
        nn.init.zeros_(layer.bias)
    return model, T.tensor(np.random.default_rng(0).integers(0, vocabulary, (2, 12, length)))


def training(T, model, batch) -> Callable:
    optimizer = T.optim.AdamW(model.parameters())

    def step():
        optimizer.zero_grad()
        loss = model(*batch)
        loss.backward()
        T.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss

    return step


def deep_model() -> Callable:
    T = library("ours")
    return T.compile(training(T, *gpt(T, layers=30, width=128)))


def appended_rows() -> Callable:
    T = library("ours")
    rate = T.full((30, 30), 0.2, requires_grad=True)

    def step(u):
        rows = []
        for _ in range(1600):
            u, old = T.zeros(32, 32), u
            u[1:-1, 1:-1] = rate * (old[2:, 1:-1] + old[:-2, 1:-1] + old[1:-1, 2:] + old[1:-1, :-2])
            rows.append(u[4])
        T.stack(rows).square().sum().backward()

    return partial(T.compile(step), T.ones(32, 32))


def first_seconds(make: Callable) -> float:
    with tempfile.TemporaryDirectory() as empty:
        os.environ["COMPILED_GRAD_CACHE"] = empty
        return compare.seconds(make())


def compiles() -> None:
    for make in (deep_model, appended_rows):
        print(f"first call of {make.__name__}, with nothing cached: {alone(first_seconds, make):.1f} s")


def arithmetic(T, x, w):
    y = x
    for _ in range(10):
        y = (y * w[0] + x).tanh() - 0.5 * y
    return y.sum()


def layers(T, x, w):
    F = T.nn.functional
    for _ in range(3):
        x = F.relu(F.linear(x, w, w[0]))
    return F.mse_loss(x.softmax(-1), w)


def slices(T, x, w):
    rows = [(x[i] * w[:, i]).sum() for i in range(4)]
    return T.stack(rows).view(2, 2).T.mean()


def with_backward(lib: str, loss: Callable) -> Callable:
    T = library(lib)
    x, w = (T.tensor(floats(4, 4) / scale, requires_grad=True) for scale in (1, 2))

    def run() -> float:
        x.grad = w.grad = None
        (value := loss(T, x, w)).backward()
        return value.item()

    return run


def uncompiled() -> None:
    for loss in (arithmetic, layers, slices):
        against("torch", f"uncompiled {loss.__name__}", with_backward, loss)


def step_around_model(lib: str) -> Callable:
    T = library(lib)
    model, batch = gpt(T, layers=4, width=128)
    step = training(T, T.compile(model) if lib == "ours" else model, batch)
    return lambda: step().item()


def model_only() -> None:
    against("torch", "only compile(model)", step_around_model)


def tiny_call(lib: str) -> Callable:
    T = library(lib)
    model = T.nn.Sequential(T.nn.Linear(4, 64), T.nn.Tanh(), T.nn.Linear(64, 2)).requires_grad_(False)
    act, x = T.compile(model) if lib == "ours" else model, T.ones(1, 4)

    def run() -> None:
        act(x).numpy()

    return run


def call() -> None:
    against("torch", "a tiny policy's call", tiny_call)


def workload_step(lib: str, name: str) -> Callable:
    """Under `compile`, or for "ours" as an exported module."""
    T, work = library("ours"), compare.WORKLOADS[name]()
    params, batch = [T.tensor(p, requires_grad=True) for p in work.params], list(map(T.tensor, work.batch))
    optimizer = T.optim.AdamW(params)

    def step(*batch):
        optimizer.zero_grad()
        loss = work.loss(T, params, *batch)
        loss.backward()
        optimizer.step()
        return loss

    if lib != "ours":
        compiled = T.compile(step)
        return lambda: compiled(*batch).item()
    with tempfile.TemporaryDirectory() as folder:
        T.export(f"{folder}/step.vmfb", {"step": (step, tuple(batch))}, cpu="host")
        module = T.load_module(f"{folder}/step.vmfb")
    return lambda: module.step(*work.batch).item()


def exported() -> None:
    for name in ("tiny_mlp", "mlp", "gpt", "wave"):
        against("compile", f"exported {name}", workload_step, name)


MEASURES = {f.__name__: f for f in (loops, compiles, uncompiled, model_only, call, exported)}

if __name__ == "__main__":
    for name in sys.argv[1:] or MEASURES:
        MEASURES[name]()
