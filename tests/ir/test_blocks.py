"""Uncompiled, large formulas run a block at a time and sums take short cuts. Neither may show."""

import numpy as np
import pytest
import torch

import compiled_grad as cg
from compiled_grad.ir.eager.blocks import BLOCK

SHAPES = [(), (0, 3), (2 * BLOCK + 1,), (701, 97), (3, 2, BLOCK + 5)]


def normal(shape, seed=0):
    return np.asarray(np.random.default_rng(seed).standard_normal(shape), np.float32)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("layer", ["gelu", "tanh gelu", "norm"])
def test_layers_match_pytorch(shape, layer):
    def run(T):
        F, x = T.nn.functional, T.tensor(normal(shape), requires_grad=True)
        if layer == "norm":
            y = F.layer_norm(x, shape[-1:]) if shape else x
        else:
            y = F.gelu(x, approximate="none" if layer == "gelu" else "tanh")
        y.backward(T.tensor(normal(shape, 1)))
        return y.detach().numpy(), x.grad.numpy()

    np.testing.assert_allclose(run(cg), run(torch), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(
    ("name", "options"), [("AdamW", {"amsgrad": True}), ("SGD", {"momentum": 0.9, "dampening": 0.5})]
)
def test_an_update_reaches_each_element_of_a_strided_parameter(shape, name, options):
    def run(T):
        param = T.tensor(normal(shape)).permute(tuple(reversed(range(len(shape))))).requires_grad_()
        optimizer = getattr(T.optim, name)([param], lr=0.1, **options)
        for seed in (1, 2):
            param.grad = T.tensor(normal(shape[::-1], seed))
            optimizer.step()
        return param.detach().numpy()

    np.testing.assert_allclose(run(cg), run(torch), rtol=1e-5, atol=1e-6)


def test_an_update_reads_a_gradient_that_overlaps_its_parameter_first():
    start = normal((300, 300))
    param = cg.tensor(start, requires_grad=True)
    param.grad = param.detach().T
    cg.optim.SGD([param], lr=1.0).step()
    np.testing.assert_array_equal(param.detach().numpy(), start - start.T)


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((100_003, 3), (0,)),
        ((37, 41, 5), (0, 1)),
        ((50, 256), (1,)),
        ((70, 9, 7), (1, 2)),
        ((9, 70, 7), (1,)),
    ],
)
def test_sums_keep_their_digits(shape, axes):
    x = 0.1 + abs(normal(shape)) * 1e-3
    np.testing.assert_allclose(cg.tensor(x).sum(axes).numpy(), x.sum(axes, np.float64), rtol=6e-7)
