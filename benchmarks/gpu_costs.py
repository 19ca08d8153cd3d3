"""Count what a GPU would pay, with the tests' interpreter of PTX. It needs `cc`, and times nothing.

    python gpu_costs.py [launches] [traffic] [product]

If `ptxas` is on the path, it tells the spills.
"""

import importlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from workloads import ODD_WORKLOADS, WORKLOADS, Workload, convnet

import compiled_grad as cg
from compiled_grad.ir import Graph
from compiled_grad.passes.pipeline import lower
from compiled_grad.runtime.targets import backend


def training_step(work: Workload, device: str):
    params = [cg.tensor(p, requires_grad=True, device=device) for p in work.params]
    optimizer = cg.optim.AdamW(params)

    def step(*batch):
        optimizer.zero_grad()
        loss = work.loss(cg, params, *batch)
        loss.backward()
        optimizer.step()
        return loss

    return step, *(cg.tensor(x, device=device) for x in work.batch)


def dispatches(graph: Graph) -> int:
    loops = (node.attrs for node in graph.nodes if node.op == "loop")
    return sum(node.op == "kernel" for node in graph.nodes) + sum(
        x["times"] * dispatches(x["body"]) for x in loops
    )


def record(function, *arguments) -> list:
    with importlib.import_module("gpu.stand_in").recording() as launched:
        cg.compile(function)(*arguments)
    return launched


def spilled_bytes(launched: list) -> int | str:
    if not shutil.which("ptxas"):
        return "?"
    total = 0
    with tempfile.TemporaryDirectory() as folder:
        for module in {launch.module for launch in launched}:
            Path(folder, "k.ptx").write_text(module)
            command = ["ptxas", "-v", "-arch=sm_80", "k.ptx"]
            log = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stderr
            total += sum(map(int, re.findall(r"(\d+) bytes spill stores", log)))
    return total


def launches() -> None:
    """At the workloads' own sizes, which are too large to interpret."""
    for name, work in WORKLOADS.items():
        kernels = lower(cg.trace(*training_step(work(), "cpu")), backend("cuda").machine)
        print(f"{name}: {dispatches(kernels)} launches")


def traffic() -> None:
    """The least reads the batch, and reads and writes each parameter and its two averages."""
    for name, make in (ODD_WORKLOADS | {"convnet on one image": lambda: convnet(batch=1)}).items():
        launched = record(*training_step(work := make(), "cuda"))
        total = sum((launch.traffic for launch in launched), Counter())
        least = sum(x.nbytes for x in work.batch) + 6 * sum(x.nbytes for x in work.params)
        print(
            f"{name}: {len(launched)} launches, {total['bytes'] / 1e6:.2f} MB, "
            f"{total['bytes'] / least:.1f} times the least, "
            f"{total['coalesced'] / total['requests']:.0%} coalesced, "
            f"{spilled_bytes(launched)} bytes spilled",
            flush=True,
        )


def product(size: int = 1024, depth: int = 16) -> None:
    """How often an element is loaded does not depend on the depth, so a shallow product stands for a cube."""
    a, b = cg.ones(size, depth, device="cuda"), cg.ones(depth, size, device="cuda")
    (launch,) = record(cg.matmul, a, b)
    loads = launch.traffic["loads"] / (a.numel() + b.numel())
    print(f"a product of {size}: {loads:.0f} loads of each element, {spilled_bytes([launch])} bytes spilled")


def main() -> None:
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(importlib.import_module("gpu.drivers").load_cuda(folder))
        for name in sys.argv[1:] or ["launches", "traffic", "product"]:
            {"launches": launches, "traffic": traffic, "product": product}[name]()


if __name__ == "__main__":
    main()
