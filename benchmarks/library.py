"""Time a training step of each workload as a C library, against the same step under `compile`.

    python library.py [--threads N] [WORKLOAD ...]

Both run in this process, in turns. With one thread a time is CPU time, and otherwise that of the clock.
"""

import argparse
import ctypes
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from compare import median_seconds
from workloads import WORKLOADS

import compiled_grad as cg

ROUNDS, SECONDS = 5, 0.1  # of each round


def steps(name: str, folder: Path, threads: int) -> tuple[Callable[[], float], Callable[[], float]]:
    work = WORKLOADS[name]()
    params = [cg.tensor(p, requires_grad=True) for p in work.params]
    batch, optimizer = [cg.tensor(b) for b in work.batch], cg.optim.AdamW(params, lr=1e-3)

    def step(*batch):
        optimizer.zero_grad()
        loss = work.loss(cg, params, *batch)
        loss.backward()
        optimizer.step()
        return loss

    weights = folder / "net.safetensors"
    cg.export(folder, {"step": (step, batch)}, emit="c", name="net", cpu="host", weights=weights)
    sources = sorted(folder.glob("*.[co]"))
    subprocess.run(
        ["cc", "-O2", "-shared", "-fPIC", *sources, "-pthread", "-o", folder / "net.so"], check=True
    )
    library = ctypes.CDLL(str(folder / "net.so"))
    library.net_create_from.restype = ctypes.c_void_p
    net = ctypes.c_void_p(library.net_create_from(bytes(weights)))
    assert net and library.net_set_threads(net, threads) == 0
    arrays = [*map(np.ascontiguousarray, work.batch), np.zeros(1, np.float32)]
    pointers, compiled = [ctypes.c_void_p(x.ctypes.data) for x in arrays], cg.compile(step)

    def in_c() -> float:
        assert library.net_step(net, *pointers) == 0
        return arrays[-1].item()

    return lambda: compiled(*batch).item(), in_c


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--threads", type=int, default=cg.get_num_threads())
    options = parser.parse_args()
    cg.set_num_threads(options.threads)
    clock = time.process_time if options.threads == 1 else time.perf_counter
    print("| Workload | `compile`, ms | C, ms | C's share of the time |\n|---|---|---|---|")
    for name in options.workloads:
        with tempfile.TemporaryDirectory() as folder:
            pair = steps(name, Path(folder), options.threads)
            for _ in range(3):
                np.testing.assert_allclose(pair[1](), pair[0](), rtol=1e-5)
            rounds = [[median_seconds(step, SECONDS, clock) for step in pair] for _ in range(ROUNDS)]
        compiled, in_c = np.min(rounds, axis=0)
        print(f"| {name} | {compiled * 1e3:.3g} | {in_c * 1e3:.3g} | {in_c / compiled:.2f} |", flush=True)


if __name__ == "__main__":
    main()
