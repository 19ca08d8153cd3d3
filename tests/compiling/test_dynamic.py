"""One trace serves every size of a named axis, and code that would differ with the size is refused."""

import math

import numpy as np
import pytest
import torch
from mirror import assert_same, ours, twins

import compiled_grad as cg
from compiled_grad.compiling.program import Program
from compiled_grad.runtime.executable import Executable

BATCH = {"x": {0: "batch"}}


@pytest.fixture
def counts(monkeypatch):
    """How many traces and how many compiles there have been, those of backward functions included."""
    made = {Program: 0, Executable: 0}
    for kind in made:

        def counting(self, *args, kind=kind, make=kind.__init__):
            made[kind] += 1
            make(self, *args)

        monkeypatch.setattr(kind, "__init__", counting)
    return lambda: tuple(made.values())


def data(*shape, grad=False):
    generator = torch.Generator().manual_seed(math.prod(shape))
    return torch.randn(shape, dtype=torch.float64, generator=generator).requires_grad_(grad)


def gradients(*tensors):
    return [x.grad for x in tensors]


def test_a_convolutional_network_trains_on_batches_of_any_size(counts):
    def make(library):
        nn = library.nn
        layers = nn.Conv2d(1, 2, 3, padding=1), nn.BatchNorm2d(2), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()
        return nn.Sequential(*layers, nn.Linear(8, 3))

    def trainer(library, model):
        optimizer = library.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

        def step(x, y):
            optimizer.zero_grad()
            loss = library.nn.functional.cross_entropy(model(x), y)
            loss.backward()
            optimizer.step()
            return loss

        return step

    mine, theirs = twins(make)
    step, expected = (
        cg.compile(trainer(cg, mine), dynamic=BATCH | {"y": {0: "batch"}}),
        trainer(torch, theirs),
    )
    for size in (1, 5, 5, 2, 70, 1):
        batch = data(size, 1, 4, 4), torch.arange(size) % 3
        assert_same(step(*ours(batch)), expected(*batch))
        assert_same(gradients(*mine.parameters()), gradients(*theirs.parameters()))
    assert_same(dict(mine.state_dict()), dict(theirs.state_dict()))
    assert counts() == (1, 1)


def test_a_transformer_takes_any_batch_and_length_with_its_backward_outside(counts):
    def make(library):
        nn = library.nn

        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.words, self.places = nn.Embedding(7, 4), nn.Parameter(library.randn(20, 4))
                self.norm, self.qkv = nn.LayerNorm(4), nn.Linear(4, 12)

            def forward(self, tokens):
                batch, length = tokens.shape
                x = self.words(tokens) + self.places[:length] + library.arange(length)[:, None] / length
                q, k, v = (
                    z.view(batch, length, 2, 2).transpose(1, 2) for z in self.qkv(self.norm(x)).chunk(3, -1)
                )
                mixed = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
                return x + mixed.transpose(1, 2).contiguous().view(batch, length, -1)

        return Model()

    mine, theirs = twins(make)
    compiled = cg.compile(mine, dynamic={"tokens": {0: "batch", 1: "length"}})
    pending = []
    for shape in ((2, 5), (1, 1), (3, 20), (1, 7), (4, 1)):
        tokens = torch.arange(math.prod(shape)).reshape(shape) % 7
        pending.append((compiled(ours(tokens)), theirs(tokens)))
    for number, results in enumerate(pending):
        assert_same(*results, tolerance=1e-6)
        for result in results:  # one cotangent is expanded, and the others are dense
            (result.sin() if number else result).sum().backward()
        assert_same(gradients(*mine.parameters()), gradients(*theirs.parameters()), tolerance=1e-5)
    assert counts() == (2, 2)
    with pytest.raises(RuntimeError, match="do not broadcast"):
        compiled(cg.zeros(1, 21, dtype=cg.int64))


def test_a_write_beside_a_saved_slice_is_disjoint_at_every_size(counts, target):
    def fill(x, A):
        y = x.clone()
        y[:, 1] = y[:, 0] @ A
        (y * y).mean().backward()
        return y[-1], x.shape, x.numel() + 1

    compiled = cg.compile(fill, dynamic=BATCH, on_overwrite="error", target=target)
    for size in (3, 1, 40):
        theirs = data(size, 2, 4, grad=True), data(4, 4, grad=True)
        mine = ours(theirs)
        x, A = theirs
        y = torch.stack([x[:, 0], x[:, 0] @ A], 1)
        (y * y).mean().backward()
        last, shape, count = compiled(*mine)
        assert_same([last, gradients(*mine)], [y[-1], gradients(*theirs)])
        assert (shape, count) == ((size, 2, 4), size * 8 + 1)
    assert counts()[0] == 1


def test_one_trace_solves_a_batch_of_any_size(counts):
    compiled = cg.compile(lambda x: cg.linalg.solve(x, x.mT[0, 0]), dynamic=BATCH)
    for size in (3, 1):
        x = data(size, 2, 2)
        assert_same(compiled(*ours([x])), torch.linalg.solve(x, x.mT[0, 0]))
    assert counts()[0] == 1


