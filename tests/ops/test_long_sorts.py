"""Rows that are long enough to be merged, or searched by stretches. Ties keep their order."""

import numpy as np
import pytest

import compiled_grad as cg


def rows(dtype, size):
    """Many ties, few ties, and rows in which the extremes fill most stretches."""
    draw = np.random.default_rng(size)
    if dtype is np.float32:
        extremes = [np.nan, np.inf, -np.inf]
    else:
        extremes = [np.iinfo(dtype).max, np.iinfo(dtype).min, 0]
    mixed = [draw.choice(extremes, size, p=np.roll([0.99, 0.005, 0.005], n)) for n in range(3)]
    plain = [draw.integers(0, 3, size), draw.integers(0, 120, size), np.full(size, extremes[0])]
    return np.stack([*mixed, *plain, np.full(size, extremes[1])]).astype(dtype)


def stable_order(x, descending):
    if not descending:
        return x.argsort(1, kind="stable")
    return x.shape[1] - 1 - x[:, ::-1].argsort(1, kind="stable")[:, ::-1]


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("dtype, size, k", [(np.float32, 1003, 7), (np.int8, 35, 2), (np.float32, 64, 1)])
def test_topk_is_the_start_of_a_stable_sort(compiled, dtype, size, k):
    x = rows(dtype, size)
    both = cg.compile(lambda x: (x.topk(k), x.T.topk(k, 0, largest=False)), disable=not compiled)
    largest, smallest = both(cg.tensor(x))
    assert np.array_equal(largest.indices.numpy(), stable_order(x, True)[:, :k])
    assert np.array_equal(smallest.indices.numpy().T, stable_order(x, False)[:, :k])
    np.testing.assert_array_equal(largest.values.numpy(), np.sort(x)[:, ::-1][:, :k])


@pytest.mark.slow("cuda")
@pytest.mark.parametrize("dtype, size", [(np.float32, 515), (np.int8, 257)])
def test_a_compiled_sort_of_runs_that_need_padding(dtype, size, target):
    x = rows(dtype, size)
    assert np.array_equal(cg.compile(cg.argsort, target=target)(x).numpy(), stable_order(x, False))
