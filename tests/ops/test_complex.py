"""Complex tensors beyond single ops: each program runs in PyTorch too, and must give the same."""

import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from interpreted import interpreted

import compiled_grad as cg


def numbers(*shape, seed=0):
    real, imag = np.random.default_rng(seed).standard_normal((2, *shape))
    return np.asarray(real + 1j * imag, np.complex64)


def leaves(T):
    """Two complex tensors and a real one."""
    arrays = numbers(3, 4), numbers(3, 4, seed=1), numbers(3, 4, seed=2).real
    return [T.tensor(x, requires_grad=True) for x in arrays]


def assert_same(ours, theirs, tolerance=2e-5):
    if isinstance(theirs, tuple | list):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair, tolerance)
    elif theirs is None:
        assert ours is None
    else:
        ours, theirs = (x if isinstance(x, np.ndarray) else x.numpy(force=True) for x in (ours, theirs))
        np.testing.assert_allclose(ours, theirs, tolerance, tolerance, strict=True)


def writes_through_parts(T, z, w, x):
    y = z * w
    held = y[1]
    y.real[1:] *= x[1:]
    y.imag[:, 0] = x[:, 1].sin()
    y.imag += x
    T.view_as_real(y)[0, :, 1].exp_()
    return y, held


def writes_through_a_complex_view(T, z, w, x):
    reals = x * 2
    T.view_as_complex(reals.view(3, 2, 2)).mul_(z[:, :2].clone())[0] += 1j
    return reals, T.view_as_complex(reals.view(6, 2))


def indexes_and_masks(T, z, w, x):
    y = z.clone()
    y[T.tensor([0, 2]), 1:] = w[:2, :3]
    y[x > 0] = 2 - 1j
    y[x < -0.5] *= 1j
    y[..., -1] = x[:, 0]
    return y[[2, 0, 2]].T.reshape(-1), y[x > 0].sum() + w[x < 0].abs().mean()


def mixes_dtypes(T, z, w, x):
    return 1j * x + z / w**2, T.where(x > 0, z, 0) @ w.mH, (z.cdouble() * x).cfloat(), T.polar(x.abs(), x)


def has_a_hook(T, z, w, x):
    y = z * x
    y.register_hook(lambda g: g * 1j)
    return (y * w,)


def has_a_function(T, z, w, x):
    class Scaled(T.autograd.Function):
        @staticmethod
        def forward(ctx, z, x):
            ctx.save_for_backward(z, x)
            ctx.turned = z * 1j
            return z * z * x, z.abs()

        @staticmethod
        def backward(ctx, g, h):
            z, x = ctx.saved_tensors
            turned = ctx.turned if T is cg else z * 1j  # which in PyTorch has no second derivative
            return g * (-2j * turned * x).conj() + h * z.sgn(), (g * (z * z).conj()).real

    return Scaled.apply(z + w, x)


def differentiates_twice(T, z, w, x):
    (g,) = T.autograd.grad(has_a_function(T, z, w, x)[0].exp().abs().log().sum(), z, create_graph=True)
    return (g,)


def maps(T, z, w, x):
    return T.vmap(lambda a, b: (T.fft.fft(a * w[0]) * b, a.imag, a[::2]), (0, 0), -1)(z, x)


def transforms(T, z, w, x):
    gradient = T.func.grad(lambda a: (a * w).sin().abs().sum())(z)
    value, tangent = T.func.jvp(lambda a, b: (a * b).exp().conj(), (z, x), (w, x))
    return gradient, value, tangent, *T.func.vjp(lambda a: a * z, w)[1](z)


def loops(T, z, w, x):
    def step(state, row):
        return state * w[0].sgn() + row, state.conj()

    total = T.zeros(4, dtype=T.cfloat)
    if T is cg:
        state, rows = cg.scan(step, z[0], z)
        cg.fori_loop(0, 3, lambda t: total.add_(w[t] * (1j * t).exp()))
        return state, rows, total, cg.cond(x.sum() > 99, lambda: z, lambda: z * w)
    state, rows = z[0], []
    for t, row in enumerate(z):
        state, y = step(state, row)
        rows.append(y)
        total += w[t] * complex(np.exp(1j * t))
    return state, T.stack(rows), total, z * w


