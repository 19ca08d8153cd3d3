"""Large ops reach the graph by name, and a target's own kernel for a name takes the decomposition's place."""

from collections import Counter
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
from interpreted import interpreted
from modes import array

import compiled_grad as cg
from compiled_grad.core.tensor import read, wrap
from compiled_grad.ir import interpret, parse
from compiled_grad.ir.eager.composite import composite
from compiled_grad.ir.errors import CompilerError
from compiled_grad.ir.sizes import estimate
from compiled_grad.ops.reductions import softmax_of
from compiled_grad.passes.emit import emit
from compiled_grad.passes.emit.elementwise import cast
from compiled_grad.passes.emit.loops import Loop, share
from compiled_grad.passes.pipeline import lower
from compiled_grad.passes.target import AVX2, CustomKernel
from compiled_grad.runtime import executable
from compiled_grad.runtime.targets import backend


def attention(T, x, **options):
    return T.nn.functional.scaled_dot_product_attention(x, x.flip(1), x[:1, :, 1:].cos(), **options)


def layer_norm(T, x):
    if T is torch:  # whose own has a wrong third derivative
        return (x - x.mean(-1, True)) * (x.var(-1, False, True) + 1e-5).rsqrt()
    return T.nn.functional.layer_norm(x, (4,))


def positive(T, x):
    return x @ x.mT + T.eye(4, dtype=x.dtype)


SEEN = np.tri(4, k=-1, dtype=bool)  # the first query sees no key
OPS = {
    "softmax": lambda T, x: x.softmax(1),
    "log_softmax": lambda T, x: x.log_softmax(-1),
    "standardize": layer_norm,
    "rms_norm": lambda T, x: T.nn.functional.rms_norm(x, (4,)),
    "attention": attention,
    "attention, causal": partial(attention, is_causal=True),
    "attention, masked": lambda T, x: attention(T, x, attn_mask=T.tensor(SEEN)),
    "attention, biased": lambda T, x: attention(T, x, attn_mask=x[0].sin()),
    "attention, grouped": lambda T, x: (
        T.nn.functional.scaled_dot_product_attention(
            T.cat([x, x.cos(), x.sin()]), x, T.cat([x, -x[:1]]), x[0] > 0, enable_gqa=True
        )
        .reshape(3, 2, 4, 4)
        .prod(0)
    ),
    "cholesky": lambda T, x: T.linalg.cholesky(positive(T, x)),
    "solve": lambda T, x: T.linalg.solve(positive(T, x), x),
    "solve_lower": lambda T, x: T.linalg.solve_triangular(positive(T, x), x, upper=False),
}
X = np.random.default_rng(0).normal(size=(2, 4, 4))


def calls(graph):
    return Counter(node.attrs["name"] for node in graph.all_nodes() if node.op == "call")


def gradient(T, x, op, create_graph=False):
    return T.autograd.grad(op(T, x).sin().sum(), x, create_graph=create_graph)[0]


@pytest.mark.parametrize("case", OPS)
def test_an_op_and_its_derivative_are_calls_in_training(case):
    name = case.split(",")[0]
    graph = cg.trace(partial(gradient, cg, op=OPS[case]), cg.tensor(X, requires_grad=True))
    found = Counter(node.attrs["name"] for node in graph.nodes if node.op == "call")
    if name in ("solve", "solve_lower"):  # the derivative of a solve is another
        assert found[name] >= 2
    else:
        assert found == {name: 1, f"{name}_backward": 1}
    assert calls(parse(str(graph))) == calls(graph)
    assert not calls(lower(graph, AVX2))


def test_an_op_without_a_rule_is_a_call_unless_it_leaves_history():
    complete = partial(cg.linalg.qr, mode="complete")
    assert calls(cg.trace(complete, cg.ones(3, 2))) == {"qr": 1}
    assert not calls(cg.trace(complete, cg.ones(3, 2, requires_grad=True)))


def test_a_layer_that_returns_no_weights_calls_attention():
    layer, x = cg.nn.MultiheadAttention(4, 2), cg.ones(3, 4)
    assert calls(cg.trace(lambda: layer(x, x, x, need_weights=False)))["attention"] == 1


def looped(T, op, x):
    """One operand changes with each iteration, and the other does not."""

    def iteration(_, y):
        return op(T, y + op(T, x).sum(-1, True)).sum(-1, True) * y.cos()

    return iteration(1, iteration(0, x)) if T is torch else T.fori_loop(0, 2, iteration, x)


def mapped(T, op, x):
    return T.stack([op(T, x), op(T, -x)]) if T is torch else T.func.vmap(partial(op, T))(T.stack([x, -x]))


def checkpointed(T, op, x):
    return op(T, x) if T is torch else T.utils.checkpoint.checkpoint(op, T, x, use_reentrant=False)


def differentiated_twice(T, op, x):
    for _ in range(2):
        op = partial(gradient, op=op, create_graph=True)
    return op(T, x)


@pytest.mark.parametrize("transform", [looped, mapped, checkpointed, differentiated_twice])
@pytest.mark.parametrize("case", OPS)
def test_a_call_under_a_transform_has_pytorchs_gradient(case, transform):
    def run(T, x):
        return gradient(T, x, lambda T, x: transform(T, OPS[case], x))

    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        expected = run(torch, torch.tensor(X, requires_grad=True)).numpy()
    with interpreted(passes=False):
        for mode in (run, cg.compile(run))[transform is looped :]:
            np.testing.assert_allclose(
                array(mode(cg, cg.tensor(X, requires_grad=True))), expected, 1e-7, 1e-7
            )


