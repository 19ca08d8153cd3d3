"""Rule 9: what is refused, and that a refused call changes nothing."""

import re
import signal

import numpy as np
import pytest
import torch
from modes import assert_close, every_mode, leaf, run

import compiled_grad as cg
from compiled_grad.runtime.executable import Executable

VALUE_READS = {
    "where": lambda x: x if x @ x > 0 else -x,
    "call item() outside": lambda x: x.sum().item(),
    "x.float()": lambda x: float(x.sum()),
    "read it outside": lambda x: x.numpy(),
    "compiled_grad.print": lambda x: print(x),
    "keep the shape": lambda x: x.nonzero(),
    "a full reduction": lambda x: x[x > 0].cumsum(0),
    "through the same mask": lambda x: x[x > 0] + x[x < 0],
}


@pytest.mark.parametrize(("advice", "function"), VALUE_READS.items())
def test_reading_a_value_while_tracing_says_what_to_write_instead(advice, function):
    with pytest.raises(RuntimeError, match=f"help: .*{re.escape(advice)}") as caught:
        cg.compile(function)(cg.ones(3))
    assert caught.value.places[-1][0] == (__file__, function.__code__.co_firstlineno)


@every_mode
def test_a_masked_selection_feeds_elementwise_ops_reductions_and_writes(mode):
    def program(x):
        y = x * 1
        y[y > 0] = (y[y > 0] * 2).log()
        rows = x[x[:, 0] > 0]
        return y.sum() + x[x < 0].exp().mean() + (rows * x[0]).max() + x[x > 0].sqrt().sum()

    x = leaf(4, 3)
    twin = torch.tensor(x.tolist(), requires_grad=True)
    program(twin).backward()
    assert_close(run(mode, program, x), program(twin))
    assert_close(x.grad, twin.grad)


def test_a_mask_that_changed_is_another_mask():
    def program(x):
        mask = x > 0
        chosen = x[mask]
        mask[0] = False
        x[mask] = chosen

    with pytest.raises(RuntimeError, match="another mask"):
        cg.compile(program)(cg.ones(3))


@pytest.mark.parametrize("compiled", [False, True])
def test_an_index_out_of_range_names_its_line(compiled):
    def lookup(table, index):
        return table[index]

    with pytest.raises(IndexError, match="index -4 is out of bounds for dimension 0 with size 3") as caught:
        cg.compile(lookup, disable=not compiled)(cg.ones(3), cg.tensor([2, -4]))
    assert caught.value.places[0][0].line == lookup.__code__.co_firstlineno + 1


def test_a_refused_call_leaves_every_tensor_as_it_was():
    w, counter = leaf(3), cg.zeros(())
    optimizer = cg.optim.Adam([w])

    @cg.compile
    def step(index):
        counter.add_(1)
        optimizer.zero_grad()
        (w * w).sum().backward()
        optimizer.step()
        return w[index]

    def everything():
        return [x.tolist() for x in (w, w.grad, counter, optimizer.state[w]["exp_avg"])]

    step(cg.tensor([0]))
    before = everything()
    with pytest.raises(IndexError):
        step(cg.tensor([3]))
    assert everything() == before


def test_a_trace_that_fails_changes_nothing():
    module, x = cg.nn.Module(), cg.zeros(2)

    def failing():
        x.add_(1)
        module.kept = x * 2
        return x @ cg.ones(3)

    with pytest.raises(RuntimeError, match=r"\(2,\) and \(3,\)"):
        cg.compile(failing)()
    assert x.tolist() == [0, 0] and not hasattr(module, "kept")


@pytest.mark.parametrize("use", [lambda x: x + 1, lambda x: x.tolist(), cg.compile(lambda x: x + 1)])
def test_a_tensor_that_escaped_its_trace_is_refused(use):
    leaked = []
    cg.compile(lambda x: leaked.append(x * 2))(cg.ones(2))
    with pytest.raises(RuntimeError, match="escaped"):
        use(leaked[0])


def test_a_non_leaf_cannot_be_optimized():
    with pytest.raises(ValueError, match="non-leaf"):
        cg.optim.SGD([leaf(2) * 0.1], lr=1)


@pytest.fixture
def interruptible():
    """A process that was started in the background inherits a SIGINT that is ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def test_ctrl_c_waits_for_the_running_call(monkeypatch, interruptible):
    memory, module = np.zeros(2, np.float32), cg.nn.Module()
    x, invoke = cg.from_numpy(memory), Executable.invoke

    def advance():
        module.total = x.add_(1).sum()

    def interrupted(*args):
        signal.raise_signal(signal.SIGINT)
        invoke(*args)

    monkeypatch.setattr(Executable, "invoke", interrupted)
    with pytest.raises(KeyboardInterrupt):
        cg.compile(advance)()
    assert memory.tolist() == [1, 1] and module.total.item() == 2


def test_after_a_device_failure_a_written_tensor_raises_on_use(monkeypatch):
    def lost(*args):
        raise RuntimeError("device lost")

    written, only_read = cg.zeros(2), cg.ones(2)
    monkeypatch.setattr(Executable, "invoke", lost)
    with pytest.raises(cg.Error, match="device lost"):
        cg.compile(lambda: written.add_(only_read))()
    with pytest.raises(cg.Error, match="half written"):
        written.tolist()
    assert only_read.tolist() == [1, 1]
