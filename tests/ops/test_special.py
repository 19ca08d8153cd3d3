"""Special functions over their whole ranges, which the operator database only samples near 0."""

import numpy as np
import pytest
import scipy.special
import torch

import compiled_grad as cg

WIDE = np.concatenate([np.linspace(-26, 26, 209), np.geomspace(1e-20, 80, 60), [np.nan]])
POSITIVE = np.geomspace(1e-3, 1e3, 41)
CASES = {
    **dict.fromkeys(["i0", "i1"], (WIDE,)),
    **dict.fromkeys(["i0e", "i1e", "erfcx"], (np.append(WIDE, [1e4, 1e30]),)),
    "log_ndtr": (np.append(WIDE[~(WIDE > 5)], [-1e4, np.inf, -np.inf]),),
    "ndtri": (np.concatenate([np.geomspace(1e-37, 1, 99), 1 - np.geomspace(1e-6, 1, 30), [-1, 2]]),),
    "zeta": (np.array([[0.5], [1], [1.01], [2], [3], [7.5]]), np.append(POSITIVE, [0, -0.25, -7.25, -2])),
    **dict.fromkeys(
        ["gammainc", "gammaincc"],
        (np.append(POSITIVE[8:], [0, np.inf, -1])[:, None], np.append(POSITIVE, [0, np.inf])),
    ),
}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", ["j0", "j1", "y0", "y1", "k0e", "k1e"])
def test_bessel_functions_against_scipy(name, dtype):
    """PyTorch's have fewer digits, and no derivatives."""
    ours = getattr(cg.special, f"scaled_modified_bessel_{name[:2]}" if "k" in name else f"bessel_{name}")
    x = np.concatenate([np.geomspace(1e-12, 1, 50), np.linspace(0, 40, 101), [-1.5]]).astype(dtype)
    expected, tolerance = getattr(scipy.special, name)(x.astype(float)), 100 * np.finfo(dtype).eps
    np.testing.assert_allclose(ours(cg.tensor(x)).numpy(), expected, tolerance, tolerance)
    assert cg.autograd.gradcheck(ours, cg.tensor([0.3, 25], dtype=cg.float64, requires_grad=True))


def test_a_polynomial_of_a_known_degree_has_a_derivative():
    x = cg.tensor(0.5, requires_grad=True)
    assert cg.autograd.grad(cg.special.chebyshev_polynomial_t(x, 4), x)[0].item() == 32 / 8 - 16 / 2
    with pytest.raises(NotImplementedError, match="Python integer"):
        cg.special.chebyshev_polynomial_t(x, cg.tensor(4)).backward()


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("float64", 1e-8)])
@pytest.mark.parametrize("name", CASES)
def test_against_pytorch(name, dtype, tolerance):
    operands = [x.astype(dtype) for x in CASES[name]]
    expected = getattr(torch.special, name)(*(torch.tensor(x).double() for x in operands))
    got = getattr(cg.special, name)(*map(cg.tensor, operands))
    tolerance = tolerance if "gamma" in name else 30 * np.finfo(dtype).eps
    np.testing.assert_allclose(got.numpy(), expected.to(getattr(torch, dtype)), tolerance, 1e-36)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_airy_against_scipy(dtype):
    x = np.linspace(-30, 12, 337).astype(dtype)
    (expected, slope, *_), ours = scipy.special.airy(x.astype(float)), cg.tensor(x, requires_grad=True)
    (value := cg.special.airy_ai(ours)).sum().backward()
    tolerance = 300 * np.finfo(dtype).eps
    assert (abs(value.detach().numpy() - expected) <= tolerance * np.where(x > 0, expected, 1)).all()
    assert (abs(ours.grad.numpy() - slope) <= 10 * tolerance * np.where(x > 0, -slope, 1)).all()


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_the_parts_and_the_neighbours_of_floats(dtype):
    limits = np.finfo(dtype)
    with np.errstate(all="ignore"):
        x = np.ldexp(1.0, np.arange(limits.minexp - limits.nmant, limits.maxexp)).astype(dtype)
        x = np.concatenate([x, np.nextafter(x, -x), x * 1.7, [0, np.inf]], dtype=dtype)
        x = np.concatenate([x, -x])
        for goal in np.array([np.inf, -np.inf, 0], dtype):
            np.testing.assert_array_equal(cg.tensor(x).nextafter(cg.tensor(goal)), np.nextafter(x, goal))
    for ours, expected in zip(cg.tensor(x).frexp(), np.frexp(x)):
        np.testing.assert_array_equal(ours, expected)
