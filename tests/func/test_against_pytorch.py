"""Each case is written once, for either library, and must give PyTorch's numbers, compiled or not."""

import numpy as np
import pytest
import torch
from mirror import assert_same, ours, twins

import compiled_grad as cg

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def arguments():
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, dtype=torch.float64, generator=generator) for shape in ((4, 3), (3, 3))]


def recurrence(lib, x, w):
    """Fills a buffer row by row, and then overwrites values that backward needs."""
    rows = x.new_zeros(3, 3)
    rows[0] = x
    for t in (1, 2):
        rows[t] = (rows[t - 1].clone() @ w).tanh()
    rows[:, 1].mul_(2)
    return rows


def cube(lib):
    class Cube(lib.autograd.Function):
        """Its backward is not the derivative of its forward, so the tests can tell which was used."""

        generate_vmap_rule = True

        @staticmethod
        def forward(x):
            return x**3

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.save_for_backward(*inputs)
            if lib is torch:
                ctx.save_for_forward(*inputs)

        @staticmethod
        def backward(ctx, g):
            return g * ctx.saved_tensors[0].cos()

        jvp = backward

    return Cube.apply


def checkpoint(lib, function, *args):
    """PyTorch's own does not work under its transforms, and must not change the numbers anyway."""
    return function(*args) if lib is torch else cg.utils.checkpoint.checkpoint(function, *args)


@case
def grad_with_argnums_and_aux(lib, x, w):
    def loss(x, scale, p):
        y = (x @ p["w"]).sin() * scale
        return y.sum(), {"y": y}

    p = {"w": w, "unused": w + 1}
    return lib.func.grad_and_value(loss, (0, 2), has_aux=True)(x, 2, p), lib.func.grad(loss, -1, True)(
        x, 3, p
    )


@case
def grad_counts_only_the_argument(lib, x, w):
    return lib.func.grad(lambda a: (a * lib.func.grad(lambda b: (a * b * x).sin().sum())(a)).sum())(x)


@case
def gradient_penalty(lib, x, w):
    slope = lib.func.grad(lambda x: (x @ w).tanh().square().sum())(x)
    return ((slope.norm(dim=1) - 1) ** 2).mean()


@case
def per_sample_gradients_through_writes(lib, x, w):
    gradient = lib.func.grad(lambda w, x: recurrence(lib, x, w).square().sum())
    return lib.vmap(gradient, in_dims=(None, 0))(w, x)


@case
def grad_of_vmap(lib, x, w):
    return lib.func.grad(lambda w: lib.vmap(lambda x: recurrence(lib, x, w))(x).sin().sum())(w)


@case
def hessian_vector_product(lib, x, w):
    return lib.func.jvp(lib.func.grad(lambda w: recurrence(lib, x[0], w).sin().sum()), (w,), (x[1:],))


@case
def vjp_called_twice_and_under_vmap(lib, x, w):
    y, pull = lib.func.vjp(lambda x, w: recurrence(lib, x, w).softmax(0)[2], x[0], w)
    return y, pull(x[1]), lib.vmap(pull)(x)


@case
def vmap_of_jvp(lib, x, w):
    return lib.vmap(lambda v: lib.func.jvp(lambda x: recurrence(lib, x, w), (x[0],), (v,))[1])(x)


@case
def jacobians_of_several_results(lib, x, w):
    def f(x, w):
        return (recurrence(lib, x, w), {"norm": x.norm()}), x * 2

    return [jac(f, (0, 1), has_aux=True)(x[0], w) for jac in (lib.func.jacrev, lib.func.jacfwd)]


@case
def second_derivatives_in_every_order(lib, x, w):
    def f(x):
        return (x @ w).logsumexp(0) * x[0]

    both = lib.func.jacrev, lib.func.jacfwd
    return [outer(inner(f))(x[0]) for outer in both for inner in both], lib.vmap(lib.func.hessian(f))(x)


@case
def nested_vmaps_over_other_axes(lib, x, w):
    def f(a, pair):
        return a.sort().values.cumsum(0) * pair["b"].amax() + pair["c"], w[0]

    inner = lib.vmap(f, (None, {"b": -1, "c": None}), out_dims=(1, None))
    return lib.vmap(inner, (1, None), out_dims=(-1, 0))(x, {"b": w, "c": 2.0})


