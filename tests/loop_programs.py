"""Programs with loops and branches, for either library. For PyTorch the loops are Python's own."""

import types

import numpy as np
import torch
from torch.utils._pytree import tree_map

import compiled_grad as cg


def _fori_loop(lower, upper, body, *carry):
    carry = tree_map(lambda x: torch.as_tensor(x).clone(), carry)
    for t in map(torch.tensor, range(lower, upper)):
        carry = (body(t, *carry),)[: len(carry)]
    return carry[0] if carry else None


def _scan(body, carry, xs, reverse=False):
    ys, direction = [], -1 if reverse else 1
    for x in xs.unbind()[::direction]:
        carry, y = body(carry, x)
        ys.append(y)
    return carry, tree_map(lambda *column: torch.stack(column[::direction]), *ys)


def _while_loop(condition, body, values, max_steps=None):
    values = [torch.as_tensor(x).clone() for x in values]
    while condition(*values):
        values = body(*values)
    return values


def _cond(holds, first, second, operands=()):
    return (first if holds else second)(*operands)


class _Reference(types.ModuleType):
    fori_loop, scan, while_loop, cond = map(staticmethod, (_fori_loop, _scan, _while_loop, _cond))

    def __getattr__(self, name):
        return getattr(torch, name)


REFERENCE = _Reference("torch")
PROGRAMS = {}


def program(function):
    PROGRAMS[function.__name__] = function
    return function


def leaves(T, dtype="float64"):
    """`x` is [5, 3], and `w` is [3, 3]."""
    rng = np.random.default_rng(0)
    arrays = rng.standard_normal((5, 3)), rng.standard_normal((3, 3)) / 2
    return [T.tensor(array, dtype=getattr(T, dtype), requires_grad=True) for array in arrays]


def kept(T, x):
    """PyTorch needs a copy of whatever backward will read from a buffer that is written later."""
    return x if T is cg else x.clone()


@program
def recurrence(T, x, w):
    def cell(h, row):
        h = (h @ w + row).tanh()
        return h, {"h": h, "norm": (h * h).sum()}

    last, ys = T.scan(cell, T.zeros(3, dtype=x.dtype), x)
    return last.sum() + (ys["h"] * x).sum() + ys["norm"][2]


@program
def reversed_scan(T, x, w):
    last, ys = T.scan(lambda h, row: ((h * row).sin() @ (w.T * 2).exp(), h), x[0], x, reverse=True)
    return (last * ys).sum()


@program
def history_buffer(T, x, w):
    y = T.zeros(2, 5, 3, dtype=x.dtype)
    y[:, 0] = x[:2]

    def step(t):
        y[:, t] = (kept(T, y[:, t - 1]) @ w).tanh() + x[t]

    T.fori_loop(1, 5, step)
    return (y * y).sum()


@program
def overwritten_by_a_later_iteration(T, x, w):
    y = x * 1

    def step(t):
        y[t] = kept(T, y[t + 1]) * kept(T, y[t]) + kept(T, y[0]).sin() @ w

    T.fori_loop(0, 4, step)
    y[2] = 0
    return (y * x).sum()


@program
def windows_and_countdown(T, x, w):
    y = x.exp() + 1

    def step(t):
        window = y[t : t + 2]
        window += kept(T, y[4 - t]) * w[0] * t
        y[-1 - t, 1:] *= 0.5

    T.fori_loop(0, 3, step)
    return (y * y).sum()


@program
def run_time_indices(T, x, w):
    y, order = x * 1, T.tensor([3, 0, -1, 3])

    def step(t, total):
        row = y[order[t]]
        row += kept(T, y[t - 1]).cos() @ w
        return total + (kept(T, row) * x[(t * t) % 5]).sum()

    return T.fori_loop(0, 4, step, x[0, 0]) + y.prod()


@program
def carried_buffer(T, x, w):
    def step(t, carry):
        buffer, a, b = carry
        buffer[t] = a * b
        return buffer, (b @ w).sin(), a

    buffer, a, _ = T.fori_loop(0, 5, step, (T.zeros(5, 3, dtype=x.dtype), x[0], x[1]))
    return (buffer * x).sum() + a.sum()


@program
def aliases(T, x, w):
    y = x.T * 1
    column, alone = y[:, 1], y.detach()

    def step(t):
        column.add_(kept(T, y[:, t]).sin() * w[1])
        with T.no_grad():
            y[0].clamp_(-0.5, 0.5)
        y[2, t] = y[2, t] + kept(T, alone[1, 1]) * w[0, 0]

    T.fori_loop(0, 4, step)
    return (y * y).sum() + column.sum()


