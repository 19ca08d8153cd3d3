"""An exception or Ctrl-C in the middle of a trace, a compile or a step."""

import dataclasses
import os
import signal
import sys
import tempfile

import pytest

import compiled_grad as cg
from compiled_grad.ir.context import setting
from compiled_grad.ir.eager.variable import Variable
from compiled_grad.ir.errors import CompilerError
from compiled_grad.passes import pipeline
from compiled_grad.runtime import compiler
from compiled_grad.runtime.executable import Executable


@pytest.fixture(autouse=True)
def interruptible():
    """A job that a shell runs in the background inherits an ignored SIGINT."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def ctrl_c(*_, **__):
    signal.raise_signal(signal.SIGINT)


def then_ctrl_c(function):
    return lambda *args: (function(*args), ctrl_c())[0]


class Trainer(cg.nn.Module):
    """Each step halves `w`, and counts itself."""

    def __init__(self, midway=lambda: None):
        super().__init__()
        self.w, self.count, self.midway = cg.nn.Parameter(cg.ones(2)), cg.zeros(()), midway
        self.optimizer = cg.optim.SGD([self.w], lr=0.25)

    def step(self):
        self.optimizer.zero_grad()
        self.w.square().sum().backward()
        self.optimizer.step()
        with cg.no_grad():
            self.midway()
        self.count += 1

    def has_taken(self, steps):
        grad = self.w.grad if self.w.grad is None else self.w.grad.tolist()
        expected = [0.5**steps] * 2, [4 * 0.5**steps] * 2 if steps else None, steps
        return (self.w.tolist(), grad, self.count.item()) == expected and cg.is_grad_enabled()


@pytest.mark.parametrize("fault, error", [(ctrl_c, KeyboardInterrupt), (lambda: 1 / 0, ZeroDivisionError)])
def test_a_broken_trace_changes_nothing(fault, error):
    trainer = Trainer(fault)
    step = cg.compile(trainer.step)
    with pytest.raises(error):
        step()
    assert trainer.has_taken(0)
    trainer.midway = lambda: None
    step()
    assert trainer.has_taken(1)


def break_a_pass(patch, folder):
    patch.setattr(pipeline, "form_kernels", dataclasses.replace(pipeline.form_kernels, run=ctrl_c))


def replace_the_compiler(code):
    def replace(patch, folder):
        program = folder / "compiler"
        program.write_text(f"#!{sys.executable}\nimport os, signal, sys, time\nsys.stdin.read()\n{code}")
        program.chmod(0o755)
        patch.setattr(compiler, "_program", lambda: (program, "0"))
        patch.setattr(tempfile, "tempdir", str(folder))

    return replace


@pytest.mark.parametrize(
    "fault, error, message",
    [
        (break_a_pass, KeyboardInterrupt, None),
        (
            replace_the_compiler("os.kill(os.getppid(), signal.SIGINT); time.sleep(600)"),
            KeyboardInterrupt,
            None,
        ),
        (
            replace_the_compiler("print('half a module', flush=True); os.kill(os.getpid(), signal.SIGKILL)"),
            CompilerError,
            r"(?s)IREE crashed on the module.*Killed.*test_interruptions\.py.*saved to",
        ),
    ],
)
def test_a_broken_compile_changes_nothing(fault, error, message, monkeypatch, tmp_path):
    monkeypatch.setenv("COMPILED_GRAD_CACHE", str(tmp_path / "cache"))
    trainer = Trainer()
    step = cg.compile(trainer.step)
    with monkeypatch.context() as patch, pytest.raises(error, match=message):
        fault(patch, tmp_path)
        step()
    assert trainer.has_taken(0) and not os.path.exists(tmp_path / "cache")
    step()
    assert trainer.has_taken(1)


@pytest.mark.parametrize("earlier", [0, 1, 5])
def test_an_interrupted_step_is_whole(earlier, monkeypatch):
    trainer = Trainer()
    step = cg.compile(trainer.step)
    for _ in range(earlier):
        step()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Executable, "invoke", then_ctrl_c(Executable.invoke))
        step()
    assert trainer.has_taken(earlier + 1)
    step()
    assert trainer.has_taken(earlier + 2)


def test_an_interrupted_uncompiled_write_keeps_values_and_history_together(monkeypatch):
    x = cg.ones(2, requires_grad=True)
    y = x * 2
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Variable, "store", then_ctrl_c(Variable.store))
        y.mul_(3)
    y.sum().backward()
    assert y.tolist() == x.grad.tolist() == [6, 6]


@pytest.mark.parametrize("checked", ["the gradient", "a value equal to it"])
def test_a_refused_step_keeps_the_last_gradient(checked):
    w, table = cg.ones(2, 2, requires_grad=True), cg.arange(4)

    @cg.compile
    def step(x):
        w.grad = None
        if checked == "the gradient":
            ((x @ w) * x).sum().backward()
            return table[w.grad.long()]
        found = table[(product := x @ x).long()]
        w.backward(product)
        return found

    for _ in range(4):
        step(cg.ones(2, 2))
    with pytest.raises(IndexError):
        step(cg.full((2, 2), 9.0))
    assert w.grad.tolist() == [[2, 2], [2, 2]]


def test_ctrl_c_at_the_very_end_of_a_trace_leaves_no_mode_behind(monkeypatch):
    leave = setting.__exit__

    def interrupted(self, *error):
        if self._modes.get("graph"):
            ctrl_c()
        leave(self, *error)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(setting, "__exit__", interrupted)
        cg.compile(lambda x: -x)(cg.ones(1))
    assert (cg.ones(1) + 1).item() == 2
