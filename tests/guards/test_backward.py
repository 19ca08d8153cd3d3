"""Rule 10 holds for the hooks and Functions of a backward that follows a compiled forward."""

import numpy as np
import pytest
from modes import alike

import compiled_grad as cg
from compiled_grad import nn


def one():
    return cg.ones((), requires_grad=True)


@alike
def test_a_hook_reads_the_state_of_its_own_call_and_model(compile):
    class Reweighted(nn.Module):
        def forward(self, x):
            hidden = x * 2
            hidden.register_hook(lambda grad: grad * self.importance * x.detach())
            return hidden + 1

    run, models, seen = compile(lambda model, x: model(x)), [Reweighted(), Reweighted()], []
    for turn, importance in enumerate([1, cg.tensor(2.0), cg.tensor(3.0), 1, 5]):
        output = run(models[turn % 2], x := cg.tensor(turn + 1.0, requires_grad=True))
        models[turn % 2].importance = importance
        output.backward()
        seen.append(x.grad.item())
    return seen


@alike
def test_a_backward_changes_state_on_each_call(compile):
    def keep(module, grad_input, grad_output):
        module.last, module.count = grad_output[0].detach(), module.count + 1

    layer = nn.Tanh()
    layer.count = 0
    layer.register_full_backward_hook(keep)
    run = compile(layer)
    return [((run(one()) * n).backward(), layer.last.item(), layer.count) for n in (2.0, 3.0, 4.0)]


@alike
def test_pending_calls_do_not_share_what_their_backward_changes(compile):
    @compile
    def forward(x):
        y, calls, found = x * 2, [], {}
        y.register_hook(lambda grad: calls.insert(0, 1) or found.update(grad=grad) or grad * len(calls))
        return y + 1, found

    xs = [one() for _ in range(4)]
    results = list(map(forward, xs))
    for turn in (0, 1, 0, 3):
        (results[turn][0] * (turn + 1)).backward(retain_graph=True)
    return [
        (x.grad and x.grad.item(), [g.item() for g in found.values()]) for x, (_, found) in zip(xs, results)
    ]


@alike
def test_a_hook_on_a_result_shows_in_its_grad(compile):
    def forward(x):
        (y := x * 2).register_hook(lambda grad: grad * 3)
        return y

    (y := compile(forward)(x := one())).backward()
    return x.grad.item(), y.grad.item()


@alike
def test_a_function_that_is_defined_inside_encloses_its_own_call(compile):
    @compile
    def forward(x, scale):
        class Scaled(cg.autograd.Function):
            forward = staticmethod(lambda ctx, x: x.clone())
            backward = staticmethod(lambda ctx, grad: grad * scale)

        return Scaled.apply(x)

    return [(forward(x := one(), cg.tensor(n)).backward(), x.grad.item()) for n in (2.0, 3.0, 4.0)]


def test_a_float_on_ctx_is_a_run_time_value_of_the_backward_too():
    traces = []

    class Reverse(cg.autograd.Function):
        @staticmethod
        def forward(ctx, x, strength):
            ctx.strength = strength
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            traces.append(None)
            return grad * (-ctx.strength if ctx.strength < 10 else 0), None

    run = cg.compile(lambda x, strength: Reverse.apply(x, strength * 2))
    for strength, expected in [(0.5, -1), (1.0, -2), (1.5, -3), (2.0, -4), (6.0, 0)]:
        run(x := one(), strength).backward()
        assert x.grad.item() == expected
    assert len(traces) == 2


def test_a_hook_may_read_an_argument_of_dynamic_size():
    @cg.compile(dynamic={"x": {0: "n"}, "weights": {0: "n"}})
    def forward(x, weights):
        (y := x * 2).register_hook(lambda grad: grad * weights)
        return y.sum()

    for size in (2, 3):
        forward(x := cg.ones(size, requires_grad=True), cg.arange(float(size))).backward()
        assert x.grad.tolist() == [2 * n for n in range(size)]


def test_a_backward_that_draws_from_numpy_is_refused():
    generator = np.random.default_rng(0)

    def forward(x):
        (y := x * 2).register_hook(lambda grad: grad * generator.uniform())
        return y + 1

    with pytest.raises(cg.Error, match="draws from a generator"):
        cg.compile(forward)(one()).backward()


@pytest.mark.parametrize("compile", [cg.compile, lambda model: model])
def test_a_hook_runs_though_nobody_holds_a_leaf(compile):
    layer = nn.Tanh()
    layer.register_full_backward_hook(lambda module, _, grads: setattr(module, "last", grads[0]))
    (compile(layer)(one()) * 3).backward()
    assert layer.last.item() == 3


def test_one_backward_serves_every_slice_of_a_data_set(recwarn):
    weight, data = cg.ones(2, requires_grad=True), cg.arange(20.0).view(10, 2)
    forward = cg.compile(lambda x: (x * weight).sum())
    for row in data:
        weight.grad = None
        forward(row).backward()
        assert weight.grad.tolist() == row.tolist()
    assert not recwarn.list


def test_a_released_history_behind_another_result_is_no_obstacle():
    w = cg.tensor(3.0, requires_grad=True)
    (old := w * w).backward()
    fresh, stale = cg.compile(lambda old: (w * 2, old * 2))(old)
    fresh.backward()
    assert w.grad.item() == 6 + 2
    with pytest.raises(RuntimeError, match="a second time"):
        stale.backward()


@alike
def test_a_hook_sees_a_later_write_to_what_it_captured(compile):
    def forward(x, gain):
        y, alias = x * 2, gain.detach()
        y.register_hook(lambda g: g * alias)
        return y

    x, gain = cg.ones((), requires_grad=True), cg.ones(())
    y = compile(forward)(x, gain)
    gain.fill_(3)
    y.backward()
    return x.grad.item()


def test_a_hook_cannot_set_an_attribute_on_a_result():
    def forward(x):
        y = x * 2
        y.register_hook(lambda g: setattr(y, "seen", g))
        return y

    with pytest.raises(cg.Error, match="sets `seen` on a tensor"):
        cg.compile(forward)(cg.ones((), requires_grad=True)).backward()