def checkpoints(T, z, w, x):
    return (T.utils.checkpoint.checkpoint(lambda a: (a * w).tanh(), z, use_reentrant=False),)


PROGRAMS = [writes_through_parts, writes_through_a_complex_view, indexes_and_masks, mixes_dtypes, has_a_hook]
PROGRAMS += [has_a_function, differentiates_twice, maps, transforms, loops, checkpoints]
QUICK = {indexes_and_masks: True, has_a_function: False, loops: True}  # with where backward runs


def backward(results):
    sum(
        (y * (0.5 + 0.25j * n)).cos().real.sum() * 1e-2 for n, y in enumerate(map(squashed, results))
    ).backward()
    return results


def squashed(y):
    return y / (1 + y.detach().abs())


def expected(program):
    import torch.utils.checkpoint

    given = leaves(torch)
    return backward(program(torch, *given)), [x.grad for x in given]


@pytest.mark.parametrize("program", PROGRAMS)
def test_uncompiled(program):
    given = leaves(cg)
    assert_same((backward(program(cg, *given)), [x.grad for x in given]), expected(program))


@pytest.mark.parametrize(
    ("program", "is_inside"),
    [
        pytest.param(program, is_inside, marks=[] if QUICK.get(program) == is_inside else pytest.mark.slow)
        for program in PROGRAMS
        for is_inside in (True, False)
    ],
)
def test_compiled(program, is_inside):
    def run(*given):
        results = program(cg, *given)
        return backward(results) if is_inside else results

    given = leaves(cg)
    results = cg.compile(run)(*given)
    assert_same((results if is_inside else backward(results), [x.grad for x in given]), expected(program))


def test_a_compiled_function_tells_complex_numbers_from_their_pairs():
    square, z = cg.compile(lambda x: x * x), cg.tensor([1 + 2j])
    for _ in range(4):
        assert square(z).tolist() == [-3 + 4j]
    assert square(cg.view_as_real(z).clone()).tolist() == [[1, 4]]


def test_a_dynamic_axis_counts_from_the_last_that_the_user_sees():
    total = cg.compile(lambda z: (z * z).sum(-1), dynamic={"z": {-1: "n"}})
    for size in (3, 5):
        assert_same(total(cg.tensor(z := numbers(2, size))), (z * z).sum(-1))


def test_gradcheck_finds_a_missing_conjugate():
    class Square(cg.autograd.Function):
        forward = staticmethod(lambda ctx, z: ctx.save_for_backward(z) or z * z)
        backward = staticmethod(lambda ctx, g: 2 * g * ctx.saved_tensors[0])

    z = cg.tensor(numbers(3), cg.cdouble, requires_grad=True)
    assert cg.autograd.gradcheck(cg.acos, z) and cg.autograd.gradgradcheck(cg.sqrt, z)
    assert not cg.autograd.gradcheck(Square.apply, z, raise_exception=False)


@pytest.mark.parametrize("is_compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_equal_eigenvalues_get_independent_vectors(is_compiled):
    unitary = np.linalg.qr(numbers(2, 5, 5))[0]
    a = (unitary * np.float32([1, 1, 1, 2, 2]) @ unitary.conj().mT).astype(np.complex64)

    def decompose(a):
        return *cg.linalg.eigh(a), cg.linalg.det(a + 1j)

    values, vectors, det = (
        x.numpy() for x in (cg.compile(decompose) if is_compiled else decompose)(cg.tensor(a))
    )
    assert_same([vectors * values[:, None] @ vectors.conj().mT, det], [a, np.linalg.det(a + 1j)])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["eigh", "eig", "det", "slogdet", "svd", "svdvals", "qr", "lu", "cholesky"])