@program
def detached_carry(T, x, w):
    def cell(h, row):
        h = (h @ w + row).tanh()
        return h.detach(), h

    return T.scan(cell, x[0], x)[1].pow(2).sum()


@program
def nested(T, x, w):
    y = x * 1

    def outer(i, h):
        def inner(j, g):
            y[i, j] = (g * w[j]).sum().sin() + x[i, j]
            return g * kept(T, y[i, j])

        return T.fori_loop(0, 3, inner, h @ w + x[i])

    return T.fori_loop(0, 5, outer, x[0]).sum() + (y * x).sum()


@program
def halving(T, x, w):
    def body(n, v):
        return n + 1, (v @ w).tanh() * 0.7

    n, v = T.while_loop(lambda n, v: v.abs().sum() > 0.4, body, (0, x), max_steps=50)
    _, untouched = T.while_loop(lambda n, v: n > 0, body, (0, x), max_steps=4)
    return v.pow(2).sum() * n + untouched.pow(3).sum()


@program
def branches(T, x, w):
    y = x * 1

    def step(t, h):
        def positive(v):
            y[t] = v * v
            return (v @ w).sin()

        return T.cond(x[t, 1] > 0, positive, lambda v: (v * v + 1).log() * x[t], (h,))

    return T.fori_loop(0, 5, step, x[0]).sum() + (y * x).sum()


@program
def guarded_logarithm(T, x, w):
    total = -(x * x).sum()
    return T.cond(total > 0, lambda: total.log() * w.sum(), lambda: total * total * w[0, 0])


@program
def custom_derivatives(T, x, w):
    class Steep(T.autograd.Function):
        @staticmethod
        def forward(ctx, v):
            ctx.save_for_backward(v)
            return v.sin()

        @staticmethod
        def backward(ctx, g):
            return g * ctx.saved_tensors[0] * 3

    def cell(h, row):
        h = Steep.apply(h @ w + row)
        return h, h.sum()

    last, ys = T.scan(cell, x[0], x)
    return last.sum() + ys.pow(2).sum()


@program
def hooks(T, x, w):
    outer = w.detach()[0].exp()

    def cell(h, row):
        h, scale = (h @ w + row).sin(), row.detach().abs()
        h.register_hook(lambda g: g * scale * outer)
        return h * 1, h.sum()

    last, ys = T.scan(cell, x[0], x)
    return last.sum() + ys.pow(2).sum()


@program
def inner_gradient(T, x, w):
    def descend(t, v):
        (g,) = T.autograd.grad(((v @ x[t]).tanh() ** 2).sum(), v, create_graph=True)
        return v - 0.3 * g

    return T.fori_loop(0, 3, descend, w).pow(3).sum()


@program
def run_time_views(T, x, w):
    y, starts = x * 1, T.tensor([3, -4, 0])
    best = y.select(0, x[:, 0].argmax())

    def step(t):
        best.add_(kept(T, y[t]).sin() @ w)
        y.T.narrow(1, starts[t], 2).mul_(w[t, :2])
        y[t : t + 3 : 2] += x.narrow(0, t, 2) * kept(T, best).cos()
        y.index_copy_(0, t[None] + 1, kept(T, y.select(0, t)).sin()[None])

    T.fori_loop(0, 3, step)
    return (y * x).sum() + best.sum().sin()


@program
def nothing_to_do(T, x, w):
    empty = x[:0] * 1
    last, rows = T.scan(lambda h, row: (h * row, h), kept(T, empty), x)
    T.fori_loop(0, 3, lambda t: empty.mul_(w[t]))
    return T.fori_loop(3, 1, lambda t, h: h * h, x @ w).sin().sum() + last.sum() + rows.sum() + empty.sum()


@program
def checkpoints(T, x, w):
    def rest(h, t):
        return T.scan(lambda h, row: ((h @ w + row).tanh(), h), h, x.narrow(0, t, 2))[0]

    call = cg.utils.checkpoint.checkpoint if T is cg else lambda function, *args: function(*args)
    return T.fori_loop(0, 2, lambda t, h: call(rest, h, t), x[0]).sum()


@program
def forward_substitution(T, x, w):
    y = x.T * 1

    def row(i):
        y[i] = T.fori_loop(0, i, lambda j, total: total - w[i, j] * kept(T, y[j]), y[i]) / w[i, i].exp()

    T.fori_loop(0, 3, row)
    return (y * y).sum()
