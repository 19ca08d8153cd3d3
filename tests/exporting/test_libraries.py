"""A library does what the module of the same functions does, call after call."""

import platform
import shutil

import numpy as np
import pytest
import safetensors.numpy
from libraries import SANITIZED, STRICT, Call, assert_same, build, c_program, require, run, run_in_node
from torch.utils._pytree import tree_leaves
from typer.testing import CliRunner

import compiled_grad as cg
from compiled_grad.cli import app
from compiled_grad.files import safetensors as our_safetensors

F = cg.nn.functional
ODD = "é\U0001f600 */ ??/ %s ${x} </script>"


def functions():
    model = cg.nn.Sequential(cg.nn.Embedding(7, 129), cg.nn.Dropout(0.25), cg.nn.Linear(129, 5))
    optimizer = cg.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    model.register_buffer(ODD, cg.randn(129, 131) / 8)  # large enough to be mapped
    model.register_buffer("cache", cg.zeros(4, 3))
    model.register_buffer("idle", cg.ones(5))
    model.register_buffer("turn", cg.tensor([1j, 2 + 1j]))

    def step(ids, target):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(ids), target)
        loss.backward()
        optimizer.step()
        return loss

    def predict(x):
        return model[2]((x @ getattr(model, ODD))[:, :129]).tanh()

    def halve(values, row):
        assert (values >= 0).all(), '"%n" \\ ??/ */ ${x} `é`'  # {detail}
        start = cg.tensor(0), values.repeat(500)  # too large for the loop to be one kernel
        count, _ = cg.while_loop(lambda n, x: x.sum() > 1, lambda n, x: (n + 1, x / 2), start)
        values.mul_(2)
        model.cache[row] += values
        return count, model.cache.sum(0), cg.view_as_real(model.turn.mul_(1j))

    ids, x = np.arange(4), cg.ones(4, 129, requires_grad=True)
    return {
        "step": (step, (ids, ids)),
        "predict": (predict, (x,)),
        "halve": (halve, (cg.ones(3), cg.tensor(0))),
    }


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """A module, and what it does in a long series of calls."""
    folder, calls = tmp_path_factory.mktemp("module"), []
    dynamic = {"ids": {0: "batch"}, "target": {0: "batch"}, "x": {0: "rows"}}
    cg.manual_seed(0)
    cg.export(
        folder / "net.vmfb",
        functions(),
        cpu="host",
        grad=["predict"],
        dynamic=dynamic,
        weights=folder / "weights.safetensors",
    )
    module = cg.load_module(folder / "net.vmfb")

    def call(name, sizes, *arguments, results=1, written=(), fails=False):
        given = [x.copy() for x in arguments]
        try:
            outcome = [x for x in tree_leaves(getattr(module, name)(*given)) if x is not None]
            outcome += [given[n] for n in written]
        except cg.Error as error:
            outcome = error.message
        assert isinstance(outcome, str) == fails, outcome
        calls.append(Call(name, sizes, arguments, outcome, results, written))

    def on_file(name, path, outcome=None):
        calls.append(Call(name, (str(path),), (), outcome or [], 0))

    def train(*sizes):
        for size in sizes:
            call("step", (size,), np.arange(size) % 7, np.arange(size) % 5)

    def halve(values, row, **how):
        call("halve", (), np.float32(values), np.array(row), results=3, written=(0,), **how)

    x, seed = np.cos(np.arange(70 * 129, dtype="f4")).reshape(70, 129), np.ones((70, 5), "f4")
    call("predict_backward", (70,), seed, results=3, fails=True)
    train(3, 40, 1)
    call("step", (2,), np.array([1, -(2**63)]), np.array([0, 0]), fails=True)
    call("step", (0,), np.arange(0), np.arange(0), fails=True)
    calls.append(Call("step", (-3,), (np.arange(1), np.arange(1)), "`batch` not to be negative", 1))
    for size in (2**31 - 1, 2**40):
        calls.append(Call("step", (size,), (np.arange(1), np.arange(1)), "at most 2,147,483,647", 1))
    call("set_learning_rate", (), np.array([0.3]), results=0)
    call("predict", (2,), x[:2])
    call("predict", (70,), x)
    halve([1, 20, 300], 1)  # which trips no guard
    calls.append(Call("predict_backward", (2,), (seed[:2],), "the `rows` of the last call of `predict`", 3))
    call("predict_backward", (70,), seed, results=3)
    train(5)
    call("predict_backward", (70,), seed, results=3, fails=True)
    halve([1, -1, 1], 0, fails=True)
    halve([1, 1, 1], 4, fails=True)
    module.save_state(folder / "theirs.safetensors")
    module.save_state(folder / "trainable.safetensors", trainable=True)
    on_file("save_state", "ours.safetensors")
    on_file("save_trainable", "trainable.safetensors")
    train(6)
    call("predict", (3,), x[:3])
    module.load_state(folder / "theirs.safetensors")
    on_file("load_state", folder / "theirs.safetensors")
    call("predict_backward", (3,), seed[:3], results=3, fails=True)
    train(6)
    halve([0, 0, 0.5], -1)

    part = {ODD: x[:3].repeat(43, 0).repeat(2, 1)[:, :131].copy()}
    safetensors.numpy.save_file(part, folder / "part", metadata={"a": ODD})
    on_file("load_state", folder / "part", "lacks `")
    module.load_state(folder / "part", strict=False)
    on_file("load_partial", folder / "part")
    for number, (data, message) in enumerate(spoilt_files()):
        (folder / f"bad{number}").write_bytes(data)
        on_file("load_partial", folder / f"bad{number}", message)
    tied = dict.fromkeys(["other", "optimizer.2.bias.momentum_buffer", "2.bias"], cg.randn(5))
    cg.save({"idle": cg.ones(5)} | tied, folder / "tied")
    module.load_state(folder / "tied", strict=False)
    on_file("load_partial", folder / "tied")
    call("predict", (3,), x[:3])
    module.load_state(folder / "weights.safetensors")  # without the cache, which becomes zeros
    on_file("load_state", folder / "weights.safetensors")
    halve([1, 1, 1], 2)
    train(2)
    return folder, calls


