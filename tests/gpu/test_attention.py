"""A GPU's kernels for attention, against PyTorch in float64."""

import numpy as np
import pytest
import torch
from modes import array

import compiled_grad as cg
from compiled_grad.passes.pipeline import lower
from compiled_grad.runtime.targets import backend

on_gpus = pytest.mark.parametrize("target", ["vulkan", "cuda"], indirect=True)
on_cuda = pytest.mark.parametrize("target", ["cuda"], indirect=True)


def random(*shapes):
    return [np.random.default_rng(seed).normal(size=x).astype(np.float32) for seed, x in enumerate(shapes)]


def with_gradients(T, attend, tensors, wrt):
    y = attend(T.nn.functional.scaled_dot_product_attention, *tensors)
    weights = T.arange(y.shape[-1]).cos()
    return [y.detach(), *T.autograd.grad((y * y.detach().cos() * weights).sum(), [tensors[i] for i in wrt])]


def compare(attend, target, *cases, wrt=(0, 1, 2), dtype="float32", tolerance=2e-5, **options):
    compiled = cg.compile(lambda q, k, v, *rest: with_gradients(cg, attend, [q, k, v, *rest], wrt), **options)
    for arrays in cases:
        ours = [cg.tensor(x, dtype=getattr(cg, dtype), device=target, requires_grad=True) for x in arrays]
        theirs = [torch.tensor(x).to(getattr(torch, dtype)).double().requires_grad_() for x in arrays]
        for found, wanted in zip(compiled(*ours), with_gradients(torch, attend, theirs, wrt), strict=True):
            found = np.array(found.tolist())
            np.testing.assert_allclose(found, wanted, rtol=0, atol=tolerance * wanted.abs().max().item())


def causal(attend, q, k, v):
    return attend(q, k, v, is_causal=True)


@pytest.mark.parametrize("target", [pytest.param("vulkan", marks=pytest.mark.slow), "cuda"], indirect=True)
def test_causal_over_several_blocks(target):
    compare(causal, target, random((2, 70, 5), (2, 67, 5), (2, 67, 19)))


@on_cuda
def test_a_learned_mask_that_hides_a_whole_row_and_shared_transposed_keys(target):
    q, k, v, mask = random((2, 5, 3), (3, 37), (37, 4), (5, 37))
    mask[1], mask[2, :33] = -np.inf, -np.inf
    compare(
        lambda f, q, k, v, mask: f(q, k.T[None], v[None], mask), target, (q, k, v, mask), wrt=(0, 1, 2, 3)
    )


@on_cuda
def test_halves_on_tensor_cores(target):
    compare(causal, target, random(*[(1, 35, 40)] * 3), dtype="bfloat16", tolerance=2e-2)


@pytest.mark.slow
@on_gpus
def test_dynamic_lengths_and_wide_heads(target):
    sizes = {"q": {1: "m"}, "k": {1: "n"}, "v": {1: "n"}}
    cases = [random((2, m, 130), (2, n, 130), (2, n, 9)) for m, n in [(5, 7), (66, 3), (2, 97)]]
    compare(causal, target, *cases, dynamic=sizes)


@pytest.mark.slow
@on_gpus
@pytest.mark.parametrize("wrt", [[0], [2]])
def test_a_boolean_mask_and_one_gradient(target, wrt):
    arrays = random((2, 2, 33, 8), (2, 2, 9, 8), (2, 2, 9, 140), (2, 1, 1, 9))
    compare(lambda f, q, k, v, mask: f(q, k, v, mask > 0), target, arrays, wrt=wrt)


@pytest.mark.slow
@on_gpus
def test_dropout_drops_what_the_uncompiled_op_does(target):
    def program(*tensors):
        return with_gradients(cg, lambda f, *x: f(*x, dropout_p=0.3), tensors, (0, 1, 2))

    tensors = [cg.tensor(x, requires_grad=True) for x in random((2, 9, 4), (2, 70, 4), (2, 70, 4))]
    expected = program(*tensors)
    cg.manual_seed(0)
    for found, wanted in zip(cg.compile(program, target=target)(*tensors), expected, strict=True):
        np.testing.assert_allclose(array(found), array(wanted), atol=2e-5)


@pytest.mark.parametrize("name", ["vulkan", "cuda"])
def test_it_is_one_launch_and_stores_no_scores(name):
    x, machine = cg.ones(2, 1000, 8, requires_grad=True), backend(name).machine
    forward = lower(cg.trace(cg.nn.functional.scaled_dot_product_attention, *[x.detach()] * 3), machine)
    assert sum(node.op == "kernel" for node in forward.nodes) == 1
    both = lower(cg.trace(lambda x: with_gradients(cg, causal, [x] * 3, [0]), x), machine)
    assert max(node.type.size for node in both.nodes) == x.numel()
