"""Uncompiled, some ops go straight to NumPy, and some only from a size on. PyTorch gives the answers."""

import tracemalloc

import numpy as np
import pytest
import torch

import compiled_grad as cg

PROGRAMS = {
    "max_pool": lambda T, x: T.nn.functional.max_pool2d(x, 3, 2, 1),
    "avg_pool": lambda T, x: T.nn.functional.avg_pool2d(x, 2),
    "few rows": lambda T, x: x.amin((0, 1)) * x.sum(1, keepdim=True),
    "convolution": lambda T, x: T.nn.functional.conv2d(x, x[:, :, :3, :3], padding=1),
    "products": lambda T, x: x.mT @ x[..., :5] + x[..., :24, :] @ x[..., :5, :].mT,
    "linear": lambda T, x: T.nn.functional.linear(x.mT, x[0, 0].T, x[1, 1, 0]) ** 2,
    "joins": lambda T, x: T.cat([x[..., :0], x.sin(), T.stack([x[..., 1], x[..., 2].detach()], -1)], 3) ** 2,
}


@pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)
def test_values_and_two_derivatives(program):
    def run(T):
        x = T.tensor(np.random.default_rng(0).standard_normal((3, 4, 30, 24)), requires_grad=True)
        y = program(T, x)
        (first,) = T.autograd.grad(y.sin().sum(), x, create_graph=True)
        return [z.detach().numpy() for z in (y, first, *T.autograd.grad(first.square().sum(), x))]

    torch.testing.assert_close(run(cg), run(torch))


def test_a_tensor_made_of_a_number_has_memory_of_its_own():
    cg.tensor(2.5).add_(1)
    cg.full((), 2.5).numpy()[...] = 0
    assert (cg.ones(()) * 2.5).item() == 2.5


def test_the_gradient_of_a_slice_takes_one_buffer():
    x = cg.ones(1 << 18, requires_grad=True)
    loss = x[5:7].sum()
    tracemalloc.start()
    loss.backward()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert x.grad.sum().item() == 2 and peak < 1.5 * x.nbytes


def test_cross_entropy_saves_the_labels_and_no_mask_of_them():
    logits, labels = cg.ones(64, 4000, requires_grad=True), cg.arange(64)
    tracemalloc.start()
    loss = cg.nn.functional.cross_entropy(logits, labels)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert loss.requires_grad and logits.nbytes <= held < 1.2 * logits.nbytes


@pytest.mark.parametrize("name", ["argmax", "argmin"])
def test_the_first_extreme_is_found_and_a_nan_before_it(name):
    rows = [[1.0, 3, 3, 1], [np.inf, np.nan, -np.inf, np.nan], [0.0, -0.0, 0.0, -0.0]]
    for dim in (None, 0, 1):
        ours, theirs = (getattr(T.tensor(rows).T, name)(dim).tolist() for T in (cg, torch))
        assert ours == theirs


@pytest.mark.parametrize("scale", [1e-4, 1.0])
def test_clipping_large_gradients(scale):
    def run(T):
        rng, shapes = np.random.default_rng(0), [(64, 1024), (1000,), (0,)]
        params = [T.zeros(shape, requires_grad=True) for shape in shapes]
        for param in params:
            param.grad = T.tensor(scale * rng.standard_normal(param.shape, np.float32))
        return T.nn.utils.clip_grad_norm_(params, 1.0).numpy(), [param.grad.numpy() for param in params]

    torch.testing.assert_close(run(cg), run(torch))
