"""Sparse matrices, against PyTorch's and against dense ones."""

import copy

import numpy as np
import pytest
import torch
from interpreted import interpreted
from mirror import assert_same
from modes import every_mode, leaf, run

import compiled_grad as cg

pytestmark = pytest.mark.filterwarnings("ignore:.*[Ss]parse")
PLACES = [[2, 0, 2, 0, 2], [1, 3, 0, 1, 1]]  # the last repeats the first, and row 1 is empty


def operands(T):
    values = T.tensor([1.0, 2, 3, 4, 5], requires_grad=True)
    dense = T.arange(8.0).view(4, 2).sin().requires_grad_()
    return T.sparse_coo_tensor(PLACES, values, (3, 4)), values, dense


@pytest.mark.parametrize(
    "expression",
    [
        "T.sparse.mm(A, x)",
        "T.spmm(A, x) + T.mm(A, x) + A @ x + A.matmul(x) + A.mm(x)",
        "T.sparse.addmm(x[:3], A, x, beta=2, alpha=3)",
        "T.sparse.mm(A.t(), x[:3])",
        "x.T[:, :3] @ A",
        "T.mv(A, x[:, 0])",
        "T.nn.functional.linear(A, x.T, x[0]) + T.matmul(A, other=x)",
        "T.t(A).to_dense() * T.sparse.sum(A, [0, 1])",
        "A.to_dense()",
        "A.coalesce().values()",
        "(A + 2 * A / 4 - A).to_dense()",
        "x[:, 0] * T.ones(3, 1) + A",
        "T.sparse.sum(A) + T.sparse.sum(A, 1).to_dense()",
        "T.sparse.mm(A.to_dense().to_sparse(), x)",
        "T.sparse_csr_tensor([0, 2, 2, 5], [1, 3, 0, 1, 2], values, (3, 4)) @ x",
        "T.sparse_coo_tensor([[1, 0, 1, 3]], x).to_dense()",
        "T.sparse.FloatTensor(T.tensor(PLACES), values.detach(), T.Size([3, 4])) @ x",
    ],
)
def test_values_and_gradients_are_pytorchs(expression):
    def results(T):
        A, values, x = operands(T)
        result = eval(expression, {"T": T, "A": A, "values": values, "x": x, "PLACES": PLACES})
        return result, T.autograd.grad(result.cos().sum(), (values, x), materialize_grads=True)

    assert_same(results(cg), results(torch), 1e-5)


def test_layouts_and_the_gradient_of_a_leaf():
    def results(T):
        A, _, x = operands(T)
        A = A.detach().requires_grad_()
        T.sparse.mm(A, x).sum().backward()
        assert_same(T.autograd.grad(T.sparse.mm(A, x).sum(), A)[0].to_dense(), A.grad.to_dense())
        rows, merged = A.detach().to_sparse_csr(), A.coalesce()
        flags = [(B.is_sparse, B.is_sparse_csr, B._nnz(), str(B.layout)[-10:], *B.shape) for B in (A, rows)]
        parts = rows.crow_indices(), rows.col_indices(), rows.values(), merged.indices()
        return flags, parts, A.grad.to_dense(), T.is_tensor(A), A.double().to_dense().to_sparse(1).values()

    assert_same(results(cg), results(torch), 1e-6)


@every_mode
def test_as_an_argument_and_in_a_loop(mode, target="cpu"):
    def loss(A, x, compact):
        def step(t, u):
            return u - 0.01 * (A.t() @ (A @ u)).tanh()

        return cg.fori_loop(0, 3, step, x).square().sum() + (compact() @ x).sum()

    (A, values, x), (B, their_values, y) = operands(cg), operands(cg)
    rows = [0, 2, 2, 5], [1, 3, 0, 1, 2]
    ours = run(mode, loss, A, x, lambda: cg.sparse_csr_tensor(*rows, values, (3, 4)), target=target)
    dense = cg.zeros(3, 4).index_put((cg.tensor([0, 0, 2, 2, 2]), cg.tensor(rows[1])), their_values)
    expected = run("uncompiled", loss, B.to_dense(), y, lambda: dense)
    assert_same((ours, values.grad, x.grad), (expected, their_values.grad, y.grad), 1e-5)


@pytest.mark.slow
def test_on_each_target(target):
    test_as_an_argument_and_in_a_loop("inside", target)


def test_batches_vmap_and_second_derivatives():
    A, x = operands(cg)[0].detach(), leaf(5, 4, 2)
    assert_same((A @ x, cg.vmap(A.matmul)(x)), [A.to_dense() @ x] * 2, 1e-6)
    inputs = leaf(5, dtype=cg.float64), leaf(4, 2, dtype=cg.float64)
    assert cg.autograd.gradgradcheck(lambda v, x: (cg.sparse_coo_tensor(PLACES, v) @ x) ** 2, inputs)


def test_complex_values():
    A, x = cg.sparse_coo_tensor(PLACES, cg.arange(5) * 1j + 1), cg.arange(4) - 2j
    assert (A @ x).tolist() == cg.mv(A.to_dense().to_sparse(), x).tolist() == (A.to_dense() @ x).tolist()


class Smoothing(cg.nn.Module):
    def __init__(self, matrix):
        super().__init__()
        self.register_buffer("matrix", matrix)

    def forward(self, x):
        return self.matrix @ x


def test_as_a_buffer(tmp_path):
    A, _, x = operands(cg)
    model, other, x = Smoothing(A.detach()), Smoothing(cg.eye(3, 4).to_sparse_csr()), x.detach()
    expected = A.to_dense() @ x
    cg.export(tmp_path / "m.vmfb", {"f": (model, (x,))})
    assert_same(cg.tensor(cg.load_module(tmp_path / "m.vmfb").f(x)), expected, 1e-6)
    cg.save(model.state_dict(), tmp_path / "state")
    with interpreted():
        compiled = cg.compile(other)
        assert_same(compiled(x), x[:3])
        other.load_state_dict(cg.load(tmp_path / "state"))
        assert_same(compiled(x), expected, 1e-6)
    assert_same(copy.deepcopy(other).double()(x.double()), expected.double(), 1e-6)
    with pytest.raises(RuntimeError, match="must be a sparse tensor of shape"):
        other.load_state_dict({"matrix": A.t()})


@pytest.mark.parametrize(
    "expression, message",
    [
        ("cg.sparse_coo_tensor([[0], [4]], [1.0], (3, 4))", "index 4 is out of bounds for dimension 1"),
        ("cg.sparse_coo_tensor([[-1], [0]], [1.0], (3, 4))", "index -1 is out of bounds"),
        ("cg.sparse_coo_tensor([[0, 1], [0, 1]], [1.0])", "do not fit values"),
        ("cg.sparse_coo_tensor([[0.5], [1]], [1.0])", "must be integers"),
        ("cg.sparse_csr_tensor([0, 2, 1], [0], [1.0])", "must rise from 0"),
        ("cg.sparse_csr_tensor([0, 1], [0], [1.0], (2, 2))", "one element more"),
        ("A @ x.T", "cannot be multiplied"),
        ("A @ x.double()", "one dtype"),
        ("A @ A.t()", "only one factor"),
        ("A.values()", "coalesce"),
        ("cg.exp(A)", "got a sparse one"),
        ("A.softmax(0)", "a sparse tensor has no attribute"),
        ("cg.zeros(2, layout=cg.sparse_coo)", "to_sparse"),
    ],
)
def test_refusals(expression, message):
    A, _, x = operands(cg)
    with pytest.raises(cg.Error, match=message):
        eval(expression, {"cg": cg, "np": np, "A": A, "x": x})
