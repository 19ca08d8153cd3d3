"""The public surface is PyTorch's, and what is missing from it says so."""

import numpy as np
import pytest
import torch

import compiled_grad as cg
from compiled_grad.ops import FUNCTIONS


def test_every_op_has_a_name_of_pytorchs():
    methods = {name for name in dir(cg.Tensor) if not name.startswith("_")}
    assert set(FUNCTIONS) - set(dir(torch)) == set()
    assert methods - set(dir(torch.Tensor)) == set()
    assert set(cg.special.__all__) - set(dir(torch.special)) == set()
    assert set(cg.linalg.__all__) - set(dir(torch.linalg)) == set()


@pytest.mark.parametrize(
    "look_up, says",
    [
        (lambda: cg.svd_lowrank, "PyTorch has it"),
        (lambda: cg.sparse.softmax, "PyTorch has it"),
        (lambda: cg.histogram, r"(?s)PyTorch has it.*nearest that there is: histc"),
        (lambda: cg.ones(1).addmv_copy, r"(?s)'addmv_copy'\n.*nearest that there is: addmv"),
        (lambda: cg.ones(1).smm, "PyTorch has it"),
        (lambda: cg.testing, "PyTorch has it"),
        (lambda: cg.nn.ReLU().share_memory, "PyTorch has it"),
        (lambda: cg.dropout, r"nearest that there is: nn\.functional\.dropout"),
        (lambda: cg.exp_, r"nearest that there is: Tensor\.exp_"),
        (lambda: cg.complex32, "nearest that there is: complex64"),
    ],
)
def test_a_missing_name(look_up, says):
    with pytest.raises(AttributeError, match=says):
        look_up()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64", "uint8", "int8", "int64"])
def test_limits(dtype):
    info = "finfo" if "float" in dtype else "iinfo"
    ours, theirs = (getattr(library, info)(getattr(library, dtype)) for library in (cg, torch))
    assert vars(ours) == {name: getattr(theirs, name) for name in vars(ours)}


@pytest.mark.parametrize(
    "expression",
    [
        "t.FloatTensor([1, 2])",
        "t.LongTensor([[1], [2]])",
        "t.BoolTensor(2, 3).zero_()",
        "t.BFloat16Tensor(t.Size([2])).zero_()",
        "t.ones(2).type(t.LongTensor)",
        "t.ones(2).type('torch.DoubleTensor')",
        "t.ones(2).type(t.int8)",
        "t.ones(2).to(int)",
        "t.ones(2).softmax(0, float)",
        "t.nn.PReLU(dtype=float).weight",
        "t.nn.PReLU().type(t.DoubleTensor).weight",
        "t.linalg.norm(t.ones(2, 4), axis=1, keepdims=True)",
        "t.ones(2).add_(-0.5, t.arange(2.0)).addcmul_(3, t.ones(2), t.ones(2)).sub(2, t.ones(2))",
        "t.ones(2).long().new([1.5, 2])",
        "t.ones(2).double().new(2, 1).zero_()",
        "t.ones(2, 3, 4, 5).to(memory_format=t.channels_last)",
        "t.ones(2, 3, 4, 5).contiguous(memory_format=t.channels_last).clone()",
        "t.zeros_like(t.ones(2, 3).T, memory_format=t.contiguous_format)",
        "t.zeros(2, 3, 4, 5, layout=t.strided)",
        "t.ones(3, 4).fill_diagonal_(7)",
        "reversed(t.arange(3))",
        "t.tensor([2 in t.arange(3), 3 in t.arange(3), isinstance(t.ones(1), t.FloatTensor)])",
        "t.tensor([isinstance(t.ones(1), t.LongTensor)])",
        "t.tensor([t.ones(2, 3).is_contiguous(memory_format=t.channels_last)])",
        "t.ones(1, dtype=t.result_type(t.ones(2, dtype=t.int8), 1.5))",
        "t.ones(1, dtype=t.promote_types(t.uint8, t.int8))",
        "t.arange(3).repeat_interleave(t.tensor([2, 0, 1]), output_size=3)",
        "t.repeat_interleave(t.tensor([2, 0, 1]))",
        "t.tensor([2.0, t.nan, 2, 1, t.nan]).sort(descending=True, stable=True).indices",
        "t.isin(t.tensor([1, t.nan, t.inf, 5]), t.tensor([t.nan, 1, t.nan, t.nan]))",
        "t.tensor([[0, 1], [0, 0]]).any(dim=())",
        "t.tensor([1.0, np.float64(1)])",
        "t.tensor([np.float32(1), 2.0])",
        "t.arange(6).view(size=(2, 3))[[[0, 1], [1, 0]]]",
        "t.ones(2, 3).T.scatter(0, t.tensor([[0, 1]]), 5)",
        "t.ones(2).byte().fill_(-1)",
        "t.max_pool2d(t.conv2d(t.arange(16.0).view(1, 1, 4, 4), t.ones(2, 1, 2, 2), None, 1, 1), 2)",
        "t.relu_(t.cosine_similarity(t.eye(2), t.tensor([[2.0, 0], [0, -1]])))",
        "t.tensor([2.0**-100]).ldexp(t.tensor([140]))",
        "t.tensor([2**24 + 1]).isclose(t.tensor([2**24]), 0, 0)",
    ],
)
@pytest.mark.filterwarnings("ignore:Using a non-tuple sequence", "ignore:This overload")
def test_spellings_that_the_operator_database_lacks(expression):
    ours, theirs = (eval(expression, {"t": library, "np": np}) for library in (cg, torch))
    assert (ours.tolist(), ours.stride()) == (theirs.tolist(), theirs.stride())
    assert ours.type() == theirs.type().replace("torch", "compiled_grad")


