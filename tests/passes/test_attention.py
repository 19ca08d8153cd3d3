"""The CPU's kernels for attention, against PyTorch in float64."""

import math
import subprocess
import sys
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from modes import array

import compiled_grad as cg
from compiled_grad.passes import target as machines
from compiled_grad.passes.emit.cpu import with_kernels
from compiled_grad.passes.pipeline import lower
from compiled_grad.runtime import executable
from compiled_grad.runtime.targets import backend

F, CPU = cg.nn.functional, with_kernels(machines.AVX2)
draw = np.random.default_rng(0).standard_normal


def heads(batch, queries, keys, depth, size=None, shared=None):
    """q, k, v, and the result's cotangent."""
    shared, size = shared or batch, size or depth
    shapes = (*batch, queries, depth), (*shared, keys, depth), (*shared, keys, size), (*batch, queries, size)
    return [draw(shape) for shape in shapes]


def attend(T, q, k, v, g, mask=None, **options):
    y = T.nn.functional.scaled_dot_product_attention(q, k, v, mask, **options)
    return y, *T.autograd.grad(y, (q, k, v), g)


def tensors(T, arrays, dtype):
    made = [T.tensor(a) if a.dtype == bool else T.tensor(a).to(dtype) for a in arrays]
    return [x.requires_grad_(position < 3) for position, x in enumerate(made)]


def pytorchs(arrays, **options):
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        return attend(torch, *tensors(torch, arrays, torch.float64), **options)


def assert_like(found, expected, tolerance=2e-5):
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(array(ours.double()), array(theirs), tolerance, tolerance)


def calls(graph):
    return Counter(node.attrs["name"] for node in graph.all_nodes() if node.op == "call")


def window(queries, keys, reach):
    """The first query sees no key, and most blocks are wholly seen or hidden."""
    distance = np.arange(queries)[:, None] - np.arange(keys)
    return (distance > 0) & (distance < reach)


BIAS = np.where(window(150, 130, 70), draw((2, 150, 130)), -math.inf)
CASES = {
    "plain": (heads((2, 3), 37, 301, 24, 7), {"scale": 0.3}),
    "causal, in stripes": (heads((1,), 530, 515, 64), {"is_causal": True}),
    "grouped, in a window": (
        [*heads((1, 4), 330, 310, 16, shared=(1, 2)), window(330, 310, 290)],
        {"enable_gqa": True},
    ),
    "biased": ([*heads((2,), 150, 130, 5, 1), BIAS], {}),
    "padded": ([*heads((2, 2), 20, 200, 40), np.arange(200) < np.array([60, 170]).reshape(2, 1, 1, 1)], {}),
    "causal, with more keys": (heads((), 50, 140, 256), {"is_causal": True}),
}


@pytest.mark.parametrize("case", CASES)
def test_a_result_and_its_gradients_are_pytorchs(case):
    arrays, options = CASES[case]
    operands = tensors(cg, arrays, cg.float32)
    graph = cg.trace(lambda *operands: attend(cg, *operands, **options), *operands)
    assert calls(lower(graph, CPU)) == {"attention": 1, "attention_backward": 1}
    assert_like(cg.compile(attend)(cg, *operands, **options), pytorchs(arrays, **options))


@pytest.mark.slow
@pytest.mark.parametrize("machine", ["AVX512", "NEON", "SSE"])
@pytest.mark.parametrize("case", CASES)
def test_blocks_for_another_cpus_vectors(case, machine, monkeypatch):
    config = backend("cpu")._replace(machine=with_kernels(getattr(machines, machine)))
    monkeypatch.setattr(executable, "backend", lambda name: config)
    test_a_result_and_its_gradients_are_pytorchs(case)


@pytest.mark.parametrize(("dtype", "tolerance"), [(cg.float64, 1e-12), (cg.bfloat16, 2e-2)])
def test_other_dtypes(dtype, tolerance):
    operands = tensors(cg, heads((2,), 70, 140, 20), dtype)
    expected = pytorchs([array(x.double()) for x in operands], is_causal=True)
    assert_like(cg.compile(attend)(cg, *operands, is_causal=True), expected, tolerance)


