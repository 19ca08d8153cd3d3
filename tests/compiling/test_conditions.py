"""Python sees a tensor's value: that of a constant, through a guard, or in an assertion that is checked."""

import numpy as np
import pytest
import torch
from interpreted import interpreted
from mirror import assert_same, ours
from modes import Counted

import compiled_grad as cg
from compiled_grad.utils.checkpoint import checkpoint

pytestmark = pytest.mark.usefixtures("without_iree")


def counted(function, **options):
    """The compiled function, and a list with an item for each trace."""
    traces = []

    def traced(x, *others):
        traces.append(None)
        return function(x, *others)

    return cg.compile(traced, **options), traces


def plain(source, **names):
    """The function `f`, with its `assert`s as Python compiles them, and not as pytest rewrites them."""
    exec(source, names := {"cg": cg} | names)
    return names["f"]


def assert_differentiates_alike(program, *calls, traces=1):
    compiled, made = counted(lambda *xs: program(cg, *xs))
    for inputs in calls:
        theirs = [x.clone().requires_grad_(x.is_floating_point()) for x in map(torch.tensor, inputs)]
        mine = ours(theirs)
        results = compiled(*mine), program(torch, *theirs)
        for result in results:
            result.sin().sum().backward()
        assert_same([results[0], [x.grad for x in mine]], [results[1], [x.grad for x in theirs]], 1e-6)
    assert len(made) == traces


MATRIX = np.arange(9.0).reshape(3, 3)
OF_CONSTANTS = {
    "if": lambda T, x: x if T.eye(3).sum() > 2 else -x,
    "numbers": lambda T, x: x * T.arange(4).sum().item() + float(T.ones(2) @ T.ones(2)) + x[: T.tensor(1)],
    "lists": lambda T, x: x[T.arange(3).flip(0).tolist()],
    "after a write": lambda T, x: x * int(T.zeros(3).index_fill_(0, T.tensor([1]), 2).sum()),
    "selection": lambda T, x: (x[~T.eye(3, dtype=T.bool)] * 2).view(3, 2),
    "two selections": lambda T, x: x[T.ones(3, 3).tril() > 0] * x[T.ones(3, 3).triu() > 0],
    "nonzero": lambda T, x: x[T.eye(3).nonzero(as_tuple=True)] + x[T.arange(3) > 0, 1:].sum(1)[0],
    "unique": lambda T, x: x[T.tensor([2, 0, 2]).unique()].repeat_interleave(T.tensor([1, 2]), 0),
}


@pytest.mark.parametrize("name", OF_CONSTANTS)
def test_a_constant_has_its_value_while_tracing(name):
    assert_differentiates_alike(OF_CONSTANTS[name], [MATRIX], [-MATRIX])


GUARDED = {
    "all": lambda T, x, mask: x if (mask == 1).all() else x * mask,
    "item": lambda T, x, mask: x if mask.sum().item() / 2 >= len(mask) / 2 else x * mask,
    "bool item": lambda T, x, mask: x * [mask, 1][mask.bool().all().item()],
    "equal": lambda T, x, mask: x if T.equal(mask, T.ones_like(mask)) else x * mask,
    "int": lambda T, x, mask: x if int(mask.min()) else x * mask,
    "after a write": lambda T, x, mask: x * 2 if mask.sub_(1).any() else x,
}


@pytest.mark.parametrize("name", GUARDED)
def test_a_condition_on_an_argument_has_a_trace_for_each_answer(name):
    masks = [1, 1, 1], [1, 0, 1], [0, 0, 1], [1, 1, 1]
    assert_differentiates_alike(GUARDED[name], *([MATRIX, mask] for mask in masks), traces=2)


@pytest.mark.parametrize("check", [False, True])
def test_a_buffer_is_tested_as_it_was_before_each_call(check):
    step, total = cg.zeros((), dtype=cg.int64), cg.zeros(())

    def accumulate(x):
        step.add_(1)
        total.add_(x if step.item() % 3 else -total)
        return total * 1

    compiled, traces = counted(accumulate, check=check)
    assert [compiled(cg.tensor(1.0)).item() for _ in range(8)] == [1, 2, 0, 1, 2, 0, 1, 2]
    assert len(traces) == 2


def test_an_array_argument_is_tested_too():
    compiled = cg.compile(lambda x: x if x.sum() > 0 else -x)
    assert [compiled(np.array(x)).tolist() for x in ([2, -1], [-2, 1])] == [[2, -1], [2, -1]]


def test_a_repeated_call_sees_a_write_from_outside():
    flag = cg.ones(4)[2:3]
    compiled, x = cg.compile(lambda x: x + 1 if flag else x - 1), cg.zeros(())
    assert [compiled(x).item() for _ in range(4)] == [1] * 4
    flag.zero_()
    assert compiled(x).item() == -1


