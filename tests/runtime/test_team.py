import os
import re
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import compiled_grad as cg
from compiled_grad.ir.errors import CompilerError
from compiled_grad.passes.emit.module import emit
from compiled_grad.passes.pipeline import lower
from compiled_grad.runtime import team
from compiled_grad.runtime.compiler import compile_mlir
from compiled_grad.runtime.targets import backend


@pytest.fixture(autouse=True)
def same_threads_afterwards():
    before = cg.get_num_threads()
    yield
    cg.set_num_threads(before)


@cg.compile
def stirred(x):
    """Each kernel reads what all the workgroups of the last one wrote."""
    for _ in range(6):
        x = x.flip(0) + x.sum(0) % 7
    return x


def stirred_by_numpy(x):
    for _ in range(6):
        x = x[::-1] + x.sum(0) % 7
    return x


def check_stirring(seed, calls):
    start = np.random.default_rng(seed).integers(0, 9, (509, 131))
    x, expected = cg.tensor(start), stirred_by_numpy(start)
    for _ in range(calls):
        assert np.array_equal(stirred(x).numpy(), expected)


def test_any_number_of_threads_gives_the_same_result():
    for threads in (1, 2, 7, 3, 32, 1, 2):
        cg.set_num_threads(threads)
        assert cg.get_num_threads() == threads
        check_stirring(threads, 20)


def test_callers_at_once_do_not_mix_their_kernels():
    other = cg.compile(lambda x: x @ x)
    square = np.random.default_rng(0).integers(0, 9, (200, 200)).astype(np.float32)

    def check_products():
        for _ in range(100):
            assert np.array_equal(other(square).numpy(), square @ square)

    with ThreadPoolExecutor(2) as pool:
        for job in [pool.submit(check_stirring, 0, 100), pool.submit(check_products)]:
            job.result()


def test_every_thread_treats_denormals_alike():
    shrink, x = cg.compile(lambda x: x * 1e-10), cg.full((1 << 20,), 1e-30)
    results = [shrink(x).numpy() for _ in range(20)]
    assert len(np.unique(np.concatenate(results).view(np.int32))) == 1


@pytest.mark.parametrize("count", [0, -1, 1.5, "2", True])
def test_a_count_must_be_a_positive_integer(count):
    with pytest.raises(RuntimeError, match="needs a positive integer"):
        cg.set_num_threads(count)


LIFE = """
import gc, os, time
import compiled_grad as cg

def threads():
    return set(os.listdir("/proc/self/task"))

def is_asleep(thread):
    return open(f"/proc/self/task/{thread}/stat").read().split()[2] == "S"

def run(function):
    before = threads()
    total = cg.compile(function)(cg.ones(1 << 20)).sum().item()
    time.sleep(0.1)  # for the compiler's timer to end
    return total, threads() - before

cg.compile(cg.neg)(cg.ones(1))  # IREE has threads of its own
total, helpers = run(lambda x: x + 1)
print(total / (1 << 20), len(helpers))
while not all(map(is_asleep, helpers)):
    time.sleep(0.01)
gc.collect()  # of the function in whose code they started
cg.set_num_threads(4)
total, helpers = run(lambda x: x + 2)
print(total / (1 << 20), len(helpers))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_helpers_start_when_needed_fall_asleep_and_outlive_their_first_function():
    environment = os.environ | {"OMP_NUM_THREADS": "3"}
    done = subprocess.run(
        [sys.executable, "-c", LIFE], capture_output=True, text=True, env=environment, timeout=120
    )
    assert (done.stdout, done.returncode) == ("2.0 2\n3.0 1\n", 0), done.stderr


@pytest.mark.parametrize("starts_helpers", [False, True])
def test_code_is_unloaded_unless_helpers_may_live_in_it(starts_helpers, monkeypatch):
    monkeypatch.setattr(team, "_team", SimpleNamespace(helper_code=0))
    context, owner = set(), set()
    alive = weakref.ref(context)
    team.admit(context, owner)
    team._team.helper_code = starts_helpers
    del context, owner
    assert (alive() is not None) == starts_helpers


def test_iree_refuses_to_translate_an_indirect_call():
    """If it stops, a kernel can call the team itself, and one run of the compiler will do."""
    cpu = backend("cpu")
    text = emit(lower(cg.trace(cg.neg, cg.ones(4)), cpu.machine), cpu.machine, cpu.device).text
    call = "%function = llvm.mlir.undef : !llvm.ptr\n{}\n    return\n"
    assert compile_mlir(text.replace("    return\n", call.format("")), cpu).data
    with pytest.raises(CompilerError, match="failed to run translation"):
        compile_mlir(
            text.replace("    return\n", call.format("llvm.call %function() : !llvm.ptr, () -> ()")), cpu
        )


def test_a_loaded_module_runs_on_the_team(tmp_path):
    x = np.arange(600 * 700).reshape(600, 700)
    cg.export(tmp_path / "m.vmfb", {"stirred": (stirred, (cg.tensor(x),))}, cpu="host")
    module = cg.load_module(tmp_path / "m.vmfb")
    team._team.kernel = 0
    np.testing.assert_array_equal(module.stirred(x), stirred_by_numpy(x))
    assert team._team.kernel != 0


def test_a_module_for_another_team_runs_on_irees_pool(tmp_path, monkeypatch):
    x = np.arange(600 * 700).reshape(600, 700)
    cg.export(tmp_path / "m.vmfb", {"stirred": (stirred, (cg.tensor(x),))}, cpu="host")
    monkeypatch.setattr(team, "_PLACEHOLDER", b"of another version")
    module = cg.load_module(tmp_path / "m.vmfb")
    assert "local-task" in repr(module)
    np.testing.assert_array_equal(module.stirred(x), stirred_by_numpy(x))


def test_a_module_from_windows_probes_its_stack_and_runs_here(tmp_path, monkeypatch):
    if backend("cpu").architecture != "x86_64" or team._ON_WINDOWS:
        pytest.skip("needs x86-64, and another system")
    monkeypatch.setattr(team, "_ON_WINDOWS", True)
    x = np.ones((256, 520), np.float32)
    cg.export(tmp_path / "m.vmfb", {"f": (lambda x, y: x @ y.T, (x, x))}, cpu="host")
    code = (tmp_path / "m.vmfb").read_bytes()
    frames = re.findall(rb"(?s)\x48\x81\xec(....)", code)  # sub rsp, N
    assert max(int.from_bytes(frame, "little") for frame in frames) == 4096
    module = cg.load_module(tmp_path / "m.vmfb")
    assert "local-task" in repr(module) and (module.f(x, x) == 520).all()
