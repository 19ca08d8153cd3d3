"""A module with named sizes takes any of them, and checks them itself."""

import numpy as np
import pytest
import torch
from mirror import ours, twins

import compiled_grad as cg
from compiled_grad.exporting.build import write_module
from compiled_grad.exporting.source import read_source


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


def test_a_rebuilt_module_divides_sizes_and_checks_how_they_relate(export, tmp_path):
    def program(x, rows, table):
        pairs = x.view(-1, 2).sum(1).cumsum(0)
        return (pairs + x[::2]) * rows.view(x.size(0), 3)[1::2].sum(1) * table[: x.size(0)].sum()

    def inputs(*lengths):
        return [torch.arange(n).double().cos().requires_grad_() for n in lengths]

    dynamic = {"x": {0: "n"}, "rows": {0: "m"}, "table": {0: "k"}}
    path = export({"f": (program, ours(inputs(4, 12, 5)))}, dynamic=dynamic, grad=["f"])
    write_module(tmp_path / "again.vmfb", read_source(path), ["cpu"], "host")
    module = cg.load_module(tmp_path / "again.vmfb")
    for lengths in ((2, 6, 2), (10, 30, 17)):
        expected = program(*(given := inputs(*lengths)))
        np.testing.assert_allclose(module.f(*(x.detach().numpy() for x in given)), expected.detach())
        gradients = module.f_backward(np.ones(len(expected))).values()
        for got, wanted in zip(gradients, torch.autograd.grad(expected.sum(), given), strict=True):
            np.testing.assert_allclose(got, wanted, atol=1e-9)
    for lengths, message in (
        ((5, 12, 5), "`n` to equal"),
        ((4, 13, 5), "rows"),
        ((4, 12, 3), "not to be negative"),
    ):
        with pytest.raises(ValueError, match=message):
            module.f(*map(np.ones, lengths))
