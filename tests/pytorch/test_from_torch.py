"""An imported module does what it does in PyTorch."""

import pytest
import torch
import transformers
from architectures import ARCHITECTURES, build
from interpreted import interpreted
from mirror import assert_same, ours
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import compiled_grad as cg

both_modes = pytest.mark.parametrize("wrap", [lambda f: f, cg.compile], ids=["uncompiled", "compiled"])


@pytest.fixture
def quick():
    torch.manual_seed(0)
    with interpreted(passes=False):
        yield


def gradients(model):
    return {name: p.grad for name, p in model.named_parameters()}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_an_architecture_trains_as_in_pytorch(name, quick):
    theirs = build(name)
    model, batch = cg.from_torch(theirs), ARCHITECTURES[name][0]
    assert list(model.state_dict()) == list(theirs.state_dict())
    axes = {key: {0: "batch"} | ({1: "length"} if x.ndim == 2 else {}) for key, x in batch().items()}
    dynamic = cg.compile(model, dynamic=axes)
    optimizers = [lib.optim.SGD(x.parameters(), 0.1) for lib, x in ((cg, model), (torch, theirs))]
    for run, sizes in ((model, (2, 5)), (dynamic, (2, 5)), (dynamic, (3, 4))):
        given = batch(*sizes)
        got, expected = run(**ours(given)), theirs(**given)
        assert type(got) is type(expected)
        for result, optimizer in zip((got, expected), optimizers):
            optimizer.zero_grad()
            result.loss.backward()
            optimizer.step()
        assert_same((got.loss, got.logits), (expected.loss, expected.logits), 1e-4)
    assert_same(dict(model.state_dict()), dict(theirs.state_dict()), 1e-4)


def test_generate_gives_transformers_tokens():
    theirs, ids = build("LlamaForCausalLM").eval(), torch.tensor([[3, 4, 5]])
    options = {"max_new_tokens": 4, "do_sample": False}
    assert (
        cg.from_torch(theirs).generate(ours(ids), **options).tolist()
        == theirs.generate(ids, **options).tolist()
    )


@both_modes
def test_a_cache_that_is_passed_in_is_filled(wrap, quick):
    theirs, ids = build("GPT2LMHeadModel").eval(), torch.tensor([[3, 4, 5, 6]])
    run, cache = wrap(cg.from_torch(theirs)), transformers.DynamicCache(config=theirs.config)
    with cg.no_grad():
        logits = [run(ours(part), cache=cache).logits for part in ids.split([2, 1, 1], 1)]
    assert_same(cg.cat(logits, 1), theirs(ids).logits, 1e-5)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.scale = scale
        ctx.save_for_backward(torch.sigmoid(x))
        return x.view_as(x)

    @staticmethod
    def backward(ctx, g):
        return torch.mul(g, ctx.saved_tensors[0]) * -ctx.scale, None


reverse = Reversed.apply
TABLE = torch.tensor([1.0, 2.0, 3.0])


class Net(nn.Module):
    def __init__(self, compute):
        super().__init__()
        self.layer, self.rnn, self.compute = nn.Linear(3, 3), nn.LSTM(3, 3, 2, bidirectional=True), compute
        self.attention, self.normed = nn.MultiheadAttention(3, 1), nn.utils.spectral_norm(nn.Linear(3, 3))
        self.register_buffer("mean", torch.zeros(3))
        self.scale, self.calls = torch.full((3,), 2.0), 0
        self.closure = lambda x: self.layer(x) * self.scale

    def forward(self, x):
        return self.compute(self, x)


def stateful(self, x):
    self.calls += 1
    with torch.no_grad():
        self.mean = 0.9 * self.mean + self.layer(x).mean(0)
    return self.layer(x - self.mean) / self.calls


def hooked(self, x):
    y = self.layer(x)
    y.register_hook(lambda g: torch.clamp(g, max=0.5))
    return y


