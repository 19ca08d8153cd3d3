"""Rules 1 to 3: overlapping operands, overwritten values, and guards between forward and backward."""

import gc
import random
import weakref

import numpy as np
import pytest
import torch
from modes import array, assert_close, every_mode, leaf, run

import compiled_grad as cg

WRITES = {
    "slice": "y[1:, ::2] = v[1:, ::2]",
    "rows": "y[T.tensor([2, 0])] = v[:2]",
    "mask": "y[x > 0] = v[0, 0]",
    "masked update": "y[x > 0] *= 2",
    "mask of rows": "y[x[:, 0] > 0] = v[0]",
    "copy_": "y.T.copy_(v)",
    "fill_": "y.diagonal().fill_(v[1, 1])",
    "zero_": "y.narrow(1, 1, 2).zero_()",
    "masked_fill_": "y.masked_fill_(x < 0, 2.0)",
    "index_put_": "y.index_put_((T.tensor([0, 0]), T.tensor([1, 1])), v[0, :2], accumulate=True)",
    "index_add_": "y.index_add_(1, T.tensor([2, 2, 0]), v, alpha=2)",
    "index_copy_": "y.index_copy_(0, T.tensor([2, 0]), v[:2])",
    "scatter_": "y.scatter_(1, T.tensor([[2, 0], [1, 2]]), v[:2, :2])",
    "scatter_add_": "y.scatter_add_(0, T.tensor([[2, 0], [2, 0]]), v[:2, :2])",
    "as_strided": "y.as_strided((2, 2), (4, 1), 1).add_(v[:2, :2])",
    "unflatten": "y.flatten().unflatten(0, (1, 9)).movedim(0, 1).select(0, 4).mul_(3)",
    "in-place views": "y.unsqueeze_(0).transpose_(1, 2).squeeze_(0).t_()[0].mul_(3)",
    "run-time row": "y[x[0].argmax()][1:] = v[0, 1:]",
    "run-time row sees a write": "row = y[x[0].argmax()]; y.mul_(3); y = y + row",
}


@every_mode
def test_each_kind_of_write_matches_pytorch(mode):
    def program(T, x, v):
        results = []
        for statement in WRITES.values():
            scope = {"T": T, "x": x, "v": v, "y": x * x}
            exec(statement, scope)
            results.append(scope["y"])
        return sum((y * y * (i + 1)).sum() for i, y in enumerate(results)), results

    ours = leaf(3, 3), leaf(3, 3, seed=1)
    theirs = [torch.tensor(x.tolist(), requires_grad=True) for x in ours]
    loss, expected = program(torch, *theirs)
    loss.backward()
    for name, result, wanted in zip(WRITES, run(mode, program, cg, *ours)[1], expected):
        print(name)
        assert_close(result, wanted)
    for x, y in zip(ours, theirs):
        assert_close(x.grad, y.grad, 1e-4)


@every_mode
def test_an_op_reads_its_operand_before_it_writes(mode):
    def program(x):
        y = x.clone()
        y[1:] = y[:-1]
        return (y * cg.arange(4)).sum(), y

    _, y = run(mode, program, x := leaf(4))
    assert_close(y, array(x)[[0, 0, 1, 2]])
    assert_close(x.grad, [1, 2, 3, 0])


def overwrite(x, saved, written):
    y = x * 1
    loss = y[saved].sin().sum()
    y[written] = 0
    return loss


@every_mode
def test_overwritten_elements_are_kept_or_refused(mode):
    run(mode, overwrite, x := leaf(4), slice(0, 2), slice(1, 3))
    assert_close(x.grad, np.cos(array(x)) * [1, 1, 0, 0])
    with pytest.raises(RuntimeError, match="overwritten") as caught:
        run(mode, overwrite, x, slice(0, 2), slice(1, 3), on_overwrite="error")
    assert [label for _, label in caught.value.places] == ["saved here", "overwritten here", "needed here"]


def test_error_mode_refuses_exactly_when_numpy_says_that_memory_is_shared():
    draw, verdicts = random.Random(0), set()
    for _ in range(400):
        saved, written = (
            tuple(slice(draw.randrange(n), None, draw.randint(1, 4)) for n in (6, 7)) for _ in "ab"
        )
        probe = np.zeros((6, 7))
        try:
            run("uncompiled", overwrite, leaf(6, 7), saved, written, on_overwrite="error")
            refused = False
        except cg.Error:
            refused = True
        assert refused == np.shares_memory(probe[saved], probe[written])
        verdicts.add(refused)
    assert verdicts == {True, False}


