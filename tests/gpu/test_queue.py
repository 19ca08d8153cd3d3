"""Tensors lie in a GPU's own memory, and the host waits only for what it reads."""

import contextlib
import importlib
import re
import threading

import iree.runtime as iree
import numpy as np
import pytest

import compiled_grad as cg
from compiled_grad.passes.emit import emit
from compiled_grad.passes.pipeline import lower
from compiled_grad.passes.target import GPU
from compiled_grad.runtime.queue import Queue

on_gpus = pytest.mark.parametrize("target", ["vulkan", "cuda"], indirect=True)
pytestmark = pytest.mark.filterwarnings("ignore:uncompiled ops")


@pytest.fixture
def stalled(stand_in, monkeypatch):
    """A block in which the GPU runs only so many launches. It fails if the host waits for another."""

    @contextlib.contextmanager
    def block(allowed=0):
        ptx, released, late, turns = (
            importlib.import_module("gpu.ptx"),
            threading.Event(),
            [],
            iter(range(99)),
        )
        cg.cuda.synchronize()

        def run(launch, real=ptx.Launch.run):
            if next(turns) >= allowed and not late and not released.wait(20):
                late.append(launch)
            real(launch)

        monkeypatch.setattr(ptx.Launch, "run", run)
        try:
            yield
        finally:
            released.set()
        assert not late

    return block


def test_training_does_not_wait(stalled):
    weight = cg.ones(3, device="cuda", requires_grad=True)
    optimizer = cg.optim.SGD([weight], lr=1.0)

    @cg.compile
    def step(x):
        optimizer.zero_grad()
        (loss := weight @ x).backward()
        optimizer.step()
        return loss

    batches = cg.arange(15.0).view(5, 3)
    losses = [step(batches[0])]
    with stalled():
        for batch in batches[1:]:
            optimizer.param_groups[0]["lr"] /= 2
            losses.append(step(batch))
    weights = 1 - np.cumsum(batches.numpy() * 0.5 ** np.arange(5)[:, None], 0)
    assert [x.item() for x in losses[1:]] == (weights[:-1] * batches.numpy()[1:]).sum(1).tolist()
    assert weight.tolist() == weights[-1].tolist()


def test_a_call_waits_for_its_checks_and_no_longer(stalled):
    pick, table = cg.compile(lambda x, i: x[i].softmax(0)), cg.ones(4, device="cuda")
    pick(table, cg.tensor([0, 1]))
    with importlib.import_module("gpu.stand_in").recording() as launches:
        pick(table, cg.tensor([0, 1]))
    with stalled(len(launches) - 1):
        found = pick(table, cg.tensor([2, 3]))
    assert found.tolist() == [0.5, 0.5]
    with pytest.raises(IndexError, match="7"):
        pick(table, cg.tensor([0, 7]))


@on_gpus
def test_the_host_and_the_device_see_each_others_writes(target):
    """With `target=`, the tensor is the CPU's, so NumPy may come to share it."""
    x = cg.zeros(1 << 14)
    advance = cg.compile(lambda: x[:2].add_(1).sum(), target=target)
    advance(), advance()
    assert not x._state.variable.storage.buffer[1].allowed_usage() & int(iree.BufferUsage.MAPPING)
    x[0] = 10
    assert (advance().item(), advance().item(), x[:3].tolist()) == (14, 16, [12, 4, 0])
    advance()
    array = x.numpy()
    array[1] = 0
    assert (advance().item(), array[:2].tolist()) == (15, [14, 1])


@on_gpus
def test_a_slice_of_a_result_does_not_pass_through_the_host(target, monkeypatch):
    double = cg.compile(lambda x: x * 2)
    rows = double(cg.arange(6.0, device=target).view(3, 2))
    with monkeypatch.context() as patch:
        patch.delattr(Queue, "download")
        found = [double(row) for row in rows]
    assert [x.tolist() for x in found] == [[0, 4], [8, 12], [16, 20]]


def test_the_host_never_waits_for_a_fence_that_queued_work_follows():
    """That corrupts memory in IREE's CUDA driver, but too rarely for a test to show."""

    def program(x, i):
        return cg.fori_loop(0, 50, lambda _, y: y.roll(1) + 1, x[i]).softmax(0)

    text = emit(lower(cg.trace(program, cg.ones(4), cg.tensor([0, 1])), GPU), GPU, "", queued=True).text
    awaited = re.findall(r"timepoint\.await (%\w+)", text)
    assert len(awaited) > 1
    for fence in awaited:
        meanwhile = re.search(rf"{fence} = stream\.cmd\.execute(.*)await {fence} ", text, re.S)[1]
        assert "cmd.execute" not in meanwhile or f", {fence} : !stream.timepoint" not in meanwhile