@pytest.mark.parametrize(
    "expression",
    [
        "t.tensor([1, 300], dtype=t.uint8)",
        "t.tensor([300.0], dtype=t.uint8)",
        "t.where(t.tensor(False), t.ones(2).byte(), 300)",
        "t.nn.functional.pad(t.ones(2).byte(), (1, 0), value=300)",
        "t.full((2,), 1e6, dtype=t.half)",
        "t.ones(2).byte().fill_(300)",
        "t.ones(2).byte().clamp(max=300)",
        "t.ones(2).long().add(1, alpha=0.5)",
        "t.randint(0, 300, (2,), dtype=t.uint8)",
    ],
)
@pytest.mark.parametrize("library", [cg, torch])
def test_a_number_that_would_change_is_refused(expression, library):
    with pytest.raises(RuntimeError):
        eval(expression, {"t": library})


@pytest.mark.parametrize(
    "expression",
    [
        "t.zeros(2, dtype=np.float32)",
        "t.tensor([1], dtype='float32')",
        "t.ones(2).sum(dtype=np.float32)",
        "t.ones(2).to(np.float32)",
        "t.nn.Linear(1, 1, dtype=np.float32)",
        "t.sum([1, 2])",
        "t.mean(np.ones(2))",
        "t.exp(1.0)",
        "t.nn.functional.relu(np.ones(2))",
        "t.nn.functional.cross_entropy(t.ones(1, 2), [0])",
        "t.nn.functional.conv1d(t.ones(1, 4), t.ones(1, 1, 1), stride=1.5)",
        "t.optim.SGD(t.nn.ReLU())",
        "t.optim.SGD([{'params': {t.ones(1)}}])",
        "t.optim.SGD([t.ones(1)], '1e-3')",
        "t.randint(5)",
        "t.randint(1, 2, 3, (2,))",
        "t.set_rng_state(t.tensor(5))",
        "t.ones(2).repeat_interleave([1, 2])",
        "setattr(t.nn.BatchNorm1d(1), 'running_mean', 0)",
    ],
)
@pytest.mark.parametrize("library", [cg, torch])
def test_an_argument_of_the_wrong_kind_is_refused(expression, library):
    with pytest.raises(TypeError) as caught:
        eval(expression, {"t": library, "np": np})
    assert library is torch or isinstance(caught.value, cg.Error)
