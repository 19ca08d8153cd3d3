"""Rule 6: what `forward` leaves on `ctx`. Each program runs in PyTorch too, or beside its plain ops."""

import contextlib
import gc
import tracemalloc
import types
import weakref

import numpy as np
import pytest
import torch
from modes import MODES, array, assert_close, every_mode, leaf, run

import compiled_grad as cg
from compiled_grad.autograd import Function
from compiled_grad.utils.checkpoint import checkpoint

pytestmark = pytest.mark.usefixtures("without_iree")


def function(T, forward, backward):
    return type("Custom", (T.autograd.Function,), {"forward": forward, "backward": backward}).apply


# Each of these maps a row of 3 to a row of 3, with the weights `w`.


def asks_what_requires_grad(T, x, w):
    def forward(ctx, a, b, c):
        ctx.save_for_backward(a, b, c, out := (a @ b * c).exp())
        return out

    def backward(ctx, g):
        a, b, c, out = ctx.saved_tensors
        assert (a.requires_grad, b.requires_grad, c.requires_grad, out.requires_grad) == (1, 1, 0, 1)
        return b @ (g * out * c), a.outer(g * out * c), None

    return function(T, forward, backward)(x.sin(), w, T.full((3,), 0.25, dtype=x.dtype))


def adjoint(T, x, w, steps=2):
    """Integrates the state backwards, beside its cotangent and those of the weights."""

    def forward(ctx, f, y, *weights):
        for _ in range(steps):
            y = y + f(y) / 8
        ctx.f = f
        ctx.save_for_backward(y, *weights)
        return y

    def backward(ctx, a):
        y, *weights = ctx.saved_tensors
        totals = [T.zeros_like(weight) for weight in weights]
        for _ in range(steps):
            with T.enable_grad():
                slope = ctx.f(y := y.detach().requires_grad_())
                parts = T.autograd.grad(slope, [y, *weights], a / 8, allow_unused=True)
            y, a = y - slope / 8, a + parts[0]
            totals = [total if part is None else total + part for total, part in zip(totals, parts[1:])]
        return None, a, *totals

    return function(T, forward, backward)(lambda y: (y @ w).tanh(), x, w)


def adjoint_of_computed_weights(T, x, w):
    return adjoint(T, x, w.cos())


def shares_a_state(T, x, w):
    def forward(ctx, a, shared):
        ctx.shared, ctx.stack = shared, [2, a.detach() * 0 + 1]
        return a * a

    def backward(ctx, g):
        a = ctx.shared["state"] = ctx.shared["state"].sqrt()
        return g * a * ctx.stack.pop() * ctx.stack.pop(), None

    square, shared = function(T, forward, backward), {}
    y = square(square((x @ w).sigmoid(), shared), shared)
    shared["state"] = y.detach()
    return y


def keeps_an_inner_graph(T, x, w):
    def forward(ctx, a, weights):
        with T.enable_grad():
            ctx.save_for_backward(source := a.detach().requires_grad_())
            ctx.result = asks_what_requires_grad(T, source * 2, w).tanh()
        return ctx.result.detach()

    def backward(ctx, g):
        return T.autograd.grad(ctx.result, [*ctx.saved_tensors, w], g)

    return function(T, forward, backward)(x, w)


def walks_a_state_back_in_place(T, x, w):
    def forward(ctx, a, shared):
        ctx.shared = shared
        return shared.setdefault("state", a.clone()).mul_(3).clone()

    def backward(ctx, g):
        return g * ctx.shared["state"].div_(3), None

    triple, shared = function(T, forward, T.autograd.function.once_differentiable(backward)), {}
    return triple(triple(x @ w, shared), shared)


def straight_through(T, x, w):
    def forward(ctx, a):
        ctx.inside, ctx.bound = a.abs() < 1, 1
        return a.sign()

    return function(T, forward, lambda ctx, g: g * ctx.inside * ctx.bound)(x @ w) * x


