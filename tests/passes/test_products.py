"""Products and padded buffers that are large enough for panels, packing, cache blocks and several threads."""

import itertools

import numpy as np
import pytest
import torch
from modes import assert_close

import compiled_grad as cg
from compiled_grad.passes import target as machines
from compiled_grad.passes.emit.scratch import _Heap
from compiled_grad.passes.pipeline import lower, stages
from compiled_grad.runtime import executable
from compiled_grad.runtime.targets import backend

SHAPES = [
    *[(127, 131, 509), (64, 256, 512), (50, 700, 260), (200, 40, 7), (16, 2100, 20)],
    *[(1, 128, 256), (3, 77, 1301), (23, 90, 2304), (401, 289, 83), (512, 513, 515)],
    *[(131, 528, 11), (5, 272, 301), (70, 4112, 21), (128, 300, 260), (256, 300, 67)],
    *[(523, 311, 100), (61, 45, 23)],  # a narrower last tile, and a half vector
]


@pytest.fixture(params=["AVX512", "AVX2", "NEON"])
def machine(request, monkeypatch):
    """Tiles for another CPU's vectors are still right on this one."""
    config = backend("cpu")._replace(machine=getattr(machines, request.param))
    monkeypatch.setattr(executable, "backend", lambda name: config)


def assert_compiled_like_pytorch(program, *arrays):
    expected = program(torch, *(torch.tensor(a, requires_grad=True) for a in arrays))
    found = cg.compile(program)(cg, *(cg.tensor(a, cg.float32, requires_grad=True) for a in arrays))
    for ours, theirs in zip(found, expected, strict=True):
        assert_close(ours, theirs, 1e-4)


def test_products_of_any_size_and_order_added_in_place(machine):
    draw, operands, expected = np.random.default_rng(0).standard_normal, [], []
    orders = itertools.cycle(itertools.product("CF", repeat=2))
    for (rows, depth, columns), _ in itertools.product(SHAPES, range(3)):
        a, b = (
            np.asarray(draw(shape), np.float32, order)
            for shape, order in zip([(rows, depth), (depth, columns)], next(orders))
        )
        total = draw((rows, columns)).astype(np.float32)
        operands.append((total, a, b))
        expected.append(total + a.astype(np.float64) @ b)
    cg.compile(lambda operands: [total.add_(a @ b) for total, a, b in operands])(operands)
    for (total, _, _), wanted in zip(operands, expected):
        np.testing.assert_allclose(total, wanted, atol=3e-4)


def test_a_large_and_shallow_product_with_two_results():
    draw = np.random.default_rng(0).standard_normal
    arrays = draw((77, 1024)), draw((77, 1031))
    assert_compiled_like_pytorch(lambda T, a, b: (y := a.T @ b, y.relu()), *arrays)


def test_products_whose_dynamic_sizes_end_inside_a_tile_or_a_slab(machine):
    sizes = {"a": {0: "batch", 1: "rows", 2: "depth"}, "b": {0: "depth", 1: "columns"}}
    multiply = cg.compile(lambda a, b: (a[:, 1:] @ b, a.flatten(0, 1).T @ a.flatten(0, 1)), dynamic=sizes)
    draw = np.random.default_rng(0).standard_normal
    for batch, rows, depth, columns in [(3, 75, 601, 131), (2, 4, 5, 3)]:
        a, b = (draw(shape).astype(np.float32) for shape in [(batch, rows, depth), (depth, columns)])
        expected = a[:, 1:] @ b.astype(np.float64), np.einsum("bri,brj->ij", a, a, dtype=np.float64)
        for found, wanted in zip(multiply(a, b), expected):
            np.testing.assert_allclose(found.numpy(), wanted, atol=5e-4)


def test_a_padded_convolution_its_pooling_and_a_softmax(machine):
    def program(T, x, w):
        F = T.nn.functional
        y = F.conv2d(F.pad(x.relu(), (2, 0, 1, 3), value=0.5), w, padding=1)
        loss = (F.max_pool2d(y, 2).flatten(2).softmax(-1) ** 2).sum()
        return loss, *T.autograd.grad(loss, (x, w))

    draw = np.random.default_rng(0).standard_normal
    assert_compiled_like_pytorch(program, draw((4, 20, 14, 16)), draw((48, 20, 3, 3)) / 10)


