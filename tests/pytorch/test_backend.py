"""`torch.compile` with our backend gives what PyTorch gives without it."""

import copy
import importlib.metadata

import pytest
import torch
from architectures import ARCHITECTURES, build
from interpreted import interpreted
from torch import nn
from torch.utils.checkpoint import checkpoint

import compiled_grad as cg
from compiled_grad.pytorch.backend import backend
from compiled_grad.runtime.device import Memory


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()
    torch.manual_seed(0)


def compiled(function, **options):
    return torch.compile(function, backend=backend, **options)


def test_pytorch_finds_it_by_name():
    (point,) = importlib.metadata.entry_points(group="torch_dynamo_backends", name="compiled_grad")
    assert point.load() is backend


def test_training_matches_and_copies_no_weight(monkeypatch):
    theirs = nn.Sequential(
        nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(True), nn.Flatten(), nn.Linear(16, 1)
    )
    ours, copied, copy_of = copy.deepcopy(theirs), [], Memory.copy_of
    monkeypatch.setattr(
        Memory, "copy_of", lambda self, x, type: copied.append(x.size) or copy_of(self, x, type)
    )
    x = torch.randn(3, 2, 4, 4)
    for model, run in ((theirs, theirs), (ours, compiled(ours))):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(3):
            optimizer.zero_grad()
            run(x).square().mean().backward()
            optimizer.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    assert max(copied, default=0) <= 2


@pytest.mark.slow("Bert")
@pytest.mark.parametrize("name", ["BertForMaskedLM", "LlamaForCausalLM"])
def test_a_published_architecture_at_two_lengths(name):
    theirs = build(name)
    ours = copy.deepcopy(theirs)
    run = compiled(ours)
    with interpreted(passes=False):
        for length in (5, 7):
            batch = ARCHITECTURES[name][0](2, length)
            for model in (theirs, run):
                model(**batch).loss.backward()
    torch.testing.assert_close(*([p.grad for p in model.parameters()] for model in (ours, theirs)))


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x.sin())
        return x.exp()

    @staticmethod
    def backward(ctx, g):
        return g * 2 * ctx.saved_tensors[0]


def broken(x):
    y = x * 2
    torch._dynamo.graph_break()
    y[0] *= x[1]
    return y.sin(), y[1:]


def frozen(x):
    with torch.no_grad():
        scale = x.exp()
    return x * scale, x > 1


FUNCTIONS = {
    "a view of the input": lambda x: (x[1:], x.detach(), x.sum()),
    "a write to the input": lambda x: (x.mul_(2).exp(),),
    "results that overlap": lambda x: ((y := x.exp()), y[1:], y),
    "a custom backward": lambda x: (Doubled.apply(x),),
    "checkpoint": lambda x: (checkpoint(lambda y: y.sin().sin(), x, use_reentrant=False),),
    "cond": lambda x: (torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)),),
    "no_grad": frozen,
    "a write to a view": lambda x: (lambda y: (torch._dynamo.graph_break(), y.relu_() * y)[1:])(x[1:]),
    "a graph break": broken,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_aliases_writes_and_control(name):
    def outcome(function):
        leaf = torch.tensor([0.5, 1.0, 2.0], requires_grad=True)
        x = leaf * 1
        results = function(x)
        (sum((y * y).sum() for y in results) + x.sum()).backward()
        return results, [y.requires_grad for y in results], x, leaf.grad

    with interpreted(passes=False):
        torch.testing.assert_close(outcome(compiled(FUNCTIONS[name])), outcome(FUNCTIONS[name]))


def test_a_write_to_what_backward_needs_is_refused():
    w, x = torch.ones(2, requires_grad=True), torch.ones(2)
    with interpreted(passes=False):
        loss = compiled(lambda: (w * x).sum())()
        x.add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace"):
            loss.backward()


def test_pytorchs_seed_decides_the_draws():
    drop, x = compiled(nn.Dropout(0.5)), torch.ones(64)
    with interpreted(passes=False):
        draws = [(torch.manual_seed(1), drop(x).tolist(), drop(x).tolist())[1:] for _ in range(2)]
    assert draws[0] == draws[1] and draws[0][0] != draws[0][1]


def test_an_error_names_the_models_line():
    def pick(x, i):
        return x[i] * 2

    with pytest.raises(cg.Error, match=r"(?s)index 5.*return x\[i\] \* 2"):
        compiled(pick)(torch.ones(2), torch.tensor([5]))


def test_a_float_that_changes():
    scaled = torch.compile(lambda x, scale: x * scale + scale, backend="compiled_grad")
    assert [scaled(torch.ones(()), scale).item() for scale in (0.5, 1.5, 2.5)] == [1, 3, 5]