def checkpoint_by_hand(T, x, w):
    """Its inner backward reaches the weights, and a tensor that was computed before."""

    def forward(ctx, f, a):
        ctx.f = f
        ctx.save_for_backward(a)
        return f(a)

    def backward(ctx, g):
        (saved,) = ctx.saved_tensors
        a = saved.detach().requires_grad_(saved.requires_grad)
        with T.enable_grad():
            T.autograd.backward(ctx.f(a), g)
        return None, a.grad

    bias = w[0].sin()
    return function(T, forward, backward)(lambda a: (a @ w + bias).tanh(), x * 2)


def reversible(T, x, w):
    """Keeps only its result, from which backward computes each block's input."""

    def forward(ctx, pair):
        a, b = pair.unbind()
        a = a + (b @ w).tanh()
        ctx.y = (y := T.stack([a, b + a.sin()])).detach()
        return y

    def backward(ctx, g):
        (a, b), (da, db) = ctx.y.unbind(), g.unbind()
        del ctx.y
        with T.enable_grad():
            (second := a.requires_grad_().sin()).backward(db)
        b, da = (b - second).detach(), da + a.grad
        with T.enable_grad():
            (b.requires_grad_() @ w).tanh().backward(da)
        return T.stack([da, db + b.grad])

    return function(T, forward, backward)(T.stack([x, x * x])).prod(0)


def directly(T, cell, x, w):
    return T.stack([cell(T, row, w) for row in x])


def in_a_loop(T, cell, x, w):
    if T is cg:
        return cg.scan(lambda h, row: (h := cell(T, h / 4 + row, w), h), x[0], x)[1]
    rows = [x[0]]
    for row in x:
        rows.append(cell(T, rows[-1] / 4 + row, w))
    return T.stack(rows[1:])


def under_vmap(T, cell, x, w):
    return cg.vmap(lambda row: cell(T, row, w))(x) if T is cg else directly(T, cell, x, w)


def under_checkpoint(T, cell, x, w):
    return checkpoint(directly, T, cell, x, w) if T is cg else directly(T, cell, x, w)


def operands(seed=0):
    ours = [leaf(*shape, seed=seed + i, dtype=cg.float64) for i, shape in enumerate([(2, 3), (3, 3)])]
    return ours, [torch.tensor(array(x), requires_grad=True) for x in ours]


ANYWHERE = [
    asks_what_requires_grad,
    adjoint,
    adjoint_of_computed_weights,
    shares_a_state,
    keeps_an_inner_graph,
    straight_through,
]
PLACES = [directly, in_a_loop, under_vmap, under_checkpoint]


def compare(mode, place, cells):
    def loss(T, x, w):
        return sum((place(T, cell, x, w) ** 2).sum() for cell in cells)

    (x, w), (their_x, their_w) = operands()
    loss(torch, their_x, their_w).backward()
    run(mode, lambda x: loss(cg, x, w), x)
    assert_close(x.grad, their_x.grad, 1e-9)
    assert_close(w.grad, their_w.grad, 1e-9)


@every_mode
@pytest.mark.parametrize("place", PLACES)
def test_patterns_of_public_code(mode, place):
    compare(mode, place, ANYWHERE)


@every_mode
def test_a_backward_that_writes_or_calls_backward(mode):
    compare(mode, directly, [checkpoint_by_hand, reversible, walks_a_state_back_in_place])


def test_a_reversible_block_in_a_loop_natively():
    compare("outside", in_a_loop, [reversible])


def test_each_compiled_call_has_its_own_arguments_on_ctx():
    def forward(ctx, x, scale):
        ctx.x, ctx.others = x, [scale]
        return x * x * scale

    product = function(cg, forward, lambda ctx, g: (2 * g * ctx.x * ctx.others[0], None))
    compiled = cg.compile(lambda x, scale: product(x, scale).sum())
    inputs = [(leaf(2, seed=seed), cg.tensor(seed + 2.0)) for seed in range(3)]
    for loss, (x, scale) in zip([compiled(*pair) for pair in inputs], inputs):
        loss.backward()
        assert_close(x.grad, 2 * x * scale)


