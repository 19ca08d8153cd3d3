"""Five programs from real bug reports, in all three modes."""

import inspect

import convlstm
import numpy as np
import pytest
from modes import array, assert_close, every_mode, leaf, run

import compiled_grad as cg


@every_mode
def test_a_view_of_a_leaf_gets_its_gradient(mode):
    def program():
        x = cg.tensor([0.25, 0.75], requires_grad=True).view(2, 1, 1)
        return x.sum(), x

    assert_close(run(mode, program)[1].grad, np.ones((2, 1, 1)))


def slice_assignment(A, y):
    y[:, 1] = y[:, 0] @ A
    return y.sum()


@every_mode
@pytest.mark.parametrize("on_overwrite", ["preserve", "error"])
@pytest.mark.parametrize("batch", [1, 5])
def test_a_slice_assignment_works_at_every_batch_size(mode, on_overwrite, batch):
    A, y = cg.eye(3, 3, requires_grad=True), cg.randn(batch, 2, 3, 3)
    run(mode, slice_assignment, A, y, on_overwrite=on_overwrite)
    assert_close(A.grad, np.repeat(array(y)[:, 0].sum((0, 1))[:, None], 3, 1))


@pytest.mark.parametrize("batch", [1, 5])
def test_explain_shows_the_disjoint_slices_and_what_was_saved(batch):
    report = cg.explain(slice_assignment, cg.eye(3, 3, requires_grad=True), cg.randn(batch, 2, 3, 3))
    whole = f"of a float32[{batch}, 2, 3, 3]"
    assert f"saves [:, 0, :, :] {whole}, {36 * batch} bytes" in report
    assert f"writes [:, 1, :, :] {whole}" in report
    assert ": disjoint" in report
    assert "copies: none" in report


@every_mode
def test_a_function_that_returns_an_einsum_runs_its_own_backward(mode):
    class RowDot(cg.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            return cg.einsum("ab,ab->a", [x, w])

        @staticmethod
        def backward(ctx, grad):
            return grad[:, None].expand(-1, 3) * 7, None

    x = leaf(2, 3)
    run(mode, lambda: RowDot.apply(x, cg.ones(2, 3)).sum())
    assert_close(x.grad, np.full((2, 3), 7))


@every_mode
def test_an_in_place_view_under_no_grad_has_no_history(mode):
    def program(a):
        with cg.no_grad():
            b = a.unsqueeze(0).squeeze_(0)
        assert not b.requires_grad and b.grad_fn is None
        return (a * b).sum(), b

    _, b = run(mode, program, a := leaf(3))
    assert not b.requires_grad and b.grad_fn is None
    assert_close(a.grad, array(a))


class StaleForecaster(convlstm.Forecaster):
    def forward(self, video, future):
        batch, channels, height, width, past = video.shape
        device = next(self.parameters()).device
        states = [cell.initial_state(batch, height, width) for cell in self.cells]
        outputs = [cg.zeros(batch, channels, height, width, device=device) for _ in self.cells]  # made
        preds = cg.zeros(batch, channels, height, width, future, device=device)
        for t in range(past + future - 1):
            frame = video[..., t] if t < past else preds[..., t - past]
            for i, cell in enumerate(self.cells):
                frame, _ = states[i] = cell(frame, states[i])
            if t >= past - 1:
                preds[..., t - past + 1] = outputs[-1]  # written
        return preds[..., 1:]  # read


@every_mode
def test_a_stale_list_entry_is_traced_to_its_zeros(mode):
    model, video = StaleForecaster(channels=1, hidden=2, size=6), cg.rand(2, 1, 6, 6, 2)
    with pytest.raises(RuntimeError, match="does not require grad") as caught:
        run(mode, lambda: (model(video, 3) - 1).square().mean())
    lines, first = inspect.getsourcelines(StaleForecaster)
    labels = {location.line: label for location, label in caught.value.places if location.file == __file__}
    for word in ("made", "written", "read"):
        assert word in labels[first + next(i for i, line in enumerate(lines) if line.endswith(f"# {word}\n"))]


@pytest.mark.slow("outside")
@every_mode
def test_the_correct_forecaster_reaches_every_parameter(mode):
    model, video = convlstm.Forecaster(channels=1, hidden=2, size=6), cg.rand(2, 1, 6, 6, 2)
    run(mode, lambda: (model(video, 2) - 1).square().mean())
    assert all(array(p.grad).any() for p in model.parameters())