def test_second_derivatives_of_linear_algebra(name):
    def decompose(z):
        return getattr(cg.linalg, name)(z @ z.mH if name in ("eigh", "cholesky") else z)

    z = cg.tensor(numbers(2, 2), cg.cdouble, requires_grad=True)
    assert cg.autograd.gradcheck(decompose, z) and cg.autograd.gradgradcheck(decompose, z)


@pytest.mark.parametrize("hermitian", [False, True])
def test_ldl_with_blocks_of_two(hermitian):
    def solve(T):
        a = numbers(3, 6, 6) * np.float32(1 - 0.99 * np.eye(6))
        factors = T.linalg.ldl_factor(T.tensor(a), hermitian=hermitian)
        assert (factors.pivots < 0).any()
        return *factors, T.linalg.ldl_solve(*factors, T.tensor(numbers(3, 6, 2)), hermitian=hermitian)

    with interpreted(passes=False):
        assert_same([solve(cg), cg.compile(lambda: solve(cg))()], [solve(torch)] * 2, 1e-4)


def test_reflections_of_a_matrix_with_reduced_columns():
    a = numbers(5, 4)
    a[1:, 0], a[0, 0], a[2:, 1], a[:, 2] = 0, 2, 0, 0
    ours, theirs = ((*(f := T.geqrf(T.tensor(a))), T.orgqr(*f)) for T in (cg, torch))
    assert_same(ours, theirs)


def test_functions_that_the_database_compares_only_in_part():
    def run(T):
        z, w, x = given = leaves(T)
        F, far = T.nn.functional, (z + 200).logaddexp(w + 200) - 200
        results = [F.tanhshrink(z), z.ldexp(w), z.ldexp(x.detach()), far, F.fold(z[:2], (2, 4), (2, 1))]
        return backward(results), [x.grad for x in given]

    assert_same(run(cg), run(torch), 1e-4)


def test_a_function_that_runs_in_python():
    class Solve(cg.autograd.Function):
        @staticmethod
        def forward(ctx, b):
            return cg.tensor(np.linalg.solve(a.numpy(), b.numpy()))

        @staticmethod
        def backward(ctx, g):
            return cg.tensor(np.linalg.solve(a.mH.numpy(), g.numpy()))

    a, ours, theirs = cg.tensor(numbers(3, 3)), leaves(cg)[0], leaves(torch)[0]
    found = cg.compile(lambda b: backward([Solve.apply(b * 1j)]))(ours)
    wanted = backward([torch.linalg.solve(torch.tensor(a.numpy()), theirs * 1j)])
    assert_same([found, ours.grad], [wanted, theirs.grad])


@pytest.mark.parametrize("name", ["tanh", "sigmoid", "sinc", "expm1", "log1p", "reciprocal"])
def test_gradients_at_right_angles(name):
    def run(T):
        z = T.tensor([1 + np.pi / 2 * 1j, 1e-3j, -0.5, 30 - np.pi * 1j], dtype=T.cdouble, requires_grad=True)
        return (y := getattr(T.nn.functional if name == "tanh" else T, name)(z)), T.autograd.grad(y, z, z)

    assert_same(run(cg), run(torch), 1e-9)


@pytest.mark.slow
def test_on_each_target(target):
    given = leaves(cg)
    results = cg.compile(lambda *given: backward(writes_through_parts(cg, *given)), target=target)(*given)
    assert_same((results, [x.grad for x in given]), expected(writes_through_parts))


