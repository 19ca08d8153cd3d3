"""Functions that need the values of their tensors, which compiled code calls in Python."""

import gc
import weakref

import numpy as np
import pytest
import scipy.linalg
import scipy.optimize
import scipy.sparse
import scipy.sparse.linalg
from interpreted import interpreted
from modes import assert_close, every_mode, leaf, run

import compiled_grad as cg
from compiled_grad.autograd import Function
from compiled_grad.utils.checkpoint import checkpoint

CALLS = []


class Solve(Function):
    """Keeps a factorization that only Python can hold."""

    @staticmethod
    def forward(ctx, A, b):
        CALLS.append("forward")
        ctx.factors = scipy.sparse.linalg.splu(scipy.sparse.csc_array(A.numpy()))
        ctx.x = ctx.factors.solve(b.numpy())
        return cg.from_numpy(ctx.x)

    @staticmethod
    def backward(ctx, g):
        CALLS.append("backward")
        adjoint = ctx.factors.solve(g.numpy(), "T")
        return cg.from_numpy(-np.outer(adjoint, ctx.x)), cg.from_numpy(adjoint)


class Sine(Function):
    """Has derivatives of any order."""

    @staticmethod
    def forward(ctx, x, phase=0.0):
        ctx.save_for_backward(x)
        ctx.phase = phase
        return cg.as_tensor(np.sin(x.numpy() + phase), dtype=x.dtype)

    @staticmethod
    def backward(ctx, g):
        return g * Sine.apply(*ctx.saved_tensors, ctx.phase + np.pi / 2), None


def system():
    return (leaf(3, 3, dtype=cg.float64).detach() + 4 * cg.eye(3)).requires_grad_(), leaf(3, dtype=cg.float64)


def implicit_steps(solve, A, b, checkpoints=None):
    def step(u, _):
        u = solve(A.T, u.tanh()) * 3
        return u, u[0]

    last, firsts = cg.scan(step, b * 2, length=5, checkpoints=checkpoints)
    return solve(A, last).sum() + firsts.sum()


@every_mode
@pytest.mark.parametrize("checkpoints", [None, pytest.param(2, marks=pytest.mark.slow)])
def test_a_scipy_solver_in_a_loop(mode, checkpoints):
    ours, theirs = system(), system()
    loss = run(mode, lambda A, b: implicit_steps(Solve.apply, A, b, checkpoints), *ours)
    expected = run("uncompiled", lambda A, b: implicit_steps(cg.linalg.solve, A, b), *theirs)
    for actual, wanted in zip((loss, *(x.grad for x in ours)), (expected, *(x.grad for x in theirs))):
        assert_close(actual, wanted, 1e-12)


def test_an_uncompiled_loop_with_checkpoints_is_the_first_to_meet_a_function():
    calls = []

    class Double(Function):
        @staticmethod
        def forward(ctx, x):
            calls.append(None)
            return cg.from_numpy(x.numpy() * 2)

        @staticmethod
        def backward(ctx, g):
            return g * 2

    x = cg.ones(2, requires_grad=True)
    y = cg.fori_loop(0, 5, lambda t, u: Double.apply(u), x, checkpoints=2)
    assert (y.tolist(), len(calls)) == ([32, 32], 5)
    y.sum().backward()
    assert x.grad.tolist() == [32, 32]
    with pytest.raises(RuntimeError, match="changes `calls`"):
        cg.fori_loop(0, 5, lambda t, u: calls.append(None) or Double.apply(u), x, checkpoints=2)


def test_each_call_runs_forward_and_backward_once_and_traces_nothing():
    traces = []

    @cg.compile
    def solved(A, b):
        traces.append(None)
        return Solve.apply(A, b).sum()

    A, b = system()
    solved(A, b).backward()
    CALLS.clear()
    before, b.grad = len(traces), None
    solved(A, b).backward()
    assert (CALLS, len(traces)) == (["forward", "backward"], before)
    first, second = solved(A, b), solved(2 * A, b)  # only the last call's history is kept
    (first + second).backward()
    assert_close(b.grad, 2.5 * np.linalg.solve(A.detach().numpy().T, np.ones(3)), 1e-12)