def test_a_convolution_slides_along_a_dynamic_length(counts):
    mine, theirs = twins(lambda library: library.nn.Conv1d(2, 3, 3, padding=1))
    compiled = cg.compile(lambda x: mine(x).sin().sum().backward(), dynamic={"x": {2: "length"}})
    for length in (6, 1, 19):
        mine.zero_grad(), theirs.zero_grad()
        compiled(x := ours(expected := data(2, 2, length, grad=True)))
        theirs(expected).sin().sum().backward()
        assert_same(gradients(x, mine.weight), gradients(expected, theirs.weight))
    assert counts() == (1, 1)


def test_ops_compute_with_the_size(counts):
    def mixed(library, x):
        n = x.size(0)
        both = library.cat([x, x.flip(0) * 2, x[:1]])
        spread = both.var(0) + both.reshape(-1)[-1] + x.T.flatten().softmax(0).max()
        return (
            both[n:],
            spread * n**-0.5,
            x.sum() * (1.5 / n * (n + 1)),
            library.eye(n, dtype=x.dtype),
            x.view(n * 2, -1),
        )

    compiled = cg.compile(lambda x: mixed(cg, x), dynamic=BATCH)
    for size in (4, 1, 9):
        assert_same(compiled(ours(data(size, 4))), mixed(torch, data(size, 4)))
    assert counts() == (1, 1)


def test_slices_as_arguments_are_written_in_place_and_stay_aliased(counts):
    def double(x):
        x *= 2
        return x[:, -1]

    compiled = cg.compile(double, dynamic={"x": {0: "batch", 1: "length"}})
    for rows, columns in ((3, 4), (2, 1), (5, 6)):
        theirs = data(6, 8)
        mine = ours(theirs)
        compiled(mine[1 : rows + 1, 1 : columns + 1]).add_(1)
        double(theirs[1 : rows + 1, 1 : columns + 1]).add_(1)
        assert_same(mine, theirs)
    assert counts() == (1, 1)


def test_gradients_accumulate_in_a_dynamic_argument(counts):
    compiled = cg.compile(lambda x: (x * x).mean().backward(), dynamic=BATCH)
    for size in (2, 1, 6):
        x = ours(data(size, 3, grad=True))
        compiled(x), compiled(x)
        assert_same(x.grad, data(size, 3) * 4 / (size * 3))
    assert counts() == (2, 2)  # without a `.grad`, and with one


def test_second_derivatives_and_weights_that_changed_since_the_forward():
    def penalty(library, function, x, w):
        result = function(x, w)
        (slope,) = library.autograd.grad(result, x, create_graph=True)
        with library.no_grad():
            if library is cg:  # PyTorch would refuse the backward
                x.zero_()
        (slope * slope).sum().backward()
        return gradients(x, w)

    def energy(x, w):
        return (x[:, 1:] * w).sin().mean()

    compiled = cg.compile(energy, dynamic=BATCH)
    for size in (3, 1):
        theirs = data(size, 3, grad=True), data(2, grad=True)
        assert_same(penalty(cg, compiled, *ours(theirs)), penalty(torch, energy, *theirs))


def test_a_backward_learns_a_size_that_no_saved_value_shows():
    compiled = cg.compile(lambda x: x.sum(), dynamic=BATCH)
    for size in (2, 5):
        compiled(x := cg.zeros(size, requires_grad=True)).backward()
        assert x.grad.tolist() == [1] * size


def test_sizes_at_which_an_op_decides_otherwise_get_their_own_trace(counts):
    def ends(x):
        return x[1:].sum(0), x[:3].sum(0)

    compiled = cg.compile(ends, dynamic=BATCH)
    for size, traces in ((8, 1), (3, 1), (2, 2), (1, 3), (0, 4), (20, 4), (1, 4)):
        assert_same(compiled(ours(data(size, 2))), ends(data(size, 2)))
        assert counts()[0] == traces


def test_an_error_that_belongs_to_one_size_is_raised_at_that_size():
    norm = cg.compile(cg.nn.BatchNorm1d(2), dynamic={"input": {0: "batch"}})
    norm(cg.randn(3, 2))
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        norm(cg.randn(1, 2))


def test_a_result_aliases_its_argument_exactly_when_it_does_in_pytorch():
    compiled = cg.compile(lambda x: x.T.contiguous(), dynamic=BATCH)
    for size in (2, 1):
        mine, theirs = cg.zeros(size, 3), torch.zeros(size, 3)
        compiled(mine).add_(1), theirs.T.contiguous().add_(1)
        assert_same(mine, theirs)


