"""What PyTorch cannot check for us: random numbers, recompiles, refusals, and what it refuses itself."""

import numpy as np
import pytest
from modes import array, assert_close, leaf

import compiled_grad as cg
from compiled_grad.func import functional_call, grad, jacfwd, jacrev, jvp, vjp, vmap
from compiled_grad.utils.checkpoint import checkpoint


def test_the_graph_does_not_grow_with_the_batch():
    def nodes(size):
        return len(cg.trace(vmap(grad(lambda x: x.softmax(0)[0])), cg.zeros(size, 3)).nodes)

    assert nodes(5) == nodes(500)


def test_a_buffer_made_inside_becomes_a_batch_when_it_must():
    def one_hot(i):
        row = cg.zeros(3)
        row[i] = 1
        return row

    assert_close(vmap(one_hot)(cg.tensor([2, 0])), np.eye(3)[[2, 0]])


def test_an_empty_batch():
    assert vmap(lambda x: x.sum() + x[1:])(cg.zeros(0, 3)).shape == (0, 2)


@pytest.mark.parametrize(
    ("outer", "inner", "distinct"),
    [("same", "same", 1), ("different", "same", 2), ("same", "different", 3), ("different", "different", 6)],
)
def test_random_numbers(outer, inner, distinct):
    cg.manual_seed(0)
    draw = vmap(vmap(lambda x: x + cg.rand(4), randomness=inner), randomness=outer)
    assert len(np.unique([array(draw(cg.zeros(2, 3))) for _ in range(2)])) == 2 * 4 * distinct


def test_backward_sees_each_examples_own_dropout():
    x = cg.ones(4, 16, requires_grad=True)
    y = vmap(cg.nn.functional.dropout, randomness="different")(x)
    y.sum().backward()
    assert_close(x.grad, y)


def test_a_compiled_transform_is_never_stale():
    w, offset = cg.tensor([1.0, 2.0]), [0]

    @cg.compile
    def scaled(x, factor):
        return vmap(grad(lambda x: (x * w * (factor if factor > 0 else 1)).sum() * (1 + offset[0])))(x)[0]

    assert scaled(cg.ones(3, 2), 2.0).tolist() == [2, 4]
    w.add_(1)
    assert scaled(cg.ones(3, 2), 3.0).tolist() == [6, 9]
    offset[0] = 1
    assert scaled(cg.ones(3, 2), -1.0).tolist() == [4, 6]


def test_derivatives_allow_python_control_flow():
    def f(x):
        return x * x if x.sum() > 0 else -x

    for jacobian in (jacrev, jacfwd):
        assert [jacobian(f)(cg.tensor(x)).item() for x in (3.0, -3.0)] == [6, -1]


def test_grad_works_under_no_grad_and_fills_no_grad_attribute():
    x, w = leaf(2), leaf(2, seed=1)
    with cg.no_grad():
        slope = grad(lambda x: x @ w)(x)
    assert_close(slope, w)
    assert (slope.requires_grad, x.grad, w.grad) == (False, None, None)


def test_hooks_change_gradients_and_not_tangents():
    def f(x):
        y = x * 3
        y.register_hook(lambda g: g * 2)
        return y

    assert [jacobian(f)(cg.tensor(1.0)).item() for jacobian in (jacrev, jacfwd)] == [6, 3]


def test_functional_call_replaces_tied_weights_and_puts_everything_back():
    class Tied(cg.nn.Module):
        def __init__(self):
            super().__init__()
            self.a = self.b = cg.nn.Parameter(cg.tensor(1.0))
            self.register_buffer("calls", cg.tensor(0))

        def forward(self, x):
            self.calls = self.calls + 1
            return self.a * self.b * x + sum(self.parameters())

    model, state = Tied(), {"a": cg.tensor(3.0), "calls": cg.tensor(7)}
    own = model.a
    assert functional_call(model, state, 10).item() == 3 * 3 * 10 + 3
    assert functional_call(model, state, 10, tie_weights=False).item() == 3 * 1 * 10 + 3 + 1
    with pytest.raises(TypeError):
        functional_call(model, state)
    assert model.a is model.b is own
    assert (model.calls.item(), state["calls"].item()) == (0, 9)


def test_functional_call_of_a_compiled_module():
    model, x = cg.compile(cg.nn.Linear(1, 1, bias=False)), cg.ones(1)
    own = model(x).item()
    assert [functional_call(model, {"weight": cg.full((1, 1), w)}, x).item() for w in (2.0, 3.0)] == [2, 3]
    assert model(x).item() == own


class Opaque(cg.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, g):
        return g.detach() * 2


def gradient_through_outside_ops(w):
    h = w * 2
    return checkpoint(lambda: cg.autograd.grad((h * w).sum(), w))


REFUSED = {
    "all of them share": lambda x: vmap(lambda row: x[0].add_(row))(x + 1),
    "overlaps another": lambda x: vmap(lambda row: row.add_(x[0]))(x),
    "draws random numbers": lambda x: vmap(cg.rand_like)(x),
    "needs a tensor's value": lambda x: vmap(lambda row: row if row[0] > 0 else -row)(x),
    "index 7": lambda x: vmap(lambda row, i: row.zero_()[i])(x, cg.tensor([1, 7])),
    "all of one size": lambda x: vmap(cg.add)(x, x.T),
    "nested like the values": lambda x: vmap(cg.add, (0,))(x, x),
    "differs between the examples": lambda x: vmap(cg.sin, out_dims=None)(x),
    "change the shape": lambda x: checkpoint(lambda: x.t_()),
    "through ops outside": lambda x: gradient_through_outside_ops(leaf(2)),
    "one scalar": lambda x: grad(cg.sin)(x),
    "floating-point": lambda x: grad(cg.sum)(x.long()),
    "in-place operation": lambda x: grad(lambda x: x.mul_(2).sum())(x),
    "tangent has shape": lambda x: jvp(cg.sin, (x,), (x[0],)),
    "strict=True": lambda x: jvp(cg.ones_like, (x,), (x,), strict=True),
    "Opaque.backward": lambda x: jvp(Opaque.apply, (x,), (x,)),
    "cannot enter a compiled": lambda x: cg.compile(vjp(cg.sin, x)[1])(x),
    "lacks the keys": lambda x: functional_call(cg.nn.Linear(3, 2), {"weight": x}, x, strict=True),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_refusal_names_the_users_line_and_changes_nothing(message):
    x = cg.ones(2, 3)
    with pytest.raises(cg.Error, match=message) as refusal:
        REFUSED[message](x)
    assert {location.file for location, _ in refusal.value.places} == {__file__}
    assert x.tolist() == [[1] * 3] * 2
