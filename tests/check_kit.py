"""Check and time the modules in this script's folder. It needs IREE's runtime and NumPy, and no compiler.

A workload's training step is timed beside PyTorch's if that is installed, and on one CPU core to all.
"""

import argparse
import importlib.util
import json
import statistics
import subprocess
import sys
import time
import timeit
from pathlib import Path

import iree.runtime as iree
import numpy as np
from workloads import WORKLOADS

from compiled_grad.exporting.loader import load_module
from compiled_grad.exporting.manifest import unseal
from compiled_grad.files import safetensors
from compiled_grad.ir.errors import Error
from compiled_grad.runtime import team
from compiled_grad.runtime.device import device


def difference(actual, expected, label, rtol, atol):
    """What is wrong with a result, if anything."""
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return f"{label}: is {actual.dtype}{list(actual.shape)}, not {expected.dtype}{list(expected.shape)}"
    if expected.dtype.kind in "biu":  # float64 cannot hold every int64
        wrong = actual != expected
    else:
        wrong = ~np.isclose(actual.astype(np.float64), expected.astype(np.float64), rtol, atol, True)
    if not wrong.any():
        return None
    return f"{label}: {wrong.sum()} wrong, the first is {actual[wrong][0]} for {expected[wrong][0]}"


def training_step(T, work, params):
    optimizer = T.optim.AdamW(params)

    def step(*batch):
        optimizer.zero_grad()
        loss = work.loss(T, params, *batch)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def milliseconds(call, calls):
    call()
    return 1000 * statistics.median(timeit.repeat(call, number=1, repeat=calls))


def time_step(path, target, calls):
    """Each call, as each of PyTorch's below, takes its batch from the host and hands its loss back."""
    module, batch = load_module(path, target=target), WORKLOADS[path.stem]().batch
    return milliseconds(lambda: module.step(*batch), calls)


def time_pytorch(name, target, calls, compiled):
    import torch

    work = WORKLOADS[name]()
    with torch.device(target):
        step = training_step(torch, work, [torch.tensor(x, requires_grad=True) for x in work.params])
        step = torch.compile(step) if compiled else step
        return milliseconds(lambda: step(*map(torch.as_tensor, work.batch)).item(), calls)


def time_on_cores(path, cores, calls):
    """In a process of its own, since IREE sizes its pool once."""
    command = [sys.executable, __file__, "--only", path.stem, f"--calls={calls}", f"--cores={cores}"]
    return float(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def step_speeds(path, target, calls, torch_compile):
    if target == "cpu":
        counts = sorted({min(1 << n, team.size()) for n in range(team.size().bit_length() + 1)})
        times = {f"on {n} core{'s' * (n > 1)}": time_on_cores(path, n, calls) for n in counts}
    else:
        times = {f"on {target}": time_step(path, target, calls)}
    if target in ("cpu", "cuda") and importlib.util.find_spec("torch"):
        import torch

        if target == "cpu" or torch.cuda.is_available():
            times["in PyTorch"] = time_pytorch(path.stem, target, calls, False)
            if torch_compile:
                times["under torch.compile"] = time_pytorch(path.stem, target, calls, True)
    return "a step takes " + ", ".join(f"{time:.2f} ms {where}" for where, time in times.items())


def check(path, target, calls, torch_compile=False):
    """The module's faults, and a line about its speed."""
    case = json.loads(path.with_suffix(".json").read_text())
    arrays = safetensors.read(path.with_suffix(".safetensors"))
    arguments = [arrays[f"argument{position}"] for position in range(case["arguments"])]
    start = time.perf_counter()
    module = load_module(path, target=target)
    results = module.main(*map(np.array, arguments))
    speed = f"load and first call {time.perf_counter() - start:.2f} s"
    if calls and path.stem in WORKLOADS:
        speed += f"; {step_speeds(path, target, calls, torch_compile)}"
    elif calls:
        speed += f", then {milliseconds(lambda: module.main(*map(np.array, arguments)), calls):.2f} ms a call"
    faults = [
        difference(actual, arrays[f"result{position}"], **limits)
        for position, (actual, limits) in enumerate(zip(results, case["results"], strict=True))
    ]
    return list(filter(None, faults)), speed


def present_targets(path):
    for target in unseal(path)[1]["targets"]:
        try:
            device("local-sync" if target == "cpu" else target)
            yield target
        except Error as error:
            print(f"{target} is left out: {error.message}")


def main():
    modules = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.vmfb"))}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", help="by default, each of the kit's that this machine has")
    parser.add_argument("--only", nargs="+", choices=modules, default=list(modules), metavar="NAME")
    parser.add_argument("--calls", type=int, default=5, help="how many calls to time")
    parser.add_argument("--torch-compile", action="store_true", help="time torch.compile too, which is slow")
    parser.add_argument("--cores", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not modules:
        parser.error("there are no modules beside this script: run the copy that is in a kit")
    if options.cores:
        team.resize(options.cores)
        iree.flags.parse_flags(f"--task_topology_group_count={options.cores}")
        return print(time_step(modules[options.only[0]], "cpu", options.calls))
    # One at a time, and the CPU first: an open software device keeps a core busy.
    verdicts = []
    for target in options.targets or present_targets(modules[options.only[0]]):
        for name in options.only:
            try:
                faults, speed = check(modules[name], target, options.calls, options.torch_compile)
            except Error as error:
                faults, speed = [str(error)], "did not run"
            verdict = "FAILED" if faults else "ok"
            print(f"{name} on {target}: {verdict}; {speed}", *faults, sep="\n  ", flush=True)
            verdicts.append(not faults)
    return int(not verdicts or not all(verdicts))


if __name__ == "__main__":
    sys.exit(main())