def test_an_exception_comes_back_and_nothing_is_written():
    A, b = system()
    optimizer, steps = cg.optim.SGD([b], lr=1.0), cg.zeros(())

    @cg.compile
    def train(A):
        steps.add_(1)
        optimizer.zero_grad()
        cg.fori_loop(0, 3, lambda t, u: Solve.apply(A, u), b).sum().backward()
        optimizer.step()

    train(A.detach())
    before = b.tolist()
    CALLS.clear()
    with pytest.raises(RuntimeError, match="Factor is exactly singular") as caught:
        train(cg.zeros_like(A))
    assert type(caught.value) is RuntimeError and caught.traceback[-1].name == "splu"
    assert (b.tolist(), steps.item(), CALLS) == (before, 1, ["forward"])
    train(A.detach())
    assert steps.item() == 2


@interpreted()
@every_mode
def test_only_the_backward_needs_python(mode):
    class Cube(Function):
        @staticmethod
        def forward(ctx, x, unused):
            ctx.square, ctx.factor = x * x, 3
            return ctx.square * x

        @staticmethod
        def backward(ctx, g):
            return cg.from_numpy(ctx.factor * ctx.square.numpy() * np.asarray(g)), None

    x = leaf(4)
    run(mode, lambda x: cg.fori_loop(0, 2, lambda t, y: Cube.apply(y, t), x).sum(), x)
    assert_close(x.grad, 9 * x**8)


@interpreted()
@pytest.mark.parametrize("forward", [lambda z: z * 2j, lambda z: cg.from_numpy(z.numpy() * 2j)])
def test_complex_tensors(forward):
    class Turn(Function):
        @staticmethod
        def forward(ctx, z):
            return forward(z)

        @staticmethod
        def backward(ctx, g):
            return cg.from_numpy(g.numpy() * -2j)

    z = cg.tensor([1 + 2j, 3j], requires_grad=True)
    run("inside", lambda z: Turn.apply(z).abs().square().sum(), z)
    np.testing.assert_allclose(z.grad.numpy(), [8 + 16j, 24j], 1e-6)


def test_transforms_and_higher_derivatives():
    def everything(sine, x, phase):
        f, func = (lambda x: sine(x * x, phase).sum()), cg.func
        batch = cg.stack([x, 2 * x])
        return (
            func.vmap(func.grad(f))(batch),
            func.grad(lambda x: func.grad(f)(x).square().sum())(x),
            func.jvp(f, (x,), (x,))[1],
            func.grad(lambda x: checkpoint(f, x))(x),
        )

    x, compiled = leaf(3, dtype=cg.float64).detach(), cg.compile(lambda *args: everything(Sine.apply, *args))
    for phase in (0.5, 1.5):
        expected = everything(lambda x, phase: (x + phase).sin(), x, phase)
        for results in (compiled(x, phase), everything(Sine.apply, x, phase)):
            for actual, wanted in zip(results, expected):
                assert_close(actual, wanted, 1e-12)


def test_numbers_indices_and_several_results():
    class Root(Function):
        @staticmethod
        def forward(ctx, a, t):
            root, info = scipy.optimize.brentq(lambda x: x ** (int(t) + 1) - float(a), 0, 9, full_output=True)
            return cg.tensor(root), None, cg.tensor(info.converged)

    @cg.compile
    def roots(a):
        return cg.scan(lambda _, t: (None, Root.apply(a, t)[::2]), None, cg.arange(3))[1]

    found, converged = roots(cg.tensor(8.0))
    assert_close(found, [8, 8**0.5, 2])
    assert converged.tolist() == [True] * 3


class Scaled(Function):
    @staticmethod
    def forward(ctx, x, solver):
        solver.calls += 1
        return cg.from_numpy(x.numpy() * solver.factor * solver.weight.numpy())


class Solver:
    def __init__(self, factor):
        self.factor, self.weight, self.calls = factor, cg.ones(2), 0


@interpreted()
def test_it_sees_the_objects_of_this_call_and_the_writes_before_it():
    @cg.compile
    def scaled(x, solver):
        solver.weight += 1
        return Scaled.apply(x, solver)

    first, second, x = Solver(2), Solver(10), cg.ones(2)
    assert [scaled(x, solver)[0].item() for solver in (first, second, first)] == [4, 20, 6]
    first.factor = 5
    assert (scaled(x, first)[0].item(), first.calls, second.calls) == (20, 3, 1)


