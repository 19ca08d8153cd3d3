import os
import re
import shutil
import subprocess
import sys

import pytest
from build_kit import assemble, build
from check_kit import check

from compiled_grad.files import safetensors

WITHOUT_COMPILER = (
    "import os, runpy, sys; sys.modules.update(dict.fromkeys(['iree.compiler', 'torch', 'lark']));"
    "del sys.argv[0]; sys.path.append(os.path.dirname(sys.argv[0]));"
    "runpy.run_path(sys.argv[0], run_name='__main__')"
)


def test_a_kit_passes_with_the_runtime_alone_and_finds_a_wrong_number(target, tmp_path):
    if target == "cpu":
        pytest.skip("test_workloads.py and the tests of export cover the CPU")
    build(tmp_path, "odd_wave", [target])
    for path in tmp_path.glob("odd_wave.*"):
        shutil.copy(path, path.with_stem("spoiled"))
    arrays = {name: x.copy() for name, x in safetensors.read(tmp_path / "spoiled.safetensors").items()}
    arrays["result1"][3, 5] += abs(arrays["result1"]).max() / 100
    (tmp_path / "spoiled.safetensors").write_bytes(safetensors.encode(arrays))
    command = [sys.executable, "-c", WITHOUT_COMPILER, tmp_path / "check_kit.py", target, "--calls=1"]
    done = subprocess.run(command, capture_output=True, text=True)
    verdicts = [line.split(";")[0].split(",")[0] for line in done.stdout.splitlines()]
    assert verdicts == [
        f"odd_wave on {target}: ok",
        f"spoiled on {target}: FAILED",
        "  gradient 0: 1 wrong",
    ], done
    assert done.returncode == 1


@pytest.mark.slow
def test_one_command_times_a_step_on_each_count_of_cores_and_in_pytorch(tmp_path):
    build(tmp_path, "tiny_mlp", ["cpu"])
    command, environment = [sys.executable, tmp_path / "check_kit.py"], os.environ | {"OMP_NUM_THREADS": "2"}
    said = subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout
    assert said.startswith("tiny_mlp on cpu: ok")
    assert re.findall(r"ms ([\w ]+)", said) == ["on 1 core", "on 2 cores", "in PyTorch"]


@pytest.mark.parametrize("target", ["cuda"], indirect=True)
def test_an_op_table_builds_and_passes(target, tmp_path):
    faults, _ = check(build(tmp_path, "ops_bool", [target]), target, calls=0)
    assert faults == []


@pytest.mark.skipif(not shutil.which("ptxas"), reason="ptxas, from the CUDA toolkit, is not on PATH")
def test_ptxas_accepts_an_exported_workload(tmp_path):
    assemble(build(tmp_path, "odd_chain", ["cuda"]))
