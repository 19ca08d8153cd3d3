"""What holds in and around a compiled loop: checks, guards, costs, and what is refused."""

import functools
import numbers
import operator

import numpy as np
import pytest
import torch
from interpreted import interpreted
from loop_programs import PROGRAMS, REFERENCE, leaves
from mirror import assert_same, twins
from modes import assert_close, every_mode, leaf, run

import compiled_grad as cg
from compiled_grad import ir
from compiled_grad.passes.emit.module import emit
from compiled_grad.passes.emit.nest import Nest
from compiled_grad.passes.pipeline import lower
from compiled_grad.passes.target import AVX2
from compiled_grad.utils.checkpoint import checkpoint


def test_a_bad_index_in_a_late_iteration_names_its_line_and_changes_nothing():
    @cg.compile
    def fill(y, order):
        def step(t):
            y[t] = 1
            y[order[t]] += 1

        cg.fori_loop(0, 3, step)

    y = cg.zeros(4)
    with pytest.raises(IndexError, match=r"(?s)index 7 is out of bounds.*y\[order\[t\]\] \+= 1"):
        fill(y, cg.tensor([0, 7, 9]))
    assert y.tolist() == [0, 0, 0, 0]
    fill(y, cg.tensor([0, 0, -1]))
    assert y.tolist() == [3, 1, 1, 1]


