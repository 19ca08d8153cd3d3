"""What a real driver asks of us. Each script has a process of its own, since a device opens only once."""

import inspect
import os
import re
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from gpu import drivers

import compiled_grad as cg
from compiled_grad.ir.errors import CompilerError
from compiled_grad.passes.emit import emit
from compiled_grad.passes.emit.nest import Nest
from compiled_grad.passes.pipeline import lower
from compiled_grad.passes.target import AVX2, GPU, VULKAN
from compiled_grad.runtime.self_test import long_loop

on_vulkan = pytest.mark.parametrize("target", ["vulkan"], indirect=True)
on_gpus = pytest.mark.parametrize("target", ["vulkan", "cuda"], indirect=True)


def output_of(script, environment, *arguments):
    command = [sys.executable, "-c", script, *arguments]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    print(done.stdout, done.stderr)
    assert done.returncode == 0
    return done.stdout.splitlines()


def training(T, device):
    with T.no_grad():
        table, weight = (T.arange(n * 6.0).view(n, 6).cos().to(device).requires_grad_() for n in (9, 5))
    optimizer = T.optim.AdamW([table, weight], lr=0.1)

    def step(tokens):
        optimizer.zero_grad()
        loss = T.nn.functional.cross_entropy(table[tokens].sin() @ weight.T, tokens % 5)
        loss.backward()
        optimizer.step()
        return loss

    return step, T.tensor([8, 1, 1, 4], device=device)


def pytorchs_losses():
    step, tokens = training(torch, "cpu")
    return [step(tokens).item() for _ in range(3)]


@pytest.mark.slow("vulkan")
@on_gpus
def test_an_adamw_step_loads(target):
    step, tokens = training(cg, target)
    step = cg.compile(step)
    np.testing.assert_allclose([step(tokens).item() for _ in range(3)], pytorchs_losses(), rtol=1e-5)


@pytest.mark.parametrize("machine", [GPU, VULKAN])
def test_a_sum_of_many_tensors_is_cut_to_the_targets_buffers(machine):
    graph = cg.trace(lambda *xs: sum(xs), *cg.ones(40, 3).clone().split(1), *(cg.ones(3) for _ in range(40)))
    assert 8 < max(len(node.args) for node in lower(graph, machine).nodes) < 16
    with pytest.raises(CompilerError, match="at most 15 buffers"):
        emit(lower(graph, AVX2), machine, "")


def test_vulkans_self_test_stays_one_long_loop():
    kernels = [node for node in lower(long_loop(), VULKAN).nodes if node.op == "kernel"]
    nests = [Nest(kernel.attrs["body"]) for kernel in kernels]
    assert ([70001], [0]) in [(nest.shape, nest.serial) for nest in nests if nest.indices]


def test_a_kernel_with_too_many_constants_is_refused():
    machine = VULKAN._replace(limits=VULKAN.limits._replace(constants=2))
    kernels = lower(cg.trace(lambda x: x[1:-1] + x[2:], cg.ones(9)), machine)
    with pytest.raises(NotImplementedError, match=r"at most 2 offsets[\s\S]*test_loading\.py"):
        emit(kernels, machine, "")


THREADS = """
import sys, threading, numpy as np, compiled_grad as cg
double = cg.compile(lambda x: x * 2)
print(double(cg.ones(1, device="cuda")).item())
cg.export(sys.argv[1], {"f": (double, (cg.ones(1),))}, targets=["cuda"])
module = cg.load_module(sys.argv[1])
for work in (lambda: double(cg.ones(1, device="cuda")), lambda: module.f(np.ones(1, np.float32))):
    thread = threading.Thread(target=lambda: print(work().item()))
    thread.start(), thread.join()
"""


def test_any_thread_may_call_cuda(stand_in, tmp_path):
    assert output_of(THREADS, os.environ, tmp_path / "m.vmfb") == ["2.0"] * 3