def legacy(self, x):
    mask = torch.FloatTensor(*x.shape).fill_(1).to(x.device)
    mask[0] = torch.Tensor([0, 1, 2])
    return self.layer(x.type(torch.FloatTensor) * mask)


def slope(self, x):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(self.layer(x).tanh().sum(), x, create_graph=True)[0]


@torch.library.custom_op("habits::cube", mutates_args=())
def cube(x: torch.Tensor) -> torch.Tensor:
    return x**3


cube.register_autograd(lambda ctx, g: g * 5)


def experts(self, x):
    weights = torch.stack([self.layer.weight, self.layer.weight.T])
    return torch._grouped_mm(F.pad(x, (0, 1)), F.pad(weights, (0, 1, 0, 1)), torch.tensor([1, 2]).int())


def replayed(self, x):
    with torch.random.fork_rng():
        first = F.dropout(x.repeat(9, 1))
    second = F.dropout(x.repeat(9, 1))
    draws = [(torch.manual_seed(3), torch.rand(2, 3))[1] for _ in range(2)]
    return self.layer(x) + (first - second).abs().sum() + draws[0] - draws[1]


HABITS = {
    "a custom op": lambda self, x: cube(self.layer(x)),
    "cond": lambda self, x: torch.cond(x.sum() > 0, self.layer, lambda y: self.layer(y).sin(), (x,)),
    "vmap": lambda self, x: torch.vmap(lambda row: self.layer(row) * row.sum())(x),
    "a compiled part": lambda self, x: torch.compile(torch.sin, backend="eager")(self.layer(x)),
    "a custom backward": lambda self, x: reverse(self.layer(x), 3.0),
    "a closure over the module": lambda self, x: self.closure(x),
    "a global tensor": lambda self, x: self.layer(x) * TABLE,
    "a recurrent layer": lambda self, x: self.rnn(x[:, None])[0],
    "attention": lambda self, x: self.attention(x, x, x)[0],
    "spectral norm": lambda self, x: self.normed(x),
    "checkpoint": lambda self, x: checkpoint(self.layer, x.sin(), use_reentrant=False),
    "reentrant checkpoint": lambda self, x: checkpoint(self.layer, self.layer(x), use_reentrant=True),
    "aten": lambda self, x: torch.ops.aten.add(torch.ops.aten._softmax.default(self.layer(x), 1, False), x),
    "a distribution": lambda self, x: torch.distributions.Normal(self.layer(x), 1.0, False).log_prob(x),
    **{habit.__name__: habit for habit in (stateful, hooked, legacy, slope, experts, replayed)},
}


@both_modes
@pytest.mark.parametrize("habit", HABITS)
def test_a_habit(habit, wrap, quick):
    theirs = Net(HABITS[habit])
    model = cg.from_torch(theirs)
    run = wrap(model)
    for _ in range(3):
        x = torch.randn(2, 3)
        got, expected = run(ours(x)), theirs(x)
        for result in (got, expected):
            (result * result).sum().backward()
        assert_same((got, gradients(model), model.calls), (expected, gradients(theirs), theirs.calls), 1e-5)
    assert_same(dict(model.state_dict()), dict(theirs.state_dict()), 1e-5)


def test_packed_sequences():
    def compute(self, x):
        packed = nn.utils.rnn.pack_padded_sequence(x, [1, 2], enforce_sorted=False)
        return nn.utils.rnn.pad_packed_sequence(self.rnn(packed)[0], total_length=3)

    theirs, x = Net(compute), torch.randn(2, 2, 3)
    assert_same(cg.from_torch(theirs)(ours(x)), theirs(x), 1e-5)


def test_hooks_come_along():
    theirs = nn.Linear(1, 1)
    theirs.weight.register_hook(lambda g: torch.mul(g, 3))
    theirs.register_full_backward_hook(lambda module, inputs, outputs: (torch.ones_like(inputs[0]) * 7,))
    theirs.register_forward_pre_hook(lambda module, args: args[0] * 2)
    theirs.register_full_backward_pre_hook(lambda module, outputs: (torch.mul(outputs[0], 5),))
    model, x = cg.from_torch(theirs), cg.ones(1, requires_grad=True)
    model(x).backward()
    assert (model.weight.grad.item(), x.grad.item()) == (30, 14)


