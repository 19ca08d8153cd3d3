"""Files that each release wrote, with its `data/write_formats.py`. Every later one must open them."""

import importlib.metadata
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors
from typer.testing import CliRunner

import compiled_grad as cg
from compiled_grad import ir
from compiled_grad.cli import app
from compiled_grad.exporting import manifest

DATA = Path(__file__).parent / "data"
FOLDER = DATA / "format1"
MODULE = FOLDER / "module.vmfb"
X = np.float32([[1, 2], [3, 4], [5, 6]])


def rebuild(source, output, *options):
    return CliRunner().invoke(app, ["compile", str(source), "-o", str(output), "--cpu", "host", *options])


@pytest.mark.parametrize("version", [1, 2])
def test_the_graph(version):
    path = DATA / f"format{version}" / "graph.cg"
    assert path.read_text(encoding="utf-8").startswith(f"version {version}\n")
    graph, x = ir.parse_file(path), X[:2].copy()
    picked, *others = ir.interpret(graph, x, np.array(-1))
    assert picked == 15 and x.tolist() == [[1, 2], [3, 12]]
    if version == 2:  # a `call` of softmax
        np.testing.assert_allclose(others[0], 1 / (1 + np.exp([[1, -1], [9, -9]])), 1e-5)
    with pytest.raises(IndexError, match="index 2 is out of bounds"):
        ir.interpret(graph, x, np.array(2))


def test_the_checkpoint():
    with safetensors.safe_open(FOLDER / "checkpoint.safetensors", "numpy") as file:
        assert file.metadata()["compiled_grad.version"] == "1"
    saved, model = cg.load(FOLDER / "checkpoint.safetensors"), cg.nn.Linear(2, 1)
    optimizer = cg.optim.SGD(model.parameters())
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    model(cg.zeros(2)).backward()
    optimizer.step()  # by 0.5 times the gradient and half of the last one, which was 2 throughout
    assert model.weight.tolist() == [[-0.5, 0.5]] and model.bias.tolist() == [1]
    saved["model"]["weight"].fill_(7)
    assert isinstance(saved["tied"], cg.nn.Parameter) and saved["tied"].tolist() == [[7, 7]]
    np.testing.assert_array_equal(saved["array"], np.int16([1, -2]), strict=True)
    assert saved["half"].dtype == cg.bfloat16 and saved["half"].tolist() == [1.5]
    plain = [None, True, 2**70, 0.1, "größe", (1, 2), {3}, b"\0"]
    assert saved["others"] == [*plain, cg.Size([2]), cg.bfloat16, cg.device("cpu")]


def require_the_sample(module):
    assert module.predict(X).tolist() == [18, 34, 50]
    assert module.predict_backward([1, 0, 1])["weight"].tolist() == [[6, 8]]
    assert module.train_step(X[:1]) == {"loss": 8}
    assert module.state()["weight"].tolist() == [[0.5, 1]]
    with pytest.raises(RuntimeError, match="`train_step` overwrote `weight`"):
        module.predict_backward([1, 1, 1])
    x = X.copy()
    assert module.pick(x, 1) == 15 and x[:, 1].tolist() == [2, 12, 30]
    with pytest.raises(IndexError, match=r"(?s)index 3 is out of bounds.*return x\[i\]"):
        module.pick(x, 3)
    with pytest.raises(ValueError, match="`batch` to be at most 3"):
        module.predict(np.ones((4, 2), np.float32))
    module.predict(X)
    module.load_state(module.state())
    with pytest.raises(RuntimeError, match="the state was replaced"):
        module.predict_backward([1, 1, 1])


@pytest.mark.parametrize("version", [1, 2])
def test_the_module(version):
    """It carries code for every x86-64 since 2009, and for aarch64."""
    path = DATA / f"format{version}" / "module.vmfb"
    assert manifest.unseal(path)[1]["format"] == version
    if importlib.metadata.version("iree-base-runtime").startswith("3.14."):
        require_the_sample(cg.load_module(path))
    else:
        with pytest.raises(cg.Error, match="rebuild the module"):
            cg.load_module(path)


@pytest.mark.parametrize("version", [1, 2])
def test_a_module_of_another_iree_is_rebuilt_from_the_file_alone(tmp_path, version):
    code, description = manifest.unseal(DATA / f"format{version}" / "module.vmfb")
    unrunnable = bytes(64) + code[64:]
    (old := tmp_path / "old.vmfb").write_bytes(manifest.seal(unrunnable, description | {"iree": "2.9.1"}))
    with pytest.raises(cg.Error, match=r"(?s)compiled by IREE 2\.9\.1.*compiled-grad compile .*old\.vmfb"):
        cg.load_module(old)
    assert rebuild(old, tmp_path / "new.vmfb").exit_code == 0
    require_the_sample(cg.load_module(tmp_path / "new.vmfb"))


def test_rebuilding_moves_the_state_out_and_back(tmp_path):
    apart, weights = tmp_path / "apart.vmfb", tmp_path / "weights.safetensors"
    assert rebuild(MODULE, apart, "--weights", str(weights)).exit_code == 0
    assert rebuild(apart, tmp_path / "whole.vmfb").exit_code == 0
    shutil.copy(FOLDER / "checkpoint.safetensors", weights)
    assert "has no `weight` that fits" in rebuild(apart, tmp_path / "never.vmfb").stderr
    require_the_sample(cg.load_module(tmp_path / "whole.vmfb"))


def test_embedded_state_is_not_carried_twice(tmp_path):
    layer = cg.nn.Linear(1000, 250)
    cg.export(tmp_path / "model.vmfb", {"f": (layer, (cg.ones(1000),))}, cpu="host")
    assert 1_000_000 < (tmp_path / "model.vmfb").stat().st_size < 1_100_000


def test_loops_and_branches_are_rebuilt(tmp_path):
    table = cg.tensor([1.0, 10.0])

    def f(x, picks):
        total, _ = cg.scan(lambda total, pair: (total + pair[0] * table[pair[1]], ()), x[0] * 0, (x, picks))
        (halved,) = cg.while_loop(lambda y: y > 4, lambda y: (y / 2,), (total,), max_steps=9)
        return cg.cond(halved > 3, lambda: halved * halved, lambda: -halved)

    functions = {"f": (f, (cg.ones(3, requires_grad=True), cg.zeros(3).long()))}
    dynamic = {"x": {0: "n"}, "picks": {0: "n"}}
    cg.export(tmp_path / "old.vmfb", functions, cpu="host", grad=["f"], dynamic=dynamic)
    assert rebuild(tmp_path / "old.vmfb", tmp_path / "new.vmfb").exit_code == 0
    module = cg.load_module(tmp_path / "new.vmfb")
    assert module.f([4, 1], [0, 1]) == 3.5**2
    assert module.f_backward(1)["x"].tolist() == [1.75, 17.5]
    with pytest.raises(IndexError, match="index 2 is out of bounds"):
        module.f([4, 1], [0, 2])
