import importlib.metadata
import os
import platform
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import iree._runtime_libs
import numpy as np
import pytest

import compiled_grad as cg
from compiled_grad.exporting import manifest
from compiled_grad.files.atomic import write_whole
from compiled_grad.runtime.device import device

WEIGHT = np.arange(33 * 5, dtype=np.float32).reshape(33, 5) % 7
X = np.ones((3, 33), np.float32)
EXPECTED = np.floor(X @ WEIGHT / 2)
FLAGS = "--input=3x33xf32=1", f"--expected_output=3x5xf32={' '.join(map(str, EXPECTED.ravel()))}"

needs_qemu = pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"), reason="needs x86-64 and qemu-user"
)


def functions():
    weight = cg.tensor(WEIGHT)
    return {"f": (lambda x: (x @ weight / 2).floor(), (X,))}


def emulated(cpu):
    return "qemu-x86_64", "-cpu", cpu, Path(iree._runtime_libs.__file__).with_name("iree-run-module")


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("portable") / "model.vmfb"
    cg.export(path, functions(), targets=["cpu", "vulkan", "cuda"])
    return path


def test_one_file_runs_on_each_target(path, target, stock):
    module = cg.load_module(path, target=target)
    np.testing.assert_array_equal(module.f(X), EXPECTED)
    module.load_state({"weight": 2 * module.state()["weight"]})
    np.testing.assert_array_equal(module.f(X), X @ WEIGHT)
    if "STAND_IN_GPUS" in os.environ:  # only Python can load the stand-in for NVIDIA's driver
        return
    done = stock(path, "f", *FLAGS, "--module_mode=mmap", device=target.replace("cpu", "local-task"))
    assert done.returncode == 0, done.stderr


def test_cuda_code_is_carried_and_runs_if_there_is_a_gpu(path):
    assert b".target sm_80" in path.read_bytes()
    try:
        device("cuda")
    except cg.Error:
        with pytest.raises(RuntimeError, match="there is no cuda device"):
            cg.load_module(path, target="cuda")
    else:
        np.testing.assert_array_equal(cg.load_module(path, target="cuda").f(X), EXPECTED)


@needs_qemu
@pytest.mark.parametrize(("cpu", "has_wide_vectors"), [("Nehalem", False), ("Haswell", True)])
def test_the_best_variant_that_fits_runs(path, stock, cpu, has_wide_vectors, tmp_path):
    qemu, *rest = emulated(cpu)
    done = stock(path, "f", *FLAGS, command=(qemu, "-d", "in_asm", "-D", tmp_path / "log", *rest))
    assert done.returncode == 0, done.stderr
    assert ("vfmadd" in (log := (tmp_path / "log").read_text()) and "vroundps" in log) == has_wide_vectors


@needs_qemu
def test_a_named_cpu_is_refused_by_an_older_one(export, stock):
    path = export(functions(), cpu="haswell")
    assert stock(path, "f", *FLAGS, command=emulated("Haswell")).returncode == 0
    done = stock(path, "f", *FLAGS, command=emulated("Nehalem"))
    assert (
        done.returncode > 0
        and "can run none of the module's code, which is for x86_64:haswell" in done.stderr
    )


@pytest.mark.skipif(
    "COMPILED_GRAD_AARCH64_RUNNER" not in os.environ,
    reason="COMPILED_GRAD_AARCH64_RUNNER is no command that runs aarch64's iree-run-module",
)
def test_aarch64(path, stock):
    done = stock(path, "f", *FLAGS, command=shlex.split(os.environ["COMPILED_GRAD_AARCH64_RUNNER"]))
    assert done.returncode == 0, done.stderr


