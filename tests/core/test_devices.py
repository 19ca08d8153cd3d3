"""Tensors on devices. Values are compared with PyTorch's on the CPU, or worked out by hand."""

import copy
import io
import warnings

import numpy as np
import pytest
import torch
from modes import array, every_mode, run

import compiled_grad as cg
from compiled_grad.ir.placement import warn_of_host_copies
from compiled_grad.runtime import executable
from compiled_grad.runtime.device import Memory

pytestmark = pytest.mark.filterwarnings("ignore:uncompiled ops copy")


@pytest.fixture
def device(target):
    if target == "cpu":
        pytest.skip("needs a device other than the host")
    return target


@pytest.fixture
def ran_on(monkeypatch):
    """The driver of each compiled call, in order."""
    drivers, invoke = [], executable.Executable.invoke

    def noting(self, *args):
        drivers.append("cpu" if self._driver.startswith("local") else self._driver)
        invoke(self, *args)

    monkeypatch.setattr(executable.Executable, "invoke", noting)
    return drivers


def test_moving_copies_and_staying_does_not(device):
    x = cg.arange(3.0)
    moved = x.to(device)
    x += 1
    assert moved.device == cg.device(device, 0) and x.is_cpu and not moved.is_cpu
    assert moved.to(device) is moved and moved.to(moved.device) is moved and x.cpu() is x
    assert repr(moved) == f"tensor([0., 1., 2.], device='{device}:0')"
    assert moved.cpu().numpy().tolist() == moved.numpy(force=True).tolist() == [0, 1, 2]
    with pytest.raises(TypeError, match=r"cpu\(\) first"):
        moved.numpy()


@pytest.mark.parametrize("compiled", [False, True])
def test_results_are_on_their_operands_device(device, compiled):
    def results(x):
        on_host = cg.zeros(2, 3).copy_(x), x.cpu(), cg.ones_like(x, device="cpu"), x.to(cg.ones(1))
        made = cg.zeros_like(x), x.new_ones(2), cg.ones(2, device=x.device), cg.ones(2).type_as(x)
        return on_host, (*made, x[0], x.double(), cg.ones(3) + x, cg.cat([x, x]), cg.vmap(cg.sum)(x))

    on_host, on_device = cg.compile(results, disable=not compiled)(cg.ones(2, 3, device=device))
    assert [x.device.type for x in on_host] == ["cpu"] * len(on_host)
    assert [x.device.type for x in on_device] == [device] * len(on_device)


def test_so_are_those_that_start_from_zeros_or_from_numpy(device):
    x = cg.arange(3, device=device)
    built = x.diag(), cg.block_diag(x, x), cg.randint_like(x, 3)
    counted = x.nonzero(), *x.nonzero(as_tuple=True), x.bincount(), *x.unique(True, True, True)
    assert {result.device for result in (*built, *counted)} == {x.device}


@every_mode
def test_a_gradient_is_on_its_tensors_device(device, mode):
    far, near = cg.tensor([1.0, 2.0], device=device, requires_grad=True), cg.ones(2, requires_grad=True)
    loss = run(mode, lambda far, near: (far * near.to(device) * 3).sum(), far, near)
    assert (far.grad.tolist(), near.grad.tolist()) == ([3, 3], [3, 6])
    assert [x.device.type for x in (loss, loss.grad, far.grad, near.grad)] == [device] * 3 + ["cpu"]


def test_a_function_runs_where_its_tensors_are(device, ran_on):
    model = cg.nn.Linear(2, 1, bias=False)
    cg.nn.init.constant_(model.weight, 2)
    compiled = cg.compile(model)
    for place in ("cpu", device, "cpu"):
        model.to(place)
        result = compiled(cg.ones(2, device=place))
        assert (ran_on[-1], result.device.type, result.item()) == (place, place, 4)
        ran_on.clear()
        result.backward()
        assert ran_on == [place]
    assert model.weight.grad.tolist() == [[3, 3]]


def test_a_target_says_where_code_runs_and_moves_no_tensor(device, ran_on):
    result = cg.compile(lambda x: x + x, target=device)(cg.ones(2))
    assert ran_on[-1] == device and result.numpy().tolist() == [2, 2]


