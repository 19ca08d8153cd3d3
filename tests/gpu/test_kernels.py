"""The kernels that a GPU gets, against PyTorch in float64. The interpreter of PTX counts what they cost."""

import importlib

import numpy as np
import pytest
import torch
from modes import array

import compiled_grad as cg
from compiled_grad.passes.emit import emit, shared_products, slabs, workgroups
from compiled_grad.passes.pipeline import lower
from compiled_grad.passes.target import GPU

on_gpus = pytest.mark.parametrize("target", ["vulkan", "cuda"], indirect=True)


def random(*shapes, dtype=np.float32):
    return [np.random.default_rng(seed).normal(size=x).astype(dtype) for seed, x in enumerate(shapes)]


def compare(program, arrays, target, compiled=None):
    compiled = compiled or cg.compile(lambda *xs: program(cg, *xs), target=target)
    expected = program(torch, *(torch.tensor(x, dtype=torch.float64) for x in arrays))
    for ours, theirs in zip(compiled(*map(cg.tensor, arrays)), expected, strict=True):
        np.testing.assert_allclose(array(ours), theirs.numpy(), 1e-4, 1e-4)


@pytest.fixture
def launches(stand_in):
    """Of a function, with the threads and the traffic of each."""

    def run(function, *shapes):
        arguments = [cg.tensor(x, device="cuda") for x in random(*shapes)]
        with importlib.import_module("gpu.stand_in").recording() as record:
            cg.compile(function)(*arguments)
        return record

    return run


def products(T, a, b, images, filters):
    found = [(a @ b + b[0]).relu(), (b.T @ a.T).T, a[:, :5].double().T @ a.double(), a @ b[:, 0]]
    found += [images.flatten(2) @ images.flatten(2).mT]
    return [*found, T.nn.functional.conv2d(images, filters, stride=(1, 2), padding=1)]


@on_gpus
def test_products(target):
    compare(products, random((37, 21), (21, 70), (2, 5, 7, 6), (9, 5, 3, 3)), target)


@on_gpus
def test_the_largest_tile_with_a_deep_sum(target, monkeypatch):
    monkeypatch.setattr(shared_products, "_ENOUGH_TILES", 1)
    monkeypatch.setattr(shared_products, "_LONGEST_RUN", 2)
    compare(lambda T, a, b: [a @ b.T], random((67, 83), (65, 83)), target)


def reductions(T, x, long):
    rows = [x.softmax(1), T.nn.functional.layer_norm(x, (131,)), x[:, :5].amax(1), (x > 2).any(1)]
    return [*rows, x.log_softmax(0), x.argmax(1), long.sum(), long.amin(), long[:4124].view(1031, 4).sum(0)]


@on_gpus
def test_reductions(target):
    compare(reductions, random((37, 131), (10_007,)), target)


@on_gpus
def test_dynamic_sizes(target):
    def program(T, a, b):
        return [a @ b, (a.T @ a).softmax(1), a.sum(0)]

    sizes = {"a": {0: "m", 1: "k"}, "b": {0: "k"}}
    compiled = cg.compile(lambda a, b: program(cg, a, b), target=target, dynamic=sizes)
    for m, k in [(5, 7), (33, 18), (2, 2)]:
        compare(program, random((m, k), (k, 9)), target, compiled)


def test_a_softmax_and_a_norm_are_one_coalesced_launch_each(launches):
    found = launches(lambda x, y: (x.softmax(1), cg.nn.functional.layer_norm(y, (77,))), (3, 1001), (9, 77))
    assert len(found) == 2
    assert all(x.traffic["coalesced"] == x.traffic["requests"] for x in found)


def test_a_sum_of_prime_length_runs_on_thousands_of_threads(launches):
    found = launches(cg.sum, (65_521,))
    assert len(found) <= 3 and max(x.threads for x in found) > 4000


@pytest.mark.parametrize("transposed", [False, True])
def test_a_product_reads_each_element_once_for_a_tile(launches, transposed):
    (launch,) = launches(lambda a, b: a.T @ b.T if transposed else a @ b, (64, 64), (64, 64))
    assert launch.traffic["loads"] == 2 * 64 * 64 * 2
    assert launch.traffic["coalesced"] == launch.traffic["requests"]


def test_the_interpreter_finds_a_missing_barrier(launches, monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("COMPILED_GRAD_CACHE", str(tmp_path))  # which cannot know of this patch
    monkeypatch.setattr(slabs, "barrier", lambda writer: None)
    launches(cg.matmul, (9, 9), (9, 9))
    assert "a race in shared memory" in capsys.readouterr().err


def test_a_kernel_with_too_much_shared_memory_is_refused(monkeypatch):
    def greedy(writer, count, dtype):
        return workgroups.allocate_shared(writer, 1 << 14, dtype)

    monkeypatch.setattr(shared_products, "allocate_shared", greedy)
    with pytest.raises(cg.Error, match="65536 bytes each, which is over its target's limits"):
        emit(lower(cg.trace(cg.matmul, cg.ones(9, 9), cg.ones(9, 9)), GPU), GPU, "")
