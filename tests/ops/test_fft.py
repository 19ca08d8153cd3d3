"""Fourier transforms at lengths that take each way through the graph. The op database has short ones."""

import os
import random
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from interpreted import interpreted

import compiled_grad as cg
from compiled_grad.ir.interpreter import interpret

from .test_complex import assert_same, numbers

KINDS = "fft", "ifft", "rfft", "irfft", "hfft", "ihfft"


def with_gradient(T, name, x, *options):
    x = x.detach().requires_grad_()
    y = getattr(T.fft, name)(x, *options)
    return y, T.autograd.grad(y, x, y.detach().flip(0))[0]


def operand(name, *shape):
    z = numbers(*shape)
    return z.real.copy() if name.startswith(("r", "ih")) else z


@pytest.mark.parametrize(
    "length",
    [1, 2, 7, 64, 65, 96, 127, 128, 131, 262, 1000, 1009, pytest.param(20011, marks=pytest.mark.slow)],
)
def test_the_graph_at_any_length(length):
    for name, given in zip(KINDS * 2, [length] * 6 + [length // 3 + 1, length + 2] * 3):
        x = operand(name, given, 2)
        x = x.astype(np.result_type(x, np.float64))
        graph = cg.trace(lambda x, name=name: with_gradient(cg, name, x, length, 0, "ortho"), cg.tensor(x))
        expected = with_gradient(torch, name, torch.tensor(x), length, 0, "ortho")
        assert_same(with_gradient(cg, name, cg.tensor(x), length, 0, "ortho"), expected, 1e-11)
        pairs = [
            torch.view_as_real(y.resolve_conj()) if y.is_complex() else y
            for y in (torch.tensor(x), *expected)
        ]
        found = interpret(graph, pairs[0].numpy())
        assert_same([y.reshape(z.shape) for y, z in zip(found, pairs[1:], strict=True)], pairs[1:], 1e-11)


@pytest.mark.parametrize("length", [2**16, 65537])
def test_the_work_is_of_order_n_log_n(length):
    graph = cg.trace(cg.fft.fft, cg.zeros(length, dtype=cg.cfloat))
    products = [node for node in graph.all_nodes() if node.op == "contract"]
    work = sum(np.prod(np.broadcast_shapes(*(x.type.shape for x in node.args))) for node in products)
    assert length < work < 120 * length * np.log2(length)


def test_compiled(target):
    calls = {"irfftn": (2, 70, 6), "ifft": (2, 131)}
    calls = (
        calls if os.environ.get("COMPILED_GRAD_FULL") == "1" else {"rfft": (2, 12)}
    )  # each shader takes seconds without a GPU

    def run(T, operands):
        return [with_gradient(T, name, x) for name, x in zip(calls, operands)]

    operands = [operand(name, *shape) for name, shape in calls.items()]
    found = cg.compile(run, target=target)(cg, list(map(cg.tensor, operands)))
    for ours, theirs in zip(found, run(torch, list(map(torch.tensor, operands)))):
        for y, z in zip(ours, theirs):
            assert_same(y / (size := z.detach().abs().max().item()), z / size, 2e-6)


def random_call(rng):
    """With any strides, and at lengths and batches on both sides of what fills a vector."""
    name, length = rng.choice(KINDS), rng.choice([1, 2, 3, 6, 8, 15, 16, 20, 32, 34, 49, 96, 128, 600, 2048])
    shape = [rng.choice([1, 2, 3, 5, 8, 11, 17]) for _ in range(rng.randint(0, 2))]
    axis = rng.randint(0, len(shape))
    shape.insert(axis, rng.choice([length, length, length // 2 + 1, length // 3 + 1]))
    order, step = rng.sample(range(len(shape)), len(shape)), rng.choice([1, 1, 2])
    x = operand(name, *(shape[a] * step for a in order))
    x = x.astype(np.result_type(x, rng.choice([np.float32, np.float32, np.float64])))

    def call(T, x):
        view = x[(slice(None, None, step),) * x.ndim].permute(*np.argsort(order).tolist())
        return with_gradient(T, name, view, length, axis, "ortho")

    return call, x


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 8))])
def test_the_cpus_kernel(seed):
    rng = random.Random(seed)
    calls, operands = zip(*(random_call(rng) for _ in range(12 if seed else 5)))
    found = cg.compile(lambda given: [f(cg, x) for f, x in zip(calls, given)])(list(map(cg.tensor, operands)))
    for ours, call, x in zip(found, calls, operands):
        assert_same(ours, call(torch, torch.tensor(x)), 30 * np.finfo(x.dtype).eps)


def test_a_spectrum_of_real_numbers():
    x = operand("rfft", 3, 5)
    assert_same(*(with_gradient(T, "irfft", T.tensor(x)) for T in (cg, torch)))


def test_one_sequence_leaves_no_trace_in_another():
    x = operand("rfft", 9, 32)
    x[3], x[8, 0] = 1e30, np.nan
    others = [0, 1, 2, 4, 5, 6, 7]
    assert_same(cg.compile(lambda x: cg.fft.rfft(x))(cg.tensor(x))[others], np.fft.rfft(x[others]))


@pytest.mark.parametrize("length", [12, 72, 131])
def test_under_vmap(length):
    def run(T, x):
        def one(x):
            return T.fft.irfft(
                T.fft.rfft(x, dim=0) * T.fft.rfft(T.arange(length * 1.0).cos())[:, None], dim=0
            )

        return T.vmap(T.vmap(one), 1)(x)

    x = operand("rfft", 3, 4, length, 2) / length
    expected, compiled = run(torch, torch.tensor(x)), cg.compile(lambda x: run(cg, x))
    assert_same(run(cg, cg.tensor(x)), expected)
    with nullcontext() if length == 12 else interpreted(passes=False):
        assert_same(compiled(cg.tensor(x)), expected)


def test_a_dynamic_batch():
    spectrum = cg.compile(lambda x: cg.fft.rfft(x), dynamic={"x": {0: "batch"}})
    for batch in (5, 1, 19):
        assert_same(spectrum(cg.tensor(x := operand("rfft", batch, 72))), np.fft.rfft(x))


@pytest.mark.parametrize("is_compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_spectrogram_and_back(is_compiled):
    def run(T, x):
        window = T.hann_window(20)
        spectra = T.stft(x, 24, 7, 20, window, return_complex=True)
        back = T.istft(spectra * spectra.abs(), 24, 7, 20, window, length=100)
        return spectra, back, T.autograd.grad(back.sin().sum(), x)[0]

    x = operand("rfft", 2, 100) / 3
    found = (cg.compile(run) if is_compiled else run)(cg, cg.tensor(x, requires_grad=True))
    assert_same(found, run(torch, torch.tensor(x, requires_grad=True)))


@pytest.mark.parametrize("name", ["hann", "hamming", "blackman", "bartlett", "kaiser"])
def test_windows(name):
    for options in [(length, periodic) for length in (0, 1, 2, 9) for periodic in (True, False)]:
        assert_same(*(getattr(T, f"{name}_window")(*options) for T in (cg, torch)))


def test_an_empty_axis_is_padded():
    spectra = cg.compile(lambda x: (cg.fft.fft(x, 3), cg.fft.irfft(x, 131)))(cg.ones(2, 0))
    assert [x.tolist() for x in spectra] == [[[0] * 3] * 2, [[0] * 131] * 2]


@pytest.mark.filterwarnings("error")
def test_an_overflow_brings_no_warning_from_numpy():
    assert not cg.fft.ifft(cg.fft.fft(cg.full((17,), 1e38))).isfinite().any()
