"""Kernels keep tiles on the stack. Each test has a process of its own, since an overflow would end it."""

import os
import platform
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="stacks cannot be so small elsewhere"
)

START = """
import sys, threading
import compiled_grad as cg

x, count = cg.ones(600, 600), cg.zeros(())
add, square = lambda x: x + 599, lambda x: x @ x + count.add_(1) * 0
"""

THREADS = """
def attempt(call):
    try:
        print(float(call().min()), end=" ")
    except cg.Error as error:
        print("refused" if "this thread's stack has" in error.message else error, end=" ")

def on_stacks(call):
    for kilobytes in (32, 64, 144):
        threading.stack_size(kilobytes << 10)
        thread = threading.Thread(target=attempt, args=[call])
        thread.start()
        thread.join()
    print()

for function in (add, square):
    compiled = cg.compile(function)
    on_stacks(lambda: compiled(x))
    cg.export(sys.argv[1], {"f": (function, (x,))}, cpu="host")
    on_stacks(lambda: cg.load_module(sys.argv[1]).f(x))
cg.set_num_threads(2)  # so that the module starts IREE's pool
on_stacks(lambda: cg.load_module(sys.argv[1]).f(x))
print(count.item())
"""

HELPERS = """
import ctypes

libc, attributes = ctypes.CDLL(None), (ctypes.c_uint64 * 16)()
libc.pthread_attr_init(attributes)
libc.pthread_attr_setstacksize(attributes, ctypes.c_size_t(48 << 10))
libc.pthread_setattr_default_np(attributes)  # as `ulimit -s` would, but for the main thread
cg.set_num_threads(4)
compiled = cg.compile(square)
print({compiled(x).min().item() for _ in range(30)})
"""


def output_of(program, *arguments):
    command, environment = [sys.executable, "-c", START + program, *arguments], {"OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    assert done.returncode == 0, done.stderr
    return [line.split() for line in done.stdout.splitlines()]


def test_a_thread_is_refused_only_what_its_stack_cannot_hold(tmp_path):
    light, heavy = ["refused", "600.0", "600.0"], ["refused", "refused", "600.0"]
    assert output_of(THREADS, tmp_path / "model.vmfb") == [light, light, heavy, heavy, heavy, ["1.0"]]


def test_helpers_have_stacks_of_their_own_size():
    assert output_of(HELPERS) == [["{600.0}"]]
