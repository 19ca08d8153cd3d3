import iree.runtime
import numpy as np
import pytest
import torch

import compiled_grad as cg

X, SEED = np.float32([[0.5, -1, 2], [1, 0.25, -0.5]]), np.float32([[1, 2, 3], [-1, 0, 0.5]])
TABLE = np.float32([[1, 2, 3], [0.5, 0.25, 2], [7, 8, 9]])


def program(library):
    table = library.tensor(TABLE, requires_grad=True)
    scale = library.tensor([2.0, 3.0, 4.0])

    class Reversed(library.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return -3 * gradient

    def forward(x):
        y = (Reversed.apply(x) * table[:2]).tanh() * scale.clone()
        y[:, 1] = x[:, 0] * x[:, 2].detach()
        scale.mul_(0.5)
        return y, y.argmax()

    def bump(row):
        def write():
            with library.no_grad():
                table[row] += 1

        return write

    return table, forward, bump


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("backward") / "model.vmfb"
    _, forward, bump = program(cg)
    functions = {
        "f": (forward, (cg.tensor(X, requires_grad=True),)),
        "near": (bump(1), ()),
        "far": (bump(2), ()),
    }
    cg.export(path, functions, grad=["f"], cpu="host")
    return path


def test_gradients_match_pytorch(path):
    module, (table, forward, _) = cg.load_module(path), program(torch)
    for _ in range(2):
        x = torch.tensor(X, requires_grad=True)
        expected = forward(x)[0]
        np.testing.assert_allclose(module.f(X)[0], expected.detach(), rtol=1e-5)
        module.far()  # another row than those that the backward needs
        gradients = module.f_backward(SEED)
        assert list(gradients) == ["x", "table"]
        for ours, theirs in zip(
            gradients.values(), torch.autograd.grad(expected, [x, table], torch.tensor(SEED))
        ):
            np.testing.assert_allclose(ours, theirs, atol=1e-5)


def test_guards(path):
    module = cg.load_module(path)
    with pytest.raises(RuntimeError, match="needs a call of `f` first"):
        module.f_backward(SEED)
    module.f(X)
    module.near()
    places = r"(?s)`near` overwrote `table`, which `f_backward` needs.*tanh.*saved here.*\+= 1.*overwritten"
    with pytest.raises(RuntimeError, match=places):
        module.f_backward(SEED)
    module.f(X)
    module.f_backward(SEED)
    module.load_state(module.state())
    with pytest.raises(RuntimeError, match="the state was replaced"):
        module.f_backward(SEED)


def test_guards_hold_under_the_stock_runtime(path, stock):
    module = iree.runtime.load_vm_flatbuffer_file(str(path), driver="local-sync")
    module["f"](X)
    module["f_backward"](SEED)
    module["near"]()
    with pytest.raises(RuntimeError, match="`near` overwrote `table`"):
        module["f_backward"](SEED)
    assert "needs a call of `f` first" in stock(path, "f_backward", "--input=2x3xf32=1").stderr


def test_a_backward_that_writes_to_the_state_is_refused(export):
    count = cg.zeros(())

    def forward(x):
        y = x * 2
        y.register_hook(lambda gradient: gradient * count.add_(1))
        return y

    with pytest.raises(NotImplementedError, match="during backward"):
        export({"f": (forward, (cg.ones(2, requires_grad=True),))}, grad=["f"])
