"""Compiled math functions and long sums, against higher precision."""

import mpmath
import numpy as np
import pytest
import torch
from building import build_pure

from compiled_grad.ir.eager.value import apply
from compiled_grad.runtime import executable
from compiled_grad.runtime.executable import Executable

COUNT = 20_000
MOST_ULPS = 3


def _erf(x):
    with mpmath.workprec(80):
        return np.array([str(mpmath.erf(float(element))) for element in x], np.longdouble)


UNARY = {
    "sqrt": np.sqrt,
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "sin": np.sin,
    "cos": np.cos,
    "atan": np.arctan,
    "tanh": np.tanh,
    "erf": _erf,
    "floor": np.floor,
    "trunc": np.trunc,
    "round": np.rint,
}


def sweep(dtype, seed):
    """Every exponent, the ranges where the functions change, and numbers near 1 and multiples of pi/2."""
    data, info = np.random.default_rng(seed), np.finfo(dtype)
    signs = data.choice([-1, 1], COUNT)
    parts = [
        signs * np.exp2(data.uniform(info.minexp, info.maxexp - 0.01, COUNT)),
        signs * np.exp2(data.uniform(-30, 3, COUNT)),
        data.uniform(-7, 7, COUNT),
        data.uniform(-1.1, 1.1, COUNT) * np.log(info.max),
        signs * (1 + data.choice([-1, 1], COUNT) * np.exp2(data.uniform(-info.nmant, 0, COUNT))),
        np.arange(COUNT) * (np.pi / 2),
        data.integers(1, 1_300_000, COUNT) * (np.pi / 2),  # on both sides of the short reduction's limit
        np.arange(-50, 50) / 2,
    ]
    return np.concatenate(parts).astype(dtype)


def worst_ulps(actual, exact):
    """Results that overflow, or that are NaN, must do so in both. Denormal ones may be zero."""
    info = np.finfo(actual.dtype)
    rounded = exact.astype(actual.dtype)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(actual[~finite], rounded[~finite])
    errors = abs(actual - exact) / np.spacing(abs(rounded))
    return errors[finite & ~((abs(exact) < 2 * info.tiny) & (abs(actual) < 2 * info.tiny))].max()


@pytest.mark.slow("cuda")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_math_functions_over_their_whole_range(dtype, target):
    if np.finfo(np.longdouble).nmant <= np.finfo(dtype).nmant:
        pytest.skip("this platform has no wider float to compare with")
    x, y = sweep(dtype, 0), np.random.default_rng(2).permutation(sweep(dtype, 1))

    with np.errstate(all="ignore"):  # half of the powers are spread over the whole range of results
        spread = np.random.default_rng(3).uniform(-1.1, 1.1, x.size) * np.log(np.finfo(dtype).max)
        y[::2] = np.nan_to_num(spread / np.log(abs(x))).astype(dtype)[::2]

    def functions(x, y):
        return [*(apply(op, x) for op in UNARY), apply("pow", x, y), apply("rem", x, y)]

    *results, power, remainder = Executable(build_pure(functions, x, y), target)(x, y)
    wide = x.astype(np.longdouble)
    with np.errstate(all="ignore"):
        errors = {"pow": worst_ulps(power, wide**y)}
        for (op, reference), result in zip(UNARY.items(), results):
            step = 50 if op == "erf" else 1  # its reference is slow
            errors[op] = worst_ulps(result[::step], reference(wide[::step]))
        errors["rem"] = worst_ulps(remainder, np.fmod(wide, y))
    assert {op: error for op, error in errors.items() if not error <= MOST_ULPS} == {}
    assert [errors[op] for op in ("floor", "trunc", "round", "rem")] == [0] * 4


@pytest.mark.parametrize("target", ["vulkan"], indirect=True)
def test_float32_math_without_64_bit_types(target, monkeypatch):
    monkeypatch.setattr(executable, "has_feature", lambda driver, category, key: not key.endswith("64"))
    test_math_functions_over_their_whole_range(np.float32, target)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_sine_has_the_same_bits_in_a_short_vector(dtype):
    """Only there does a small angle skip the reduction."""
    x = np.concatenate([np.linspace(-1, 1, 20_001), [0.0, -0.0, 1e-20, 7, np.inf, np.nan]]).astype(dtype)
    rows = np.repeat(x[:, None], 18, 1)

    def functions(rows):
        return [apply(op, rows.slice(1, 0, 17)) for op in ("sin", "cos")]  # the last column is by itself

    for result in Executable(build_pure(functions, rows), "cpu")(rows):
        np.testing.assert_array_equal(result[:, -1], result[:, 0])


@pytest.mark.slow("cuda")
def test_long_sums_are_as_accurate_as_pytorchs(target):
    """Adding these one by one in float32 is off by a percent or so. A prime length cannot be split evenly."""
    prime = 1_048_573
    x = np.random.default_rng(0).uniform(0.1, 0.1001, 1 << 21).astype(np.float32)

    def sums(x):
        part, columns = x.slice(0, 0, prime), x.reshape((1 << 17, 16))
        product = apply(
            "contract", columns.reshape((1 << 17, 16, 1)), columns.reshape((1 << 17, 1, 16)), axes=(0,)
        )
        return [
            x.sum([0]),
            part.sum([0]),
            columns.sum([0]),
            apply("contract", part, part, axes=(0,)),
            product,
        ]

    def reference(x):
        part, columns = x[:prime], x.reshape(-1, 16)
        return [x.sum(), part.sum(), columns.sum(0), part @ part, columns.T @ columns]

    single = torch.from_numpy(x)
    results = Executable(build_pure(sums, x), target)(x)
    for ours, theirs, exact in zip(results, reference(single), reference(single.double()), strict=True):
        our_error, their_error = (abs(np.array(y.tolist()) / exact.numpy() - 1).max() for y in (ours, theirs))
        assert our_error <= max(2 * their_error, 4 * np.finfo(np.float32).eps)
