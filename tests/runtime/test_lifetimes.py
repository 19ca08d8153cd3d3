"""Memory that native code can reach lives as long as it can, and no longer."""

import ctypes
import gc
import os
import platform
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import iree.runtime as iree
import numpy as np
import pytest

import compiled_grad as cg
from compiled_grad.ir.types import Type, float32
from compiled_grad.runtime import device

LARGE = Type((1 << 15,), float32)


@pytest.fixture
def allocations(monkeypatch):
    """A function that lists the sizes of this test's large blocks that are still alive."""
    made, allocate = [], device._uninitialized

    def noted(count):
        made.append(weakref.ref(array := allocate(count)))
        return array

    monkeypatch.setattr(device, "_uninitialized", noted)
    return lambda: [array().size for array in made if array() is not None]


def on_a_new_thread(function):
    """Which has no scratch memory yet."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is told to")
def test_the_suite_runs_with_freed_memory_poisoned():
    _before, freed, _after = (np.zeros(5000, np.uint8) for _ in range(3))
    middle = freed.ctypes.data + 2500
    del freed
    assert ctypes.string_at(middle, 4) == bytes([int(os.environ["MALLOC_PERTURB_"])] * 4)


@pytest.mark.parametrize(
    "hold",
    [
        lambda storage: device.memory("cpu").buffer_list([storage]),
        lambda storage: storage.data[5:].view(np.uint8),
        lambda storage: storage.data.__dlpack__(),
    ],
    ids=["a list", "a view", "a capsule"],
)
def test_whatever_holds_a_buffer_keeps_its_memory(allocations, hold):
    device.instance()
    holder = hold(device.memory("cpu").allocate(LARGE))
    assert len(allocations()) == 1
    del holder
    assert not allocations()


def test_iree_does_not_keep_an_imported_array_alive():
    """If it starts to, `import_host_allocation` can replace DLPack."""
    device.instance()
    array, buffers = device._uninitialized(1024), iree.VmVariantList(1)
    allocator, alive = device.device("local-sync").allocator, weakref.ref(array)
    buffers.push_ref(allocator.import_host_allocation(array, device._MEMORY, device._USAGE))
    del array
    assert alive() is None


def test_calls_share_one_scratch_block_as_it_grows(allocations):
    cubed = cg.compile(lambda a: (a @ a @ a).sum(), dynamic={"a": {0: "n", 1: "n"}})
    fixed, small = cg.compile(lambda a: (a @ a @ a).sum()), cg.eye(136)

    def run():
        assert [fixed(small).item() for _ in range(3)] == [136] * 3
        _, first = sorted(allocations())  # the argument, and the scratch
        assert cubed(cg.eye(400)).item() == 400
        mine = [np.zeros(count, np.uint8) for count in range(first - 2000, first + 2000, 200)]
        assert fixed(small).item() == 136
        assert first not in allocations() and not any(map(np.any, mine))

    on_a_new_thread(run)


def test_results_and_shared_arrays_outlive_their_function_and_its_thread(allocations):
    def run():
        double = cg.compile(lambda x: x * 2)
        results = [double(cg.full(LARGE.shape, float(n))) for n in range(6)]
        shared = results[3].numpy()[1:], np.from_dlpack(results[4]), results[5][::2]
        del results
        assert [double(cg.zeros(LARGE.shape)).max() for _ in range(3)] == [0] * 3  # these reuse memory
        return shared

    shared = on_a_new_thread(run)
    gc.collect()
    assert [set(x.tolist()) for x in shared] == [{6}, {8}, {10}]
    assert len(allocations()) == 3
    del shared
    gc.collect()
    assert not allocations()


@pytest.mark.parametrize("target", ["vulkan"], indirect=True)
def test_a_tensor_may_move_between_devices_from_call_to_call(target):
    total = cg.zeros(LARGE.shape)
    steps = [cg.compile(lambda: total.add_(1).mean(), target=name) for name in ("cpu", target)]
    assert [steps[turn // 3 % 2]().item() for turn in range(12)] == list(range(1, 13))


LAST_WORDS = """
import gc, sys
from compiled_grad.ir.types import Type, float32
from compiled_grad.runtime import device

device.instance()
memory = device.memory(sys.argv[1])
buffers = memory.buffer_list([memory.allocate(Type((size,), float32)) for size in (1, 1 << 20)])
del memory  # and all else that Python holds, as at exit, where the order is open
device._memories.clear()
device._device.cache_clear()
device.instance.cache_clear()
sys.modules["iree.runtime.system_setup"]._GLOBAL_DEVICES_BY_URI.clear()
gc.collect()
del buffers
"""


def test_buffers_may_be_freed_after_everything_else(target):
    done = subprocess.run([sys.executable, "-c", LAST_WORDS, target], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_a_loaded_module_needs_neither_its_files_nor_its_arguments(tmp_path):
    weight, path = cg.full(LARGE.shape, 3.0, requires_grad=True), tmp_path / "model.vmfb"
    functions = {"f": (lambda x: x * weight * weight, (cg.ones(LARGE.shape, requires_grad=True),))}
    cg.export(path, functions, cpu="host", grad=["f"], weights=tmp_path / "weights.safetensors")
    module = cg.load_module(path)
    for file in tmp_path.iterdir():
        file.write_bytes(b"")
    result = module.f(np.full(LARGE.shape, 2, np.float32))
    gc.collect()
    gradients, state = module.f_backward(np.ones(LARGE.shape, np.float32)), module.state()
    del module
    gc.collect()
    found = [set(x.tolist()) for x in (result, *gradients.values(), *state.values())]
    assert sorted(map(max, found)) == sorted(map(min, found)) == [3, 9, 12, 18]
