"""Small scripts in the habits of popular ones. Each runs in both libraries, with the same weights and data.

A script yields its model, which is then given those weights, and after that whatever it would log.
"""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from mirror import assert_same

import compiled_grad as cg


def gpt(T, compile, random):
    """Tied weights, two parameter groups, a schedule set by hand, accumulation, and a scaler that is off."""
    nn, F = T.nn, T.nn.functional

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.parts = nn.ModuleDict({"words": nn.Embedding(7, 4), "places": nn.Embedding(3, 4)})
            self.gain, self.mix = nn.Parameter(T.ones(4)), nn.Linear(4, 12, bias=False)
            self.head = nn.Linear(4, 7, bias=False)
            self.parts.words.weight = self.head.weight

        def forward(self, tokens, targets):
            x = self.parts.words(tokens) + self.parts.places(T.arange(tokens.size(1), device=tokens.device))
            mixed = self.mix(F.layer_norm(x, self.gain.shape, self.gain)).split(4, dim=2)
            heads = [part.view(-1, 3, 2, 2).transpose(1, 2) for part in mixed]
            seen = F.scaled_dot_product_attention(*heads, is_causal=True)
            logits = self.head(x + F.gelu(seen.transpose(1, 2).contiguous().view_as(x)))
            return F.cross_entropy(logits.view(-1, 7), targets.reshape(-1), ignore_index=-1)

    yield (model := Model())
    matrices = [p for p in model.parameters() if p.dim() > 1]
    optimizer = T.optim.AdamW([{"params": matrices}, {"params": [model.gain], "weight_decay": 0.0}])
    scaler, text = T.amp.GradScaler("cpu", enabled=False), random.integers(7, size=50).astype(np.uint16)
    forward = compile(model)
    for step in range(3):
        for group in optimizer.param_groups:
            group["lr"] = 0.1 * math.cos(step / 3)
        for _ in range(2):
            starts = T.tensor(random.integers(40, size=2))
            rows = T.stack([T.from_numpy(text[i : i + 4].astype(np.int64)) for i in starts])
            loss = forward(rows[:, :-1], rows[:, 1:]) / 2
            scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad(set_to_none=True)
        yield loss


def digits(T, compile, random):
    """A loader, a scheduler, and an evaluation between epochs."""
    nn, data = T.nn, T.utils.data
    layers = (
        nn.Conv2d(1, 2, 3, 1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(8, 3),
        nn.LogSoftmax(1),
    )
    yield (model := nn.Sequential(*layers).to(T.device("cpu")))
    images, labels = T.Tensor(random.normal(size=(8, 1, 6, 6))), T.arange(8) % 3
    optimizer = T.optim.Adadelta(model.parameters())
    scheduler = T.optim.lr_scheduler.StepLR(optimizer, step_size=1, gamma=0.5)

    @compile
    def step(x, y):
        optimizer.zero_grad()
        nn.functional.nll_loss(model(x), y).backward()
        optimizer.step()

    for _ in range(2):
        model.train()
        for batch in data.DataLoader(data.TensorDataset(images, labels), batch_size=4):
            step(*batch)
        scheduler.step()
        with T.no_grad():
            guesses = model.eval()(images).argmax(dim=1, keepdim=True)
        yield guesses.eq(labels.view_as(guesses)).sum().item()


def words(T, compile, random):
    """A state that is carried from batch to batch, and an update that is written by hand."""
    nn = T.nn
    yield (model := nn.ModuleList([nn.Embedding(5, 3), nn.LSTM(3, 3), nn.Linear(3, 5)]))
    text = T.tensor(random.integers(5, size=15)).narrow(0, 0, 14).view(2, -1).t().contiguous()
    hidden = tuple(next(model.parameters()).new_zeros(1, 2, 3) for _ in "hc")

    @compile
    def step(tokens, targets, hidden):
        model.zero_grad()
        output, hidden = model[1](model[0](tokens), hidden)
        loss = nn.NLLLoss()(model[2](output).view(-1, 5).log_softmax(1), targets)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.25)
        for p in model.parameters():
            p.data.add_(p.grad, alpha=-2.0)
        return loss, hidden

    for i in range(0, 6, 2):
        loss, hidden = step(text[i : i + 2], text[i + 1 : i + 3].view(-1), tuple(h.detach() for h in hidden))
        yield loss


def ppo(T, compile, random):
    """Minibatches chosen by a NumPy array, from buffers that each rollout makes anew."""
    nn, options = T.nn, SimpleNamespace(clip=0.02)
    agent = nn.Linear(np.prod((2, 2)), 4)
    nn.init.orthogonal_(agent.weight, np.sqrt(2))
    yield agent
    optimizer = T.optim.Adam(agent.parameters(), lr=0.05, eps=1e-5)

    def judge(seen, actions):
        output = agent(seen)
        policy = T.distributions.Categorical(logits=output[:, :3])
        return policy.log_prob(actions.long()), policy.entropy(), output[:, 3]

    @compile
    def update(rows):
        chances, entropy, values = judge(seen[rows], actions[rows])
        ratio, gain = (chances - before[rows]).exp(), (gains[rows] - gains[rows].mean()) / gains[rows].std()
        loss = T.max(-gain * ratio, -gain * T.clamp(ratio, 1 - options.clip, 1 + options.clip)).mean()
        loss = loss - 0.01 * entropy.mean() + ((values - gains[rows]) ** 2).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss

    for _ in range(2):
        seen, actions = T.Tensor(random.normal(size=(8, 4))), T.Tensor(random.integers(3, size=8))
        gains = T.Tensor(random.normal(size=8))
        with T.no_grad():
            before = judge(seen, actions)[0]
        for rows in random.permutation(8).reshape(2, 4):
            yield update(rows)


def burgers(T, compile, random):
    """Second derivatives for points that are no leaves, a coefficient to find, and LBFGS."""
    net = T.nn.Sequential(T.nn.Linear(2, 3), T.nn.Tanh(), T.nn.Linear(3, 1))
    net.register_parameter("viscosity", T.nn.Parameter(T.tensor([-1.0])))
    yield net
    x, t = (T.tensor(random.normal(size=(5, 1)), requires_grad=True).float() for _ in "xt")
    optimizer = T.optim.LBFGS(net.parameters(), max_iter=2, line_search_fn="strong_wolfe")

    def slope(u, along):
        return T.autograd.grad(u, along, grad_outputs=T.ones_like(u), create_graph=True)[0]

    @compile
    def closure():
        optimizer.zero_grad()
        u = net(T.cat([x, t], dim=1))
        residual = slope(u, t) + u * slope(u, x) - net.viscosity.exp() * slope(slope(u, x), x)
        loss = T.mean(residual**2) + T.mean((u - 1) ** 2)
        loss.backward()
        return loss

    for _ in range(2):
        yield optimizer.step(closure)


@pytest.mark.filterwarnings("ignore:Converting a tensor with requires_grad")
@pytest.mark.parametrize("script", [gpt, digits, words, ppo, burgers])
def test_a_script_logs_and_learns_what_it_does_in_pytorch(script):
    torch.manual_seed(0)
    mine = script(cg, cg.compile, np.random.default_rng(0))
    theirs = script(torch, lambda step: step, np.random.default_rng(0))
    my_model, their_model = next(mine), next(theirs)
    my_model.load_state_dict(their_model.state_dict())
    assert_same(list(mine), list(theirs), 1e-4)
    assert_same(dict(my_model.state_dict()), dict(their_model.state_dict()), 1e-4)