@every_mode
def test_error_mode_judges_an_indexed_write_by_its_indices(mode):
    run(mode, overwrite, leaf(4), slice(0, 2), cg.tensor([2, 3]), on_overwrite="error")
    with pytest.raises(RuntimeError, match="overwritten"):
        run(mode, overwrite, leaf(4), slice(0, 2), cg.tensor([1, 3]), on_overwrite="error")


@every_mode
def test_error_mode_sees_a_write_to_the_result_of_an_in_place_op(mode):
    with pytest.raises(RuntimeError, match="overwritten"):
        run(mode, lambda x: (x * 1).exp_().add_(1).sum(), leaf(3), on_overwrite="error")


@pytest.fixture(params=["uncompiled", "compiled"])
def forward(request):
    return cg.compile(lambda w, data: (w * data[0]).exp(), disable=request.param == "uncompiled")


def test_a_pending_backward_sees_what_its_forward_saw(forward):
    w, data = leaf(3), cg.randn(2, 3)
    expected = array(data)[0] * np.exp(array(w) * array(data)[0])
    result = forward(w, data)
    loss = result.sum()
    with cg.no_grad():
        for tensor in (w, data, result):
            tensor.zero_()
    loss.backward()
    assert_close(w.grad, expected)


@pytest.mark.parametrize("victim", ["input", "result"])
def test_a_write_to_a_borrowed_region_is_refused(forward, victim):
    w, data = leaf(3), cg.randn(2, 3)
    with cg.on_overwrite("error"):
        result = forward(w, data)
    loss = result.sum()
    (data[0] if victim == "input" else result.data)[1] = 0
    with pytest.raises(RuntimeError, match="overwritten"):
        loss.backward()


def test_a_write_to_another_region_costs_nothing(forward):
    w, data = leaf(3), cg.randn(2, 3)
    with cg.on_overwrite("error"):
        result = forward(w, data)
    storage = data._state.variable.storage
    borrowed = storage.borrowers(data._state.layout)
    data[1] = 0
    assert borrowed and all(borrow.storage is storage for borrow in borrowed)
    result.sum().backward()
    assert_close(w.grad, array(data)[0] * array(result))


def test_a_compiled_step_between_a_forward_and_its_backward():
    w = leaf(3)
    before, optimizer = array(w), cg.optim.SGD([w], lr=1.0)
    loss = cg.compile(lambda: (w * w * w).sum())()
    w.grad = cg.ones(3)
    cg.compile(optimizer.step)()
    w.grad = None
    loss.backward()
    assert_close(w, before - 1)
    assert_close(w.grad, 3 * before**2)


@pytest.mark.parametrize("shared", ["before", "after"])
def test_memory_that_numpy_can_change_is_never_borrowed(forward, shared):
    w, data = leaf(3), cg.ones(2, 3)
    view = data.numpy() if shared == "before" else None
    result = forward(w, data)
    (data.numpy() if view is None else view)[:] = 9
    result.sum().backward()
    assert_close(w.grad, np.exp(array(w)))


@every_mode
def test_a_second_backward_needs_retain_graph(mode):
    loss = run(mode, lambda x: (x * x).sum(), x := leaf(3))
    with pytest.raises(RuntimeError, match=r"a second time(.|\n)*retain_graph=True"):
        loss.backward()
    assert_close(x.grad, 2 * array(x))


@every_mode
def test_a_second_backward_through_what_saved_nothing_succeeds(mode):
    run(mode, lambda x: (x[1:] + 1).sum(), x := leaf(3)).backward()
    assert_close(x.grad, [0, 2, 2])


def test_backward_releases_what_it_saved(forward):
    w, data = leaf(3), cg.randn(2, 3)
    loss, memory = forward(w, data).sum(), weakref.ref(data._state.variable.storage)
    del data
    gc.collect()
    assert memory() is not None
    loss.backward()
    gc.collect()
    assert memory() is None


@pytest.mark.parametrize("compiled", [False, True])
def test_independent_results_have_a_backward_each(compiled):
    w = leaf(2)
    square, grown = cg.compile(lambda: ((w * w).sum(), w.exp().sum()), disable=not compiled)()
    square.backward()
    grown.backward()
    assert_close(w.grad, 2 * array(w) + np.exp(array(w)))
    with pytest.raises(RuntimeError, match="a second time"):
        square.backward()