@pytest.mark.parametrize("mode", MODES[:2])
def test_ctx_and_what_it_holds_are_the_very_objects(mode):
    def program(x):
        given, ring, seen = x * 1, [], []
        ring.append(ring)

        def forward(ctx, a, b):
            ctx.ring, ctx.a, ctx.cos = ring, a, a.cos()
            ctx.save_for_backward(a, None, b, ctx.cos)
            seen.extend([ctx, ring, a, ctx.cos, a, None, b, ctx.cos])
            return a + b

        def backward(ctx, g):
            found = [ctx, ctx.ring, ctx.a, ctx.cos, *ctx.saved_tensors]
            assert list(map(id, found)) == list(map(id, seen))
            return g, g

        return function(cg, forward, backward)(given, x).sum()

    run(mode, program, x := leaf(2))
    assert_close(x.grad, [2, 2])


@every_mode
def test_saved_tensors_and_named_inputs_and_outputs_keep_their_values(mode):
    def forward(ctx, a, b):
        ctx.save_for_backward(a)
        ctx.b, ctx.out = b, (a * b).exp()
        return ctx.out

    def backward(ctx, g):
        (a,) = ctx.saved_tensors
        assert a.requires_grad
        return g * ctx.out * ctx.b, g * ctx.out * a

    def program(x):
        a, b = x * 1, x * 2
        y = function(cg, forward, backward)(a, b)
        a.zero_(), b.zero_()
        return y.mul_(3).sum()

    run(mode, program, x := leaf(2))
    assert_close(x.grad, 12 * array(x) * np.exp(2 * array(x) ** 2))


@pytest.mark.parametrize("compiled", [False, True])
def test_a_weight_that_has_moved_on_is_still_an_input_of_grad(compiled):
    def forward(ctx, weight):
        ctx.save_for_backward(weight)
        return weight * 1

    def backward(ctx, g):
        with cg.enable_grad():
            return cg.autograd.grad(w * w, ctx.saved_tensors, g)[0] + ctx.saved_tensors[0] * 100

    w = cg.tensor(2.0, requires_grad=True)
    loss = cg.compile(lambda: function(cg, forward, backward)(w), disable=not compiled)()
    w.data.add_(1)
    loss.backward()
    assert w.grad.item() == 2 * 3 + 200


# Second derivatives. The oracle differentiates the plain ops.


def stashing(T, x, w):
    """Leaves intermediates in several kinds of place. They depend on `w` too, which is no input."""

    def forward(ctx, a):
        inner = a * w[0]
        ctx.kept = types.SimpleNamespace(cos=[inner.cos()], mask=a > 0)
        ctx.save_for_backward(grown := a.exp())
        half = grown / 2
        ctx.half = lambda: half
        return inner.sin() + grown

    def backward(ctx, g):
        return g * (ctx.kept.cos[0] * w[0] + ctx.saved_tensors[0] / 2 + ctx.half())

    return function(T, forward, backward)(x) if T is cg else (x * w[0]).sin() + x.exp()


def in_place(T, x, w):
    def forward(ctx, a, b):
        ctx.cos, ctx.b = a.cos(), b
        ctx.mark_dirty(a.sin_().mul_(b))
        ctx.save_for_backward(a)
        return a

    def backward(ctx, g):
        return g * ctx.cos * ctx.b, g * ctx.saved_tensors[0] / ctx.b

    return function(T, forward, backward)(x @ w, w[1]) if T is cg else (x @ w).sin() * w[1]


def attached_inner_graph(T, x, w):
    def forward(ctx, a):
        with T.enable_grad():
            ctx.a, ctx.result = a, a.sin() * a
        return ctx.result.detach()

    def backward(ctx, g):
        return T.autograd.grad(ctx.result, ctx.a, g, retain_graph=True, create_graph=T.is_grad_enabled())

    return function(T, forward, backward)(x @ w) if T is cg else (x @ w).sin() * (x @ w)


