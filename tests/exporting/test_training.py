from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.numpy
import torch

import compiled_grad as cg

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.normal(size=(7, 5)).astype(np.float32), RANDOM.integers(0, 3, 7)


def classifier(library):
    nn = library.nn
    model = nn.Sequential(nn.Linear(5, 9, bias=False), nn.BatchNorm1d(9), nn.Tanh(), nn.Linear(9, 3))
    groups = [{"params": model[:3].parameters()}, {"params": model[3].parameters(), "lr": 0.03}]
    optimizer = library.optim.AdamW(groups, lr=0.01)

    def step(x, y):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        return loss

    def predict(x):
        model.eval()
        scores = model(x)
        model.train()
        return scores

    return SimpleNamespace(model=model, optimizer=optimizer, step=step, predict=predict)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    ours, path = classifier(cg), tmp_path_factory.mktemp("training") / "model.vmfb"
    first = {name: np.array(value.numpy()) for name, value in ours.model.state_dict().items()}
    cg.export(path, {"train_step": (ours.step, (X, Y)), "predict": (ours.predict, (X,))}, cpu="host")
    for name, value in ours.model.state_dict().items():
        np.testing.assert_array_equal(value.numpy(), first[name])
    return path, first


@pytest.fixture
def path(exported):
    return exported[0]


@pytest.fixture
def reference(exported):
    theirs = classifier(torch)
    theirs.model.load_state_dict({name: torch.tensor(value) for name, value in exported[1].items()})
    theirs.train = lambda steps: [theirs.step(torch.tensor(X), torch.tensor(Y)).item() for _ in range(steps)]
    return theirs


def train(module, steps):
    return [float(module.train_step(X, Y)) for _ in range(steps)]


def test_training_and_prediction_match_pytorch(path, reference):
    module = cg.load_module(path)
    for rates in ([0.01, 0.03], [0.05, 0.001], 0.02):
        module.set_learning_rate(rates)
        for group, rate in zip(reference.optimizer.param_groups, np.broadcast_to(rates, 2)):
            group["lr"] = float(rate)
        np.testing.assert_allclose(train(module, 4), reference.train(4), rtol=1e-4)
    np.testing.assert_allclose(module.predict(x=X), reference.predict(torch.tensor(X)).detach(), atol=1e-4)
    state = module.state()
    for name, value in reference.model.state_dict().items():
        np.testing.assert_allclose(state[name], value, atol=1e-4)
    moment = reference.optimizer.state[reference.model[3].bias]["exp_avg"]
    np.testing.assert_allclose(state["optimizer.3.bias.exp_avg"], moment, atol=1e-5)
    assert list(module.state(trainable=True)) == [name for name, _ in reference.model.named_parameters()]


def test_saved_state_resumes_training(path, reference, tmp_path):
    first, second = cg.load_module(path), cg.load_module(path)
    losses = train(first, 3)
    first.save_state(tmp_path / "ours.safetensors")
    saved = safetensors.numpy.load_file(tmp_path / "ours.safetensors")
    safetensors.numpy.save_file(saved, tmp_path / "theirs.safetensors", metadata={"any": "thing"})
    second.load_state(tmp_path / "theirs.safetensors")
    np.testing.assert_allclose(losses + train(second, 3), reference.train(6), rtol=1e-4)


def test_a_part_of_the_state_loads_only_on_request(path):
    module, part = cg.load_module(path), {"3.bias": np.float32([1, 2, 3])}
    before = module.state()
    with pytest.raises(ValueError, match=r"lacks `0\.weight` and \d+ more"):
        module.load_state(part)
    with pytest.raises(ValueError, match=r"`3\.bias` of the dict must be float32\[3\], and is float64\[3\]"):
        module.load_state({"3.bias": np.zeros(3)}, strict=False)
    with pytest.raises(ValueError, match="has `other`"):
        module.load_state(before | {"other": np.zeros(1)})
    module.load_state(part, strict=False)
    np.testing.assert_equal(module.state(), before | part)


