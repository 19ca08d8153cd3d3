"""Programs for `test_processes.py`, each run in a process of its own: `python scenarios.py NAME`."""

import multiprocessing
import os
import resource
import sys
import threading

import compiled_grad as cg

SIZE = 2_000_000  # enough for the work to be shared among IREE's threads
root = cg.compile(lambda x: x.sqrt())


def root_of(n):
    return root(cg.full((SIZE,), float(n))).max().item()


def new_function(n):
    return cg.compile(lambda x: x.neg())(cg.full((SIZE,), float(n))).max().item()


def workers():
    assert root_of(4) == 2
    for method in ("fork", "spawn"):
        with multiprocessing.get_context(method).Pool(1) as pool:
            assert pool.map(root_of, [9, 16]) == [3, 4]
            assert pool.map(new_function, [5]) == [-5]
    assert root_of(25) == 5


def fork_and_exit():
    """The child drops what it inherited, and leaves through the interpreter's own clean-up."""
    global root
    assert root_of(4) == 2
    if not os.fork():
        assert root_of(9) == 3
        del root
        sys.exit(7)
    assert os.waitstatus_to_exitcode(os.wait()[1]) == 7


def fork_during_a_trace():
    parent, tracing, forked = os.getpid(), os.pipe(), os.pipe()  # a trace may not set an Event

    def pause():
        if os.getpid() == parent:
            os.write(tracing[1], b".")
            os.read(forked[0], 1)

    slow = cg.compile(lambda x, pause=pause: pause() or x.neg())
    thread = threading.Thread(target=slow, args=[cg.ones(SIZE)])
    thread.start()
    os.read(tracing[0], 1)
    if not os.fork():
        os._exit(int(slow(cg.full((SIZE,), -7.0)).max()))
    os.write(forked[1], b".")
    thread.join()
    assert os.waitstatus_to_exitcode(os.wait()[1]) == 7


def exit_with_live_tensors():
    """In a cycle, with a backward pending, seen by NumPy, and in a thread that is still calling."""
    cycle = [root(cg.ones(SIZE, requires_grad=True)), root(cg.ones(SIZE)).numpy()]
    sys.kept = cycle.append(cycle) or cycle
    called = threading.Event()

    def call_forever(x):
        while True:
            root(x)
            called.set()

    threading.Thread(target=call_forever, args=[cg.ones(SIZE)], daemon=True).start()
    called.wait()


def many_steps():
    w = cg.ones(4, requires_grad=True)
    optimizer = cg.optim.AdamW([w])

    @cg.compile
    def step(x):
        optimizer.zero_grad()
        loss = (w * x).square().sum()
        loss.backward()
        optimizer.step()
        return loss

    def peak_kilobytes_after(count):
        for turn in range(count):
            step(kept if turn % 10 else cg.ones(4))
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

    kept = cg.ones(4)
    assert -peak_kilobytes_after(2_000) + peak_kilobytes_after(100_000) < 1024


if __name__ == "__main__":
    globals()[sys.argv[1]]()
