"""Ported code beside the packages that were written for PyTorch."""

import operator
import subprocess
import sys

import einops
import pytest
import torch
from einops.layers.torch import Rearrange

import compiled_grad as cg


@pytest.mark.parametrize("imports", ["einops, compiled_grad", "compiled_grad, einops"])
def test_einops_may_be_imported_first_or_last(imports):
    code = f"import sys, {imports}; print(einops.repeat(compiled_grad.ones(1), 'a -> (a 2)'))"
    done = subprocess.run(
        [sys.executable, "-c", f"{code}; print('torch' in sys.modules)"], capture_output=True, text=True
    )
    assert done.stdout == "tensor([1., 1.])\nFalse\n", done.stderr


def patches(x):
    tokens = einops.rearrange(x, "b (h p) w -> b (h w) p", p=2)
    tokens, _ = einops.pack([einops.repeat(x[0, :2, 0], "p -> b 1 p", b=x.shape[0]), tokens], "b * p")
    return einops.reduce(einops.einsum(tokens, tokens, "b i p, b j p -> b i j"), "b i j -> b i", "max")


def test_einops_gives_pytorchs_values_and_gradients_at_dynamic_sizes():
    compiled = cg.compile(patches, dynamic={"x": {0: "batch"}})
    for function, batch in ((compiled, 3), (compiled, 2), (patches, 2)):
        theirs = torch.arange(batch * 12.0).sin().view(batch, 4, 3).requires_grad_()
        ours = cg.tensor(theirs.detach()).requires_grad_()
        results = function(ours), patches(theirs)
        for result in results:
            result.square().sum().backward()
        torch.testing.assert_close(torch.from_dlpack(results[0].detach()), results[1])
        torch.testing.assert_close(torch.from_dlpack(ours.grad), theirs.grad)


def test_a_layer_of_pytorchs_must_be_imported():
    layer = Rearrange("a b -> (b a)")
    with pytest.raises(TypeError, match=r"(?s)not a Rearrange of PyTorch.*from_torch"):
        cg.nn.Sequential(layer)
    assert cg.nn.Sequential(cg.from_torch(layer))(cg.arange(4).view(2, 2)).tolist() == [0, 2, 1, 3]
    with pytest.raises(TypeError, match="got a Parameter of PyTorch"):
        cg.optim.SGD(torch.nn.Linear(1, 1).parameters())


def test_an_imported_model_may_use_einops():
    class Flatten(torch.nn.Module):
        def forward(self, x):
            return einops.repeat(x, "a b -> (b a 2)")

    assert cg.from_torch(Flatten())(cg.arange(2).view(2, 1)).tolist() == [0, 0, 1, 1]


@pytest.mark.parametrize("compute", [operator.eq, operator.ne, operator.lt, operator.add, operator.imul])
def test_an_operator_refuses_a_tensor_of_pytorchs(compute):
    for operands in ((cg.ones(2), torch.ones(2)), (torch.ones(2), cg.ones(2))):
        with pytest.raises(TypeError, match=r"(?s)got torch\.Tensor.*as_tensor"):
            compute(*operands)


def test_lengths_that_are_known_only_at_run_time_cannot_be_packed():
    with pytest.raises(cg.Error, match="pass the lengths as a list"):
        cg.trace(cg.nn.utils.rnn.pack_padded_sequence, cg.ones(2, 1, 1), cg.tensor([2]))


@pytest.mark.parametrize("index", [[1], [[1]], [1, 0], 1, True, [True, False]])
def test_a_tensor_of_pytorchs_indexes_as_it_does_there(index):
    key, theirs = torch.tensor(index), torch.arange(6).view(2, 3)
    ours = cg.tensor(theirs)
    assert ours[key].tolist() == theirs[key].tolist()
    ours[key] = theirs[key] = -1
    assert ours.tolist() == theirs.tolist()


def test_a_cast_refuses_what_is_pytorchs():
    for target, message in ((torch.float64, "expected a dtype"), (torch.ones(1), "as_tensor")):
        with pytest.raises(TypeError, match=message):
            cg.ones(1).to(target)