@pytest.mark.slow
def test_the_command_line(tmp_path):
    def run(*arguments):
        command = [sys.executable, "-m", "compiled_grad", "run", *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout

    (tmp_path / "f.py").write_text("def square(z):\n    return z * z\n")
    (tmp_path / "f.cg").write_text(str(cg.trace(cg.fft.fft, cg.zeros(2, dtype=cg.cfloat))))
    assert run("f.py:square", "-i", "2xc64=1+2j -1j").split("=", 1)[1].endswith("-3+4j -1-0j\n")
    assert run("f.cg", "-i", "2xc64=1+2j -1j").endswith("2x2xf32=[1 1][1 3]\n")


@pytest.mark.parametrize("name", ["sqrt", "log", "asin", "acos", "acosh", "asinh", "atan", "atanh"])
def test_the_sign_of_zero_picks_the_side_of_a_cut(name):
    z = np.array([complex(a, b) for x in (-3, 3) for y in (0.0, -0.0) for a, b in ((x, y), (y, x))])
    assert_same(getattr(cg, name)(cg.tensor(z)), getattr(np, name)(z), 1e-12)


@pytest.mark.parametrize(
    "name",
    [
        "SGD",
        "Adam",
        "AdamW",
        "Adamax",
        "NAdam",
        "RAdam",
        "Adagrad",
        "Adadelta",
        "RMSprop",
        "Rprop",
        "ASGD",
        "LBFGS",
    ],
)
def test_optimizers(name):
    def train(T):
        z, w, _ = leaves(T)
        optimizer = getattr(T.optim, name)([z], lr=0.05, **{"momentum": 0.9} if name == "SGD" else {})

        def closure():
            optimizer.zero_grad()
            (loss := (z * w.detach() - 1j).abs().square().sum()).backward()
            return loss

        step = cg.compile(optimizer.step) if T is cg and name == "Adam" else optimizer.step
        for _ in range(3):
            step(closure)
            optimizer.load_state_dict(optimizer.state_dict())
        return z, [x for _, x in sorted(optimizer.state[z].items()) if T.is_tensor(x) and x.ndim == 2]

    assert_same(train(cg), train(torch), 1e-3 if name == "LBFGS" else 2e-5)


@pytest.mark.parametrize(
    "call",
    [
        lambda z: z < 1,
        lambda z: z.max(),
        lambda z: z.sort(),
        lambda z: z.relu(),
        lambda z: z.floor(),
        lambda z: z % 2,
        lambda z: z.real.clamp(max=1j),
        lambda z: cg.nn.functional.mse_loss(z, z),
        lambda z: cg.nn.functional.layer_norm(z, (4,)),
        lambda z: cg.special.erf(z),
        lambda z: cg.arange(3, dtype=cg.cfloat),
        lambda z: cg.func.jacrev(cg.exp)(z),
        lambda z: z.sum().backward(),
        lambda z: z.real.half() * 1j,
        lambda z: z.detach().real.add_(1j),
        lambda z: z.real.imag,
        lambda z: cg.tensor([1j], dtype=cg.float32),
    ],
)
def test_what_has_no_answer_is_refused_at_its_line(call):
    with pytest.raises(cg.Error, match=r"(?s)complex.*test_complex\.py"):
        call(leaves(cg)[0])


def test_a_cast_to_real_warns():
    with pytest.warns(UserWarning, match="discards the imaginary part"):
        assert cg.tensor([1 + 2j]).float().tolist() == [1]


def test_an_array_as_a_compiled_functions_argument():
    def run(z):
        return z.conj() * z.real + z.imag * abs(z) + z.std() + z.dot(z) * z.real.dot(z) + z.sum()

    with interpreted():
        assert_same(cg.compile(run)(numbers(3)), run(numbers(3)))


def test_numpy_and_dlpack_share_memory():
    array = numbers(3, 4)[:, ::2]
    z = cg.from_numpy(array)
    z.imag.zero_()
    z.numpy()[0] = 1j
    torch.from_dlpack(z)[1] = 2j
    assert array.imag.tolist() == z.imag.tolist() == [[1, 1], [2, 2], [0, 0]]
    assert complex(z[0, 0]) == z[1, 1].item() / 2 == 1j


@pytest.mark.parametrize(
    "data", [[1 + 2j, -30.5 - 4j], 1j, numbers(2, 9), numbers(2).astype(complex), [complex("nan+1j")]]
)
def test_printing(data):
    assert repr(cg.tensor(data)) == repr(torch.tensor(data)).replace("torch", "compiled_grad")


def test_files_and_copies(tmp_path):
    import safetensors.torch

    z = cg.nn.Parameter(cg.tensor(numbers(3, 4)).T)
    cg.save({"z": z, "pairs": cg.view_as_real(z), "wide": z.cdouble(), "root": 1j}, tmp_path / "all")
    loaded = cg.load(tmp_path / "all")
    assert_same([loaded["z"], loaded["pairs"], loaded["wide"]], [z, cg.view_as_real(z), z.cdouble()], 0)
    assert loaded["root"] == 1j
    cg.save({"z": z}, tmp_path / "one")
    others = (
        pickle.loads(pickle.dumps(z)),
        copy.deepcopy(z),
        safetensors.torch.load_file(tmp_path / "one")["z"],
    )
    assert_same(others, [z] * 3, 0)


def test_an_exported_module(tmp_path):
    layer, x = cg.nn.Linear(4, 2, dtype=cg.cfloat), numbers(3, 4)

    def predict(x, scale):
        return layer(x) * scale, x.abs()

    example = cg.tensor(x, requires_grad=True), cg.tensor(2.0)
    cg.export(
        tmp_path / "m.vmfb",
        {"predict": (predict, example)},
        grad=["predict"],
        cpu="host",
        weights=tmp_path / "first.safetensors",
    )
    module, theirs = cg.load_module(tmp_path / "m.vmfb"), torch.nn.Linear(4, 2, dtype=torch.cfloat)
    module.load_state({name: x.numpy() for name, x in theirs.state_dict().items()})
    results = theirs(given := torch.tensor(x, requires_grad=True)) * 2, given.abs()
    seeds = numbers(3, 2), x.real.copy()
    torch.autograd.backward(results, list(map(torch.tensor, seeds)))
    assert_same(module.predict(x, 2.0), results)
    found = module.predict_backward(*seeds)
    assert_same([found["x"], found["weight"]], [given.grad, theirs.weight.grad])
    module.save_state(tmp_path / "state")
    assert_same(cg.load(tmp_path / "state")["bias"], theirs.bias)
    assert_same(cg.load_module(tmp_path / "m.vmfb", weights=tmp_path / "state").predict(x, 2.0), results)
    with pytest.raises(cg.Error, match=r"must be complex64\[3, 4\], and is float32"):
        module.predict(x.real, 2.0)


class Rotary(torch.nn.Module):
    """Llama's rotation of pairs, and a filter."""

    def __init__(self):
        super().__init__()
        self.filter = torch.nn.Parameter(torch.tensor(numbers(3)))
        self.turns = torch.polar(torch.ones(3, 2), torch.arange(6.0).view(3, 2))

    def forward(self, x):
        x = torch.view_as_real(torch.view_as_complex(x.float().reshape(3, -1, 2)) * self.turns).flatten(1)
        spectrum = torch.ops.aten._fft_c2c(torch.fft.rfft(x) * self.filter, [0], 1, False).conj()
        return torch.ops.aten._fft_c2r(
            spectrum + torch.ops.aten._fft_r2c(x, [1], 2, True), [0, 1], 2, 4
        ), spectrum


@pytest.mark.parametrize(
    "way", ["imported", *(pytest.param(x, marks=pytest.mark.slow) for x in ("compiled", "backend"))]
)
def test_a_model_of_pytorchs(way):
    from compiled_grad.pytorch.backend import backend

    theirs, x = Rotary(), numbers(3, 4).real.copy()
    if way == "backend":
        ours = Rotary()
        results = torch.compile(ours, backend=backend)(torch.tensor(x))
    else:
        ours = cg.from_torch(theirs)
        results = (cg.compile(ours) if way == "compiled" else ours)(cg.tensor(x))
    assert_same(
        [backward(results), ours.filter.grad], [backward(theirs(torch.tensor(x))), theirs.filter.grad]
    )