def test_a_condition_follows_a_dynamic_size():
    compiled, traces = counted(lambda x: x + 1 if x[1::2].sum() > 2 else -x, dynamic={"x": {0: "n"}})
    assert [compiled(cg.ones(n))[0].item() for n in (2, 6, 5, 9)] == [-1, 2, -1, 2]
    assert len(traces) == 2


def test_a_later_backward_has_its_own_guards():
    class Clip(cg.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * 1

        @staticmethod
        def backward(ctx, g):
            return g * 0 if (ctx.saved_tensors[0] * g).sum() > 3 else g

    compiled = cg.compile(lambda x: Clip.apply(x), dynamic={"x": {0: "n"}})
    for size, seed, expected in ((2, 1.0, 1), (4, 1.0, 0), (2, 2.0, 0), (5, 0.5, 0.5)):
        (compiled(x := cg.ones(size, requires_grad=True)) * seed).sum().backward()
        assert x.grad.tolist() == [expected] * size


BODIES = {
    "loop": lambda body, x: cg.fori_loop(0, 1, lambda _, y: cg.fori_loop(0, 3, lambda _, z: body(x), y), x),
    "cond": lambda body, x: cg.cond(x.sum() > 0, body, body, (x,)),
    "vmap": lambda body, x: cg.vmap(body)(x),
    "checkpoint": lambda body, x: checkpoint(body, x),
}


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("name", BODIES)
def test_a_body_tests_what_all_its_runs_share(name, compiled):
    def program(x, flag):
        sign = flag * 2 - 1
        return BODIES[name](lambda y: y * 2 if sign > 0 else y * y, x)

    program = cg.compile(program, disable=not compiled)
    for flag, expected in ((1, [2, 2]), (0, [2, 6]), (1, [2, 2])):
        program(x := cg.tensor([1.0, 3.0], requires_grad=True), cg.tensor(flag)).sum().backward()
        assert x.grad.tolist() == expected


def test_a_condition_may_come_from_a_large_op():
    sharp = cg.compile(lambda x: x if x.softmax(0).max() > 0.9 else -x)
    with interpreted():
        assert [sharp(cg.tensor([x, 0.0]))[0].item() for x in (5, 1)] == [5, -1]


LARGE = cg.zeros(1).expand(1 << 23)
UNKNOWN = [
    ("matrix product", lambda x: x if (x @ x).sum() > 0 else -x),
    ("more work", lambda x: x if LARGE.sum() > 0 else -x),
    ("only at run time", lambda x: x * x.sum().item()),
    ("only at run time", lambda x: x if x.sum().item() in {0, 1} else -x),
    ("only at run time", lambda x: x if float(x.sum()) > 0 else -x),
    ("iterations of a loop", lambda x: cg.fori_loop(0, 2, lambda t, y: y if t > 0 else -y, x)),
    ("iterations of fori_loop", lambda x: cg.fori_loop(0, 2, lambda t, y: y - 1 if y.sum() > 0 else y, x)),
    ("body of vmap", lambda x: cg.vmap(lambda row: row if row.sum() > 0 else -row)(x)),
]


@pytest.mark.parametrize(("reason", "function"), UNKNOWN)
def test_any_other_value_is_refused_at_its_line(reason, function):
    with pytest.raises(RuntimeError, match=f"needs a tensor's value.*{reason}") as caught:
        cg.compile(function)(cg.ones(2, 2))
    assert caught.value.places[-1][0] == (__file__, function.__code__.co_firstlineno)


def test_each_layer_may_test_an_argument_of_any_size():
    def layers(mask):
        return cg.ones(sum(bool((mask == 0).all()) for _ in range(30)))

    assert cg.trace(layers, cg.zeros(1 << 23, dtype=cg.bool)).outputs[0].type.size == 30


def test_a_boolean_buffer_selects_a_shape_and_is_guarded_only_then():
    mask = cg.tensor([True, False, True, False])
    (shaped, traces), (summed, one) = counted(lambda x: x[mask].view(-1, 1)), counted(lambda x: x[mask].sum())
    for expected in ([0, 2], [0, 1, 2]):
        assert shaped(cg.arange(4)).flatten().tolist() == expected
        assert summed(cg.arange(4)).item() == sum(expected)
        mask[1] = True
    assert (len(traces), len(one)) == (2, 1)


# Each holds if `y`, a product that no guard could watch, is positive.
ASSERTIONS = [
    "assert y > 0",
    "assert not y <= 0",
    "assert y > -9 and y > 0",
    "assert 0 < y.item() < 9",
    "assert abs(y.item() - 5) < 5",
    "assert (y > 0).item()",
    "assert bool(y > 0)",
    "assert cg.allclose(y, y.abs())",
    "assert all(z > 0 for z in (y * y, y))",
    "assert not any(z < 0 for z in (y * y, y))",
    "cg._assert(y > 0, 'negative')",
    "cg.vmap(lambda z: cg._assert(z > 0, 'negative') or z)(y[None])",
    "cg.fori_loop(0, 2, lambda t: cg._assert(y * t >= 0, 'negative'))",
]


@pytest.mark.parametrize("line", ASSERTIONS)
def test_an_assertion_is_checked_in_each_call_before_any_write(line):
    calls = cg.zeros(())
    compiled, traces = counted(plain(f"def f(x):\n calls.add_(1)\n y = x @ x.abs()\n {line}", calls=calls))
    for _ in range(2):
        with pytest.raises(AssertionError) as caught:
            compiled(-cg.ones(2))
        assert caught.value.places[0][0].line == 4
        compiled(cg.ones(2))
    assert (calls.item(), len(traces)) == (2, 1)


def test_an_assertion_that_needs_only_one_of_its_parts_is_a_guard():
    compiled = cg.compile(plain("def f(x):\n assert any(x > 0)\n assert x[0] > 0 or x[1] > 1"))
    compiled(cg.tensor([1, -1])), compiled(cg.tensor([-1, 2]))
    with pytest.raises(AssertionError):
        compiled(cg.tensor([-1, 1]))


def test_an_assertion_keeps_its_message():
    def loss(x, name="logits"):
        assert not (x @ x).isnan(), f"NaN in {name}: {x.max()}, {{detail}}"

    with pytest.raises(AssertionError, match=r"^NaN in logits: \{x.max\(\)\}, \{ detail \}\n"):
        cg.compile(loss)(cg.tensor([np.nan]))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("check", "error"),
    [
        (lambda x: cg._assert(x.sum() > 0, "too low"), AssertionError),
        (lambda x: cg._assert_async(x.sum() > 0, "too low"), RuntimeError),
        (lambda x: cg._check(x.size(0) > 1, lambda: "too low"), RuntimeError),
    ],
)
def test_the_functions_that_assert_raise_the_classes_that_pytorchs_do(check, error, compiled):
    check = cg.compile(check, dynamic={"x": {0: "n"}}, disable=not compiled)
    check(cg.ones(2))
    with pytest.raises(error, match="too low"):
        check(-cg.ones(1))


