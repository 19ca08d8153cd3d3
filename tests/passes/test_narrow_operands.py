"""Products of half floats and bytes: summed in float32, with no float32 copy of an operand."""

import itertools

import numpy as np
import pytest
import torch

import compiled_grad as cg
from compiled_grad.ir import parse
from compiled_grad.ir.errors import ProgramError
from compiled_grad.passes.pipeline import lower
from compiled_grad.passes.target import AVX2, GPU

SHAPES = [(127, 131, 109), (50, 290, 260), (1, 128, 256), (3, 77, 301), (131, 528, 11), (40, 5, 33)]
DTYPES = [("bfloat16", "bfloat16"), ("float16", "float16"), ("float32", "int8"), ("uint8", "bfloat16")]


def whole_numbers(dtype, shape, order="C"):
    """So small that every sum of their products is exact in float32, and most are not in a half type."""
    array = np.random.default_rng(sum(shape)).integers(0 if dtype == "uint8" else -99, 99, shape)
    tensor = cg.tensor(array.T.copy()).to(getattr(cg, dtype)).T if order == "F" else cg.tensor(array)
    return array, tensor.to(getattr(cg, dtype))


def test_narrow_operands_of_any_size_and_order(target):
    shapes = SHAPES * 2 if target == "cpu" else SHAPES[-2:]
    cases = zip(shapes, itertools.cycle([*DTYPES, DTYPES[0]]), itertools.cycle(["CC", "CF", "FC", "FF"]))
    pairs = [
        (whole_numbers(first, (rows, depth), orders[0]), whole_numbers(second, (depth, columns), orders[1]))
        for (rows, depth, columns), (first, second), orders in cases
    ]
    multiply = cg.compile(lambda pairs: [a.float() @ b.float() for a, b in pairs], target=target)
    for found, ((a, _), (b, _)) in zip(multiply([(a[1], b[1]) for a, b in pairs]), pairs):
        np.testing.assert_array_equal(found.numpy(), a @ b)


def test_narrow_operands_of_dynamic_sizes():
    sizes = {"a": {0: "rows", 1: "depth"}, "b": {0: "depth", 1: "columns"}}
    multiply = cg.compile(lambda a, b: a.float() @ b.float(), dynamic=sizes)
    for rows, depth, columns in [(75, 601, 131), (4, 5, 3)]:
        (a, x), (b, y) = (whole_numbers("bfloat16", shape) for shape in [(rows, depth), (depth, columns)])
        np.testing.assert_array_equal(multiply(x, y).numpy(), a @ b)


def test_a_half_convolution_and_its_gradients_are_rounded_once():
    def program(T, x, w):
        y = T.nn.functional.conv2d(x, w, padding=1)
        return y, *T.autograd.grad(y, (x, w), y.detach().sign())

    arrays, tensors = zip(*(whole_numbers("bfloat16", shape) for shape in [(2, 12, 9, 11), (20, 12, 3, 3)]))
    expected = program(torch, *(torch.tensor(a, dtype=torch.float32, requires_grad=True) for a in arrays))
    for found, wanted in zip(cg.compile(program)(cg, *(x.requires_grad_() for x in tensors)), expected):
        np.testing.assert_array_equal(found.detach().float().numpy(), wanted.detach().bfloat16().float())


@pytest.mark.parametrize("machine", [AVX2, GPU], ids=["cpu", "gpu"])
@pytest.mark.parametrize("rows", [1, 3, 40])
@pytest.mark.parametrize("dtype", [cg.bfloat16, cg.float16, cg.int8])
def test_no_float32_copy_of_a_weight_is_stored(dtype, rows, machine):
    def looped(x, w):
        return cg.fori_loop(0, 3, lambda _, y: cg.nn.functional.linear(y, w.to(y.dtype)).tanh(), x)

    x = cg.ones(rows, 2048, dtype=dtype if dtype.is_floating_point else cg.bfloat16)
    kernels = lower(cg.trace(looped, x, cg.empty(2048, 2048, dtype=dtype)), machine)
    assert (
        max(node.type.nbytes for node in kernels.all_nodes() if node.op == "empty")
        <= 2048**2 * dtype.itemsize
    )


def test_an_operand_that_must_be_copied_stays_narrow():
    (a, heads), (b, w) = whole_numbers("bfloat16", (3, 40, 8)), whole_numbers("bfloat16", (24, 50))

    def merged(heads, w):
        return heads.transpose(0, 1).reshape(40, 24).float() @ w.float()

    np.testing.assert_array_equal(cg.compile(merged)(heads, w).numpy(), np.hstack(a) @ b)
    nodes = lower(cg.trace(merged, heads, w), AVX2).all_nodes()
    assert {x.type.dtype for node in nodes if node.op == "contract" for x in node.args} == {cg.bfloat16}


def test_a_contraction_does_not_narrow_its_operands():
    with pytest.raises(ProgramError, match="holds exactly"):
        parse("version 2\ngraph(%0: int32[4]) {\n%1 = contract %0, %0, axes=[0], dtype=float32\nreturn %1\n}")
