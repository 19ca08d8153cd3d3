"""What works in one kind of body works in all. PyTorch, which calls the body as it is, gives the values."""

import functools

import pytest
import torch
from interpreted import interpreted
from mirror import assert_same

import compiled_grad as cg
from compiled_grad.utils.checkpoint import checkpoint


def twice(f):
    cg.fori_loop(0, 2, lambda t: f())


def mapped(f):
    cg.func.vmap(lambda row: (f(), row)[1])(cg.ones(1))


# Each with how often it runs the function.
BODIES = {
    "compile": (lambda f: cg.compile(f)(), 1),
    "loop": (twice, 2),
    "checkpoint": (checkpoint, 1),
    "vmap": (mapped, 1),
    "loop in checkpoint": (lambda f: checkpoint(twice, f), 2),
    "checkpoint in loop": (lambda f: twice(lambda: checkpoint(f)), 2),
    "vmap in loop": (lambda f: twice(lambda: mapped(f)), 2),
    "checkpoint in checkpoint": (lambda f: checkpoint(checkpoint, f), 1),
    "vmap in checkpoint": (lambda f: checkpoint(mapped, f), 1),
    "checkpoint in vmap": (lambda f: mapped(lambda: checkpoint(f)), 1),
    "three deep": (lambda f: checkpoint(twice, lambda: checkpoint(f)), 2),
    "loop in loop": (lambda f: twice(lambda: twice(f)), 4),
}
PROGRAMS = {}


def program(function):
    return PROGRAMS.setdefault(function.__name__, function)


@program
def overlapping_writes(lib, body, w):
    x = w * 2
    head, tail, flipped = x[:2], x[1:], x.view(1, 3).T

    def step():
        head.add_(tail.clone().sin())
        tail[1] = flipped[0, 0] * 3
        x.add_(head.sum())

    body(step)
    (x * x + tail.sum()).sum().backward()
    return x, w.grad


@program
def a_write_through_data(lib, body, w):
    x, total = w * 2, lib.zeros_like(w)
    data, wide = x.data, x[:1].expand(3)

    def step():
        total.add_(x + wide)
        data.add_(1)
        total.add_(x.clone() * wide.clone())

    body(step)
    total.sum().backward()
    return x, total, w.grad


@program
def reading_and_setting_a_grad(lib, body, w):
    (w * w).sum().backward()

    def step():
        w.grad = w.grad * 2 + 1

    body(step)
    return w.grad


@program
def clearing_a_grad(lib, body, w):
    w.sum().backward()
    body(lambda: setattr(w, "grad", None))
    return w.grad


@program
def backward_to_a_hooked_leaf(lib, body, w):
    w.register_hook(lambda g: g * g)
    body(lambda: (w * w).sum().backward())
    w.sin().sum().backward()
    return w.grad


@program
def backward_through_earlier_ops(lib, body, w):
    h = w.exp()
    h.retain_grad()
    body(lambda: (h * w).sum().backward(retain_graph=True))
    return w.grad, h.grad


@program
def a_second_derivative_of_that(lib, body, w):
    h = w.exp()
    body(lambda: (h * h).sum().backward(create_graph=True))
    return lib.autograd.grad(w.grad.sum(), w)


@program
def a_new_hook(lib, body, w):
    h, out = w * 1, lib.zeros_like(w)

    def step():
        h.register_hook(lambda g: g * 2 + 1)
        out.add_(h * h)

    body(step)
    (out + h).sum().backward()
    return w.grad


@program
def strides_of_a_whole_tensor(lib, body, w):
    x, out = w * 2, lib.zeros(2, 2, dtype=w.dtype)
    body(lambda: out.add_(x.as_strided((2, 2), (1, 1)) ** 2))
    out.sum().backward()
    return out, w.grad


def hooked_derivatives(lib, body, w):
    out = lib.zeros_like(w)

    def step():
        h = w * 1
        h.register_hook(lambda g: g.clamp(-1.5, 3))
        out.add_(h * h * h)

    body(step)
    first = lib.autograd.grad(out.sum(), w, create_graph=True)[0]
    second = lib.autograd.grad((out + first).sum(), w, create_graph=True)[0]
    (out + first + second).sum().backward()
    return first, second, w.grad