def test_dynamic_sizes():
    queries, keys = {0: "batch", 1: "queries"}, {0: "batch", 1: "keys"}
    sizes = {"q": queries, "k": keys, "v": keys, "g": queries, "mask": {0: "queries", 1: "keys"}}
    both = cg.compile(
        lambda q, k, v, g, mask: (*attend(cg, q, k, v, g, mask), *attend(cg, q, k, v, g, is_causal=True)),
        dynamic=sizes,
    )
    for batch, count, length in [(3, 301, 190), (2, 2, 3), (1, 1, 77)]:
        arrays = [*heads((batch,), count, length, 8), window(count, length, 150)]
        expected = *pytorchs(arrays), *pytorchs(arrays[:4], is_causal=True)
        assert_like(both(*tensors(cg, arrays, cg.float32)), expected)


def test_a_dynamic_head_size_needs_one_trace():
    traces = []

    @cg.compile(dynamic={name: {2: "depth"} for name in "qkvg"})
    def run(q, k, v, g):
        traces.append(q.shape)
        return attend(cg, q, k, v, g)

    for depth in (5, 1, 12):
        arrays = heads((2,), 6, 7, depth)
        assert_like(run(*tensors(cg, arrays, cg.float32)), pytorchs(arrays))
    assert len(traces) == 1


def test_infinities_and_nan_count_even_in_a_block_that_is_masked():
    """Each head has one special value. The last has a row that only the lowest number masks."""
    specials = [(operand, value) for operand in range(3) for value in (math.inf, -math.inf, math.nan)]
    arrays = [abs(x) for x in heads((len(specials) + 1,), 200, 200, 2)]
    for head, (operand, value) in enumerate(specials):
        arrays[operand][head, 5 if operand == 0 else -1] = value
    mask = np.where(np.tri(200, dtype=bool), np.zeros((len(specials) + 1, 1, 1)), -math.inf)
    mask[-1, 7] = np.finfo(np.float32).min
    operands = tensors(cg, [*arrays, mask], cg.float32)
    compiled, uncompiled, expected = (
        cg.compile(attend)(cg, *operands),
        attend(cg, *operands),
        pytorchs([*arrays, mask]),
    )
    assert_like(compiled, [x.double() for x in uncompiled])
    assert_like(compiled[::3], expected[::3])
    for ours, theirs in zip(compiled[1:3], expected[1:3]):  # a weight of 0 keeps some NaN from spreading
        is_known = array(theirs.isfinite())
        np.testing.assert_allclose(array(ours)[is_known], array(theirs)[is_known], 2e-5, 2e-5)
    causal = cg.compile(attend)(cg, *operands[:4], is_causal=True)
    assert_like(causal, [x.double() for x in attend(cg, *operands[:4], is_causal=True)])


def test_dropout_draws_the_same_compiled_or_not_and_in_both_directions():
    count, rate = 130, 0.3
    q, k, _, g = heads((3,), count, count, 8, count)
    arrays, results = [q, k, np.tile(np.eye(count), (3, 1, 1)), g], []
    for run in (attend, cg.compile(attend)):
        cg.manual_seed(0)
        results.append(run(cg, *tensors(cg, arrays, cg.float32), dropout_p=rate))
    kept = array(results[0][0]) != 0  # the values are an identity, so the result is the weights
    assert abs(kept.mean() - (1 - rate)) < 0.01
    for axis in range(3):
        assert abs((kept & np.roll(kept, 1, axis)).mean() - (1 - rate) ** 2) < 0.01
    q, k, v, g = tensors(torch, arrays, torch.float64)
    y = ((q @ k.mT / math.sqrt(8)).softmax(-1) * torch.tensor(kept) / (1 - rate)) @ v
    expected = y, *torch.autograd.grad(y, (q, k, v), g)
    for found in results:
        assert_like(found, expected)