def recomputing(T, x, w):
    def forward(ctx, a, weights):
        ctx.save_for_backward(a, weights)
        return (a @ weights).sin()

    def backward(ctx, g):
        with T.enable_grad():
            return T.autograd.grad((ctx.saved_tensors[0] @ w).sin(), ctx.saved_tensors, g, create_graph=True)

    return function(T, forward, backward)(x * 2, w) if T is cg else (x * 2 @ w).sin()


def nested_with_a_cache(T, x, w):
    def inner(ctx, a):
        ctx.cos = a.cos()
        return a.sin()

    def forward(ctx, a):
        ctx.table = cache.setdefault("table", T.arange(3.0))
        ctx.slope = cg.fori_loop(0, 2, lambda t, total: total + sin(a), a * 0)
        return a * ctx.table - 2 * a.cos()

    sin, cache = function(T, inner, lambda ctx, g: g * ctx.cos), {}
    if T is cg:
        return function(T, forward, lambda ctx, g: g * (ctx.slope + ctx.table))(x)
    return x * T.arange(3.0) - 2 * x.cos()


def penalty(T, y, x):
    return (T.autograd.grad(y.sum(), x, create_graph=True)[0] ** 2).sum()


def unrolled(T, cell, x, w):
    return cell(T, x[0], w)


@every_mode
@pytest.mark.parametrize("place", [unrolled, *PLACES[1:]])
def test_intermediates_are_right_under_a_second_derivative(mode, place):
    def forward(T, x, w):
        cells = [in_place, attached_inner_graph] + [recomputing, nested_with_a_cache] * (place is unrolled)
        return sum(place(T, cell, x, w) for cell in cells)

    (x, w), (their_x, their_w) = operands()
    penalty(torch, forward(torch, their_x, their_w), their_x).backward()
    if mode == "outside":
        penalty(cg, cg.compile(lambda x: forward(cg, x, w))(x), x).backward()
    else:
        run(mode, lambda x: penalty(cg, forward(cg, x, w), x), x)
    assert_close(x.grad, their_x.grad, 1e-9)
    assert_close(w.grad, their_w.grad, 1e-9)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("once", [False, True])
def test_a_tensor_in_a_container_leads_back_to_the_function(compiled, once):
    def forward(ctx, x):
        ctx.kept = [x.exp()]
        return ctx.kept[0].clone() if once else ctx.kept[0]

    def backward(ctx, g):
        return g * ctx.kept[0]

    exp = function(cg, forward, cg.autograd.once_differentiable(backward) if once else backward)
    loss = penalty(cg, cg.compile(lambda x: exp(x), disable=not compiled)(x := leaf(2)), x)
    with pytest.raises(RuntimeError, match="once_differentiable") if once else contextlib.nullcontext():
        loss.backward()
        assert_close(x.grad, 2 * np.exp(2 * array(x)))


@pytest.mark.parametrize("compiled", [False, True])
def test_the_second_run_sees_captured_weights_as_they_were(compiled):
    (x, w), (their_x, their_w) = operands()
    penalty(torch, stashing(torch, their_x, their_w), their_x).backward()
    loss = penalty(cg, cg.compile(lambda x: stashing(cg, x, w), disable=not compiled)(x), x)
    w.data.zero_()
    loss.backward()
    assert_close(x.grad, their_x.grad, 1e-9)
    assert_close(w.grad, their_w.grad, 1e-9)


@pytest.mark.parametrize("compiled", [False, True])
def test_transforms_of_any_order(compiled):
    (x, w), _ = operands()
    x, scale = x[0], array(w[0])
    f, grad = cg.compile(lambda x: stashing(cg, x, w).sum(), disable=not compiled), cg.func.grad
    sin, cos, exp = np.sin(array(x) * scale), np.cos(array(x) * scale), np.exp(array(x))
    assert_close(cg.func.jvp(f, (x,), (x,))[1], (scale * cos + exp) @ array(x), 1e-9)
    for hessian in (cg.func.hessian(f), cg.func.jacrev(cg.func.jacrev(f))):
        assert_close(hessian(x), np.diag(exp - scale**2 * sin), 1e-9)
    assert_close(grad(lambda x: grad(lambda x: grad(f)(x).sum())(x).sum())(x), exp - scale**3 * cos, 1e-9)


