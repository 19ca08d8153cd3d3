"""Build the op table and the workloads into a kit: modules, with the results that they must give.

The kit's own `check_kit.py` runs it on a machine that has a device and no compiler.
"""

import argparse
import json
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import torch
import workloads
from check_kit import training_step
from primitive_table import ALL, TABLE, describe, graph_of, samples
from workloads import ODD_WORKLOADS, WORKLOADS

import compiled_grad as cg
from compiled_grad.exporting import nesting
from compiled_grad.exporting.build import write_module
from compiled_grad.exporting.bundle import Bundle, ModuleFunction
from compiled_grad.files import safetensors
from compiled_grad.ir import interpret

OP_TABLES = {f"ops_{dtype.name}": dtype for dtype in ALL}
ALL_WORKLOADS = WORKLOADS | ODD_WORKLOADS
NAMES = [*OP_TABLES, *ALL_WORKLOADS]


def export_op_table(path, dtype, targets):
    """Every sample of one dtype. The answers are the interpreter's, which the suite holds to PyTorch's."""
    cases = [(op, sample) for op in TABLE for sample in samples(op, [dtype])]
    graph, arguments = graph_of(cases)
    expected = interpret(graph, *(x.copy() for x in arguments))
    names = [f"x{position}" for position in range(len(arguments))]
    takes, returns = dict.fromkeys(names, nesting.TENSOR), ["list", [nesting.TENSOR] * len(cases)]
    write_module(
        path, Bundle([ModuleFunction.of("main", graph, names, takes, returns)], []), targets, "portable"
    )
    limits = []
    for (op, sample), wanted in zip(cases, expected):
        rounds = TABLE[op].rounds and dtype.is_floating_point and wanted.dtype == dtype.numpy
        rtol, atol = (4 * cg.finfo(dtype).eps, cg.finfo(dtype).tiny) if rounds else (0, 0)
        limits.append({"label": describe(op, sample), "rtol": rtol, "atol": atol})
    return arguments, expected, limits


def export_workload(path, name, targets):
    """`main` gives a loss and its gradients, whose answers are PyTorch's in float64. `step` is for timing."""
    work = ALL_WORKLOADS[name]()

    def step(T, params, batch):
        loss = work.loss(T, params, *batch)
        return [loss.detach(), *T.autograd.grad(loss, params)]

    def widened(array, **options):
        return torch.tensor(array.astype(np.float64) if array.dtype.kind == "f" else array, **options)

    params = [cg.tensor(array, requires_grad=True) for array in work.params]
    example = tuple(map(cg.tensor, work.batch))
    functions = {"main": (lambda *batch: step(cg, params, batch), example)}
    if name in WORKLOADS:
        functions["step"] = training_step(cg, work, params), example
    cg.export(path, functions, targets=targets)
    torch.set_default_dtype(torch.float64)
    try:
        exact = step(torch, [widened(p, requires_grad=True) for p in work.params], map(widened, work.batch))
    finally:
        torch.set_default_dtype(torch.float32)
    # In float32 one ReLU that flips moves convnet's gradient by 2e-2, in PyTorch too.
    share = 5e-2 if name == "convnet" else 1e-3
    limits = [{"label": "the loss", "rtol": 1e-4, "atol": 0}] + [
        {"label": f"gradient {position}", "rtol": 0, "atol": share * gradient.abs().max().item()}
        for position, gradient in enumerate(exact[1:])
    ]
    return work.batch, [x.float().numpy() for x in exact], limits


def assemble(module):
    """Have NVIDIA's assembler take the module's PTX, as a driver will at load."""
    programs = re.findall(rb"\.version \d[^\0]*?\.target sm_80[^\0]*", module.read_bytes())
    if not programs:
        raise ValueError(f"{module} holds no PTX")
    with tempfile.TemporaryDirectory() as folder:
        for program in programs:
            Path(folder, "kernel.ptx").write_bytes(program)
            for architecture in ("sm_80", "sm_90"):
                subprocess.run(["ptxas", f"-arch={architecture}", "kernel.ptx"], cwd=folder, check=True)


def build(folder, name, targets):
    module = folder / f"{name}.vmfb"
    if name in OP_TABLES:
        arguments, expected, limits = export_op_table(module, OP_TABLES[name], targets)
    else:
        arguments, expected, limits = export_workload(module, name, targets)
    arrays = {f"argument{position}": x for position, x in enumerate(arguments)}
    arrays |= {f"result{position}": x for position, x in enumerate(expected)}
    module.with_suffix(".safetensors").write_bytes(safetensors.encode(arrays))
    module.with_suffix(".json").write_text(json.dumps({"arguments": len(arguments), "results": limits}))
    shutil.copy(Path(__file__).with_name("check_kit.py"), folder)
    shutil.copy(workloads.__file__, folder)
    return module


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--targets", nargs="+", default=["cpu", "vulkan", "cuda"])
    parser.add_argument("--only", nargs="+", choices=NAMES, default=NAMES, metavar="NAME")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    for name in options.only:
        module = build(options.folder, name, options.targets)
        assembles = "cuda" in options.targets and shutil.which("ptxas")
        if assembles:
            assemble(module)
        print(f"{name}: {module.stat().st_size:,} bytes" + ", ptxas accepts it" * bool(assembles), flush=True)


if __name__ == "__main__":
    main()
