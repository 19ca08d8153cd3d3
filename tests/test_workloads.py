"""The benchmarks' training steps against PyTorch in float64."""

import numpy as np
import pytest
import torch
from modes import array
from workloads import ODD_WORKLOADS, WORKLOADS

import compiled_grad as cg


def tensors(T, arrays, dtype, **options):
    return [T.tensor(a.astype(dtype) if a.dtype.kind == "f" else a, **options) for a in arrays]


@pytest.fixture
def torch_in_float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("name", WORKLOADS)
def test_gradients_are_within_a_thousandth_of_pytorch(name, torch_in_float64):
    # In float32 one ReLU that flips moves convnet's gradient by 2e-2, in PyTorch too.
    compare_gradients(WORKLOADS[name](), np.float64 if name == "convnet" else np.float32, "cpu")


@pytest.mark.slow("mlp|convlstm|(gpt|chain)-vulkan")
@pytest.mark.parametrize("target", ["vulkan", "cuda"], indirect=True)
@pytest.mark.parametrize("name", ODD_WORKLOADS)
def test_so_they_are_on_a_gpu_at_odd_sizes(name, target, torch_in_float64):
    compare_gradients(ODD_WORKLOADS[name](), np.float32, target)


def compare_gradients(work, dtype, target):
    expected = tensors(torch, work.params, np.float64, requires_grad=True)
    expected_loss = work.loss(torch, expected, *tensors(torch, work.batch, np.float64))
    expected_loss.backward()
    params = tensors(cg, work.params, dtype, requires_grad=True)

    @cg.compile(target=target)
    def step(*batch):
        loss = work.loss(cg, params, *batch)
        loss.backward()
        return loss

    assert step(*tensors(cg, work.batch, dtype)).item() == pytest.approx(expected_loss.item(), rel=1e-4)
    for ours, theirs in zip(params, expected):
        assert np.abs(array(ours.grad) - theirs.grad.numpy()).max() <= 1e-3 * theirs.grad.abs().max().item()


@pytest.mark.slow("chain")
@pytest.mark.parametrize("name", ["tiny_mlp", "chain"])
@pytest.mark.parametrize("compiled", ["nothing", "model", "step"])
def test_training_gives_pytorchs_losses_however_it_is_compiled(name, compiled):
    work = WORKLOADS[name]()

    def losses(T, compiled):
        params, batch = (
            tensors(T, work.params, np.float32, requires_grad=True),
            tensors(T, work.batch, np.float32),
        )
        optimizer = T.optim.AdamW(params, lr=1e-2)
        model = cg.compile(work.loss, disable=compiled != "model")

        @cg.compile(disable=compiled != "step")
        def step():
            optimizer.zero_grad()
            loss = model(T, params, *batch)
            loss.backward()
            optimizer.step()
            return loss

        return [step().item() for _ in range(5)]

    np.testing.assert_allclose(losses(cg, compiled), losses(torch, "nothing"), rtol=1e-4)
