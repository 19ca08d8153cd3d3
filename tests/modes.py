"""The three ways to run a program: uncompiled, and with backward inside or outside `compile`."""

import numpy as np
import pytest

import compiled_grad as cg

MODES = ("uncompiled", "inside", "outside")
every_mode = pytest.mark.parametrize("mode", MODES)


def run(mode, function, *args, **options):
    """Call a function that returns a loss, or a tuple that starts with one, and take that loss's backward."""

    def backward(results):
        (results[0] if isinstance(results, tuple) else results).backward()
        return results

    if mode == "inside":
        return cg.compile(lambda *args: backward(function(*args)), **options)(*args)
    if mode == "outside":
        return backward(cg.compile(function, **options)(*args))
    with cg.on_overwrite(options.get("on_overwrite", "preserve")):
        return backward(function(*args))


def leaf(*shape, seed=0, dtype=cg.float32):
    return cg.tensor(np.random.default_rng(seed).standard_normal(shape), dtype=dtype, requires_grad=True)


def array(tensor):
    return np.array(tensor.tolist()).reshape(tensor.shape)


def assert_close(actual, expected, tolerance=1e-5):
    expected = array(expected) if hasattr(expected, "requires_grad") else np.asarray(expected)
    assert tuple(actual.shape) == expected.shape
    np.testing.assert_allclose(array(actual), expected, rtol=tolerance, atol=tolerance)


class Counted:
    """Compiles a function, and counts its traces."""

    def __init__(self, function, **options):
        self.traces = traces = []

        def logged(*args, **keywords):
            traces.append(None)
            return function(*args, **keywords)

        self.call = cg.compile(logged, **options)


def alike(program):
    """A test of a program that takes `compile`, and returns what it saw. Uncompiled, it must see the same."""

    def test():
        assert program(cg.compile) == program(lambda function: function)

    return test
