"""Rules 4, 5, 7 and 8: who gets a `.grad`, what cuts a history, and gradients of gradients."""

import numpy as np
import pytest
import torch
from modes import array, assert_close, every_mode, leaf, run

import compiled_grad as cg


@every_mode
def test_held_intermediates_get_what_retain_grad_would_give(mode):
    def program(x, retain=lambda tensor: None):
        hidden = x * 2
        retain(hidden)
        hidden[0] *= 3
        row = hidden[1:]
        retain(row)
        return (hidden * hidden).sum() + row.exp().sum(), hidden, row

    x = leaf(3)
    expected = program(torch.tensor(x.tolist(), requires_grad=True), torch.Tensor.retain_grad)
    expected[0].backward()
    loss, *held = run(mode, program, x)
    assert loss.grad.item() == 1
    for ours, theirs in zip(held, expected[1:]):
        assert_close(ours.grad, theirs.grad)


@every_mode
def test_an_unreached_parameter_keeps_none(mode):
    used, unused = leaf(2), leaf(2)
    run(mode, lambda: (used.sum(), unused * 2))
    assert used.grad is not None and unused.grad is None


def test_unread_gradients_are_not_computed():
    def step(x):
        (x.exp() * 2).sum().backward()

    assert len(cg.trace(step, leaf(3)).outputs) == 1


def test_a_backward_inside_goes_on_into_the_history_outside():
    w = leaf(3)
    given, captured = w * 2, w.sin()
    cg.compile(lambda x: (x * captured).sum().backward())(given)
    assert_close(w.grad, 2 * np.sin(array(w)) + 2 * array(w) * np.cos(array(w)))
    assert_close(given.grad, captured)


def test_a_gradient_that_would_arrive_too_late_is_refused():
    w = leaf(3)
    before, optimizer = array(w), cg.optim.SGD([w], lr=1.0)

    def step(x):
        (x * w).sum().backward()
        optimizer.step()

    with pytest.raises(cg.Error, match="computed outside"):
        cg.compile(step)(w * 2)
    with pytest.raises(cg.Error, match="computed outside"):
        cg.compile(lambda x: cg.autograd.grad((x * w).sum(), w))(w * 2)
    assert_close(w, before)
    assert w.grad is None


@every_mode
def test_a_write_under_no_grad_is_straight_through(mode):
    def program(x):
        y = x * 3
        with cg.no_grad():
            y.round_()
        return (y * y).sum()

    run(mode, program, x := leaf(4))
    assert_close(x.grad, 6 * np.round(array(x) * 3))


@every_mode
def test_a_write_through_detach_is_tracked_in_the_new_history_only(mode):
    def program(x, w):
        old = x * 2
        new = old.detach()
        new += w
        return (old * 3 + new * 5).sum(), old

    _, old = run(mode, program, x := leaf(2), w := leaf(2, seed=1))
    assert_close(old, array(x) * 2 + array(w))
    assert_close(x.grad, [6, 6])
    assert_close(w.grad, [5, 5])


@pytest.mark.parametrize("mode", [cg.no_grad, cg.inference_mode, lambda: cg.set_grad_enabled(False)])
def test_grad_modes_nest_and_decorate(mode):
    x = leaf(2)
    with mode():
        assert not (x * 2).requires_grad and not cg.is_grad_enabled()
        with cg.enable_grad():
            assert (x * 2).requires_grad
    double = mode()(lambda: x * 2)
    assert cg.is_grad_enabled() and not double().requires_grad and not cg.compile(double)().requires_grad


def test_a_decorated_generator_handles_what_is_thrown_into_it_in_its_own_mode():
    @cg.no_grad()
    def generate():
        try:
            yield
        except KeyError:
            yield cg.is_grad_enabled()

    next(generator := generate())
    assert generator.throw(KeyError()) is False and cg.is_grad_enabled()
    generator.close()


@every_mode
def test_a_discarded_infinity_does_not_poison_the_gradient(mode):
    x = cg.tensor([4.0, 0.0, -1.0], requires_grad=True)
    run(mode, lambda: cg.where(x > 0, x.sqrt() + x.log() + 1 / x, 0).sum())
    assert_close(x.grad, [0.25 + 0.25 - 1 / 16, 0, 0])


def test_the_hessian_is_right_where_the_cotangent_is_zero():
    x = cg.zeros((), requires_grad=True)
    (slope,) = cg.autograd.grad((x.exp() - 1) ** 2, x, create_graph=True)
    assert cg.autograd.grad(slope, x)[0].item() == 2


@every_mode
def test_hooks_see_and_replace_gradients(mode):
    def program(x):
        y, factor = x * 1, x.detach() * 2
        y.register_hook(lambda grad: grad * factor)
        y.register_hook(lambda grad: grad * 100).remove()
        return y.sum()

    x = leaf(3)
    x.register_hook(lambda grad: grad + 1)
    run(mode, program, x)
    assert_close(x.grad, array(x) * 2 + 1)