@pytest.mark.parametrize(
    "size, stride, padding, dilation", [(3, 2, 1, 1), (1, 2, 0, 1), ((7, 2), (2, 3), 3, (1, 2))]
)
def test_a_strided_convolutions_gradients_at_odd_sizes(size, stride, padding, dilation):
    def program(T, x, w):
        y = T.nn.functional.conv2d(x.tanh(), w, None, stride, padding, dilation).tanh()
        return y, *T.autograd.grad((y * y).sum(), (x, w))

    draw = np.random.default_rng(0).standard_normal
    assert_compiled_like_pytorch(
        program, draw((3, 37, 15, 13)), draw((67, 37, *np.broadcast_to(size, 2))) / 30
    )


def test_a_large_filter_for_few_positions_is_transposed_without_a_copy():
    def forward(T, x, w):
        return [T.nn.functional.conv2d(x.permute(0, 3, 1, 2), w, padding=1)]

    def program(T, x, w):
        return *(y := forward(T, x, w)), *T.autograd.grad(y[0].square().sum(), x)

    draw = np.random.default_rng(0).standard_normal
    arrays = draw((2, 5, 7, 233)), draw((75, 233, 3, 3)) / 40
    assert_compiled_like_pytorch(program, *arrays)
    graph = cg.trace(forward, cg, *(cg.tensor(a, cg.float32) for a in arrays))
    assert all(x.type.size < arrays[1].size for x in lower(graph, machines.AVX2).nodes if x.op == "empty")


def test_transposes_of_short_and_mirrored_axes(machine):
    def program(T, x, y):
        short = [x[..., :n].mT.contiguous() for n in (4, 7)]
        short += [y.flip(1) + y, y.flatten().flip(0) * 2]  # mirrored along the vectors themselves
        return *short, (x.flip(2).mT + x.mT).contiguous(), y.flip(1).T.contiguous(), (x > 0).mT.contiguous()

    draw = np.random.default_rng(0).standard_normal
    assert_compiled_like_pytorch(program, draw((53, 83, 9)), draw((131, 149)))


def test_a_filter_as_wide_as_its_input_multiplies_no_padding_backward():
    def program(T, x, w):
        F, results = T.nn.functional, []
        for y in (
            F.conv2d(x, w[:, :, :3]),
            F.conv2d(x, w.reshape(23, 4, 8, 13)[:2, ..., :9], None, (8, 10), (4, 4)),
            F.conv2d(x[:, :, :7], w[:, :2, :4, :11], None, (2, 3), (0, 1), (2, 1), groups=2),
            F.conv_transpose2d(w[:, :, :2, :1].transpose(0, 1), w[:, :, :3], None, 2, 1, (1, 0)),
        ):
            results += [y, *T.autograd.grad((y * y).sum(), (x, w), materialize_grads=True)]
        return results

    draw = np.random.default_rng(0).standard_normal
    x, w = draw((2, 4, 9, 13)), draw((46, 4, 4, 13)) / 10
    assert_compiled_like_pytorch(program, x, w)
    graph = cg.trace(program, cg, *(cg.tensor(a, requires_grad=True) for a in (x, w)))
    products = (node.args for node in graph.nodes if node.op == "contract")
    work = (np.prod(np.broadcast_shapes(a.type.shape, b.type.shape)) for a, b in products)
    assert max(work) == 2 * 7 * w[:, :, :3].size  # that of the first convolution

    def gradient(T, x, w):
        return T.autograd.grad(T.nn.functional.conv2d(x, w, None, (2, 1), (1, 0)).square().sum(), x)[0]

    compiled = cg.compile(lambda x, w: gradient(cg, x, w), dynamic={"x": {0: "batch", 2: "length"}})
    for x in draw((2, 4, 9, 13)), draw((3, 4, 12, 13)):
        ours, theirs = ([T.tensor(a, requires_grad=True) for a in (x, w)] for T in (cg, torch))
        assert_close(compiled(*ours), gradient(torch, *theirs), 1e-9)


@pytest.mark.parametrize("outputs", [3, 11, 21])
def test_a_convolution_with_few_outputs(outputs):
    draw = np.random.default_rng(0).standard_normal
    arrays = draw((3, 9, 11, 32)), draw((outputs, 32, 3, 3)) / 20
    assert_compiled_like_pytorch(
        lambda T, x, w: [T.nn.functional.conv2d(x.permute(0, 3, 1, 2), w).relu()], *arrays
    )


def test_depthwise_convolutions_and_their_gradients(machine):
    def program(T, x, w, v):
        x, conv = x.permute(0, 3, 1, 2), T.nn.functional.conv2d
        y = conv(x, w, None, 1, 1, groups=43).relu()
        y = conv(y, v, None, 2, 1, (1, 2), groups=43)
        return y, *T.autograd.grad((y * y).sum(), (x, w, v))

    draw = np.random.default_rng(0).standard_normal
    assert_compiled_like_pytorch(
        program, draw((2, 17, 11, 43)), draw((43, 1, 3, 3)) / 3, draw((43, 1, 5, 2)) / 3
    )