@every_mode
def test_the_second_run_repeats_no_draw_write_or_count(mode):
    count, log = cg.zeros(()), []

    class Noisy(Function):
        @staticmethod
        def forward(ctx, x):
            ctx.slope = 2 * x * cg.rand(3)
            count.add_(1), log.append(None)
            return ctx.slope * x / 2

        @staticmethod
        def backward(ctx, g):
            return g * ctx.slope

    def slopes(y, x):
        return cg.autograd.grad(y.sum(), x, create_graph=True)[0].sum()

    first, second = cg.rand(3), cg.rand(3)
    cg.manual_seed(0)
    if mode == "outside":
        slopes(cg.compile(lambda x: Noisy.apply(x))(x := leaf(3)), x).backward()
    else:
        run(mode, lambda x: slopes(Noisy.apply(x), x), x := leaf(3))
    assert_close(x.grad, 2 * first)
    assert (count.item(), len(log), cg.rand(3).tolist()) == (1, 1, second.tolist())


def test_each_example_draws_the_same_again():
    def forward(ctx, x):
        ctx.slope = 2 * x * cg.rand(())
        return ctx.slope * x / 2

    y = cg.vmap(function(cg, forward, lambda ctx, g: g * ctx.slope), randomness="different")(x := leaf(3))
    cg.autograd.grad(y.sum(), x, create_graph=True)[0].sum().backward()
    assert_close(x.grad, 2 * y / x**2)


def test_a_forward_may_read_values_count_and_call_compiled_code():
    tally, doubled = types.SimpleNamespace(calls=0), cg.compile(lambda x: x * 2 + cg.rand(()) * 0)

    def forward(ctx, x):
        tally.calls += 1
        root = x.clone()
        while (root * root - x).abs().max() > 1e-12:
            root = (root + x / root) / 2
        ctx.twice = doubled(root)
        return root

    x = cg.tensor(4.0, dtype=cg.float64, requires_grad=True)
    y = function(cg, forward, lambda ctx, g: g / ctx.twice)(x)
    state = cg.get_rng_state().tolist()
    cg.autograd.grad(y, x, create_graph=True)[0].backward()
    assert_close(x.grad, -1 / 32)
    assert (tally.calls, cg.get_rng_state().tolist()) == (1, state)


@pytest.mark.parametrize("cause", ["computed something else", "not possible"])
def test_a_forward_that_cannot_be_repeated_is_refused(cause):
    scale, generator = [2.0], np.random.default_rng(0)

    def forward(ctx, x):
        ctx.slope = 2 * x * (generator.uniform() if cause == "not possible" else scale[0])
        return ctx.slope * x / 2

    y = function(cg, forward, lambda ctx, g: g * ctx.slope)(x := leaf(2))
    (slope,) = cg.autograd.grad(y.sum(), x, create_graph=True)
    scale[0] = 3.0
    with pytest.raises(cg.Error, match=f"runs it again, and .* {cause}") as caught:
        slope.sum().backward()
    assert "y = function(cg, forward" in str(caught.value)


def test_iterations_of_a_compiled_loop_cannot_pass_python_state_back():
    def forward(ctx, x, shared):
        ctx.shared = shared
        return x * 1

    def backward(ctx, g):
        ctx.shared["factor"] += 1
        return g * ctx.shared["factor"], None

    def program(x):
        step, shared = function(cg, forward, backward), {"factor": 1}
        return cg.fori_loop(0, 3, lambda t, x: step(x, shared), x).sum()

    with pytest.raises(RuntimeError, match="that the iterations share"):
        run("inside", program, leaf(2))


