"""A module with named sizes takes any of them, and checks them itself."""

import numpy as np
import pytest
import torch
from mirror import twins

import compiled_grad as cg


def test_a_module_trains_and_differentiates_at_sizes_other_than_the_examples(export):
    mine, theirs = twins(lambda library: library.nn.Linear(3, 2))

    def trainer(library, model):
        optimizer = library.optim.SGD(model.parameters(), lr=0.1)

        def step(x, y):
            optimizer.zero_grad()
            library.nn.functional.mse_loss(model(x), y).backward()
            optimizer.step()

        return step

    x, y = np.ones((4, 3)), np.ones((4, 2))
    functions = {"step": (trainer(cg, mine), (x, y)), "predict": (lambda x: mine(x).flatten().tanh(), (x,))}
    dynamic = {"x": {0: "batch"}, "y": {0: "batch"}}
    module, step = (
        cg.load_module(export(functions, dynamic=dynamic, grad=["predict"])),
        trainer(torch, theirs),
    )
    for size in (1, 7):
        x, y, seed = (torch.randn(shape).double() for shape in ((size, 3), (size, 2), (size * 2,)))
        module.step(x.numpy(), y.numpy()), step(x, y)
        expected = theirs(x).flatten().tanh()
        np.testing.assert_allclose(module.predict(x.numpy()), expected.detach(), atol=1e-9)
        (gradient,) = torch.autograd.grad(expected, theirs.weight, seed)
        np.testing.assert_allclose(module.predict_backward(seed.numpy())["weight"], gradient, atol=1e-9)
    with pytest.raises(ValueError, match="step"):
        module.step(np.ones((3, 3)), np.ones((2, 2)))


def test_a_module_refuses_sizes_outside_the_bounds_of_its_trace(export):
    table = cg.arange(5.0)
    steps = cg.compile(lambda x: (x + table[: x.size(0)]).diff(), dynamic={"x": {0: "length"}})
    module = cg.load_module(export({"steps": (steps, (cg.ones(3),))}))
    for length in (2, 5):
        assert module.steps(np.zeros(length, np.float32)).tolist() == [1] * (length - 1)
    for length, limit in ((1, "at least 2"), (6, "at most 5")):
        with pytest.raises(ValueError, match=f"`length` to be {limit}"):
            module.steps(np.zeros(length, np.float32))