@pytest.mark.parametrize(
    "line",
    [
        "assert n <= 8, f'length {n}'",
        "assert n % 2 == 0 and n != 4, f'length {n}'",
        "assert n < 3 or n * n < 70, f'length {n}'",
        "if n > 8: raise AssertionError(f'length {n}')",
    ],
)
def test_an_assertion_on_a_dynamic_size_is_a_bound(line):
    compiled, traces = counted(
        plain(f"def f(x):\n n = x.size(0)\n {line}\n return x.sum()"), dynamic={"x": {0: "n"}}
    )
    assert [compiled(cg.ones(n)).item() for n in (6, 8)] == [6, 8] and len(traces) == 1
    with pytest.raises(AssertionError, match="length 9"):
        compiled(cg.ones(9))


def put(T, x, mask, values):
    x = x * 1
    x[mask] = values
    return x


THROUGH_A_MASK = {
    "assigned": put,
    "index_put": lambda T, x, mask, values: x.index_put((mask,), values),
    "accumulated": lambda T, x, mask, values: x.index_put((mask,), values, accumulate=True),
    "combined": lambda T, x, mask, values: put(T, x, mask, x[mask] * values),
    "masked_scatter": lambda T, x, mask, values: x.masked_scatter(mask.view(3, -1), values),
}


@pytest.mark.parametrize("name", THROUGH_A_MASK)
def test_values_go_in_order_to_where_a_mask_holds(name):
    program, vector = THROUGH_A_MASK[name], np.array([5.0, 6.0, 7.0])
    assert_differentiates_alike(program, *([MATRIX, mask, vector] for mask in (MATRIX < 3, MATRIX % 4 == 0)))
    assert_differentiates_alike(program, *([MATRIX, vector != x, -MATRIX[:2]] for x in (5, 6)))
    with pytest.raises(RuntimeError, match=r"the mask selects (4|more)"):
        cg.compile(lambda *xs: program(cg, *xs))(MATRIX, MATRIX < 4, vector)


def test_a_rounded_number_is_guarded_like_a_condition():
    def grid(times):
        return cg.arange(((times[-1] - times[0]) / 0.25).ceil().item()) * 0.25 + times[0]

    counted = Counted(grid)
    for times in ([0.0, 0.4], [1.0, 1.5], [0.0, 0.6]):
        assert counted.call(cg.tensor(times)).tolist() == grid(cg.tensor(times)).tolist()
    assert len(counted.traces) == 2
