"""Tensors on their way to and from other libraries, pickles, copies and text."""

import copy
import pickle
import subprocess
import sys
import types

import numpy as np
import pytest
import torch

import compiled_grad as cg


def test_dlpack_shares_memory_both_ways():
    ours, theirs = cg.zeros(2, 3), torch.zeros(2, 3)
    torch.from_dlpack(ours.T)[2, 0] = 1
    np.from_dlpack(ours)[1, 1] = 2
    cg.from_dlpack(theirs[:, 1:])[1, 0] = 3
    assert ours.tolist() == [[0, 0, 1], [0, 2, 0]]
    assert theirs.tolist() == [[0, 0, 0], [0, 3, 0]]


@pytest.mark.parametrize("options", [{}, {"max_version": (1, 0)}], ids=["unversioned", "versioned"])
def test_bfloat16_passes_through_dlpack(options):
    ours = cg.tensor([[1.5, -2.0]], dtype=cg.bfloat16)
    theirs = torch.from_dlpack(ours.T.__dlpack__(**options))
    assert (theirs.dtype, theirs.tolist()) == (torch.bfloat16, [[1.5], [-2]])
    back = cg.from_dlpack(types.SimpleNamespace(__dlpack__=theirs.__dlpack__))
    back[0] = 7
    assert (back.dtype, ours.tolist()) == (cg.bfloat16, [[7, -2]])


def test_a_write_through_dlpack_does_not_reach_a_pending_backward():
    w, x = cg.ones(2, requires_grad=True), cg.tensor([3.0, 4.0])
    loss = (w * x).sum()
    torch.from_dlpack(x).zero_()
    loss.backward()
    assert w.grad.tolist() == [3, 4]


def test_dlpack_of_reversed_and_read_only_arrays():
    array = np.arange(3.0)
    assert torch.from_dlpack(cg.from_numpy(array[::-1])).tolist() == [2, 1, 0]
    with pytest.raises(BufferError, match="only as a copy"):
        np.from_dlpack(cg.from_numpy(array[::-1]), copy=False)
    array.flags.writeable = False
    assert cg.from_dlpack(array).add_(1).tolist() == [1, 2, 3]
    assert array.tolist() == [0, 1, 2]


@pytest.mark.parametrize("dtype", ["float64", "float32", "bfloat16", "int16", "bool"])
def test_pytorchs_tensors_are_accepted(dtype):
    theirs = torch.tensor([[0, 1, 2], [3, 4, 5]], dtype=getattr(torch, dtype)).T
    theirs.requires_grad_(theirs.is_floating_point())
    target = cg.zeros(3, 2, dtype=getattr(cg, dtype))
    for ours in (cg.tensor(theirs), cg.as_tensor(theirs), cg.tensor(list(theirs)), target.copy_(theirs)):
        assert (ours.tolist(), ours.dtype.name, ours.requires_grad) == (theirs.tolist(), dtype, False)


def test_pytorch_is_not_imported():
    code = "import sys, compiled_grad as cg; cg.as_tensor([1]); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.fixture(params=[copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["deepcopy", "pickle"])
def duplicate(request):
    return request.param


@pytest.mark.parametrize("dtype", [cg.float32, cg.bfloat16, cg.int8])
def test_a_copy_shares_memory_within_itself_and_not_with_the_original(duplicate, dtype):
    base = cg.arange(6, dtype=dtype).reshape(2, 3)
    new_base, column = duplicate([base, base[:, 1]])
    column.fill_(9)
    assert (new_base.tolist(), column.stride(), column.dtype) == ([[0, 9, 2], [3, 9, 5]], (3,), dtype)
    assert base.tolist() == [[0, 1, 2], [3, 4, 5]]


def test_a_copied_parameter_is_a_new_leaf_of_its_class(duplicate):
    weight = cg.nn.Parameter(cg.tensor([1.0, 2.0]))
    weight.decay = [0.1]
    first, tied = duplicate((weight, weight))
    (first * tied).sum().backward()
    assert (type(first), first.decay, first.grad.tolist()) == (cg.nn.Parameter, [0.1], [2, 4])
    assert first is tied and first.decay is not weight.decay and weight.grad is None


def test_deepcopy_takes_the_gradient_and_refuses_history():
    x = cg.ones(2, requires_grad=True)
    (x * 3).sum().backward()
    assert copy.deepcopy(x).grad.tolist() == [3, 3]
    with pytest.raises(RuntimeError, match="only a leaf"):
        copy.deepcopy(x * 2)


RANDOM = np.random.default_rng(0)
PRINTED = [
    np.float32(1.5),
    np.int32(7),
    np.zeros((0, 3), np.int64),
    np.zeros(0, np.float32),
    np.zeros((2, 2), np.float32),
    np.array([True, False]),
    np.array([1, 0, -20], np.float32),
    np.array([1, np.nan, -np.inf], np.float32),
    np.array([0.5, 0, np.inf], np.float16),
    np.array([1e-6, 1, -3], np.float32),
    np.array([1e9, 2e9], np.float32),
    np.arange(24).reshape(2, 3, 4),
    np.arange(2000),
    *(RANDOM.normal(size=shape).astype(np.float32) for shape in [(30,), (2, 12), (40, 40), (8, 2, 70)]),
]


@pytest.mark.parametrize("array", PRINTED, ids=lambda x: f"{x.dtype}{x.shape}")
def test_repr_is_pytorchs(array):
    assert repr(cg.tensor(array)) == repr(torch.tensor(array)).replace("torch", "compiled_grad")


@pytest.mark.parametrize("size", range(1, 10))
def test_notes_wrap_where_pytorchs_do(size):
    values = [0.25] * size
    assert repr(cg.tensor(values, requires_grad=True)) == repr(torch.tensor(values, requires_grad=True))


@pytest.mark.parametrize(
    "options", [{"precision": 2, "linewidth": 30}, {"profile": "short"}, {"sci_mode": True}]
)
def test_print_options(options):
    texts = []
    for library in (cg, torch):
        library.set_printoptions(**options)
        texts.append(repr(library.tensor(PRINTED[-2])))
        library.set_printoptions(profile="default")
    assert texts[0] == texts[1]
