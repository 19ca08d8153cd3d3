"""The warnings of `detect_anomaly`."""

import linecache
import pickle
import re
import warnings

import numpy as np
import pytest
from modes import every_mode, leaf, run

import compiled_grad as cg
import compiled_grad.nn.functional as F
from compiled_grad.autograd import detect_anomaly, set_detect_anomaly


def anomalies(function, *args):
    """Each warning in short, with the comment on its line."""
    with warnings.catch_warnings(record=True) as caught, detect_anomaly():
        warnings.simplefilter("always")
        function(*args)
    assert all(x.category is RuntimeWarning for x in caught)
    return [
        (
            re.sub(" turned finite numbers into a NaN or an infinity", "", str(x.message).splitlines()[0]),
            linecache.getline(x.filename, x.lineno).partition("# ")[2].strip(),
        )
        for x in caught
    ]


def squares(x, checkpoints=None):
    """2 ** 2 ** 7 is too large for float32, and the seventh square is at t = 9."""

    def step(t, u):
        v = u + 0
        return v * v  # squares

    return cg.fori_loop(3, 20, step, x, checkpoints=checkpoints).sum()


@every_mode
@pytest.mark.parametrize("checkpoints", [None, pytest.param(3, marks=pytest.mark.slow)])
def test_a_forward_names_the_line_and_the_iteration(mode, checkpoints):
    x = cg.tensor([1.0, 2.0], requires_grad=True)
    found = anomalies(run, mode, lambda x: squares(x, checkpoints), x)
    assert found[0] == ("`mul`, in iteration 9 of fori_loop", "squares")
    assert [x for x in found[1:] if "gradient" not in x[0] and "derivative" not in x[0]] == []


@every_mode
def test_a_backward_does_too(mode):
    def distances(x):
        def row(total, ys):
            def column(total, y):
                distance = (x - y).abs().sqrt()  # root
                return total + distance, None

            return cg.scan(column, total, ys)[0], None

        return cg.scan(row, cg.zeros(()), cg.arange(12.0).view(3, 4))[0]

    expected = "the derivative of `sqrt`, in iteration 3 of scan, in iteration 1 of scan"
    assert anomalies(run, mode, distances, cg.tensor(7.0, requires_grad=True)) == [(expected, "root")]


@pytest.mark.parametrize("compile", [lambda f: f, cg.compile])
def test_a_gradient_that_overflows_in_a_sum(compile):
    def doubling(x):
        cg.fori_loop(0, 200, lambda t, u: u + u, x).backward()  # doubles

    found = anomalies(compile(doubling), cg.zeros((), requires_grad=True))
    assert [(re.sub(r"7[12]", "N", text), line) for text, line in found] == [
        ("the sum of the gradients at `add`, in iteration N of fori_loop", "doubles")
    ]


@pytest.mark.parametrize("compile", [lambda f: f, cg.compile])
def test_python_loops_inside_and_outside(compile):
    @compile
    def advance(u):
        for k in range(50):  # noqa: B007
            u *= 2  # in place

    def simulate(u):
        for t, _ in enumerate("abcd"):  # noqa: B007
            advance(u)

    expected = "`mul`, in the iteration with k = 27, in the iteration with t = 2"
    assert anomalies(simulate, cg.ones(3)) == [(expected, "in place")]


def test_on_each_target_and_before_a_failed_check(target):
    @cg.compile(target=target)
    def checked(x):
        assert squares(x).isfinite()

    with detect_anomaly(), pytest.warns(RuntimeWarning, match="iteration 9"), pytest.raises(AssertionError):
        checked(cg.tensor([1.0, 2.0]))


def test_an_op_is_judged_as_a_whole():
    def quiet(x, infinite):
        mask = cg.eye(4, dtype=cg.bool)
        scores = x.masked_fill(mask, -np.inf).softmax(1) + F.max_pool2d(x[None], 3, 1, 1)[0]
        others = (
            cg.xlogy(0, x.relu().detach()),
            cg.special.entr(x.relu().detach()),
            F.softplus(1e3 * x),
            x[x > 0].log(),
        )
        (scores.sum() + sum(y.sum() for y in others) + cg.empty_like(x).zero_().sum()).backward()
        return infinite * 0

    assert anomalies(quiet, leaf(4, 4), cg.tensor(np.inf)) == []
    assert anomalies(F.normalize, cg.zeros(1, 2), 2, 1, 0.0)[0][0] == "`normalize`"
    assert anomalies(cg.vmap(cg.log), cg.tensor([1.0, 0.0]))[0][0] == "`log`"
    assert anomalies(cg.tensor(1e6).half)[0][0] == "`half`"
    assert pickle.loads(pickle.dumps(F.gelu)) is F.gelu


def test_a_function_is_one_op():
    class Inverse(cg.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return (1 / x).nan_to_num(posinf=0)

        @staticmethod
        def backward(ctx, g):
            return g / 0

    found = anomalies(lambda x: Inverse.apply(x).backward(), cg.zeros((), requires_grad=True))
    assert [text for text, _ in found] == ["the derivative of `Inverse`"]


def test_the_mode_chooses_the_program_and_exports_ignore_it(tmp_path):
    root, x = cg.compile(cg.sqrt), -cg.ones(2)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        root(x)
        set_detect_anomaly(True)
        try:
            assert cg.is_anomaly_enabled()
            with pytest.raises(RuntimeWarning, match="`sqrt`"):
                root(x)
            cg.export(tmp_path / "m.vmfb", {"root": (lambda x: x.sqrt(), (x,))})
        finally:
            set_detect_anomaly(False)
        assert root(x).isnan().all() and np.isnan(cg.load_module(tmp_path / "m.vmfb").root(x)).all()


def test_a_warning_that_raises_comes_after_the_whole_call():
    x = cg.ones(2)
    step = cg.compile(lambda: x.mul_(1e30))
    with detect_anomaly(), warnings.catch_warnings():
        warnings.simplefilter("error")
        step()
        with pytest.raises(RuntimeWarning):
            step()
    assert x.tolist() == [np.inf] * 2