def test_a_loop_without_a_bound_runs_and_ends_after_a_failed_check():
    def collatz(start, table):
        def body(n, steps):
            return cg.where(n % 2 == 0, n // 2, 3 * n + 1), steps + 1

        return cg.while_loop(lambda n, _: n != 1, body, (table[start], 0))[1]

    compiled, table = cg.compile(collatz), cg.tensor([0, 27, 1, 0])
    assert [compiled(cg.tensor(i), table).item() for i in (1, 2)] == [111, 0]
    with pytest.raises(IndexError):
        compiled(cg.tensor(4), table)  # clamped, it would start at 0 and never end


@pytest.mark.parametrize("compile", [cg.compile, lambda f: f], ids=["compiled", "uncompiled"])
def test_running_into_the_bound_is_an_error(compile):
    halve = compile(lambda x: cg.while_loop(lambda x: x > 1, lambda x: x / 2, x, max_steps=3))
    assert halve(cg.tensor(8.0)).item() == 1
    with pytest.raises(RuntimeError, match="still holds after max_steps=3"):
        halve(cg.tensor(9.0))


@pytest.mark.parametrize("mode", ["inside", "outside"])
def test_backward_through_a_loop_without_a_bound_says_so(mode):
    with pytest.raises(cg.Error, match=r"(?s)no bound.*cg\.while_loop.*max_steps"):
        run(mode, lambda x: cg.while_loop(lambda x: x > 1, lambda x: x / 2, x * x), leaf())


def test_bounds_may_be_tensors():
    total = cg.compile(lambda a, b: cg.fori_loop(a, b, lambda t, s: s + t * t, 0))
    assert [total(*map(cg.tensor, x)).item() for x in [(2, 5), (-2, 1), (5, 2)]] == [29, 5, 0]


def test_a_branch_that_is_not_taken_checks_and_writes_nothing():
    @cg.compile
    def bump(y, i):
        cg.cond(i < 3, lambda: y.index_fill_(0, i, 5).sum(), lambda: y.sum())

    y = cg.zeros(3)
    for i in (9, 1):
        bump(y, cg.tensor(i))
    assert y.tolist() == [0, 5, 0]


@interpreted()
def test_each_iteration_draws_what_it_would_uncompiled():
    def walk():
        return cg.scan(lambda x, _: (x + cg.randn(2), x), cg.zeros(2), length=4)[1]

    expected = walk()
    cg.manual_seed(0)
    assert_close(cg.compile(walk)(), expected)
    assert len(np.unique(np.diff(expected.numpy(), axis=0).round(4))) == 6


@pytest.mark.parametrize("order", ["zero first", "zero last", "accumulate"])
@interpreted()
def test_training_steps_in_a_loop(order):
    def train(T, model, optimizer, x):
        def step(t):
            if order == "zero first":
                optimizer.zero_grad()
            model(x[t]).pow(2).mean().backward()
            if order != "accumulate":
                optimizer.step()
            if order == "zero last":
                optimizer.zero_grad()

        T.fori_loop(0, 3, step)

    ours, theirs = twins(lambda T: T.nn.Sequential(T.nn.Linear(2, 3), T.nn.BatchNorm1d(3), T.nn.Tanh()))
    x = np.random.default_rng(0).standard_normal((3, 4, 2))
    optimizers = [T.optim.SGD(m.parameters(), 0.1, momentum=0.9) for T, m in [(cg, ours), (torch, theirs)]]
    compiled = cg.compile(lambda x: train(cg, ours, optimizers[0], x))
    for _ in range(2):
        compiled(cg.tensor(x))
        train(REFERENCE, theirs, optimizers[1], torch.tensor(x))
        assert_same(*([*m.state_dict().values(), *(p.grad for p in m.parameters())] for m in (ours, theirs)))


@every_mode
@interpreted()
def test_overwrites_are_refused_only_where_an_iteration_destroys_what_backward_needs(mode):
    def program(x, distance):
        y = x * 1
        cg.fori_loop(1, 4, lambda t: y.__setitem__(t, y[t + distance].sin()))
        return y.sum()

    run(mode, lambda x: program(x, -1), leaf(5), on_overwrite="error")
    with pytest.raises(RuntimeError, match=r"(?s)saved here.*overwritten here.*needed here"):
        run(mode, lambda x: program(x, 1), leaf(5), on_overwrite="error")


@interpreted()
def test_a_pending_backward_sees_the_values_that_its_loop_saw():
    x, w = leaves(cg)
    loss = cg.compile(lambda x, w: PROGRAMS["history_buffer"](cg, x, w))(x, w)
    theirs = leaves(torch)
    PROGRAMS["history_buffer"](REFERENCE, *theirs).backward()
    with cg.no_grad():
        w.zero_()
    loss.backward()
    assert_same([x.grad, w.grad], [x.grad for x in theirs])


def _work(graph):
    """The points of all the kernels that a call runs."""
    bodies = [(node, node.attrs["body"]) for node in graph.nodes if "body" in node.attrs]
    return sum(node.attrs["times"] * _work(x) if node.op == "loop" else Nest(x).points for node, x in bodies)


@pytest.mark.parametrize("form", ["captured", "carried", "run-time index", "in a branch"])
def test_no_iteration_copies_a_buffer(form):
    def step(x, w):
        y, places = x * 1, cg.arange(len(x)).flip(0)

        def iteration(t, y):
            t = places[t] if form == "run-time index" else t

            def write():
                y[t] = (y[t - 1] * w).tanh()

            cg.cond(w.sum() > 0, write, lambda: None) if form == "in a branch" else write()
            return y

        if form == "carried":
            y = cg.fori_loop(1, len(x), iteration, y)
        else:
            cg.fori_loop(1, len(x), lambda t: iteration(t, y))
        (y * y).sum().backward()

    short, long = (lower(cg.trace(step, leaf(n, 8), leaf(8)), AVX2) for n in (100, 1000))
    assert len(long.nodes) <= len(short.nodes) + 4
    assert _work(long) < 11 * _work(short)


def test_backward_saves_only_what_an_iteration_destroys():
    def step(x, w, distance):
        y = x * 1
        cg.fori_loop(1, 99, lambda t: y.__setitem__(t, y[t + distance] * w))
        y.sum().backward()

    def tapes(distance):
        graph = cg.trace(step, leaf(100, 8), leaf(8), distance)
        return [node.type.shape for node in graph.nodes if node.op == "empty"]

    assert (tapes(-1), tapes(1)) == ([], [(98, 8)])


@interpreted()
def test_one_compile_serves_every_length():
    def make(T):
        return T.nn.LSTM(3, 4, bidirectional=True)

    ours, theirs = twins(make)
    traces = []

    def loss(T, model, x):
        y = model(x)[0] * 1
        T.fori_loop(1, x.shape[0], lambda t: y.__setitem__(t, y[t - 1].clone().sin() + y[t]))
        return (y * y).sum()

    def step(x):
        traces.append(None)
        return cg.autograd.grad(loss(cg, ours, x), [x, ours.weight_hh_l0])

    compiled = cg.compile(step, dynamic={"x": {0: "length", 1: "batch"}})
    for shape in [(4, 2, 3), (1, 1, 3), (7, 5, 3)]:
        x = torch.randn(shape, dtype=torch.float64, requires_grad=True)
        expected = torch.autograd.grad(loss(REFERENCE, theirs, x), [x, theirs.weight_hh_l0])
        assert_same(compiled(cg.tensor(x.detach().numpy(), requires_grad=True)), expected)
    assert len(traces) == 1


@interpreted()
def test_a_window_that_leaves_its_tensor_is_an_error():
    with pytest.raises(IndexError, match="index 2 is out of bounds for the start of 2 elements"):
        cg.compile(lambda x: cg.fori_loop(0, 3, lambda t: x.narrow(0, t, 2).add_(1)))(cg.ones(3))


@interpreted()
def test_a_pending_backward_guards_only_the_rows_that_its_loop_read():
    @cg.compile(on_overwrite="error")
    def countdown(rows, w):
        return cg.fori_loop(0, 3, lambda t, h: (h * rows[2 - t]).sin(), w).sum()

    rows, w = cg.ones(5, 2), leaf(2)
    losses = [countdown(rows[1:], w) for _ in range(2)]
    rows[::4] = 0
    losses[0].backward()
    rows[1] = 0
    with pytest.raises(RuntimeError, match=r"(?s)saved here.*rows\[1\] = 0"):
        losses[1].backward()


@interpreted()
@pytest.mark.filterwarnings("ignore:1 of 2 trainable")
def test_an_optimizer_that_is_made_in_the_trace_and_misses_a_gradient():
    def fit(T, x, rate):
        w, unused = (T.ones(3, dtype=x.dtype, requires_grad=True) for _ in range(2))
        optimizer = T.optim.Adam([w, unused], 0.1)

        def step(t):
            optimizer.zero_grad()
            ((x[t] @ w - rate) ** 2).backward()
            optimizer.step()

        T.fori_loop(0, 4, step)
        return w.detach()

    compiled = cg.compile(lambda x, rate: fit(cg, x, rate))
    for rate in (0.5, 1.5, 2.5):
        got = compiled(leaves(cg)[0].detach(), rate)
        assert_same(got, fit(REFERENCE, leaves(torch)[0].detach(), rate), 1e-7)


@pytest.mark.parametrize("written", [0, 1])
def test_a_loop_may_not_write_what_is_a_view_at_some_sizes(written):
    @cg.compile(dynamic={"x": {0: "n"}})
    def total(x):
        pair = [y := x * 1, y.T.contiguous()]
        return cg.fori_loop(0, 2, lambda t, s: s + pair[written].add_(1).sum() + pair[1 - written].sum(), 0.0)

    with pytest.raises(cg.Error, match="depends on a dynamic size"):
        total(cg.ones(3, 2))


def test_a_tensor_in_a_body_is_held_to_the_limit_on_elements():
    @cg.compile(dynamic={"x": {0: "n"}})
    def program(x):
        return cg.fori_loop(0, 2, lambda t, total: (x[:, None] * total * x).exp().sum(), cg.ones(()))

    with pytest.raises(cg.Error, match=r"at most 2,147,483,647 elements, and this is float32\[50000, 50000"):
        program(cg.zeros(50_000))


def test_a_dynamic_size_passes_for_an_int():
    @cg.compile(dynamic={"x": {0: "n"}})
    def kinds(x):
        assert [isinstance(x.shape[0], kind) for kind in (int, numbers.Integral, float)] == [
            True,
            True,
            False,
        ]
        return x

    cg.trace(kinds, cg.ones(2))


@every_mode
@interpreted()
def test_a_start_that_no_iteration_reads_keeps_no_gradient(mode):
    start, w = leaf(), leaf()
    run(mode, lambda: cg.fori_loop(0, 2, lambda t, h: w * t, start))
    assert (start.grad, w.grad.item()) == (None, 1)


@interpreted()
def test_a_window_fits_whenever_its_loop_has_an_iteration():
    @cg.compile(dynamic={"x": {1: "n"}})
    def pairs(x):
        cg.fori_loop(0, x.shape[1] - 1, lambda t: x[:, t : t + 2].add_(1))
        return x

    assert [pairs(cg.zeros(2, n))[1].tolist() for n in (3, 1)] == [[1, 2, 1], [0]]


def test_explain_looks_into_loops():
    def program(x, distance):
        y = x * 1
        cg.fori_loop(1, 4, lambda t: y.__setitem__(t, y[t + distance].sin()))
        return y

    kept, destroyed = (cg.explain(program, leaf(5, 2), distance) for distance in (-1, 1))
    assert "`sin` saves 2 elements of a float32[5, 2], 8 bytes an iteration" in kept
    assert "copies: none" in kept
    assert "borrows [0:3, :] of a float32[5, 2]" in kept
    assert "first copies 2 elements" in destroyed


@interpreted()
def test_why_no_grad_follows_each_carry():
    def shift(t, carry):
        return carry[1] * cut.detach(), carry[1] * late, carry[2] * apart

    late, cut, apart = leaf(), leaf(), leaf()
    loss = cg.compile(lambda: cg.fori_loop(0, 3, shift, (1.0, 1.0, 1.0)))()[0]
    assert "does reach" in cg.why_no_grad(loss, late)
    assert "detached" in cg.why_no_grad(loss, cut)
    assert "not computed from" in cg.why_no_grad(loss, apart)


def test_profile_times_a_loop_that_has_a_check():
    report = cg.profile(
        lambda x: cg.while_loop(lambda x: x > 1, lambda x: x.sqrt() / 2, x, max_steps=9), leaf() + 99
    )
    assert "kernels take" in report


@pytest.mark.slow("python")
@pytest.mark.parametrize("loop", ["python", "scan"])
def test_checkpoints_cut_the_memory_of_a_thousand_steps_to_a_tenth(loop):
    def repeat(times, step, h):
        if loop == "scan":
            return cg.scan(lambda h, _: (step(h), None), h, length=times)[0]
        return functools.reduce(lambda h, _: step(h), range(times), h)

    def peak(call):
        def step(h, w):
            repeat(25, lambda h: call(repeat, 40, lambda h: (h * w).sin(), h), h).sum().backward()

        return emit(lower(cg.trace(step, leaf(4096), leaf(4096)), AVX2), AVX2, "").scratch_bytes({})

    assert peak(checkpoint) < peak(operator.call) / 10


@interpreted()
@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_recurrent_modules_under_transforms(kind):
    ours, theirs = twins(lambda T: getattr(T.nn, kind)(2, 2))
    x = np.random.default_rng(0).standard_normal((2, 20, 2))

    @cg.compile
    def transformed(x):
        return cg.vmap(lambda y: cg.func.jvp(lambda y: ours(y)[0], (y,), (y,)))(x)

    each = [torch.autograd.functional.jvp(lambda y: theirs(y)[0], y, y) for y in torch.tensor(x)]
    assert_same(transformed(cg.tensor(x)), list(map(torch.stack, zip(*each))))


def _rebinds(x):
    def step(t):
        nonlocal x
        x = x * 2

    cg.fori_loop(0, 3, step)


def _counts(x):
    count = 0

    def step(t):
        nonlocal count
        count += 1
        x[t] = count

    cg.fori_loop(0, 3, step)


def _leaks(x):
    rows = []
    cg.fori_loop(0, 3, lambda t: rows.append(x[t] * 2))
    return sum(rows)


def _reads_its_list(x):
    seen = []
    cg.fori_loop(0, 3, lambda t: seen.append(None) or x.mul_(len(seen)))


def _sets_a_flag(x):
    taken = False

    def branch():
        nonlocal taken
        taken = True

    cg.cond(x[0] > 0, branch, lambda: None)


def _hooks(x):
    y = x.requires_grad_() * 1
    cg.fori_loop(0, 3, lambda t: y.register_hook(lambda g: g * t))


def _looks_back(x):
    w = x.detach().requires_grad_()
    cg.fori_loop(0, 3, lambda t, h: h * w + cg.autograd.grad((h * w).sum(), w)[0], x)


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (_rebinds, "Python runs only while tracing"),
        (_counts, "changes `count`"),
        (_leaks, "escaped|Python runs only while tracing"),
        (_reads_its_list, r"changes `seen\[0\]`"),
        (_sets_a_flag, "changes `taken`"),
        (lambda x: cg.cond(x[0] > 0, lambda d: d.clear(), lambda d: None, [{"a": 1}]), "changes `operands"),
        (_hooks, "cannot leave a hook"),
        (lambda x: cg.fori_loop(0, 3, lambda t: x.narrow(0, t, 4)), "length 4 does not fit"),
        (_looks_back, "through an earlier iteration"),
        (lambda x: cg.fori_loop(0, 3, lambda t, h: h[1:], x), r"got float32\[3\], and returned float32\[2\]"),
        (lambda x: cg.fori_loop(0, 3, lambda t, h: h + x[:t].sum(), x), "value"),
        (lambda x: cg.fori_loop(0, 3, lambda t, h: h if t > 1 else -h, x), "value"),
        (lambda x: cg.fori_loop(0, 3, lambda t: x.unsqueeze_(0)), "cannot change the shape"),
        (lambda x: cg.fori_loop(0, 3, lambda t: x.requires_grad_().add_(1)), "leaf"),
        (lambda x: cg.cond(x[0] > 0, lambda: x, lambda: (x, x)), "must return the same"),
        (lambda x: cg.cond(x > 0, lambda: x, lambda: x), "must be one element"),
        (lambda x: cg.scan(lambda h, row: h, x, x), "must return a pair"),
        (lambda x: cg.scan(lambda h, row: (h, h), x, (x, x[1:])), r"one length.*\[3, 2\]"),
    ],
)
def test_refusals(program, message):
    with pytest.raises(cg.Error, match=message) as caught:
        cg.trace(program, cg.ones(3))
    assert "test_loops.py" in str(caught.value)


