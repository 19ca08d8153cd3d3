"""Composite functions keep their relative accuracy over the whole range, against SciPy and long doubles."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from scipy import special

import compiled_grad as cg

ULPS = 12
NUMPY = {f"a{name}": f"arc{name}" for name in ("sin", "cos", "sinh", "cosh", "tanh")}
NUMPY |= {name: name for name in ("tan", "sinh", "cosh", "exp2", "log2", "log10")}
ORACLES = {name: partial(getattr(np, theirs), dtype=np.longdouble) for name, theirs in NUMPY.items()}
ORACLES |= {
    "erfinv": special.erfinv,
    "logit": special.logit,
    "erfc": np.vectorize(math.erfc),
}


def sweep(dtype):
    """Every magnitude, the ordinary ones densely, the neighbours of 1, and the special values."""
    info, random = np.finfo(dtype), np.random.default_rng(0)
    magnitudes = np.exp2(random.uniform(info.minexp + 4, info.maxexp - 0.01, 1500))
    near = np.exp2(-random.uniform(1, info.nmant, 300))
    overflow = np.log(float(info.max)) + np.linspace(-1, 1, 41)
    sizes = [magnitudes, random.uniform(0, 1, 500), random.uniform(0, 30, 1000), 1 - near, 1 + near, overflow]
    x = np.concatenate([*sizes, [0, 0.5, 1, 2, np.inf, np.nan]]).astype(dtype)
    return np.concatenate([x, -x])


def require_close(got, expected, x, ulps=ULPS):
    info = np.finfo(got.dtype)
    with np.errstate(all="ignore"):
        close = np.isclose(got, expected.astype(got.dtype), ulps * info.eps, 4 * info.tiny, equal_nan=True)
    assert close.all(), f"at {x[~close][:5]}: {got[~close][:5]}, not {expected[~close][:5]}"


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("compiled", [False, True])
def test_functions_of_one_argument(dtype, compiled):
    def evaluate(x):
        return {name: getattr(cg, name)(x) for name in ORACLES}

    x = sweep(dtype)
    for name, got in (cg.compile(evaluate) if compiled else evaluate)(cg.tensor(x)).items():
        with np.errstate(all="ignore"):
            require_close(
                got.numpy(), ORACLES[name](x.astype(np.float64)), np.char.add(f"{name} ", x.astype(str))
            )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "name, theirs", [("atan2", np.arctan2), ("hypot", np.hypot), ("copysign", np.copysign)]
)
def test_functions_of_two_arguments(name, theirs, dtype):
    x = np.concatenate([sweep(dtype)[::40], np.array([0, -0.0, np.inf, -np.inf], dtype)])
    x, y = np.meshgrid(x[~np.isnan(x)], x[~np.isnan(x)])
    with np.errstate(all="ignore"):
        expected = theirs(x.astype(np.longdouble), y.astype(np.longdouble))
    require_close(getattr(cg, name)(cg.tensor(x), cg.tensor(y)).numpy(), expected, np.stack([x, y], -1))


def test_lgamma_keeps_its_relative_accuracy_at_its_zeros():
    x = sweep(np.float32)
    x = x[~(x < 0)]
    require_close(cg.tensor(x).lgamma().numpy(), special.gammaln(x.astype(np.float64)), x)


@pytest.mark.parametrize("name, theirs", [("lgamma", special.gammaln), ("digamma", special.psi)])
def test_gamma_functions_in_float64(name, theirs):
    x = sweep(np.float64)
    with np.errstate(invalid="ignore"):  # an infinity is no distance from an integer
        x = x[(x > 0) | ((x > -1e6) & (abs(x - x.round()) > 0.01))]
    np.testing.assert_allclose(getattr(cg, name)(cg.tensor(x)).numpy(), theirs(x), rtol=2e-14, atol=2e-14)


def test_the_logarithm_of_a_power_of_its_base_is_exact():
    assert cg.tensor([2.0**n for n in range(-120, 120)]).log2().tolist() == list(range(-120, 120))
    assert cg.tensor([10.0**n for n in range(23)], dtype=cg.float64).log10().tolist() == list(range(23))


def test_sinc_has_its_curvature_at_zero():
    x = cg.zeros((), dtype=cg.float64, requires_grad=True)
    (slope,) = cg.autograd.grad(x.sinc(), x, create_graph=True)
    assert cg.autograd.grad(slope, x)[0].item() == pytest.approx(-(np.pi**2) / 3)


def test_a_running_product_does_not_overflow_in_a_stretch():
    assert cg.tensor([1, 0, 1e30, 1e30]).cumprod(0).tolist() == [1, 0, 0, 0]


@pytest.mark.parametrize("name", ["elu", "celu", "selu"])
def test_the_small_slopes_of_an_elu_keep_their_digits(name):
    def slopes(T):
        x = T.tensor([-80.0, -20.0, -10.0, -0.5, 2.0], requires_grad=True)
        return T.autograd.grad(getattr(T.nn.functional, name)(x).sum(), x)[0].numpy()

    np.testing.assert_allclose(slopes(cg), slopes(torch), rtol=1e-6)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_remainder_rounds_a_number_to_the_half_type_first(dtype):
    def remainders(T):
        x = T.tensor([5.0, -100.0, 0.3], dtype=getattr(T, dtype))
        return [y.tolist() for y in (x % 0.1, x.fmod(0.1), 100.01 % x)]

    assert remainders(cg) == remainders(torch)