def test_loading_needs_only_the_runtime_and_numpy(path, tmp_path):
    for name in ("iree-base-runtime", "numpy", "ml_dtypes"):
        package = importlib.metadata.distribution(name)
        depths = {"iree": 2}  # a namespace that the compiler shares
        for top in {Path(*file.parts[: depths.get(file.parts[0], 1)]) for file in package.files}:
            if top.name != "..":
                (tmp_path / top).parent.mkdir(exist_ok=True)
                (tmp_path / top).symlink_to(package.locate_file(top))
    (tmp_path / "compiled_grad").symlink_to(Path(cg.__file__).parent)
    script = (
        "import sys, compiled_grad; print(compiled_grad.load_module(sys.argv[1]).f([[1] * 33] * 3).sum())"
    )
    done = subprocess.run(
        [sys.executable, "-SEc", script, path], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stdout == f"{EXPECTED.sum()}\n", done.stderr


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: data[:-100], "cut off"),
        (lambda data: b"", "cut off"),
        (lambda data: b"PK\3\4 something else", "did not write it"),
        (lambda data: data[:999] + bytes([data[999] ^ 1]) + data[1000:], "is damaged"),
    ],
)
def test_a_spoilt_file_is_refused(path, spoil, message, tmp_path):
    (tmp_path / "bad.vmfb").write_bytes(spoil(path.read_bytes()))
    with pytest.raises(cg.Error, match=message):
        cg.load_module(tmp_path / "bad.vmfb")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"iree": "2.9.1"}, r"(?s)compiled by IREE 2\.9\.1.*pip install iree-base-runtime==2\.9\.1"),
        ({"format": 99}, "has format 99"),
        ({"targets": {"cuda": []}}, "has no code for 'cpu', only for cuda"),
    ],
)
def test_a_module_for_another_machine_is_refused(path, change, message, tmp_path):
    code, description = manifest.unseal(path)
    (tmp_path / "other.vmfb").write_bytes(manifest.seal(code, description | change))
    with pytest.raises(cg.Error, match=message):
        cg.load_module(tmp_path / "other.vmfb", target="cpu")


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    write_whole(tmp_path / "file", b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space.*file'"):
        write_whole(tmp_path / "file", b"new")
    assert [(x.name, x.read_bytes()) for x in tmp_path.iterdir()] == [("file", b"old")]


def test_a_checkpoint_restores_each_of_its_tied_tensors(export, tmp_path):
    first, second = cg.zeros(1), cg.zeros(1)
    module = cg.load_module(export({"total": (lambda: first + second, ())}))
    cg.save(dict.fromkeys(["first", "second"], cg.ones(1)), tmp_path / "tied")
    module.load_state(tmp_path / "tied", strict=False)
    assert module.total() == 2


def test_a_checkpoint_may_hold_tensors_of_the_model_that_no_function_uses(export, tmp_path):
    model = cg.nn.BatchNorm1d(1, eps=1).eval()  # which does not count its batches
    model.register_buffer("whole", cg.zeros(2))
    model.register_buffer("part", model.whole[:1])
    functions = {"predict": (lambda x: model(x) + model.whole.sum(), (cg.ones(1, 1),))}
    path = export(functions, weights=tmp_path / "w.safetensors")
    state = {name: x.clone() for name, x in model.state_dict().items() if name != "part"}
    cg.save(state | {"running_var": cg.tensor([3.0])}, tmp_path / "checkpoint")
    module = cg.load_module(path, weights=tmp_path / "checkpoint")
    assert module.predict([[6.0]]) == 3
    for name in ("part", "misspelt"):  # the first is read, as a part of `whole`
        with pytest.raises(ValueError, match=f"has `{name}`, which the module's state has not"):
            module.load_state({name: [1.0]}, strict=False)


@pytest.mark.parametrize("is_beside", [False, True])
def test_weights_may_be_tied_and_may_count_steps_as_the_first_release_did(export, tmp_path, is_beside):
    first, second = cg.zeros(2, requires_grad=True), cg.zeros(2)
    optimizer = cg.optim.Adam([first])

    def step():
        optimizer.zero_grad()
        (total := (first * second).sum()).backward()
        optimizer.step()
        return total

    path = export({"step": (step, ())}, weights=tmp_path / "w.safetensors" if is_beside else None)
    state = {name: cg.tensor(x) for name, x in cg.load_module(path).state().items()}
    (count,) = (name for name in state if name.endswith(".steps"))
    state |= dict.fromkeys(["first", "second"], cg.tensor([2.0, 3.0])) | {count: state[count].long() + 7}
    cg.save(state, tmp_path / "tied")
    module = cg.load_module(path, weights=tmp_path / "tied")
    assert module.step() == 13
    assert module.state()[count] == 8
    assert module.state()["second"].tolist() == [2, 3] != module.state()["first"].tolist()