def test_training_gives_pytorchs_losses_and_moves_nothing_after_the_first_step(device, monkeypatch):
    theirs = torch.nn.Sequential(torch.nn.Linear(3, 5, bias=False), torch.nn.BatchNorm1d(5))
    ours = cg.nn.Sequential(cg.nn.Linear(3, 5, bias=False), cg.nn.BatchNorm1d(5))
    ours.load_state_dict(theirs.state_dict())
    x = np.random.default_rng(0).standard_normal((7, 3), np.float32)

    def trainer(T, model, x):
        optimizer = T.optim.Adam(model.parameters(), lr=0.1)

        def step():
            optimizer.zero_grad()
            loss = (model(x) - x[:, :1]).square().mean()
            loss.backward()
            optimizer.step()
            return loss

        return step

    expected = trainer(torch, theirs, torch.tensor(x))
    step = cg.compile(trainer(cg, ours.to(device), cg.tensor(x, device=device)))
    with warnings.catch_warnings(action="error"):
        warn_of_host_copies.cache_clear()
        losses = [step().item()]
        monkeypatch.delattr(Memory, "copy_of")
        losses += [step().item() for _ in range(3)]
    np.testing.assert_allclose(losses, [expected().item() for _ in losses], rtol=1e-4)
    np.testing.assert_allclose(array(ours[1].running_var), theirs[1].running_var, rtol=1e-4)
    tensors = [*ours.state_dict().values(), *(p.grad for p in ours.parameters())]
    assert {x.device.type for x in tensors} == {device}


def test_a_later_backward_leaves_its_gradients_in_the_devices_buffers(device, monkeypatch):
    x = cg.ones(2, device=device, requires_grad=True)
    cg.compile(lambda x: x @ x)(x).backward()
    total = cg.compile(cg.sum)
    total(x.grad.clone())
    monkeypatch.delattr(Memory, "copy_of")
    assert total(x.grad).item() == 4


def test_uncompiled_ops_warn_once(device):
    warn_of_host_copies.cache_clear()
    with warnings.catch_warnings(record=True, action="always") as caught:
        x = cg.nn.Linear(2, 2, device=device).to("cpu").to(device).weight
        assert not caught
        x.exp().sum()
    assert [(w.filename, f"from {device} to the host" in str(w.message)) for w in caught] == [
        (__file__, True)
    ]


def test_copies_and_checkpoints(device):
    x, file = cg.arange(2, device=device), io.BytesIO()
    assert copy.deepcopy(x).device == x.device
    cg.save({"x": x}, file)
    for place in ("cpu", device):
        loaded = cg.load(io.BytesIO(file.getvalue()), map_location=place)["x"]
        assert (loaded.device.type, loaded.tolist()) == (place, [0, 1])


def test_two_devices_do_not_mix(monkeypatch):
    monkeypatch.setattr("compiled_grad.runtime.device.device", lambda driver: None)
    with pytest.raises(RuntimeError, match="same device, and found cuda and vulkan"):
        cg.ones(1, device="vulkan") + cg.ones(1).cuda()
    assert cg.cuda.is_available() and cg.cuda.device_count() == 1


@pytest.mark.parametrize("name", ["mps", "cuda:1"])
def test_other_devices_are_refused_by_name(name):
    with pytest.raises(NotImplementedError, match=name):
        cg.ones(1).to(name)


def test_a_device_that_refuses_a_program_names_its_dtypes(device, monkeypatch):
    def refuse(*args):
        raise RuntimeError("no variant")

    x = cg.ones(1, device=device)
    cg.compile(cg.neg)(x)
    monkeypatch.setattr(executable.iree, "VmContext", refuse)
    with pytest.raises(NotImplementedError, match="needs float64"):
        cg.compile(lambda x: x.double())(x)


def test_so_are_those_of_empty_operands(device):
    x = cg.ones(0, 2, device=device)
    assert {result.device for result in (cg.searchsorted(x[:, 0], 1), *cg.linalg.qr(x))} == {x.device}
