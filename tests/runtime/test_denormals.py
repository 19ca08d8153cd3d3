import warnings

import numpy as np
import pytest
import torch

import compiled_grad as cg
from compiled_grad.exporting.build import write_module
from compiled_grad.exporting.source import read_source

TINY = float(np.float32(1e-40))


@pytest.fixture(autouse=True)
def flushing_afterwards():
    with warnings.catch_warnings(action="error"):
        yield
    cg.set_flush_denormal(True)


@pytest.mark.parametrize("size", [3, 1 << 20], ids=["alone", "shared"])
def test_the_setting_reaches_every_thread_of_a_compiled_function(size):
    halve, x = cg.compile(lambda x: x * 0.5), cg.full((size,), 2 * TINY)
    for mode, expected in [(True, 0), (False, TINY), (True, 0)]:
        assert cg.set_flush_denormal(mode) is True
        for _ in range(10):
            assert (halve(x).numpy() == expected).all()
        assert (x * 0.5)[0].item() == TINY  # the caller's own arithmetic is left alone


def test_a_caller_that_flushes_goes_on_flushing():
    halve, x = cg.compile(lambda x: x * 0.5), cg.full((3,), 2 * TINY)
    cg.set_flush_denormal(False)
    if not torch.set_flush_denormal(True):
        pytest.skip("PyTorch cannot flush here")
    try:
        ours, numpys = halve(x), x.numpy() * 0.5
    finally:
        torch.set_flush_denormal(False)
    assert (ours.tolist(), numpys.tolist()) == ([TINY] * 3, [0] * 3)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_math_functions_take_and_give_denormals(dtype):
    def functions(T, x, y):
        return [T.log(x), T.exp(y), T.sqrt(x), x**0.9, T.fmod(x**0.9, x), T.fmod(y, x), T.tanh(x)]

    info = np.finfo(dtype)
    x = np.geomspace(info.smallest_subnormal, 4 * info.tiny, 50).astype(dtype)
    y = np.log(x) - dtype(0.3)
    cg.set_flush_denormal(False)
    found = [z.numpy() for z in cg.compile(functions)(cg, cg.tensor(x), cg.tensor(y))]
    expected = functions(np, x, y)
    expected[4] = np.fmod(found[3], x)
    for ours, theirs in zip(found, expected):
        np.testing.assert_array_max_ulp(ours, theirs, 4)


def entropy(p):
    return -(p * (p + 1e-38).log()).sum()


def test_a_constant_warns_at_its_line_once_it_would_be_flushed():
    compiled, p = cg.compile(entropy), cg.tensor([0.0, 0.5, 0.5])
    cg.set_flush_denormal(False)
    assert [compiled(p).item() for _ in range(4)] == pytest.approx([np.log(2)] * 4)
    cg.set_flush_denormal(True)
    with pytest.warns(UserWarning, match=r"(?s)1e-38 is a denormal float32.*set_flush_denormal") as caught:
        for _ in range(3):
            compiled(p)
    assert [(x.filename, x.lineno) for x in caught] == [(__file__, entropy.__code__.co_firstlineno + 1)]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.double().clamp(min=1e-310),
        lambda x: x * cg.tensor([1.0, 0.0, -1e-39]),
        lambda x: x.bfloat16().masked_fill(x > 0, 1e-39),
        lambda x: cg.fori_loop(0, 3, lambda t, x: x + 1e-40, x),
    ],
)
def test_any_kind_of_constant_warns(function):
    with pytest.raises(UserWarning, match=rf"test_denormals.py:{function.__code__.co_firstlineno}\n"):
        cg.compile(function)(cg.ones(3))


def test_what_is_not_flushed_does_not_warn():
    def function(x):
        return x.double() + 1e-38, x.half() + cg.tensor(1e-7).half(), x + 1e-50, x + cg.finfo(x.dtype).tiny

    found = cg.compile(function)(cg.zeros(()))
    assert [x.item() for x in found] == [1e-38, 2.0**-23, 0, 2.0**-126]


def test_an_export_keeps_the_setting_for_good(tmp_path):
    p, first, second = np.array([0, 0.5, 0.5], np.float32), tmp_path / "first", tmp_path / "second"
    with pytest.raises(UserWarning, match="flush to zero on cpu"):
        cg.export(first, {"entropy": (entropy, (p,))})
    cg.set_flush_denormal(False)
    with pytest.raises(UserWarning, match="flush to zero on vulkan"):
        cg.export(first, {"entropy": (entropy, (p,))}, targets=["vulkan"])
    cg.export(first, {"entropy": (entropy, (p,))}, cpu="aarch64:generic")
    cg.set_flush_denormal(True)
    write_module(second, read_source(first), ["cpu"], "host")
    assert cg.load_module(second).entropy(p) == pytest.approx(np.log(2))


def test_the_setting_is_true_or_false():
    with pytest.raises(TypeError, match="needs True or False"):
        cg.set_flush_denormal("False")
