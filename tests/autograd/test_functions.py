"""Rule 6: `autograd.Function`."""

import numpy as np
import pytest
from modes import array, assert_close, every_mode, leaf, run

import compiled_grad as cg
from compiled_grad.autograd import Function


class Scaled(Function):
    """Returns a view of its input, and scales the gradient."""

    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.factor, None


@every_mode
def test_backward_is_used_for_a_view_and_sees_a_float_that_varies(mode):
    def program(x, factor):
        return Scaled.apply(x, factor).sum()

    compiled = cg.compile(program) if mode == "outside" else program
    for factor in (2.0, -3.0):
        run("uncompiled" if mode == "outside" else mode, compiled, x := leaf(2), factor)
        assert_close(x.grad, [factor, factor])


@every_mode
def test_a_write_through_the_output_comes_after_the_function(mode):
    def program(x):
        given = x * 1
        Scaled.apply(given, 10)[0].mul_(2)
        return given.sum(), given

    _, given = run(mode, program, x := leaf(2))
    assert_close(given, array(x) * [2, 1])
    assert_close(x.grad, [20, 1])


@every_mode
def test_a_write_through_the_input_shows_in_the_output(mode):
    def program(x):
        given = x * 1
        output = Scaled.apply(given, 10)
        given[0] *= 2
        return output.sum(), output

    _, output = run(mode, program, x := leaf(2))
    assert_close(output, array(x) * [2, 1])
    assert_close(x.grad, [20, 10])


@every_mode
def test_that_write_is_refused_with_several_differentiable_inputs(mode):
    def program(x, factor):
        given = x * 1
        output = Scaled.apply(given, factor)
        given[0] = 0
        return output.sum()

    with pytest.raises(RuntimeError, match="several differentiable inputs"):
        run(mode, program, leaf(2), leaf())


@every_mode
def test_a_write_through_an_alias_of_a_leaf_is_refused(mode):
    with pytest.raises(RuntimeError, match="leaf that requires grad"):
        run(mode, lambda x: Scaled.apply(x, 1).add_(1).sum(), leaf(2))


@every_mode
def test_several_outputs_and_a_separate_setup(mode):
    class Split(Function):
        @staticmethod
        def forward(x, w, power=2):
            assert not cg.is_grad_enabled()
            return x**power, x * w, x.sign()

        @staticmethod
        def setup_context(ctx, inputs, output):
            assert ctx.needs_input_grad == (True, False, False)
            ctx.save_for_backward(*inputs[:2])
            ctx.mark_non_differentiable(output[2])

        @staticmethod
        def backward(ctx, first, second, third):
            x, w = ctx.saved_tensors
            return first * 2 * x + (second + 1) * w, None, None

    def program(x):
        square, _, sign = Split.apply(x, cg.full((3,), 5.0))
        assert not sign.requires_grad
        return square.sum()

    run(mode, program, x := leaf(3))
    assert_close(x.grad, 2 * array(x) + 5)


class ExpInPlace(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x.exp_())
        ctx.save_for_backward(x)
        return x

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0]


@every_mode
def test_a_dirty_view_rewrites_the_history_of_its_base(mode):
    def program(x):
        y = x * 2
        ExpInPlace.apply(y[1:])
        return y.sum()

    run(mode, program, x := leaf(3))
    assert_close(x.grad, [2, *2 * np.exp(2 * array(x)[1:])])


class Stashing(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.kept = {"cos": x.cos()}
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.kept["cos"]


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("function", [Stashing, ExpInPlace])
def test_what_is_kept_on_the_context_is_right_under_a_second_derivative(function, compiled):
    program = cg.compile(lambda x: function.apply(x * 1), disable=not compiled)
    assert cg.autograd.gradgradcheck(program, leaf(2, dtype=cg.float64))


def test_once_differentiable_refuses_a_second_derivative():
    class Once(Stashing):
        backward = staticmethod(cg.autograd.once_differentiable(Stashing.backward))

    x = leaf(2)
    (slope,) = cg.autograd.grad(Once.apply(x).sum(), x, create_graph=True)
    assert_close(slope, np.cos(array(x)))
    with pytest.raises(RuntimeError, match="once_differentiable"):
        slope.sum().backward()


@every_mode
def test_a_gradient_of_the_wrong_shape_is_blamed_on_the_function(mode):
    class Wrong(Stashing):
        @staticmethod
        def backward(ctx, grad):
            return grad[:2]

    with pytest.raises(RuntimeError, match=r"Wrong.backward returned float32\[2\] .* which is float32\[3\]"):
        run(mode, lambda x: Wrong.apply(x).sum(), leaf(3))


@every_mode
def test_no_gradient_passes_backward_by_inside_a_container(mode):
    class Both(cg.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2, {"nested": [x * 3]}

        @staticmethod
        def backward(ctx, gradient, _):
            return gradient * 7

    def program(x):
        output, extras = Both.apply(x)
        return (output + extras["nested"][0]).sum()

    run(mode, program, x := leaf(2))
    assert_close(x.grad, [7, 7])
    with pytest.raises(RuntimeError, match="inside a container"):
        Both.apply(x)[1]["nested"][0].sum().backward()


def test_gradcheck_refuses_an_expanded_input():
    with pytest.raises(RuntimeError, match="expanded input"):
        cg.autograd.gradcheck(cg.sum, cg.ones(1, dtype=cg.float64, requires_grad=True).expand(3))