@pytest.mark.parametrize("name", ["nested", "halving", "windows_and_countdown"])
def test_the_text_form_reads_back(name):
    graph = cg.trace(lambda x, w: cg.autograd.grad(PROGRAMS[name](cg, x, w), (x, w)), *leaves(cg))
    again = ir.parse(str(graph))
    arguments = [x.detach().numpy().copy() for x in leaves(cg)]
    theirs = leaves(torch)
    expected = torch.autograd.grad(PROGRAMS[name](REFERENCE, *theirs), theirs)
    assert_same(list(map(torch.tensor, ir.interpret(again, *arguments))), expected)


def test_an_exported_loop_has_a_backward(tmp_path):
    x, w = leaves(cg)
    functions = {"f": (lambda x, w: PROGRAMS["halving"](cg, x, w), (x, w))}
    cg.export(tmp_path / "m.vmfb", functions, grad=["f"])
    module, theirs = cg.load_module(tmp_path / "m.vmfb"), leaves(torch)
    loss = PROGRAMS["halving"](REFERENCE, *theirs)
    loss.backward()
    np.testing.assert_allclose(module.f(x.detach().numpy(), w.detach().numpy()), loss.item())
    for got, expected in zip(module.f_backward(np.ones(())).values(), theirs):
        np.testing.assert_allclose(got, expected.grad.numpy())