@interpreted()
def test_another_packages_object_may_tidy_itself_up():
    class Halve(Function):
        @staticmethod
        def forward(ctx, A, b):
            return cg.from_numpy(scipy.sparse.linalg.spsolve(A, b.numpy()))  # which sorts A's indices

    A = scipy.sparse.csr_array(([1.0, 2.0, 2.0], [1, 0, 1], [0, 2, 3]))
    solved = cg.compile(lambda b: cg.fori_loop(0, 1, lambda t, b: Halve.apply(A, b), b), check=True)
    for _ in range(2):
        assert solved(cg.tensor([3.0, 2.0], dtype=cg.float64)).tolist() == [1, 1]


def test_outputs_like_gives_the_shapes_at_dynamic_sizes():
    class Twice(Function):
        @staticmethod
        def outputs_like(x):
            return cg.cat([x, x])

        @staticmethod
        def forward(ctx, x):
            return cg.from_numpy(np.tile(x.numpy(), 2 if x[0] > 0 else 3))

        @staticmethod
        def backward(ctx, g):
            return g.view(2, -1).sum(0)

    twice = cg.compile(lambda x: Twice.apply(x * x.abs()), dynamic={"x": {0: "n"}})
    for n in (2, 5):
        x = cg.full((n,), 3.0, requires_grad=True)
        (y := twice(x)).sum().backward()
        assert (y.tolist(), x.grad.tolist()) == ([9] * 2 * n, [12] * n)
    with pytest.raises(RuntimeError, match=r"returned \(float32\[15\]\), and was compiled for"):
        twice(-x)
    with pytest.raises(NotImplementedError, match="outputs_like"):
        cg.compile(lambda x: Sine.apply(x), dynamic={"x": {0: "n"}})(x)


class Careless(Function):
    @staticmethod
    def forward(ctx, x, how):
        return cg.from_numpy(how(x.numpy()))

    @staticmethod
    def backward(ctx, g):
        return g, None


def changes_the_solver(x, solver=Solver(2)):  # noqa: B008
    solver.factor = 3
    return Scaled.apply(x, solver)


def rebinds_a_variable(x):
    for k in range(2):
        x = Careless.apply(x, lambda a: a * k)  # noqa: B023
    return x


@interpreted()
@pytest.mark.parametrize(
    "function, message",
    [
        (lambda x, s: Careless.apply(x, lambda a: np.negative(a, out=a)), "writes to a tensor from outside"),
        (lambda x, s: Careless.apply(x, lambda a: a + cg.rand(2).numpy()), "draws random numbers"),
        (lambda x, s: Careless.apply(x, lambda a: a * s), "cannot capture `s`"),
        (lambda x, s: changes_the_solver(x), "changes `factor`"),
        (lambda x, s: rebinds_a_variable(x), "changes `k`"),
        (lambda x, s: Careless.apply(x, lambda a: a + np.random.rand(2)).sum().backward(), "other values"),
    ],
)
def test_what_would_go_wrong_is_refused(function, message):
    with pytest.raises(cg.Error, match=message) as caught:
        cg.compile(function)(leaf(2), 2.0)
    assert caught.value.places[0][0].file == __file__


def test_profile_names_it():
    assert "1 x Sine, in Python" in str(cg.profile(lambda x: Sine.apply(x), cg.ones(2)))


def test_export_refuses(tmp_path):
    with pytest.raises(NotImplementedError, match="`Sine` runs in Python, which an exported module cannot"):
        cg.export(tmp_path / "m.vmfb", {"f": (lambda x: Sine.apply(x), (cg.ones(2),))})
    assert list(tmp_path.iterdir()) == []


def test_a_gpu_refuses(target):
    if target != "cpu":
        with pytest.raises(NotImplementedError, match="`Sine` runs in Python, which a function on a GPU"):
            cg.compile(lambda x: Sine.apply(x), target=target)(cg.ones(2))


def test_a_model_with_a_callback_is_freed():
    solver = Solver(2)
    solver.step = cg.compile(lambda x, solver=solver: Scaled.apply(x, solver))
    assert solver.step(cg.ones(2)).tolist() == [2, 2]
    reference = weakref.ref(solver)
    del solver
    gc.collect()
    assert reference() is None


def test_a_functions_other_bases_hear_of_its_subclasses():
    names = []

    class Registered:
        def __init_subclass__(cls, name):
            names.append(name)

    class Square(Function, Registered, name="square"):
        pass

    assert names == ["square"]