def spoilt_files():
    def file(header, body=20):
        return len(header).to_bytes(8, "little") + header.encode() + bytes(body)

    bias, broken = '{"2.bias":{"dtype":"F32","shape":[5],"data_offsets":[0,20]}}', "not a whole safetensors"
    yield from ((data, broken) for data in (b"", b"\xff" * 64, file(bias, 19), file(bias, 21)))
    yield from ((file(bias[:end]), broken) for end in range(0, len(bias), 3))
    yield file(bias.replace("0,20", "999999999999,1000000000019")), broken
    yield file(bias.replace("2.bias", "idle").replace("0,20", "20,40")), broken
    tie = bias[:-1] + ',"__metadata__":{"2.weight":"2.bias"}}'
    yield file(tie), "must be F32[5,129], and is F32[5]"
    yield file(bias.replace("F32", "I32")), "must be F32[5], and is I32[5]"
    yield file(bias.replace("[5]", "[5,1]")), "must be F32[5], and is F32[5,1]"
    yield file(bias.replace("2.bias", r"\u00e9\ud83d\ude00\/")), "has `é\U0001f600/`, which the module's"
    yield file(bias.replace("2.bias", "x" * 5000)), "has `xxxx"


def compile(recorded, folder, *options):
    done = CliRunner().invoke(
        app, ["compile", str(recorded[0] / "net.vmfb"), "-o", str(folder / "net"), *options]
    )
    assert done.exit_code == 0, done.output


def check(recorded, folder, output):
    assert_same(output, recorded[1])
    for ours, theirs in (("ours", "theirs"), ("trainable", "trainable")):
        got = our_safetensors.read(folder / f"{ours}.safetensors")
        expected = our_safetensors.read(recorded[0] / f"{theirs}.safetensors")
        assert list(got) == list(expected)
        for name in expected:
            np.testing.assert_allclose(got[name], expected[name], atol=1e-4, err_msg=name, strict=True)


FROM_FILE = 'net_create_from("net/weights.safetensors")'


def test_c_under_the_sanitizers(recorded, tmp_path):
    compile(recorded, tmp_path, "--emit", "c", "--cpu", "host")
    build(tmp_path, c_program(tmp_path, recorded[1], FROM_FILE), *STRICT, *SANITIZED)
    check(recorded, tmp_path, run(tmp_path, "./main"))


@pytest.mark.slow
def test_c_has_no_race(recorded, tmp_path):
    compile(recorded, tmp_path, "--emit", "c", "--cpu", "host")
    build(tmp_path, c_program(tmp_path, recorded[1], FROM_FILE), "-fsanitize=thread")
    check(recorded, tmp_path, run(tmp_path, "setarch", platform.machine(), "-R", "./main"))


def test_c_on_aarch64(recorded, tmp_path):
    require("aarch64-linux-gnu-gcc", "qemu-aarch64")
    compile(recorded, tmp_path, "--emit", "c", "--cpu", "aarch64:portable", "--system", "linux")
    source = c_program(tmp_path, recorded[1], FROM_FILE)
    build(tmp_path, source, *STRICT, "-static", cc="aarch64-linux-gnu-gcc")
    check(recorded, tmp_path, run(tmp_path, "qemu-aarch64", "./main"))


@pytest.mark.slow
def test_c_under_wine(recorded, tmp_path, monkeypatch):
    require("x86_64-w64-mingw32-gcc")
    if not shutil.which("wine"):
        pytest.skip("wine is not installed")
    monkeypatch.setenv("WINEPREFIX", str(tmp_path / "wine"))
    compile(recorded, tmp_path, "--emit", "c", "--cpu", "x86_64:portable", "--system", "mingw")
    source = c_program(tmp_path, recorded[1], FROM_FILE)
    build(tmp_path, source, *STRICT, "-static", cc="x86_64-w64-mingw32-gcc")
    check(recorded, tmp_path, run(tmp_path, "wine", "main.exe"))


def test_webassembly_in_node(recorded, tmp_path):
    require("node")
    compile(recorded, tmp_path, "--emit", "wasm")
    check(recorded, tmp_path, run_in_node(tmp_path, recorded[1]))
