"""Ops along a dynamic axis, against PyTorch: one trace gives the values and the gradients at every size."""

import math

import numpy as np
import pytest
import torch
from interpreted import interpreted
from mirror import assert_same, ours

import compiled_grad as cg

LENGTH = {"x": {2: "n"}}
IMAGE = {"x": {0: "batch", 2: "height", 3: "width"}}


def weights(T, *shape):
    return T.arange(math.prod(shape), dtype=T.float64).cos().reshape(shape)


def F(T):
    return T.nn.functional


# Each takes the library and a [2, 2, n] tensor, and comes with the least `n` that its trace holds for.
ALONG_A_LENGTH = {
    "every other": (1, lambda T, x: x[..., ::2] * 2),
    "steps from an offset": (3, lambda T, x: x[..., 1:-1:3] * 2),
    "halves": (2, lambda T, x: (x[..., : x.size(2) // 2] * 2, x[..., x.size(2) // 2 :] * 3)),
    "arithmetic": (1, lambda T, x: x * ((n := x.size(2)) % 3) + -n // 4 + 100 // n + divmod(n, -5)[1]),
    "padded to a multiple": (1, lambda T, x: F(T).pad(x, (0, -x.size(2) % 4)).unflatten(2, (-1, 4)).amax(3)),
    "unfold": (3, lambda T, x: x.unfold(2, 3, 2) * 2),
    "strided conv": (1, lambda T, x: F(T).conv1d(x, weights(T, 3, 2, 3), stride=2, padding=1)),
    "dilated conv": (5, lambda T, x: F(T).conv1d(x, weights(T, 3, 2, 3), stride=3, dilation=2)),
    "wide strides": (1, lambda T, x: F(T).conv1d(x, weights(T, 3, 2, 5), stride=4, padding=2)),
    "attention to the rest": (2, lambda T, x: ((y := x.mT[:, 1:]) @ y.mT).softmax(2) @ y),
    "transposed conv": (1, lambda T, x: F(T).conv_transpose1d(x, weights(T, 2, 3, 3), stride=2, padding=1)),
    "max pool": (1, lambda T, x: F(T).max_pool1d(x, 3, 2, 1, ceil_mode=True, return_indices=True)),
    "avg pool": (1, lambda T, x: F(T).avg_pool1d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False)),
    "adaptive to 1": (1, lambda T, x: (F(T).adaptive_avg_pool1d(x, 1), F(T).adaptive_max_pool1d(x, 1))),
    "adaptive to 3": (1, lambda T, x: (F(T).adaptive_avg_pool1d(x, 3), F(T).adaptive_max_pool1d(x, 3))),
    "paddings": (
        3,
        lambda T, x: [F(T).pad(x, (2, 1), mode) for mode in ("reflect", "replicate", "circular")],
    ),
    "nearest": (1, lambda T, x: (F(T).interpolate(x, scale_factor=2), F(T).interpolate(x, 5))),
    "linear": (2, lambda T, x: [F(T).interpolate(x, None, s, "linear", s > 1) for s in (0.5, 1.5)]),
    "to a dynamic size": (
        1,
        lambda T, x: x * F(T).interpolate(weights(T, 1, 2, 4), x.size(2), mode="linear"),
    ),
    "cumsum": (1, lambda T, x: (x.cumsum(2), (x > 0).cumsum(2))),
    "other scans": (1, lambda T, x: (x.cumprod(2), x.logcumsumexp(2), *x.cummax(2))),
    "sort": (1, lambda T, x: (*x.sort(2), x.round().argsort(dim=2, descending=True, stable=True))),
    "topk and median": (2, lambda T, x: (*x.topk(2, 2), *x.topk(x.size(2) // 2, 2), *x.median(2))),
    "searchsorted": (1, lambda T, x: T.searchsorted(x.detach().exp().cumsum(2), weights(T, 2, 2, 3) + 2)),
    "roll and flip": (1, lambda T, x: (x.roll(3, 2), x.roll(-1), x.roll(x.size(2) // 2, 2), x.flip(2))),
    "ranges": (
        1,
        lambda T, x: [T.arange(*z) for z in [(x.size(2), 0, -2), (0, x.size(2), 0.5), (0, x.size(2), 3)]],
    ),
    "linspace": (1, lambda T, x: x * T.linspace(-1, 2, x.size(2), dtype=x.dtype)),
    "chunks": (5, lambda T, x: [z * 2 for z in (*x.chunk(3, 2), *x.tensor_split(3, 2))]),
    "split": (2, lambda T, x: [z * 2 for z in x.split([1, x.size(2) - 1], 2)]),
    "through a mask": (1, lambda T, x: x.masked_scatter(x > 0, x.flip(2))),
}


def block(T, x):
    """As a ResNet has them."""
    x = F(T).max_pool2d(F(T).conv2d(x, weights(T, 2, 2, 3, 3), stride=2, padding=1), 3, 2, 1)
    x = F(T).conv2d(x, weights(T, 3, 2, 3, 3), stride=2, padding=1) + F(T).conv2d(
        x, weights(T, 3, 2, 1, 1), stride=2
    )
    return F(T).adaptive_avg_pool2d(x.tanh(), 1).flatten(1)


def patches(T, x):
    """As a vision transformer embeds them."""
    x = F(T).conv2d(x, weights(T, 3, 2, 4, 4), stride=4)
    places = F(T).interpolate(weights(T, 1, 3, 2, 2), x.shape[2:], mode="bicubic")
    x = T.cat([weights(T, 1, 1, 3).expand(x.size(0), -1, -1), (x + places).flatten(2).transpose(1, 2)], 1)
    return (x @ x.mT / 9).softmax(2) @ x


def data(*shape):
    generator = torch.Generator().manual_seed(math.prod(shape))
    return torch.randn(shape, dtype=torch.float64, generator=generator).requires_grad_()


def differentiated(T, function, *inputs):
    results = function(*inputs)
    results = [results] if isinstance(results, T.Tensor) else list(results)
    tracked = [y for y in results if y.requires_grad]
    loss = sum(y.sin().sum() for y in tracked)
    return results, T.autograd.grad(loss, inputs) if tracked else ()


def count_traces(program, dynamic, calls, target=None):
    """Each call is a list of shapes. The backward is a later call."""
    traces = []

    def traced(x, *others):
        traces.append(None)
        return program(cg, x, *others)

    compiled = cg.compile(traced, dynamic=dynamic, target=target)
    for shapes in calls:
        inputs = [data(*shape) for shape in shapes]
        expected = differentiated(torch, lambda *xs: program(torch, *xs), *inputs)
        assert_same(differentiated(cg, compiled, *ours(inputs)), expected, tolerance=1e-6)
    return len(traces)


@pytest.mark.parametrize("name", ALONG_A_LENGTH)
def test_an_op_works_along_a_dynamic_length(name):
    least, program = ALONG_A_LENGTH[name]
    with interpreted():
        assert count_traces(program, LENGTH, [[(2, 2, n)] for n in (9, least, 8, 7, 150)]) == 1


@pytest.mark.parametrize("program", [block, patches])
def test_an_image_may_have_any_size(program):
    with interpreted():
        assert count_traces(program, IMAGE, [[(2, 2, 9, 12)], [(1, 2, 4, 7)], [(3, 2, 18, 5)]]) == 1


def mixed(T, x):
    return [ALONG_A_LENGTH[name][1](T, x) for name in ("strided conv", "arithmetic")] + [
        x.sort(2)[0].cumsum(2)
    ]


@pytest.mark.slow("cuda")
def test_strides_scans_and_sorts_compile(target):
    assert count_traces(mixed, LENGTH, [[(2, 2, n)] for n in (9, 1, 200)], target) == 1


# Of two vectors: the program, the lengths for which one trace holds, and lengths that PyTorch refuses.
RELATED = {
    "a multiple": (lambda T, x, y: x + y.view(x.size(0), 7).sum(1), [(2, 14), (1, 7), (5, 35)], (2, 15)),
    "any multiple": (lambda T, x, y: x + y.view(x.size(0), -1).sum(1), [(2, 6), (1, 1), (5, 20)], (2, 7)),
    "two names": (lambda T, x, y: T.stack([x[::2], y[::2]]), [(3, 3), (1, 1), (8, 8)], (2, 5)),
    "a sum": (lambda T, x, y: T.cat([x, x[:1], x]) * y, [(2, 5), (1, 3), (4, 9)], (2, 4)),
    "even": (lambda T, x, y: x.view(-1, 2).sum(1)[:, None] * y, [(4, 3), (2, 1), (10, 4)], (5, 3)),
    "gated": (lambda T, x, y: F(T).glu(x) * y.sum() + x[::2] * x[1::2], [(4, 3), (2, 1), (10, 4)], (5, 3)),
    "no longer": (lambda T, x, y: (x * y[: x.size(0)]).sum() * y, [(2, 5), (1, 1), (7, 9)], (5, 2)),
    "after a cache": (
        lambda T, x, y: weights(T, 9)[x.size(0) : x.size(0) + y.size(0)] * y * x.sum(),
        [(2, 3), (1, 8), (8, 1)],
        (5, 7),
    ),
}
PAIR = {"x": {0: "n"}, "others": {0: "m"}}


@pytest.mark.parametrize("name", RELATED)
def test_sizes_may_depend_on_each_other(name):
    program, lengths, refused = RELATED[name]
    with interpreted():
        assert count_traces(program, PAIR, [[(n,), (m,)] for n, m in lengths]) == 1
        compiled = cg.compile(lambda x, *others: program(cg, x, *others), dynamic=PAIR)
        compiled(*map(cg.ones, lengths[0]))
        with pytest.raises(RuntimeError):
            compiled(*map(cg.ones, refused))


def test_an_image_that_is_halved_and_doubled_must_have_even_sizes():
    def unet(T, x):
        if x.size(1) == 4:
            return x
        inner = unet(T, F(T).max_pool2d(T.cat([x, x[:, :1]], 1), 2))
        return x + F(T).interpolate(inner[:, 1:], scale_factor=2)

    with interpreted():
        assert count_traces(unet, IMAGE, [[(2, 2, 8, 12)], [(1, 2, 4, 4)], [(1, 2, 20, 8)]]) == 1


def test_a_scale_that_rounds_the_other_way_gets_its_own_trace():
    def shrink(T, x):
        return F(T).interpolate(x, scale_factor=0.29)

    assert math.floor(100 * 0.29) == 28
    with interpreted():
        assert count_traces(shrink, LENGTH, [[(1, 1, n)] for n in (20, 100, 31)]) == 2


def test_a_view_that_depends_on_a_remainder_is_not_taken_for_a_copy():
    def clear(x):
        x[:, : x.size(1) // 2 * 2].flatten().zero_()

    with pytest.raises(RuntimeError, match="depends on a dynamic size"):
        cg.compile(clear, dynamic={"x": {1: "n"}})(cg.ones(2, 5))


def test_a_graph_with_quotients_parses_back():
    graph = cg.trace(cg.compile(lambda x: x[::2] * (x.size(0) % 3), dynamic={"x": {0: "n"}}), cg.ones(4))
    parsed = cg.ir.parse(str(graph))
    for n in (1, 5, 8):
        x = np.arange(n, dtype=np.float32)
        np.testing.assert_equal(cg.ir.interpret(parsed, x), [x[::2] * (n % 3)])
