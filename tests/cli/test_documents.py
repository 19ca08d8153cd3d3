"""The deployment example and the commands in the docs run as they are written."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest
from libraries import require
from safetensors.numpy import load_file

ROOT = Path(__file__).parents[2]


@pytest.fixture
def run(tmp_path):
    shutil.copytree(ROOT / "examples/deploy", tmp_path, dirs_exist_ok=True)
    env = os.environ | {"PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])}

    def run(*command):
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


def blocks(page, language):
    found = re.findall(
        rf"^```{language}\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.DOTALL | re.MULTILINE
    )
    assert found
    return "".join(found)


def test_deployment_page(run):
    assert "`decay` overwrote `weight`" in run(sys.executable, "-c", blocks("deployment.md", "python"))
    run("sh", "-ec", blocks("deployment.md", "sh"))


@pytest.mark.slow
def test_libraries_page(run, tmp_path):
    require("cc", "node")
    (tmp_path / "main.c").write_text(blocks("libraries.md", "c"))
    (tmp_path / "main.mjs").write_text(blocks("libraries.md", "js"))
    run(sys.executable, "-c", blocks("libraries.md", "python"))
    output = run("sh", "-ec", blocks("libraries.md", "sh"))
    assert re.findall("labels .*", output) == ["labels 2 0", "labels 2n 0n"]
    assert output.count("index 99 is out of bounds") == 2


@pytest.mark.slow
def test_the_example_fine_tunes_alike_in_c(run, tmp_path):
    require("cc")
    run(sys.executable, "train.py")
    expected, state = run(sys.executable, "fine_tune.py"), load_file(tuned := tmp_path / "tuned.safetensors")
    exact = tuned.read_bytes()
    tuned.unlink()
    commands = re.findall("^//     (.*\n)", (tmp_path / "fine_tune.c").read_text(), re.MULTILINE)
    assert run("sh", "-ec", "".join(commands)) == expected
    actual = load_file(tuned)
    assert actual.keys() == state.keys()
    for name, x in actual.items():  # a tiny library has no code for AVX-512, which adds in another order
        np.testing.assert_allclose(x, state[name], rtol=1e-4, atol=1e-6, strict=True)
    shutil.rmtree(tmp_path / "model")
    run("sh", "-ec", "".join(commands).replace("--emit c", "--emit c --cpu host"))
    assert tuned.read_bytes() == exact


def test_command_line_page(run):
    result = run("sh", "-ec", blocks("command-line.md", "sh")).splitlines()[0]
    assert float(result.removeprefix("result: f32=")) == pytest.approx(np.tanh([0.1, 0.3, 0.4, 0.6]).sum())


def test_the_example_fine_tunes_alike_with_and_without_python(run, tmp_path):
    run(sys.executable, "train.py")
    with_python, without = run(sys.executable, "fine_tune.py"), run("sh", "fine_tune.sh")
    before, after = map(float, re.findall(r"accuracy \w+ (.*)", with_python))
    assert before < 0.5 and after > 0.9
    losses = re.findall(r"loss (.*)", with_python)
    assert len(losses) == 10 and re.findall(r"f32=(.*)", without) == losses
    assert (tmp_path / "state.safetensors").read_bytes() == (tmp_path / "tuned.safetensors").read_bytes()