@pytest.mark.parametrize("key_heads, shape", [(4, (4, 1, 1)), (2, (2, 1, 1, 1))])
def test_a_scale_may_differ_between_heads_or_examples(key_heads, shape):
    arrays, scale = heads((2, 4), 8, 260, 4, shared=(2, key_heads)), draw(shape)  # long enough for kernels
    q, k, v, g = tensors(torch, arrays, torch.float64)
    y = torch.nn.functional.scaled_dot_product_attention(
        q * torch.tensor(scale), k, v, scale=1, enable_gqa=True
    )
    step = cg.compile(partial(attend, cg, scale=cg.tensor(scale).float(), enable_gqa=True))
    assert_like(step(*tensors(cg, arrays, cg.float32)), (y, *torch.autograd.grad(y, (q, k, v), g)))


def test_dropping_everything_leaves_zeros():
    for x in attend(cg, *tensors(cg, heads((), 6, 6, 4), cg.float32), dropout_p=1):
        assert not x.any()


def test_memory_is_linear_in_the_length():
    q, k, length = cg.empty(1, 4, 8192, 64), cg.empty(1, 2, 8192, 64), 8192
    options = {"dropout_p": 0.1, "enable_gqa": True, "mask": cg.ones(length, dtype=cg.bool)}
    operands = [x.clone().requires_grad_() for x in (q, k, k, q)]
    kernels = lower(cg.trace(lambda *operands: attend(cg, *operands, **options), *operands), CPU)
    assert max(node.type.size for node in kernels.nodes) <= 2 * q.numel()


def test_a_short_backward_keeps_the_weights_only_beside_its_forward():
    operands = tensors(cg, heads((2,), 64, 64, 8), cg.float32)
    assert not calls(lower(cg.trace(partial(attend, cg), *operands), CPU))
    assert calls(lower(cg.trace(F.scaled_dot_product_attention, *operands[:3]), CPU)) == {"attention": 1}
    y = cg.compile(F.scaled_dot_product_attention)(*operands[:3])
    assert_like((y, *cg.autograd.grad(y, operands[:3], operands[3])), pytorchs(list(map(array, operands))))


@pytest.mark.slow
def test_in_a_loop():
    arrays = heads((2,), 150, 150, 8)

    def looped(T, q, k, v, g):
        def layer(_, y):
            return T.nn.functional.scaled_dot_product_attention(y, k, v, is_causal=True) + y

        y = layer(1, layer(0, q)) if T is torch else cg.fori_loop(0, 2, layer, q)
        return y, *T.autograd.grad(y, (q, k, v), g)

    expected = looped(torch, *tensors(torch, arrays, torch.float64))
    assert_like(cg.compile(looped)(cg, *tensors(cg, arrays, cg.float32)), expected)


@pytest.mark.slow
def test_the_largest_blocks_fit_the_stack_of_irees_own_threads(tmp_path):
    arrays, module = heads((4,), 200, 200, 256), tmp_path / "module.vmfb"

    def gradient(q, k, v, g):
        return attend(
            cg,
            q.clone().requires_grad_(),
            k.clone().requires_grad_(),
            v.clone().requires_grad_(),
            g,
            is_causal=True,
        )[2]

    cg.export(module, {"f": (gradient, tuple(cg.tensor(x, cg.float32) for x in arrays))}, cpu="host")
    for number, x in enumerate(arrays):
        np.save(tmp_path / f"{number}.npy", x.astype(np.float32))
    flags = f"--module={module}", "--device=local-task", "--function=f", "--output=@result.npy"
    inputs = (f"--input=@{number}.npy" for number in range(4))
    runner = Path(sys.executable).with_name("iree-run-module")
    subprocess.run([runner, *flags, *inputs], cwd=tmp_path, check=True, capture_output=True)
    assert_like([cg.tensor(np.load(tmp_path / "result.npy"))], pytorchs(arrays, is_causal=True)[2:3])


def test_an_imported_model_reaches_the_kernels():
    layer = torch.nn.TransformerEncoderLayer(16, 2, 8, batch_first=True)
    model = cg.from_torch(layer)
    graph = cg.trace(lambda x: model(x).square().sum().backward(), cg.ones(2, 20, 16))
    assert calls(lower(graph, CPU)) == {"attention": 1, "attention_backward": 1}


def test_heads_that_do_not_divide_are_refused():
    with pytest.raises(RuntimeError, match="must each divide the 3 query heads"):
        attend(cg, *tensors(cg, heads((3,), 4, 4, 4, shared=(2,)), cg.float32), enable_gqa=True)