def test_two_calls_of_the_same_operands_make_the_same_mask():
    def double_the_likely(x, y):
        y[x.softmax(0) > 0.3] = y[x.softmax(0) > 0.3] * 2

    y = cg.ones(3)
    with interpreted():
        cg.compile(double_the_likely)(cg.tensor([0.0, 1.0, 1.0]), y)
    assert y.tolist() == [1, 2, 2]


def test_a_loop_keeps_only_once_what_a_call_gives_in_every_iteration():
    def loss(w, x):
        cg.fori_loop(0, 9, lambda _, y: y @ w.softmax(0), x).sum().backward()

    graph = cg.trace(loss, cg.ones(5, 5, requires_grad=True), cg.ones(2, 5))
    assert [node.type.size for node in graph.nodes if node.op == "empty"] == [9 * 2 * 5]


def rms_norm_rows(scalars, operands, results, attrs):
    """A target's own kernel: a row to each thread."""
    (x, eps), (unit, factor), writer = operands, results, scalars.writer
    rows, columns = x.layout.shape

    def row(index):
        def element(column):
            return scalars.load(x.memory, x.address(index[0], column), x.dtype)

        zero = writer.constant(0, x.dtype, 1)
        (total,) = writer.loop(0, columns, 1, [zero], lambda j, sums: [sums[0] + element(j) * element(j)])
        mean = total / cast(scalars.integer(columns), dtype=x.dtype)
        inverse = 1 / (mean + scalars.load(eps.memory, eps.address(), x.dtype)).call("math.sqrt")
        if factor:
            scalars.store(factor.memory, factor.address(index[0], 0), inverse)
        if unit:
            writer.repeat(
                0,
                columns,
                1,
                lambda j: scalars.store(unit.memory, unit.address(index[0], j), element(j) * inverse),
            )

    cycles = 4 * estimate(rows * columns)
    return share(writer, [Loop(0, rows, 1)], cycles, row), cycles


def is_over_rows(call):
    return len(call.args[0].type.shape) == 2 and call.attrs["axes"] == (1,)


OWN = (CustomKernel("rms_norm", is_over_rows, rms_norm_rows),)


def norm(T, x):
    return T.nn.functional.rms_norm(x, (x.shape[-1],), eps=0.1)


def training(T, x):
    """Of a strided view, and of a shape that the kernel declines."""
    return gradient(T, x, lambda T, x: norm(T, x.mT[1:]).sum() + norm(T, x[None]))


def unrolled(T, x):
    for _ in range(130):
        x = norm(T, x.cos()) + x * 0.1
    return x.detach()


def scanned(T, x):
    rows = x.reshape(4, -1, x.shape[1])
    if T is torch:
        return gradient(T, x, lambda T, _: norm(T, rows))
    return gradient(T, x, lambda T, _: T.scan(lambda h, row: (h, norm(T, row)), 0, rows)[1])


def checked(T, x):
    return norm(T, x[x[:, 0].long().abs()]).detach()


@pytest.mark.slow("cuda")
@pytest.mark.parametrize(
    ("program", "dynamic"),
    [(training, {"x": {0: "rows"}}), (unrolled, None), (scanned, None), (checked, None)],
    ids=["training", "unrolled", "scanned", "checked"],
)
def test_a_targets_own_kernel_runs_in_place_of_the_body(program, dynamic, target):
    config, x = backend(target), np.random.default_rng(0).normal(size=(200, 37)).astype(np.float32)
    config = config._replace(machine=config.machine._replace(kernels=OWN))

    def run(x):
        return program(cg, x)

    if target == "vulkan":
        executable._require_long_loops()
    with (
        mock.patch.object(executable, "backend", lambda _: config),
        mock.patch("compiled_grad.runtime.building.emit", wraps=emit) as emitted,
    ):
        actual = cg.compile(run, target=target, dynamic=dynamic)(cg.tensor(x, requires_grad=True))
    assert calls(emitted.call_args.args[0]) == {"rms_norm": 1}
    expected = program(torch, torch.tensor(x, requires_grad=True))
    np.testing.assert_allclose(array(actual), expected.numpy(), 1e-3, 1e-3)


def test_a_call_that_the_target_has_no_kernel_for_is_not_emitted():
    kernels = lower(cg.trace(partial(norm, cg), cg.ones(2, 3)), AVX2._replace(kernels=OWN))
    with pytest.raises(CompilerError, match="no kernel for this `rms_norm`"):
        emit(kernels, AVX2, "")


def test_a_loop_is_not_rolled_between_a_call_and_its_results():
    body = 'name="f" with (%a) {\n%b = neg %a\n%c = add %a, %a\nreturn %b, %c\n}'
    steps = [f"%{i + 1}, {'%last' if i == 200 else '_'} = call %{i}, {body}" for i in range(201)]
    graph = parse("\n".join(["version 2\ngraph(%0: int64[]) {", *steps, "return %201, %last\n}"]))
    kernels = lower(graph, AVX2._replace(kernels=(CustomKernel("f", lambda call: True, None),)))
    assert interpret(kernels, np.array(3)) == [-3, 6]


def test_the_calls_inside_an_inlined_one_may_be_kept():
    softmax = CustomKernel("softmax", lambda call: True, None)
    outer = composite("outer")(lambda x: softmax_of(-x, (0,)))
    graph = cg.trace(lambda x: wrap(outer(read(x))), cg.tensor(X))
    assert calls(lower(graph, AVX2._replace(kernels=(softmax,)))) == {"softmax": 1}