def test_a_hook_on_a_compiled_result_sees_its_whole_gradient():
    x, seen = leaf(3), []
    hidden, loss = cg.compile(lambda: (y := x * 2, (y * y).sum()))()
    hidden.register_hook(seen.append)
    (loss + hidden.sum()).backward(retain_graph=True)
    assert_close(seen[0], array(x) * 4 + 1)
    hidden.register_hook(lambda grad: grad * 2)
    with pytest.raises(NotImplementedError, match="register the hook inside"):
        loss.backward()


@pytest.mark.slow("model")
@pytest.mark.parametrize("mode", ["uncompiled", "step", "model"])
def test_third_derivatives_of_a_model_and_their_gradient(mode):
    def loss_of(T, model, x):
        u = model(x.requires_grad_())
        for _ in range(3):
            (u,) = T.autograd.grad(u, x, T.ones_like(u), create_graph=True)
        (u**2).mean().backward()
        return u

    ours, theirs = (
        T.nn.Sequential(T.nn.Linear(1, 4), T.nn.Tanh(), T.nn.Linear(4, 1), T.nn.Sigmoid())
        for T in (cg, torch)
    )
    for mine, other in zip(ours.parameters(), theirs.parameters()):
        mine.data.copy_(other.detach().numpy())
    expected = loss_of(torch, theirs, torch.linspace(-1, 1, 5)[:, None])
    model, step = cg.compile(ours, disable=mode != "model"), cg.compile(loss_of, disable=mode != "step")
    assert_close(step(cg, model, cg.linspace(-1, 1, 5)[:, None]), expected)
    for mine, other in zip(ours.parameters(), theirs.parameters()):
        assert_close(mine.grad, other.grad)


@pytest.mark.parametrize("compiled", [False, True])
def test_gradcheck_of_first_and_second_derivatives_through_writes(compiled):
    @cg.compile(disable=not compiled)
    def program(x):
        y = x.exp()
        y[1:] *= y[:-1].sin()
        return y, y.sum()

    x = leaf(3, dtype=cg.float64)
    assert cg.autograd.gradcheck(program, x)
    assert cg.autograd.gradgradcheck(program, x)


def test_gradcheck_notices_a_wrong_gradient():
    with pytest.raises(cg.autograd.GradcheckError, match="Jacobian mismatch"):
        cg.autograd.gradcheck(lambda x: x * x.detach(), leaf(2, dtype=cg.float64))


def test_backward_takes_a_gradient_and_inputs():
    x, w = leaf(2), leaf(2, seed=1)
    (x * w).backward(cg.tensor([1.0, 2.0]), inputs=[x])
    assert_close(x.grad, array(w) * [1, 2])
    assert w.grad is None


@pytest.mark.parametrize("compiled", [False, True])
def test_an_optimizer_warns_once_of_a_parameter_without_gradient(compiled):
    used, unused = leaf(2), leaf(2)
    optimizer = cg.optim.SGD([used, unused], lr=0.1)

    @cg.compile(disable=not compiled)
    def step():
        used.sum().backward()
        optimizer.step()

    with pytest.warns(UserWarning, match=r"1 of 2 trainable(.|\n)*why_no_grad") as caught:
        for _ in range(3):
            step()
    assert len(caught) == 1


def test_a_value_without_history_keeps_a_bounded_summary():
    total = cg.zeros(())
    for line in range(100):
        total = total + eval(compile("\n" * line + "cg.ones(())", "many.py", "eval"))
    with pytest.raises(RuntimeError) as caught:
        total.backward()
    assert 2 < len(caught.value.places) < 10


@every_mode
def test_why_no_grad_sees_inside_a_compiled_function(mode):
    used, cut, elsewhere = leaf(2), leaf(2), leaf(2)
    loss, _ = run(mode, lambda: ((used * cut.detach()).sum(), elsewhere * 2))
    assert "does reach" in cg.why_no_grad(loss, used)
    assert "^ detached" in cg.why_no_grad(loss, cut)
    assert "was not computed from" in cg.why_no_grad(loss, elsewhere)


@every_mode
def test_a_post_accumulate_hook_runs_as_soon_as_its_own_grad_is_set(mode):
    first, second, last = (cg.ones(2, requires_grad=True) for _ in range(3))
    optimizer = cg.optim.SGD([first, second, last], 0.125)

    def update(parameter):
        parameter.grad.mul_(2)
        optimizer.step()
        optimizer.zero_grad()

    handles = [x.register_post_accumulate_grad_hook(update) for x in (first, second, last)]
    with pytest.warns(UserWarning, match="no gradient"):
        run(mode, lambda: ((first + second) * last).sum())
    assert [x.tolist() for x in (first, second, last)] == [[0.75] * 2, [0.75] * 2, [0.5] * 2]
    handles[0].remove()
    run(mode, first.sum)
    assert first.grad.tolist() == [1, 1]
