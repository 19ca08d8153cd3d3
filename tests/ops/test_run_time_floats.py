"""A float argument of a compiled function reaches the ops at run time, and gives what a constant would."""

import numpy as np
import torch

import compiled_grad as cg


def uses(t, x, a):
    return [
        t.add(x, x, alpha=a),
        t.addmm(x, x, x, beta=a, alpha=a),
        t.addcdiv(x, x, x + 1, value=a),
        t.lerp(x, x.T, a),
        t.clamp(x, -a, a),
        t.pow(x, a),
        t.logit(x, a),
        t.nan_to_num(x / 0, posinf=a),
        t.quantile(x, a),
        t.renorm(x, 2, 0, a),
        t.isclose(x, x.T, atol=a).float(),
        t.bucketize(a, x[0]).float(),
        t.full_like(x, a),
        t.linspace(0, a, 3),
        t.trapezoid(x, dx=a),
        x.masked_fill(x > a, a),
        x.clone().fill_diagonal_(a),
        x.index_add(0, t.tensor([1, 1]), x, alpha=a),
    ]


def test_new_values_give_new_results_without_new_traces():
    traces = []

    @cg.compile
    def compiled(x, a):
        traces.append(None)
        return uses(cg, x, a)

    x = [[0.12, 0.33], [0.6, 0.9]]
    for a in (0.1, 0.2, 0.3, 0.35, 0.4):
        for ours, theirs in zip(compiled(cg.tensor(x), a), uses(torch, torch.tensor(x), a), strict=True):
            np.testing.assert_allclose(ours.numpy(), theirs.numpy(), rtol=1e-5)
    assert len(traces) <= 2


def test_what_numpy_makes_of_a_float_is_numpys_own():
    def compute(t):
        return cg.tensor(np.sqrt(t) + 1), cg.tensor(float(np.sqrt(t))), np.cos(t).astype(np.float32)

    assert repr(cg.compile(compute)(4.0)) == repr(compute(4.0))