def test_long_depthwise_filters_on_few_channels():
    def program(T, x, w, v):
        y = T.nn.functional.conv2d(x.permute(0, 3, 1, 2), w, padding=4, groups=11)
        y = T.nn.functional.conv1d(y.flatten(2), v, None, 1, 3, 2, groups=11)
        return y, *T.autograd.grad((y * y).sum(), (w, v))

    draw = np.random.default_rng(0).standard_normal
    assert_compiled_like_pytorch(
        program, draw((2, 13, 10, 11)), draw((11, 1, 9, 8)) / 9, draw((11, 1, 17)) / 9
    )


def test_a_depthwise_convolution_of_dynamic_size_added_in_place(machine):
    def program(T, total, x, w):
        total += T.nn.functional.conv1d(x.mT, w, padding=2, groups=19).mT

    sizes = {0: "batch", 1: "length"}
    compiled = cg.compile(lambda total, x, w: program(cg, total, x, w), dynamic={"total": sizes, "x": sizes})
    for shape in (6, 23, 19), (2, 3, 19):
        arrays = [
            np.random.default_rng(n).standard_normal(s) for n, s in enumerate([shape, shape, (19, 1, 5)])
        ]
        ours, theirs = [cg.tensor(a, cg.float32) for a in arrays], list(map(torch.tensor, arrays))
        compiled(*ours)
        program(torch, *theirs)
        assert_close(ours[0], theirs[0], 1e-5)


def test_large_kernels_whose_last_vector_sticks_out(machine):
    def program(T, x, w):
        y = (x @ w).relu()
        return y, y.log_softmax(-1), y.where(y.bfloat16() > 0.5, -1).sum((0, 1)), (-1 - y).amax(-1)

    draw = np.random.default_rng(0).integers
    assert_compiled_like_pytorch(program, draw(-4, 5, (3, 331, 9)) / 4, draw(-4, 5, (9, 301)) / 4)


def test_many_short_rows_are_reduced_side_by_side(machine):
    def program(T, x, bias):
        F, changed = T.nn.functional, x.detach()[:, 1:].clone()
        changed[..., 1:] -= changed[..., 1:].logsumexp(-1, keepdim=True)
        y = F.layer_norm((x + bias.permute(2, 1, 0)).softmax(-1), (21,))
        counts = (x > 0).sum(-1) % (x > 1).sum(-1).clamp(min=1)
        others = changed, x.argmax(-1), (x > 2).any(-1), counts, x.double().log_softmax(-1)
        return y, *others, *T.autograd.grad((y**3).sum(), x)

    draw = np.random.default_rng(0).standard_normal
    assert_compiled_like_pytorch(program, draw((171, 19, 21)), draw((21, 19, 1)))


def test_short_rows_of_a_dynamic_number():
    compiled = cg.compile(lambda x: x.copy_(x.log_softmax(-1)), dynamic={"x": {0: "batch", 1: "rows"}})
    for shape in (53, 41, 13), (2, 3, 13):
        x = np.random.default_rng(0).standard_normal(shape)
        assert_close(compiled(cg.tensor(x, cg.float32)), torch.tensor(x).log_softmax(-1), 1e-5)


def test_a_last_vector_of_any_length_stores_nothing_beyond_its_row():
    def program(T, *arrays):
        for x, total in zip(arrays[::2], arrays[1::2]):
            x[:, 1:-1] = x[:, 1:-1].sigmoid()
            total[1:-1] += x[:, 1:-1].square().sum(0)
            x[:3, 1:-1] -= x[:3, 1:-1].amax(1, keepdim=True)

    shapes = [shape for n in (17, 28, 34, 69, 87) for shape in ((2003, n + 2), n + 2)]
    arrays = list(map(np.random.default_rng(0).standard_normal, shapes))
    ours, theirs = [cg.tensor(a, cg.float32) for a in arrays], list(map(torch.tensor, arrays))
    cg.compile(program)(cg, *ours)
    program(torch, *theirs)
    for found, expected in zip(ours, theirs):
        assert_close(found, expected, 1e-5)


def kernel_ops(program, *shapes):
    """The set of ops in each kernel outside loops, once the program has agreed with PyTorch."""
    arrays = [np.random.default_rng(0).standard_normal(shape) / 4 for shape in shapes]
    assert_compiled_like_pytorch(program, *arrays)
    graph = cg.trace(program, cg, *(cg.tensor(a, cg.float32, requires_grad=True) for a in arrays))
    kernels = (node for node in lower(graph, machines.AVX2).nodes if node.op == "kernel")
    return [{node.op: node for node in kernel.attrs["body"].nodes} for kernel in kernels]


