import math

import pytest
import torch
from mirror import assert_same

import compiled_grad as cg


@pytest.mark.parametrize("wrap", [lambda step: step, cg.compile], ids=["uncompiled", "compiled"])
def test_the_scaler_skips_and_grows_as_pytorchs_does(wrap):
    def train(library, wrap):
        weight = library.tensor([1.0, -2.0], requires_grad=True)
        optimizer, scaler = (
            library.optim.Adam([weight], 0.1),
            library.amp.GradScaler("cpu", growth_interval=2),
        )

        @wrap
        def step(x):
            optimizer.zero_grad()
            scaler.scale((weight**2 * x).sum()).backward()
            scaler.unscale_(optimizer)
            library.nn.utils.clip_grad_norm_(weight, 5)
            scaler.step(optimizer)
            scaler.update()

        history = []
        for x in (math.inf, 1.0, 2.0, 0.5, math.nan, 1e36, 1.0):
            step(library.tensor(x))
            history.append([weight.detach().clone(), scaler.state_dict()])
        return history, optimizer.state_dict()["state"]

    assert_same(train(cg, wrap), train(torch, lambda step: step), 1e-5)


@pytest.mark.skipif(cg.cuda.is_available(), reason="this machine has a GPU")
def test_without_a_gpu_both_are_switched_off_with_a_warning():
    x = cg.ones(2, 2)
    with pytest.warns(UserWarning, match="autocast is switched off"), cg.cuda.amp.autocast():
        assert (x @ x).dtype is cg.float32
    with pytest.warns(UserWarning, match="GradScaler is switched off"):
        assert cg.cuda.amp.GradScaler().scale(x) is x


def test_a_scaled_step_in_float16_on_a_device(target):
    """2**-26 is too small for float16, so the gradient is lost unless the loss is scaled."""
    weight = cg.ones(1, 1, device=target, requires_grad=True)
    optimizer, scaler = cg.optim.SGD([weight], 2.0**24), cg.amp.GradScaler(target)

    @cg.compile
    def step(x, factor):
        optimizer.zero_grad()
        with cg.autocast(target, cg.float16):
            product = x @ weight
        scaler.scale(product.float().sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
        return product

    x = cg.ones(1, 1, device=target)
    assert step(x, cg.tensor(2.0)).dtype is cg.float16
    assert (weight.item(), scaler.get_scale()) == (1, 2**15)
    step(x, cg.tensor(2.0**-26))
    assert (weight.item(), scaler.get_scale()) == (0.75, 2**15)


def test_what_a_scaler_would_get_wrong_is_refused():
    weight = cg.ones(1, dtype=cg.float16, requires_grad=True)
    optimizer, scaler = cg.optim.SGD([weight]), cg.amp.GradScaler("cpu")
    weight.grad = cg.ones_like(weight)
    with pytest.raises(ValueError, match="float16 gradients"):
        scaler.step(optimizer)
    with pytest.raises(NotImplementedError, match="closure"):
        scaler.step(optimizer, closure=weight.sum)
    with pytest.raises(RuntimeError, match="switched off"):
        scaler.load_state_dict(cg.amp.GradScaler(enabled=False).state_dict())


def test_a_compiled_step_that_cannot_be_undone_is_refused():
    class Summing(cg.optim.Optimizer):
        def step(self):
            self.state[weight]["sum"] = self.state[weight].get("sum", 0) + weight.grad

    weight = cg.ones(1, requires_grad=True)
    weight.grad = cg.ones(1)
    optimizer, scaler = Summing([weight], {}), cg.amp.GradScaler("cpu")
    optimizer.step()
    with pytest.raises(NotImplementedError, match="cannot be skipped"):
        cg.compile(lambda: (scaler.step(optimizer), scaler.update()))()


@pytest.mark.parametrize("wrap", [lambda step: step, cg.compile], ids=["uncompiled", "compiled"])
@pytest.mark.parametrize("cast", [None, "float32"])
def test_a_function_has_autocast_as_its_decorators_say(wrap, cast, without_iree):
    def gradients(T, wrap):
        factor = [1]

        class Square(T.autograd.Function):
            @staticmethod
            @T.amp.custom_fwd(device_type="cpu", cast_inputs=cast and getattr(T, cast))
            def forward(ctx, x):
                ctx.save_for_backward(x)
                return x @ x * factor[0]

            @staticmethod
            @T.amp.custom_bwd(device_type="cpu")
            def backward(ctx, g):
                (x,) = ctx.saved_tensors
                return (g @ x.T + x.T @ g) * factor[0]

        @wrap
        def square(x):
            with T.autocast("cpu"):
                return Square.apply(x.bfloat16() if cast else x)

        for factor[0] in (1, 2):
            x = T.tensor([[1.003, 2.0], [0.0, 0.5]], requires_grad=True)
            (y := square(x)).sum().backward()
            yield y.float(), x.grad

    assert_same(list(gradients(cg, wrap)), list(gradients(torch, lambda step: step)))
