"""Time attention's forward and backward against PyTorch's, on one thread and in CPU time.

python benchmarks/attention.py [--length 4096] [--heads 4] [--size 64] [CASE ...]
"""

import argparse
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from compare import seconds

import compiled_grad as cg

CASES = ("plain", "causal", "window", "padded", "bias", "dropout", "grouped", "bfloat16")


def prepare(T: Any, case: str, heads: int, length: int, size: int) -> Callable[[], Any]:
    rng, distance = np.random.default_rng(0), np.arange(length)[:, None] - np.arange(length)
    shared, dtype = 1 if case == "grouped" else heads, T.bfloat16 if case == "bfloat16" else T.float32
    q, k, v, g = (
        T.tensor(rng.standard_normal((1, count, length, size))).to(dtype).requires_grad_()
        for count in (heads, shared, shared, heads)
    )
    masks = {
        "window": lambda: (distance >= 0) & (distance < length // 4),
        "padded": lambda: distance[:1] > -length * 3 // 4,
        "bias": lambda: abs(distance).astype(np.float32) / -length,
    }
    mask = T.tensor(masks[case]()) if case in masks else None
    options = {"is_causal": mask is None and case != "plain", "enable_gqa": case == "grouped"}

    def step() -> Any:
        y = T.nn.functional.scaled_dot_product_attention(q, k, v, mask, 0.1 * (case == "dropout"), **options)
        return T.autograd.grad(y, (q, k, v), g)

    return cg.compile(step) if T is cg else step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("length", 4096), ("heads", 4), ("size", 64)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("cases", nargs="*", default=CASES)
    args = parser.parse_args()
    for T in (cg, torch):
        T.set_num_threads(1)
    for case in args.cases:
        runs = [prepare(T, case, args.heads, args.length, args.size) for T in (cg, torch)]
        ours, theirs = np.min([[seconds(run, time.process_time) for run in runs] for _ in range(3)], axis=0)
        print(
            f"{case:9} {theirs / ours:5.2f}x  ours {ours * 1e3:7.2f} ms  torch {theirs * 1e3:7.2f} ms",
            flush=True,
        )


if __name__ == "__main__":
    main()