def test_an_epilogue_joins_its_product_across_a_loop():
    def program(T, x, w):
        y = x @ w
        if T is cg:
            z = cg.fori_loop(0, 20, lambda _, z: z * 0.5 + y, x)
        else:
            z = x * 0.5**20 + y * (2 - 0.5**19)
        return z, y.tanh()

    assert any({"contract", "tanh"} <= set(ops) for ops in kernel_ops(program, (50, 40), (40, 40)))


def test_a_norm_leaves_a_transpose_to_a_kernel_of_its_own():
    def program(T, x, y):
        return [T.nn.functional.layer_norm(x + y.T, (48,))]

    assert ["sum" in ops for ops in kernel_ops(program, (40, 48), (48, 40))] == [False, True]


def test_a_cross_entropy_of_many_classes_picks_its_targets_in_the_softmax():
    def program(T, x):
        loss = T.nn.functional.cross_entropy(x, T.arange(9) * 7)
        return loss.detach(), *T.autograd.grad(loss, x)

    assert any({"amax", "exp", "where"} <= set(ops) for ops in kernel_ops(program, (9, 2001)))


def test_gathered_rows_are_not_stored_for_one_reader():
    ends = np.random.default_rng(1).integers(0, 131, (2, 1003))

    def program(T, x, w):
        x, w, (sources, targets) = x.detach(), w.detach(), T.tensor(ends)
        messages = T.zeros(131, 3, 7, dtype=x.dtype).index_add(0, targets, x[sources].view(-1, 3, 7) * w)
        return messages, x[targets.view(59, 17)].sum(1), (x[sources // 2] * x[targets.flip(0)]).sum(1)

    kernels = kernel_ops(program, (131, 21), (1003, 3, 1))
    assert all({"mul", "sum"} & set(ops) for ops in kernels if "gather" in ops)


def test_gathered_rows_are_read_before_their_table_is_written():
    order = np.random.default_rng(1).permutation(1003)

    def program(T, x):
        x, index = x.detach() * 2, T.tensor(order)
        x[:] = x[index] + x
        old = x[index.flip(0)]
        x.index_add_(0, index // 2, x[index] * 3)
        return x, old.tanh()

    assert_compiled_like_pytorch(program, np.random.default_rng(0).standard_normal((1003, 19)))


def test_the_gradients_of_a_summed_product_are_computed_once_for_all_rows():
    def program(T, x, w):
        return T.autograd.grad((x @ w).sum(), (x, w))

    sums = [ops["sum"] for ops in kernel_ops(program, (70, 40), (40, 30)) if "sum" in ops]
    assert sorted(node.args[0].type.size for node in sums) == [40 * 30, 70 * 40]


def test_channels_stay_last_through_group_norm_pooling_and_resizing():
    def program(T, x, w):
        F = T.nn.functional
        y = F.avg_pool2d(F.group_norm(F.conv2d(x.permute(0, 3, 1, 2), w), 6).tanh(), 2)
        y = F.conv2d(F.interpolate(F.interpolate(y, scale_factor=2), (19, 23), mode="bilinear"), w)
        return (y * y).mean(), *T.autograd.grad((y * y).sum(), (x, w))

    draw = np.random.default_rng(0).standard_normal
    arrays = draw((3, 12, 14, 24)), draw((24, 24, 1, 1)) / 5
    assert_compiled_like_pytorch(program, *arrays)
    graph = cg.trace(program, cg, *(cg.tensor(a, cg.float32, requires_grad=True) for a in arrays))
    buffers = [node.type for node in lower(graph, machines.AVX2).nodes if node.op == "empty"]
    assert {[n for n in x.shape if n > 1][-1] for x in buffers if x.size > 2000} == {24}


@pytest.mark.parametrize("channels", [6, 21])
def test_channels_stay_last_through_the_gradients_of_maxima(channels):
    def program(T, x, w):
        y = T.nn.functional.conv2d(x.permute(0, 3, 1, 2), w)
        pooled, largest = T.nn.functional.max_pool2d(y.relu(), 2), y.tanh().flatten(2).max(2)[0]
        return T.autograd.grad((pooled * pooled).sum() + (largest * largest).sum(), w)

    draw = np.random.default_rng(0).standard_normal
    arrays = draw((3, 25, 26, 4)), draw((channels, 4, 3, 3)) / 20
    assert_compiled_like_pytorch(program, *arrays)
    graph = cg.trace(program, cg, *(cg.tensor(a, cg.float32, requires_grad=True) for a in arrays))
    buffers = [node.type for node in lower(graph, machines.AVX2).nodes if node.op == "empty"]
    assert {[n for n in x.shape if n > 1][-1] for x in buffers if x.size > 2000} == {channels}


def test_channels_stay_last_when_few_are_joined_to_many():
    def program(T, x, w):
        conv = T.nn.functional.conv2d
        y = conv(x.permute(0, 3, 1, 2), w).tanh()
        return [conv(T.cat([y[:, :7].sin(), y], 1)[:, 3:], w.repeat(1, 2, 1, 1)[:, :28]).sum((2, 3))]

    draw = np.random.default_rng(0).standard_normal
    arrays = draw((3, 11, 13, 24)), draw((24, 24, 1, 1)) / 5
    assert_compiled_like_pytorch(program, *arrays)
    graph = cg.trace(program, cg, *(cg.tensor(a, cg.float32) for a in arrays))
    assert (3, 11, 13, 31) in [node.type.shape for node in lower(graph, machines.AVX2).nodes]


def test_a_dropouts_mask_is_made_with_its_channels_last():
    def gradient(x, w):
        F = cg.nn.functional
        y = F.conv2d(F.dropout(F.conv2d(x.permute(0, 3, 1, 2), w).tanh()), w)
        return cg.autograd.grad((y * y).mean(), w)[0]

    x, w = cg.randn(3, 12, 14, 24), cg.randn(24, 24, 1, 1, requires_grad=True)
    results = []
    for run in gradient, cg.compile(gradient):
        cg.manual_seed(0)
        results.append(run(x, w).numpy())
    np.testing.assert_allclose(*results, atol=1e-3)
    buffers = [
        node.type for node in lower(cg.trace(gradient, x, w), machines.AVX2).nodes if node.op == "empty"
    ]
    assert {[n for n in x.shape if n > 1][-1] for x in buffers if x.size > 2000} == {24}


def test_only_the_part_of_a_product_that_is_read_is_computed():
    def program(T, a, b):
        product = a @ b
        return product[3:9, 20:37].flatten() * 2, product[4, 21:30:2] * 2

    arrays = [np.random.default_rng(0).standard_normal(shape) for shape in [(11, 13), (13, 41)]]
    assert_compiled_like_pytorch(program, *arrays)
    graph = cg.trace(lambda a, b: program(cg, a.detach(), b.detach()), *map(cg.tensor, arrays))
    narrowed = dict(stages(graph, machines.AVX2))["narrow-products"]
    assert [node.type.size for node in narrowed.nodes if node.op == "contract"] == [6 * 17]


def test_a_value_that_is_padded_is_stored_only_there():
    def program(T, x):
        y = x.exp()
        return T.nn.functional.pad(y, (1, 2, 1, 1)).amax(0), y.sum(1)

    x = np.random.default_rng(0).standard_normal((5, 61, 67))
    assert_compiled_like_pytorch(program, x)
    graph = cg.trace(lambda x: program(cg, x), cg.tensor(x))
    assert x.size not in [node.type.size for node in lower(graph, machines.AVX2).nodes if node.op == "empty"]


def test_live_temporaries_never_share_memory_and_holes_are_joined():
    heap, live, draw = _Heap(), {}, np.random.default_rng(0)
    for _ in range(2000):
        if len(live) > draw.integers(20):
            start = list(live)[draw.integers(len(live))]
            heap.give_back(start, live.pop(start))
        else:
            start = heap.take(size := int(draw.integers(1, 50)))
            assert all(start + size <= other or other + length <= start for other, length in live.items())
            live[start] = size
    for start, size in live.items():
        heap.give_back(start, size)
    assert heap.end < 20 * 50 and heap.take(heap.end) == 0


@pytest.mark.parametrize("in_place", [False, True])
def test_a_broadcast_is_not_stored_at_full_size_for_a_reshape(in_place):
    def program(x, a, b, out):
        y = ((x - a) * b + a).flatten()
        return out.copy_(y) if in_place else y.relu()

    arrays = [
        np.random.default_rng(0).standard_normal(shape) for shape in [(50, 30), (30,), (50, 1), (1500,)]
    ]
    tensors = list(map(cg.tensor, arrays))
    kernels = lower(cg.trace(program, *tensors), machines.AVX2)
    assert sum(node.op == "empty" for node in kernels.nodes) <= (0 if in_place else 2)
    assert_close(cg.compile(program)(*tensors), program(*map(torch.tensor, arrays)), 1e-12)