def test_a_custom_backward_uses_the_size_that_its_forward_kept():
    class MeanSquare(cg.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.count = x.size(0)
            ctx.save_for_backward(x)
            return (x * x).sum() / ctx.count

        @staticmethod
        def backward(ctx, g):
            return g * ctx.saved_tensors[0] * (2 / ctx.count)

    compiled = cg.compile(lambda x: MeanSquare.apply(x), dynamic=BATCH)
    for size in (4, 1):
        compiled(x := cg.ones(size, requires_grad=True)).backward()
        assert x.grad.tolist() == [2 / size] * size


def test_a_buffer_of_fixed_length_is_filled_on_both_sides_of_the_size(counts):
    def fill(x, buffer):
        buffer[:, : x.size(0)] = x
        buffer[:, x.size(0) :] = -1
        return x[:2].sum()

    compiled = cg.compile(fill, dynamic=BATCH)
    for size, traces in ((3, 1), (11, 1), (1, 2)):
        mine, theirs = ours(data(2, 12)), data(2, 12)
        assert_same([compiled(ours(data(size)), mine), mine], [fill(data(size), theirs), theirs])
        assert counts()[0] == traces


def test_one_tensor_may_be_given_for_arguments_with_different_dynamic_axes():
    compiled = cg.compile(lambda x, y: (x + y).sum(), dynamic=BATCH | {"y": {1: "width"}})
    for shape in ((2, 3), (4, 3), (2, 5)):
        assert compiled(x := cg.ones(shape), x).item() == 2 * math.prod(shape)


def test_sizes_that_share_a_name_must_agree():
    add = cg.compile(lambda x, y: x + y, dynamic=BATCH | {"y": {-1: "batch"}})
    with pytest.raises(RuntimeError, match="`batch` is 3 in axis 0 of `x`, but 1 in axis -1 of `y`"):
        add(cg.ones(3), y=cg.ones(1))


NEEDS_A_NUMBER = [
    lambda x: [x[i] for i in range(x.size(0))],
    lambda x: x if x.size(0) == 1 else -x,
    lambda x: x if x.shape != (1, 3) else -x,
    lambda x: x if x.size(0) < 5 else -x,
    lambda x: x if x.size(0) - 1 else -x,
    lambda x: x if x.size(0) in {1, 2} else -x,
    lambda x: x if x.size(0) / 2 > 1 else -x,
    lambda x: x * int(x.size(0)),
    lambda x: x * len(x),
    lambda x: x * max(x.size(0), 2),
    lambda x: x * math.sqrt(x.size(0)),
    lambda x: x * np.array(x.shape).prod(),
    lambda x: x.split(2),
    lambda x: x.squeeze(),
    lambda x: x.unbind(),
]


@pytest.mark.parametrize("function", NEEDS_A_NUMBER)
def test_code_that_needs_the_size_in_python_is_refused_at_its_line(function):
    with pytest.raises(RuntimeError, match="known only at run time") as caught:
        cg.compile(function, dynamic=BATCH)(cg.ones(4, 3))
    assert caught.value.places[-1][0] == (__file__, function.__code__.co_firstlineno)


def test_the_example_size_does_not_stand_in_for_the_name():
    with pytest.raises(RuntimeError, match=r"invalid for a tensor of shape \(batch, 3\)"):
        cg.compile(lambda x: x.view(12), dynamic=BATCH)(cg.ones(4, 3))


WRITES = [
    lambda x: x.T.reshape(-1).zero_(),
    lambda x: x[:, :2].contiguous().zero_(),
    lambda x: x.T.contiguous().T.contiguous().zero_(),
    lambda x: (y := (x * 2).T, y.flatten(), y.flatten().zero_())[1].sum(),
    lambda x: (y := x.T.flatten(), x.zero_(), y.sum())[-1],
]


@pytest.mark.parametrize("function", WRITES)
def test_a_write_whose_visibility_depends_on_the_size_is_refused(function):
    with pytest.raises(RuntimeError, match="depends on a dynamic size") as caught:
        cg.compile(function, dynamic=BATCH)(cg.ones(4, 3))
    assert caught.value.places[-1][0] == (__file__, function.__code__.co_firstlineno)


def test_a_write_that_nobody_else_can_see_is_allowed():
    graph = cg.trace(cg.compile(lambda x: (x * 2).T.reshape(-1).relu_(), dynamic=BATCH), cg.ones(4, 3))
    x = np.arange(-3, 3, dtype=np.float32).reshape(2, 3)
    (result,) = cg.ir.interpret(cg.ir.parse(str(graph)), x)
    assert result.ravel().tolist() == [0, 0, 0, 2, 0, 4]


@pytest.mark.parametrize(
    ("dynamic", "error"),
    [
        (True, NotImplementedError),
        ({"x": 0}, TypeError),
        ({"z": {0: "batch"}}, ValueError),
        ({"x": {0: "a b"}}, ValueError),
        ({"x": {2: "batch"}}, IndexError),
    ],
)
def test_a_wrong_description_is_refused(dynamic, error):
    with pytest.raises(error) as caught:
        cg.compile(lambda x: x, dynamic=dynamic)(cg.ones(2, 2))
    assert isinstance(caught.value, cg.Error)
