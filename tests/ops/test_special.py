"""Special functions over their whole ranges, which the operator database only samples near 0."""

import numpy as np
import pytest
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


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("float64", 1e-8)])
@pytest.mark.parametrize("name", CASES)
def test_against_pytorch(name, dtype, tolerance):
    operands = [x.astype(dtype) for x in CASES[name]]
    expected = getattr(torch.special, name)(*(torch.tensor(x).double() for x in operands))
    got = getattr(cg.special, name)(*map(cg.tensor, operands))
    tolerance = tolerance if "gamma" in name else 30 * np.finfo(dtype).eps
    np.testing.assert_allclose(got.numpy(), expected.to(getattr(torch, dtype)), tolerance, 1e-36)