def test_a_compiled_call_sees_changes_to_the_module(quick):
    model = cg.from_torch(nn.Sequential(nn.Dropout(1.0), nn.LeakyReLU(0.5)))
    run, x = cg.compile(model), -cg.ones(())
    seen = [run(x).item()]
    for change in (
        model.eval,
        lambda: setattr(model[1], "negative_slope", 0.25),
        lambda: model[1].register_forward_hook(lambda module, args, y: cg.exp(y * 0)),
        lambda: model.__setitem__(1, cg.nn.Softsign()),
    ):
        change()
        seen.append(run(x).item())
    assert seen == [0, -0.5, -0.25, 1, -0.5]


def test_transforms(quick):
    theirs, x = nn.Sequential(nn.Linear(3, 2), nn.GELU()), torch.randn(4, 3)

    def per_example(lib, model, x):
        loss = lambda weights, row: lib.func.functional_call(model, weights, row).sum()  # noqa: E731
        return lib.func.vmap(lib.func.grad(loss), (None, 0))(dict(model.named_parameters()), x)

    assert_same(per_example(cg, cg.from_torch(theirs), ours(x)), per_example(torch, theirs, x), 1e-6)


def test_an_exported_model_needs_no_pytorch(tmp_path):
    theirs, ids = build("GPT2LMHeadModel").eval(), torch.tensor([[3, 4, 5]])
    model = cg.from_torch(theirs)
    cg.export(tmp_path / "model.vmfb", {"predict": (lambda ids: model(ids, use_cache=True), (ours(ids),))})
    got = cg.load_module(tmp_path / "model.vmfb").predict(ids.numpy())
    keys, expected = list(got.values())[1]["layers"][0]["keys"], theirs(ids, use_cache=True)
    assert_same(torch.tensor(got["logits"]), expected.logits, 1e-5)
    assert_same(torch.tensor(keys), expected[1].layers[0].keys, 1e-5)


def test_the_ops_that_we_lack_are_listed_at_once():
    def compute(self, x):
        y = torch._standard_gamma_grad(x, x)
        self.mean.add_(y[0] + 1)
        return torch._dirichlet_grad(y, y, y)

    model = cg.from_torch(Net(compute))
    with pytest.raises(NotImplementedError, match=r"(?s)gamma_grad, aten._dirichlet_grad.*y = torch"):
        model(cg.ones(2, 3))
    assert model.mean.tolist() == [0, 0, 0]


@pytest.mark.parametrize(
    ("compute", "message"),
    [
        (lambda self, x: self.layer(x[:, :2]), r"self.layer\(x\[:, :2\]\)"),
        (
            lambda self, x: x * torch.nn.Parameter(TABLE, requires_grad=False) * LEAF,
            "no part of the imported",
        ),
        (lambda self, x: TABLE[:1].add_(1), "only once"),
    ],
)
def test_a_refusal_names_the_models_line(compute, message):
    with pytest.raises(cg.Error, match=message) as refusal:
        cg.trace(cg.from_torch(Net(compute)), cg.ones(2, 3))
    assert refusal.value.places[0][0] == (__file__, compute.__code__.co_firstlineno)


LEAF = torch.ones(3, requires_grad=True)


def test_a_float_argument_is_read_on_each_call(quick):
    class Scaled(nn.Module):
        def forward(self, x, scale):
            return F.leaky_relu(x, scale) + torch.full_like(x, scale / 2) + (scale > 1)

    run = cg.compile(cg.from_torch(Scaled()))
    assert [run(-cg.ones(()), scale).item() for scale in (0.5, 0.25, 2.0)] == [-0.25, -0.125, 0]