def outcome(lib, name, body, wrap=lambda f: f):
    w = lib.tensor([0.5, -1.0, 2.0], dtype=lib.float64, requires_grad=True)
    return wrap(functools.partial(PROGRAMS.get(name, name), lib, body))(w)


@pytest.mark.filterwarnings("ignore:Using backward")
@pytest.mark.parametrize("kind", BODIES)
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_body_does_what_its_python_does(name, kind):
    body, times = BODIES[kind]
    expected = outcome(torch, name, lambda f: [f() for _ in range(times)])
    with interpreted():
        assert_same(outcome(cg, name, body), expected)
        assert_same(outcome(cg, name, body, cg.compile), expected)
        assert_same(outcome(cg, name, cg.compile(body)), expected)


@pytest.mark.parametrize("kind", BODIES)
def test_a_hook_gets_its_whole_gradient_in_higher_derivatives(kind):
    body, times = BODIES[kind]
    expected = outcome(torch, hooked_derivatives, lambda f: [f() for _ in range(times)])
    with interpreted():
        if kind in ("compile", "loop", "loop in loop", "checkpoint", "vmap"):
            assert_same(outcome(cg, hooked_derivatives, body), expected)
            assert_same(outcome(cg, hooked_derivatives, body, cg.compile), expected)
        if kind in ("compile", "loop", "loop in loop"):
            assert_same(outcome(cg, hooked_derivatives, cg.compile(body)), expected)
        else:
            with pytest.raises(cg.Error, match="its gradient in parts"):
                outcome(cg, hooked_derivatives, cg.compile(body))


@pytest.mark.parametrize("kind", [kind for kind in BODIES if "vmap" not in kind])
def test_a_body_can_take_a_training_step(kind):
    def train(lib, body):
        w = lib.tensor([0.5, -1.0], requires_grad=True)
        optimizer = lib.optim.SGD([w], 0.1)

        def step():
            optimizer.zero_grad()
            w.sin().sum().backward()
            optimizer.step()

        body(step)
        return w, w.grad

    body, times = BODIES[kind]
    with interpreted():
        got = train(cg, lambda f: cg.compile(body)(f))
    assert_same(got, train(torch, lambda f: [f() for _ in range(times)]), 1e-6)


@pytest.mark.parametrize("kind", BODIES)
@pytest.mark.parametrize("how", ["grad", "read", "hook"])
def test_a_gradient_that_is_not_whole_inside_is_refused(kind, how):
    w, out = cg.ones(2, requires_grad=True), cg.zeros(2)
    h = w * 2
    if how == "hook":
        h.register_hook(lambda g: g * 2)

    def step():
        if how == "read":
            (h * w).sum().backward()
        out.copy_(w.grad if how == "read" else cg.autograd.grad((h * w).sum(), h if how == "hook" else w)[0])

    with interpreted(), pytest.raises(cg.Error, match="test_bodies"):
        cg.compile(BODIES[kind][0])(step)
    assert out.tolist() == [0, 0] and w.grad is None


def test_backward_under_vmap_sums_over_the_examples():
    w, x = cg.tensor(3.0, requires_grad=True), cg.tensor([1.0, 2.0], requires_grad=True)

    def example(row):
        (row * row * w).backward()
        return row.grad

    assert cg.func.vmap(example)(x).tolist() == x.grad.tolist() == [6, 12]
    assert w.grad.item() == 5


def test_a_hook_keeps_the_tensors_of_a_checkpoint():
    w = cg.tensor(3.0, requires_grad=True)

    def step():
        scale = w.detach() + 1
        w.register_hook(lambda g: g * scale)
        return w * w

    (checkpoint(step) + w).backward()
    assert w.grad.item() == (6 + 1) * 4