@case
def indices_that_differ_between_examples(lib, x, w):
    def f(x):
        top = x.argsort()[:2]
        return w[top], x[top], (x * 2).scatter_add(0, top // 2, x[1:]), (x + 1).index_put((top,), w[0, :2])

    return lib.vmap(f)(x)


@case
def writes_to_mapped_arguments(lib, x, w):
    def f(column, x):
        column[1:].add_(x.sin())
        column[0] = w[0, 0]
        return column.sum()

    buffer = x * 1
    return lib.vmap(f, (1, 0))(buffer, w), buffer


@case
def results_that_are_views(lib, x, w):
    buffer = x * 1
    lib.vmap(lambda column: column[1::2], 1)(buffer).mul_(3)
    checkpoint(lib, lambda y: y.T[1], buffer).add_(w[0, 0])
    return buffer


@case
def arguments_keep_their_strides(lib, x, w):
    def f(y):
        y.contiguous().mul_(2)
        return y + 1

    return [checkpoint(lib, f, y) for y in ((x * 1).T, (x * 1)[:, :2], (x * 1)[1:], (w * 1)[0].expand(2, 3))]


@case
def cuts_inside(lib, x, w):
    def f(x):
        with lib.no_grad():
            fixed = x @ w
        return x.detach() * x + fixed * x

    return lib.vmap(f)(x), checkpoint(lib, f, x), lib.func.jacfwd(lambda x: x.detach() * x)(x[0])


@case
def custom_function(lib, x, w):
    f = cube(lib)
    first = lib.vmap(f)(x), lib.func.jacrev(f)(x[0]), lib.func.jvp(f, (w,), (x[1:],))
    return first, lib.vmap(lib.func.grad(lambda x: f(x @ w).sum()))(x), checkpoint(lib, f, w)


@case
def chunks(lib, x, w):
    return lib.vmap(lambda x: x @ w, out_dims=1, chunk_size=3)(x), lib.func.jacrev(lib.sin, chunk_size=2)(
        x[0]
    )


@case
def checkpoints_with_transforms(lib, x, w):
    def f(x):
        return checkpoint(lib, lambda y: checkpoint(lib, recurrence, lib, y.sin(), w).exp(), x).sum()

    return lib.vmap(lib.func.grad(f))(x), lib.func.hessian(f)(x[0]), checkpoint(lib, lib.vmap(f), x)


@case
def checkpoint_that_writes_outside(lib, x, w):
    buffer = x * 1

    def step(t):
        buffer[t] = (buffer[t - 1].clone() @ w).sin()

    for t in (1, 2):
        checkpoint(lib, step, t)
    return buffer


def with_gradients(lib, function, x, w):
    """The results, and what an ordinary backward from all of them gives."""
    results = function(x, w)
    leaves = torch.utils._pytree.tree_leaves(results)
    sum((y * lib.arange(y.numel()).reshape(y.shape)).square().sum() for y in leaves).backward()
    return results, x.grad, w.grad


@pytest.mark.parametrize("name", CASES)
def test_results_of_plain_tensors_match_and_have_no_history(name):
    results = CASES[name](cg, *ours(arguments()))
    assert_same(results, CASES[name](torch, *arguments()))
    assert not any(y.requires_grad for y in torch.utils._pytree.tree_leaves(results))


# Compiling takes most of the time. "inside" and "outside" say where the backward runs.
COMPILED = [
    ("gradient_penalty", "inside"),
    ("per_sample_gradients_through_writes", "inside"),
    ("hessian_vector_product", "inside"),
    ("indices_that_differ_between_examples", "inside"),
    ("writes_to_mapped_arguments", "inside"),
    ("nested_vmaps_over_other_axes", "outside"),
    ("checkpoint_that_writes_outside", "outside"),
]


@pytest.mark.parametrize(("name", "mode"), [(name, "uncompiled") for name in CASES] + COMPILED)
def test_results_and_an_ordinary_backward_match(name, mode):
    def function(x, w):
        return CASES[name](cg, x, w)

    def run(x, w):
        return with_gradients(cg, cg.compile(function) if mode == "outside" else function, x, w)

    leaves = [x.requires_grad_() for x in arguments()]
    results = cg.compile(run, disable=mode != "inside")(*ours(leaves))
    assert_same(results, with_gradients(torch, lambda x, w: CASES[name](torch, x, w), *leaves))


def test_transforms_of_a_compiled_function():
    def everything(lib, f, x, w):
        first = lib.func.grad(f)(x[0], w), lib.vmap(f, (0, None))(x, w), lib.func.jvp(f, (x[0], w), (x[1], w))
        return first, lib.func.jacrev(f)(x[0], w), lib.func.hessian(f)(x[0], w)

    def f(x, w):
        return (x @ w).tanh().square().sum()

    assert_same(everything(cg, cg.compile(f), *ours(arguments())), everything(torch, f, *arguments()))


@pytest.mark.parametrize("compiled", [False, True])
def test_per_sample_gradients_of_a_convolutional_model(compiled):
    def make(lib):
        nn = lib.nn
        features = nn.Conv2d(2, 4, 3, padding=1), nn.GroupNorm(2, 4), nn.ReLU(inplace=True), nn.MaxPool2d(2)
        return nn.Sequential(*features, nn.Flatten(), nn.Linear(36, 5))

    def per_sample(lib, model, images, labels):
        def loss(parameters, image, label):
            logits = lib.func.functional_call(model, parameters, image[None])
            return lib.nn.functional.cross_entropy(logits, label[None])

        parameters = {name: p.detach() for name, p in model.named_parameters()}
        return lib.vmap(lib.func.grad(loss), (None, 0, 0))(parameters, images, labels)

    mine, theirs = twins(make)
    batch = [torch.randn(3, 2, 6, 6, dtype=torch.float64), torch.tensor([4, 0, 2])]
    run = cg.compile(lambda *batch: per_sample(cg, mine, *batch), disable=not compiled)
    assert_same(run(*ours(batch)), per_sample(torch, theirs, *batch))


def test_an_ensemble_updates_the_running_statistics_of_each_member():
    def run(lib, model, x):
        state = {name: lib.stack([p, p + 1]) for name, p in model.state_dict().items()}
        return (
            lib.vmap(lambda state: lib.func.functional_call(model, state, x))(state),
            state,
            model.state_dict(),
        )

    mine, theirs = twins(lambda lib: lib.nn.BatchNorm1d(3))
    assert_same(run(cg, mine, ours(arguments()[0])), run(torch, theirs, arguments()[0]))


@pytest.mark.parametrize("compiled", [False, True])
def test_forward_mode_uses_a_functions_own_jvp(compiled):
    def derivatives(T, x):
        class Product(T.autograd.Function):
            """Its two rules disagree, which shows the one that ran."""

            generate_vmap_rule = True
            forward = staticmethod(lambda x, factor, y: (x * y * factor, x + y))
            setup_context = staticmethod(lambda ctx, inputs, output: ctx.save_for_forward(*inputs[::2]))
            backward = staticmethod(lambda ctx, g, h: (g, None, h))

            @staticmethod
            def jvp(ctx, dx, _, dy):
                x, y = ctx.saved_tensors
                return 7 * (dx * y + dy * x), dx - dy

        def f(x):
            return sum(Product.apply(x, 2, x.sin())) + Product.apply(x, 3, T.ones(3))[0]

        def along_ones(x):
            return T.func.jvp(f, (x,), (T.ones(3),))[1].sum()

        return [along_ones(x), T.func.jacfwd(f)(x), T.func.jacrev(f)(x), T.func.grad(along_ones)(x)]

    got = cg.compile(lambda x: derivatives(cg, x), disable=not compiled)(cg.arange(3.0))
    assert_same(got, derivatives(torch, torch.arange(3.0)), 1e-5)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_jvp_that_uses_numpy(compiled):
    class Sine(cg.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_forward(x)
            return x.sin()

        @staticmethod
        def jvp(ctx, tangent):
            return cg.tensor(np.cos(ctx.saved_tensors[0].detach().numpy()) * tangent.numpy())

    jacobian = cg.compile(cg.func.jacfwd(lambda x: Sine.apply(x * 2)), disable=not compiled)
    for x in np.array([[0.0, 1], [2, 3]]):
        assert_same(jacobian(cg.tensor(x)), torch.tensor(np.diag(2 * np.cos(2 * x))))
