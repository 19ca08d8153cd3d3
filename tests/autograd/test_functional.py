"""`autograd.functional`, and `autograd.grad` under `vmap`, against PyTorch."""

import numpy as np
import pytest
import torch
from interpreted import interpreted
from loop_programs import leaves
from mirror import assert_same

import compiled_grad as cg


def pair(x, w):
    return (x @ w).tanh(), w.exp().sum(0)


def scalar(x, w):
    return (x @ w).sin().sum()[None]


CALLS = {
    "vjp": lambda F, x, w, **o: F.vjp(pair, (x, w), (x * 2, w[0]), **o),
    "vjp of a scalar": lambda F, x, w, **o: F.vjp(lambda x: scalar(x, w), x, **o),
    "jvp": lambda F, x, w, **o: F.jvp(pair, (x, w), (x * x, w.T), **o),
    "vhp": lambda F, x, w, **o: F.vhp(scalar, (x, w), (x * x, w.T), **o),
    "hvp": lambda F, x, w, **o: F.hvp(lambda w: scalar(x, w), w, (w.T,), **o),
    "jacobian": lambda F, x, w, **o: F.jacobian(pair, (x[:2], w), **o),
    "by columns": lambda F, x, w, **o: F.jacobian(
        lambda w: pair(x, w),
        w,
        vectorize=True,
        strategy="reverse-mode" if o["create_graph"] else "forward-mode",
        **o,
    ),
    "hessian": lambda F, x, w, **o: F.hessian(scalar, (x[0], w), **o),
    "vectorized": lambda F, x, w, **o: F.hessian(lambda w: scalar(x, w), w, vectorize=True, **o),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
@interpreted(passes=False)
def test_values_and_their_own_gradients(call):
    def results(T, x, w):
        plain, kept = (call(T.autograd.functional, x, w, create_graph=flag) for flag in (False, True))
        flat = torch.utils._pytree.tree_leaves
        assert T is torch or not any(y.requires_grad for y in flat(plain))
        return plain, T.autograd.grad(sum(y.square().sum() for y in flat(kept)), (x, w))

    expected = results(torch, *leaves(torch))
    assert_same(results(cg, *leaves(cg)), expected)
    assert_same(cg.compile(lambda x, w: results(cg, x, w))(*leaves(cg)), expected)


@pytest.mark.parametrize("T", [torch, cg], ids=["torch", "ours"])
@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda F, x, w: F.jacobian(pair, (x, w), strict=True), RuntimeError),
        (lambda F, x, w: F.vjp(lambda x, w: x.sum(), (x, w), strict=True), RuntimeError),
        (lambda F, x, w: F.hessian(lambda x: x.sum() * 2, x, strict=True), RuntimeError),
        (lambda F, x, w: F.jacobian(lambda x: x * 2, x, create_graph=True, strict=True), RuntimeError),
        (lambda F, x, w: F.hessian(lambda x: x, x), RuntimeError),
        (lambda F, x, w: F.jvp(pair, (x, w)), RuntimeError),
        (lambda F, x, w: F.jvp(pair, (x, w), (x, x)), RuntimeError),
        (lambda F, x, w: F.jacobian(pair, [x, w]), TypeError),
    ],
)
def test_refusals(T, call, error):
    x, w = leaves(T)
    T.autograd.functional.hessian(scalar, (x[0], w), create_graph=True, strict=True)
    with pytest.raises(error):
        call(T.autograd.functional, x, w)


def test_a_jacobian_may_pass_a_backward_in_numpy():
    class Cube(cg.autograd.Function):
        forward = staticmethod(lambda ctx, x: x**3)
        backward = staticmethod(lambda ctx, g: cg.from_numpy(g.numpy() * np.float32([3, 12])))

    assert cg.autograd.functional.jacobian(Cube.apply, cg.tensor([1.0, 2.0])).tolist() == [[3, 0], [0, 12]]


@interpreted(passes=False)
def test_vmap_over_grad_goes_through_the_ops_outside():
    def results(T, x, w):
        y = (x[0] @ w).sin()
        rows = T.vmap(T.vmap(lambda row: T.autograd.grad(y, (x, w), row, create_graph=True)))(x[None] * 2)
        return rows, T.autograd.grad(rows[0].square().sum() + rows[1].sum(), (x, w))

    expected = results(torch, *leaves(torch))
    assert_same(results(cg, *leaves(cg)), expected)
    assert_same(cg.compile(lambda x, w: results(cg, x, w))(*leaves(cg)), expected)


def test_forward_mode_through_a_backward_that_takes_a_gradient_of_its_own():
    class Square(cg.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(ctx, g):
            slope = cg.func.grad(lambda x: cg.fori_loop(0, 1, lambda t, y: y * x, x, checkpoints=1))
            return g * slope(*ctx.saved_tensors)

    assert cg.func.jvp(Square.apply, (cg.tensor(3.0),), (cg.tensor(1.0),))[1].item() == 6