# Memory


def simulation(ctx, k, u):
    for _ in range(100):
        u = u + k * u.sin()
    ctx.last = u.cos()
    return u


def test_forward_keeps_no_history():
    k, u = leaf(128, 128), cg.ones(128, 128)
    tracemalloc.start()
    function(cg, simulation, lambda ctx, g: (g * ctx.last, None))(k, u)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10 * u.nbytes


def test_a_compiled_forward_returns_no_history_either():
    simulate = function(cg, simulation, lambda ctx, g: (g * ctx.last, None))
    assert len(cg.trace(lambda k, u: simulate(k, u), leaf(2), cg.ones(2)).outputs) == 2


@contextlib.contextmanager
def without_the_collector():
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def memory(tensor):
    return weakref.ref(tensor._state.variable.storage)


@pytest.mark.parametrize("ending", ["backward", "second derivative", "dropped"])
def test_what_ctx_holds_is_freed_without_the_collector(ending):
    held = []

    def forward(ctx, x):
        ctx.array, ctx.cos, ctx.out = np.ones(2), x.cos(), x.sin()
        with cg.enable_grad():
            ctx.inner = x.detach().requires_grad_().exp()
        ctx.save_for_backward(x, ctx.out)
        held.extend(
            [weakref.ref(ctx), weakref.ref(ctx.array), *map(memory, (x, ctx.cos, ctx.out, ctx.inner))]
        )
        return ctx.out

    with without_the_collector():
        given = (x := leaf(2)) * 1
        given += function(cg, forward, lambda ctx, g: g * ctx.cos)(given)
        loss = given.sum()
        del given
        if ending == "second derivative":
            loss = loss + penalty(cg, loss, x)
        if ending == "dropped":
            del loss
        else:
            loss.backward()
        assert [ref() for ref in held] == [None] * len(held)


def test_inputs_are_kept_only_for_intermediates_that_have_a_derivative():
    def is_kept(keep, backward=lambda ctx, g: g):
        def forward(ctx, x):
            ctx.kept = keep(x, out := x.exp())
            return out

        given = memory(x := leaf(2) * 1)
        y = function(cg, forward, backward)(x)
        del x
        return y.requires_grad and given() is not None

    assert is_kept(lambda x, out: x.half())
    assert not is_kept(lambda x, out: (out, x > 0))
    assert not is_kept(lambda x, out: x.half(), cg.autograd.once_differentiable(lambda ctx, g: g))


@pytest.mark.parametrize("compiled", [False, True])
def test_a_second_backward_needs_retain_graph_if_ctx_holds_tensors(compiled):
    def loss_with(keep):
        def forward(ctx, x):
            ctx.factor = keep(x)
            return x * 1

        scaled = function(cg, forward, lambda ctx, g: g * ctx.factor)
        return cg.compile(lambda x: scaled(x).sum(), disable=not compiled)(x)

    x = cg.ones(2, requires_grad=True)
    (loss := loss_with(lambda x: np.array(2.0, np.float32))).backward()
    loss.backward()
    (loss := loss_with(lambda x: x > 0)).backward(retain_graph=True)
    loss.backward()
    assert_close(x.grad, [6, 6])
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()


@pytest.mark.parametrize("place", [directly, in_a_loop])
def test_a_later_backward_refuses_a_gradient_between_two_saved_intermediates(place):
    def backward(ctx, g):
        a, b = ctx.saved_tensors
        with cg.enable_grad():
            return cg.autograd.grad(a * b, a, g, retain_graph=True)[0], g

    both = function(cg, lambda ctx, a, b: ctx.save_for_backward(a, b) or a + b, backward)
    (x, w), _ = operands()
    loss = cg.compile(lambda x: place(cg, lambda T, x, w: both(a := x * 3, a * a), x, w).sum())(x)
    with pytest.raises(cg.Error, match=r"computed outside|ops of its forward"):
        loss.backward()
