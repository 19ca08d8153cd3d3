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
from compiled_grad.runtime.targets import backend, with_precision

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


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_halves_are_multiplied_on_tensor_cores(stand_in, dtype):
    """Small integers are exact in any type."""
    arrays = [(4 * x).round() for x in random((37, 45), (45, 70), (2, 5, 7, 6), (9, 5, 3, 3))]

    def program(T, a, b, images, filters):
        return [a @ b, T.nn.functional.conv2d(images, filters)]

    tensors = [cg.tensor(x, dtype=getattr(cg, dtype), device="cuda") for x in arrays]
    with importlib.import_module("gpu.stand_in").recording() as record:
        found = cg.compile(lambda *xs: program(cg, *xs))(*tensors)
    for ours, theirs in zip(found, program(torch, *map(torch.tensor, arrays))):
        assert ours.tolist() == theirs.to(getattr(torch, dtype)).tolist()
    assert all("mma.sync" in launch.module and "fma." not in launch.module for launch in record)


def test_tf32_is_used_only_while_it_is_asked_for(stand_in, monkeypatch):
    x = cg.full((4, 4), 1 + 3 * 2**-12, device="cuda")
    product = cg.compile(lambda x: x @ cg.eye(4))
    assert product(x).tolist() == x.tolist()
    monkeypatch.setattr(cg.backends.cuda.matmul, "allow_tf32", True)
    assert cg.get_float32_matmul_precision() == "high"
    assert product(x).tolist() == [[1 + 2**-10] * 4] * 4
    with pytest.raises(cg.Error, match="one precision"):
        cg.compile(cg.set_float32_matmul_precision)("highest")
    monkeypatch.setattr(cg.backends.cudnn, "allow_tf32", False)
    assert product(x).tolist() == x.tolist()


def test_tf32_leaves_the_exponential_exact(stand_in):
    (x,) = random((2, 5, 5))
    cg.set_float32_matmul_precision("high")
    found = cg.compile(cg.vmap(cg.matrix_exp), target="cuda")(cg.tensor(x))
    np.testing.assert_allclose(array(found), torch.tensor(x).double().matrix_exp(), atol=2e-5)


@pytest.mark.parametrize("name", ["inv", "eigvalsh", "cholesky", "pinv"])
def test_tf32_leaves_gradients_of_linear_algebra_exact(name):
    cg.set_float32_matmul_precision("high")
    graph = cg.trace(cg.func.grad(lambda x: getattr(cg.linalg, name)(x).sum()), cg.eye(5))
    assert cg.float32 not in with_precision(backend("cuda"), graph).machine.tensor_cores


@pytest.mark.slow("vulkan")
@on_gpus
def test_scatters_give_what_one_thread_would(target):
    (values,), index = random((300, 3)), np.random.default_rng(0).integers(0, 41, 300)

    def program(values, index):
        last = cg.zeros(41, 3)
        last[index] = values
        along = cg.zeros(3, 41).scatter_add(1, index.expand(3, -1), values.T)
        return cg.zeros(41, 3).index_add(0, index, values), along.T, last, values[:, 0].argsort()

    sums, last = np.zeros((2, 41, 3), np.float32)
    np.add.at(sums, index, values)
    last[index] = values
    found = cg.compile(program, target=target)(cg.tensor(values), cg.tensor(index))
    for ours, expected in zip(found, (sums, sums, last, values[:, 0].argsort())):
        np.testing.assert_array_equal(array(ours), expected)


@pytest.mark.slow("vulkan")
@on_gpus
def test_many_values_are_added_to_few_places_in_parts(target):
    def program(T, x, start):
        index = (x.abs() * 300).long() % 7
        rows = start.clone()
        rows[1:].index_add_(0, index[0], x.T)
        return [rows, start[1:].T.scatter_add(1, index, x)]

    arrays = [(x * 64).round() / 64 for x in random((2, 2053), (8, 2))]
    compare(program, arrays, target)
    kernels = lower(cg.trace(lambda *xs: program(cg, *xs), *map(cg.tensor, arrays)), GPU)
    assert sum(node.op == "sum" for node in kernels.all_nodes()) == 2


def test_a_scatter_is_shared_among_threads(launches):
    found = launches(lambda x, y: x.index_add_(0, y.abs().mul(300).long() % 999, y), (999,), (2000,))
    assert found[-1].threads >= 500


def test_small_independent_kernels_share_a_launch(launches):
    assert len(launches(lambda x, y, z: (x @ x, y.sum(0), z.exp()), (9, 9), (50, 40), (2000,))) == 1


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


def test_a_dynamic_sum_is_right_at_any_length_and_runs_on_thousands_of_threads(stand_in):
    def program(T, x):
        return [x.sum(), (x - 9).amax(0), x[:, 0] @ x[:, 1]]

    compiled = cg.compile(lambda x: program(cg, x), target="cuda", dynamic={"x": {0: "n"}})
    with importlib.import_module("gpu.stand_in").recording() as record:
        for length in (2, 64, 1001):
            compare(program, random((length, 3)), "cuda", compiled)
    assert max(launch.threads for launch in record) > 8000


def test_a_softmax_and_a_norm_are_one_coalesced_launch_each(launches):
    found = launches(lambda x: x.softmax(1), (3, 1001))
    found += launches(lambda x: cg.nn.functional.layer_norm(x, (77,)), (9, 77))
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