def test_the_stock_tool_trains_and_sets_the_learning_rate(path, reference, stock):
    def call(function, *inputs, outputs=()):
        state = path.with_name("state.safetensors")
        flags = [f"--input={state.stat().st_size}xui8=@{state.name}", *(f"--input={x}" for x in inputs)]
        done = stock(path, f"{function}_with_state", *flags, f"--output=@{state.name}", *outputs)
        assert done.returncode == 0, done.stderr

    np.save(path.with_name("x.npy"), X)
    np.save(path.with_name("y.npy"), Y)
    assert stock(path, "get_state", "--output=@state.safetensors").returncode == 0
    call("set_learning_rate", "2xf64=0.2 0.1")
    for group, rate in zip(reference.optimizer.param_groups, (0.2, 0.1)):
        group["lr"] = rate
    for expected in reference.train(3):
        call("train_step", "@x.npy", "@y.npy", outputs=["--output=@loss.npy"])
        np.testing.assert_allclose(np.load(path.with_name("loss.npy")), expected, rtol=1e-4)
    saved = safetensors.numpy.load_file(path.with_name("state.safetensors"))
    np.testing.assert_allclose(saved["3.weight"], reference.model[3].weight.detach(), atol=1e-4)


def test_the_stock_tool_refuses_the_state_of_another_model(path, stock):
    stock(path, "get_state", "--output=@own.bin")
    other = path.with_name("own.bin").read_bytes().replace(b"3.weight", b"4.weight")
    path.with_name("other.bin").write_bytes(other)
    done = stock(path, "set_state", f"--input={len(other)}xui8=@other.bin")
    assert done.returncode and "this state has other names or types" in done.stderr


def test_a_failed_check_has_its_message_and_changes_nothing(path, stock):
    module = cg.load_module(path)
    before = module.state()
    with pytest.raises(
        IndexError, match=r"(?s)17 is out of bounds.*--> test_training\.py:\d+.*cross_entropy"
    ):
        module.train_step(X, np.full(7, 17))
    np.testing.assert_equal(module.state(), before)
    done = stock(path, "train_step", "--input=7x5xf32=1", "--input=7xi64=17")
    assert done.returncode and "is out of bounds" in done.stderr and "test_training.py" in done.stderr
    done = stock(path, "predict", "--input=6x5xf32=1")
    assert done.returncode and "x shape dimension 0 mismatch" in done.stderr


def test_random_draws_and_momentum_go_on_as_in_the_library(export):
    model = cg.nn.Sequential(cg.nn.Dropout(0.5), cg.nn.Linear(5, 1))
    optimizer = cg.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)

    def step(x):
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    step(cg.tensor(X))
    path = export({"step": (step, (X,))})
    module = cg.load_module(path)
    expected = [step(cg.tensor(X)).item() for _ in range(5)]
    np.testing.assert_allclose([module.step(X) for _ in range(5)], expected, rtol=1e-5)


def test_weights_beside_the_module(export, stock, tmp_path):
    layer = cg.nn.Linear(300, 200)
    weight, bias = (x.detach().numpy() for x in layer.parameters())
    x, weights = np.ones((1, 300), np.float32), tmp_path / "w.safetensors"
    path = export({"predict": (layer, (x,))}, weights=weights)
    assert path.stat().st_size < weight.nbytes / 4
    np.testing.assert_allclose(cg.load_module(path).predict(x), x @ weight.T + bias, atol=1e-5)
    flags = "--parameters=model=w.safetensors", "--input=1x300xf32=1", "--output=@out.npy"
    assert stock(path, "predict", *flags).returncode == 0
    np.testing.assert_allclose(np.load(tmp_path / "out.npy"), x @ weight.T + bias, atol=1e-5)
    safetensors.numpy.save_file({"weight": weight.view(np.int32), "bias": bias}, weights)
    with pytest.raises(ValueError, match=r"`weight` of .* must be float32\[200, 300\], and is int32"):
        cg.load_module(path)
    weights.write_bytes(weights.read_bytes()[:-4])
    with pytest.raises(ValueError, match="not a whole safetensors file"):
        cg.load_module(path)


def test_a_state_file_of_the_first_release_has_its_counts_in_int64(export, tmp_path):
    weight = cg.ones(1, requires_grad=True)
    optimizer = cg.optim.Adam([weight])

    def step():
        optimizer.zero_grad()
        weight.sum().backward()
        optimizer.step()

    module = cg.load_module(export({"step": (step, ())}))
    safetensors.numpy.save_file(module.state() | {"optimizer.0.steps": np.int64([7])}, tmp_path / "state")
    module.load_state(tmp_path / "state")
    module.step()
    assert module.state()["optimizer.0.steps"].tolist() == [8]
