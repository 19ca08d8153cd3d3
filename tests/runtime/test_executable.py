import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from building import build, build_pure, whole

from compiled_grad.ir import parse
from compiled_grad.ir.context import context, here
from compiled_grad.ir.eager.value import apply, full
from compiled_grad.ir.errors import ProgramError, RangeError, UnsupportedError
from compiled_grad.ir.sizes import symbol
from compiled_grad.ir.types import Type, float32, int64
from compiled_grad.runtime import executable, self_test
from compiled_grad.runtime.executable import Executable


def test_one_compile_serves_every_batch_size(target):
    n = symbol("n")

    def layer(x, w):
        y = apply("tanh", apply("contract", x.reshape((n, 5, 1)), w.reshape((1, 5, 19)), axes=(1,)))
        gradient = apply("contract", x.reshape((n, 5, 1)), y, axes=(0,))
        return [y.reshape((n, 19)), gradient.reshape((5, 19)), (y.sum([0, 2]) + full(n, float32)).reshape(())]

    data = np.random.default_rng(0)
    w = data.normal(size=(5, 19)).astype(np.float32)
    run = Executable(build_pure(layer, Type((n, 5), float32), w), target)
    for size in (7, 1, 0, 64, 5001, 2):
        x = data.normal(size=(size, 5)).astype(np.float32)
        y = np.tanh(x.astype(np.float64) @ w)
        for actual, expected in zip(run(x, w), [y, x.T @ y, y.sum() + size], strict=True):
            np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5 * size)
    with pytest.raises(ProgramError, match=r"takes \(float32\[n, 5\].*given \(float32\[3, 4\]"):
        run(np.zeros((3, 4), np.float32), w)


def test_a_loop_carries_what_its_body_writes(target):
    def step(rows, state, counter):
        state.store(state.whole, whole(state) * 2 + 1)
        rows.store(rows.whole, whole(state), [whole(counter)])
        counter.store(counter.whole, whole(counter) + 1)

    def loop(*variables):
        body = build(step, *(variable.storage.type for variable in variables))
        operands = [variable.storage.data for variable in variables]
        context.graph.add("loop", operands, {"body": body, "times": 4}, here())
        never = build(lambda x: x.store(x.whole, -whole(x)), variables[0].storage.type)
        context.graph.add("loop", operands[:1], {"body": never, "times": 0}, here())

    rows, state, counter = np.zeros((5, 2), np.float32), np.array([0, 2], np.float32), np.array(0)
    Executable(build(loop, rows, state, counter), target)(rows, state, counter)
    assert rows.tolist() == [[1, 5], [3, 11], [7, 23], [15, 47], [0, 0]]
    assert (state.tolist(), counter) == ([15, 47], 4)


def test_a_failed_check_changes_no_input(target):
    def program(weights, index):
        weights.store(weights.whole, whole(weights) + 1)
        index.store(index.whole, whole(index) * 1)  # folds away, so the next write is to the input itself
        index.store(index.whole.select(0, 0), index.read(index.whole.select(0, 0)) + 1)
        most = apply("amax", whole(index), axes=(0,)).reshape(())
        apply("check", most < 3, most, kind="index", message="index {detail} is out of range")
        return [apply("gather", whole(weights), whole(index))]

    weights, index = np.array([10, 20, 30], np.float32), np.array([1, 0])
    run = Executable(build(program, weights, index), target)
    storages = [
        run.memory.copy_of(weights, Type((3,), float32)),
        run.memory.copy_of(index, Type((2,), int64)),
    ]
    assert run.run(storages)[0].data.tolist() == [31, 11]
    with pytest.raises(RangeError, match=r"(?s)index 3 is out of range.*test_executable\.py.*most < 3"):
        run.run(storages)
    assert [storage.data.tolist() for storage in storages] == [[11, 21, 31], [2, 0]]
    storages[1].data[0] = 0
    assert run.run(storages)[0].data.tolist() == [22, 12]


def test_an_argument_that_is_only_read_may_be_read_only():
    x = np.broadcast_to(np.float32(2), (3,))
    assert Executable(build_pure(lambda x: [-x], x), "cpu")(x)[0].tolist() == [-2, -2, -2]


def test_threads_may_share_an_executable(target):
    inputs = [np.full((256, 256), n, np.float32) for n in range(32)]
    run = Executable(build_pure(lambda x: [x.sum([0]) + x.sum([1])], inputs[0]), target)
    with ThreadPoolExecutor(4) as pool:
        assert [np.unique(y).tolist() for y in pool.map(run, inputs)] == [[512 * n] for n in range(32)]


FORK = """
import multiprocessing
import numpy as np
from compiled_grad.ir import parse
from compiled_grad.runtime.executable import Executable

run = Executable(parse("version 1\\ngraph(%x: float32[4000000]) {\\n%y = sqrt %x\\nreturn %y\\n}"), "cpu")

def root(n):
    return float(run(np.full(4_000_000, n, np.float32))[0].min())

assert root(4) == 2
with multiprocessing.get_context("fork").Pool(1) as pool:
    print(pool.apply_async(root, [9]).get(60))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="forking is safe only on Linux")
def test_a_forked_process_can_call_a_function_that_used_threads():
    assert subprocess.run([sys.executable, "-c", FORK], capture_output=True, text=True).stdout == "3.0\n"


@pytest.mark.parametrize("target", ["vulkan"], indirect=True)
def test_a_vulkan_driver_that_cuts_loops_short_is_refused(target, monkeypatch):
    short = parse(self_test._LONG_LOOP.replace("iota size=70001", "iota size=65535"))
    monkeypatch.setattr(executable, "long_loop", lambda: short)
    executable._require_long_loops.cache_clear()
    with pytest.raises(UnsupportedError, match="cuts loops short"):
        Executable(build_pure(lambda x: [-x], Type((3,), float32)), target)