@pytest.mark.parametrize("wrap", [lambda f: f, cg.compile])
def test_what_a_checkpoint_stores_is_kept(wrap):
    w, seen = cg.tensor(3.0, requires_grad=True), {}

    def layer():
        h = seen["h"] = w * w
        h.register_hook(lambda g: seen.update(g=g))
        return h * h

    with interpreted():
        wrap(lambda: (checkpoint(layer) + seen["h"]).backward())()
    assert (seen["h"].item(), seen["g"].item(), w.grad.item()) == (9, 19, 19 * 6)


def test_a_cached_parametrization_does_not_leave_its_body():
    layer = cg.nn.utils.parametrize.register_parametrization(cg.nn.Linear(1, 1), "weight", cg.nn.Softmax(0))
    with cg.nn.utils.parametrize.cached():
        assert checkpoint(lambda: layer.weight).item() == layer.weight.item() == 1


def test_vmap_refuses_a_grad_that_is_held_while_backward_fills_it():
    w = cg.ones(1, requires_grad=True)
    w.grad = held = cg.ones(1)
    with pytest.raises(cg.Error, match="fills only afterwards"):
        cg.vmap(lambda x: (w.backward(), x * held)[1])(cg.ones(1))


def test_a_checkpoint_refuses_a_write_that_a_selection_would_miss():
    def function(x, t):
        row = x[t]
        return checkpoint(lambda: (x.add_(1), row * 1)[1])

    with pytest.raises(cg.Error, match="by way of a tensor index"):
        cg.trace(function, cg.ones(2, 2), cg.tensor(1))


def test_bodies_print_in_order(capsys):
    def show(x, count):
        def step(t):
            checkpoint(cg.print, "at", t)
            cg.cond(t > 0, lambda: cg.func.vmap(lambda y: (cg.print(y * t), y)[1])(x).sum(), x.sum)

        cg.while_loop(lambda t: t < count, lambda t: (step(t), t + 1)[1], cg.tensor(0), max_steps=5)
        cg.scan(lambda _, y: (cg.print(y), None), None, x, reverse=True)

    lines = ["at tensor(0)", "at tensor(1)", "tensor(5)", "tensor(7)", "tensor(7)", "tensor(5)"]
    for function in (show, cg.compile(show)):
        function(cg.tensor([5, 7]), cg.tensor(2))
        assert capsys.readouterr().out.splitlines() == lines


def test_a_loop_without_a_bound_prints_its_last_iterations(capsys):
    count_down = cg.compile(lambda n: cg.while_loop(lambda n: n > 0, lambda n: (cg.print(n), n - 1)[1], n))
    for count in (0, 2, 1003):
        count_down(cg.tensor(count))
        lines = capsys.readouterr().out.splitlines()
        assert count < 1000 or "3 iterations are left out" in lines.pop(0)
        assert lines == [f"tensor({n})" for n in range(min(count, 1000), 0, -1)]


@pytest.mark.parametrize("kind", ["checkpoint", "vmap"])
def test_a_loops_index_is_known_in_a_body_within(kind):
    def segment(s, u, k, x):
        return cg.fori_loop(2 * s, 2 * s + 2, lambda t, u: u * k, u) + x[s : s + 2].sum()

    def total(k, x):
        wrapped = cg.func.vmap(segment, (None, 0, None, None)) if kind == "vmap" else segment
        step = functools.partial(checkpoint, segment) if kind == "checkpoint" else wrapped
        cg.fori_loop(0, 2, lambda s, u: step(s, u, k, x), cg.ones(1)).backward()

    k, x = cg.tensor(2.0, requires_grad=True), cg.ones(3, requires_grad=True)
    cg.compile(total)(k, x)  # k**4 + (x0 + x1) k**2 + x1 + x2
    assert (k.grad.item(), x.grad.tolist()) == (40, [4, 5, 1])


def test_the_function_of_a_vjp_can_enter_a_loop():
    def power(w):
        pull = cg.func.vjp(lambda x: x * x, w)[1]
        return cg.fori_loop(0, 3, lambda t, v: pull(v)[0], cg.ones(()))

    w = cg.tensor(1.5, requires_grad=True)
    with interpreted():
        cg.compile(power)(w).backward()
    assert w.grad.item() == 24 * 1.5**2
