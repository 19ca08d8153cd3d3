"""Check and time the modules in this script's folder. It needs IREE's runtime and NumPy, and no compiler."""

import argparse
import json
import statistics
import sys
import time
import timeit
from pathlib import Path

import numpy as np

from compiled_grad.exporting.loader import load_module
from compiled_grad.files import safetensors
from compiled_grad.ir.errors import Error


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


def check(path, target, calls):
    """The module's faults, and a line about its speed."""
    case = json.loads(path.with_suffix(".json").read_text())
    arrays = safetensors.read(path.with_suffix(".safetensors"))
    arguments = [arrays[f"argument{position}"] for position in range(case["arguments"])]
    start = time.perf_counter()
    module = load_module(path, target=target)
    results = module.main(*map(np.array, arguments))
    speed = f"load and first call {time.perf_counter() - start:.2f} s"
    if calls:
        seconds = timeit.repeat(lambda: module.main(*map(np.array, arguments)), number=1, repeat=calls)
        speed += f", then {1000 * statistics.median(seconds):.2f} ms a call"
    faults = [
        difference(actual, arrays[f"result{position}"], **limits)
        for position, (actual, limits) in enumerate(zip(results, case["results"], strict=True))
    ]
    return list(filter(None, faults)), speed


def main():
    modules = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.vmfb"))}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", choices=["cpu", "vulkan", "cuda"])
    parser.add_argument("--only", nargs="+", choices=modules, default=list(modules), metavar="NAME")
    parser.add_argument("--calls", type=int, default=5, help="how many calls to time")
    options = parser.parse_args()
    if not modules:
        parser.error("there are no modules beside this script: run the copy that is in a kit")
    failed = False
    for name in options.only:
        try:
            faults, speed = check(modules[name], options.target, options.calls)
        except Error as error:
            faults, speed = [str(error)], "did not run"
        print(f"{name}: {'FAILED' if faults else 'ok'}; {speed}", *faults, sep="\n  ", flush=True)
        failed |= bool(faults)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