OPENED = """
import ctypes, compiled_grad as cg
try:
    cg.ones(1, device="cuda")
    print(ctypes.c_int.in_dll(ctypes.CDLL("libcuda.so.1"), "opened").value)
except cg.Error as error:
    print(error.message, cg.cuda.is_available())
"""


@pytest.mark.parametrize(("gpus", "rank", "chosen"), [(1, 1, 0), (2, 3, 1)])
def test_each_mpi_rank_finds_a_gpu(stand_in, gpus, rank, chosen):
    settings = {"STAND_IN_GPUS": str(gpus), "OMPI_COMM_WORLD_LOCAL_RANK": str(rank), "PMI_RANK": "6"}
    assert output_of(OPENED, os.environ | settings) == [str(chosen)]


def test_an_old_gpu_is_refused(stand_in):
    (said,) = output_of(OPENED, os.environ | {"STAND_IN_CAPABILITY": "75"})
    assert said.endswith("compute capability 7.5, and the code needs 8.0 or later False")


LESSER = """
import sys, numpy as np, compiled_grad as cg

def exported(function, *arguments, **options):
    cg.export(sys.argv[1], {"f": (cg.compile(function, **options), arguments)}, targets=["vulkan"])
    return cg.load_module(sys.argv[1]).f

def refusal(call):
    try:
        call()
    except cg.Error as error:
        print(error.message)

step, tokens = training(cg, "vulkan")
step = cg.compile(step)
print(*(step(tokens).item() for _ in range(3)))
step = exported(*training(cg, "cpu"))
print(*(step(np.array(tokens.tolist())) for _ in range(3)))
refusal(lambda: cg.compile(cg.neg, target="vulkan")(cg.ones(4).double()))
refusal(lambda: exported(cg.neg, cg.ones(4).double()))
outer, dynamic = lambda x: x[:, None] * x, {"x": {0: "n"}}
for run in cg.compile(outer, target="vulkan", dynamic=dynamic), exported(outer, cg.ones(4), dynamic=dynamic):
    print(int(run(np.ones(128, np.float32)).sum()))
    refusal(lambda: run(np.ones(129, np.float32)))
"""


@on_vulkan
def test_a_lesser_vulkan_device_trains_and_refuses_what_it_cannot_run(target, tmp_path):
    lines = output_of(
        inspect.getsource(training) + LESSER, drivers.lesser_vulkan(tmp_path), tmp_path / "m.vmfb"
    )
    for line in lines[:2]:
        np.testing.assert_allclose(list(map(float, line.split())), pytorchs_losses(), rtol=1e-5)
    assert all("needs float64, and the vulkan device lacks" in line for line in lines[2:4])
    assert lines[4::2] == ["16384"] * 2
    assert all(re.search("66,?564 bytes.*maxStorageBufferRange", lines[n]) for n in (5, 7))


@on_vulkan
@pytest.mark.skipif("VK_INSTANCE_LAYERS" not in os.environ, reason="the validation layer is not asked for")
def test_the_validation_layer_is_loaded(target):
    """The loader goes on without a layer that it cannot find."""
    assert "libVkLayer_khronos_validation" in Path("/proc/self/maps").read_text()


@pytest.mark.skipif(not shutil.which("spirv-val"), reason="Khronos' SPIRV-Tools are not on PATH")
def test_an_exported_step_is_valid_spirv_without_64_bit_types(tmp_path):
    step, tokens = training(cg, "cpu")
    cg.export(path := tmp_path / "m.vmfb", {"step": (step, (tokens,))}, targets=["vulkan"])
    data = path.read_bytes()
    starts = [found.start() for found in re.finditer(b"\x03\x02\x23\x07", data)]
    assert len(starts) > 5
    for start in starts:
        shader = data[start:][: 4 * struct.unpack_from("<I", data, start - 4)[0]]
        subprocess.run(["spirv-val", "--target-env", "vulkan1.3", "-"], input=shader, check=True)
        text = subprocess.run(["spirv-dis", "-"], input=shader, capture_output=True).stdout
        assert b"OpCapability Shader" in text and not re.search(rb"OpCapability \w+64", text)
