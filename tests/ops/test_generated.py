"""Files that are made from code are current. COMPILED_GRAD_REGENERATE=1 rewrites them."""

import os
import re
import textwrap
from collections import defaultdict
from functools import reduce
from pathlib import Path

import torch

import compiled_grad as cg
from compiled_grad.ops import FUNCTIONS

from .differences import DIFFERENCES

ROOT = Path(__file__).parents[2]
SUBMODULES = """
cuda distributions linalg nn nn.functional nn.init nn.utils optim optim.lr_scheduler special utils utils.data
"""


def require_current(path, text):
    if os.environ.get("COMPILED_GRAD_REGENERATE"):
        path.write_text(text, encoding="utf-8")
    assert path.read_text(encoding="utf-8") == text, f"run `COMPILED_GRAD_REGENERATE=1 pytest {__file__}`"


def public(names):
    return sorted(name for name in names if not name.startswith("_"))


def test_the_list_of_pytorchs_names_is_current():
    owners = {"compiled_grad": torch, "a tensor": torch.Tensor}
    owners |= {
        f"compiled_grad.{path}": reduce(getattr, path.split("."), torch) for path in SUBMODULES.split()
    }
    # `dir` of a package grows with what has been imported, and `__all__` leaves the submodules out.
    names = {owner: {*getattr(x, "__all__", dir(x))} for owner, x in owners.items()}
    names["compiled_grad"] = {name for name in names["compiled_grad"] if name.islower()}  # not its internals
    names["compiled_grad"] |= {
        "distributed",
        "fft",
        "func",
        "hub",
        "jit",
        "onnx",
        "profiler",
        "sparse",
        "special",
    }
    paragraphs = [f"{owner}:\n{textwrap.fill(' '.join(public(own)), 110)}" for owner, own in names.items()]
    require_current(ROOT / "compiled_grad/pytorch_names.txt", "\n\n".join(paragraphs) + "\n")


def supported_ops():
    methods = {name: x for name, x in vars(cg.Tensor).items() if callable(x) or hasattr(x, "__get__")}
    by_file = defaultdict(list)
    for name in public({*FUNCTIONS, *methods}):
        if name.endswith("_") and name[:-1] in {*FUNCTIONS, *methods}:
            continue
        op = FUNCTIONS.get(name) or methods[name]
        only = "cg." if name not in methods else "x." if name not in FUNCTIONS else ""
        op = getattr(op, "fget", None) or getattr(op, "func", op)
        by_file[op.__module__.rpartition(".")[2]].append(f"`{only}{name}{'(_)' * (name + '_' in methods)}`")
    for module in ("linalg", "special"):
        by_file[module] += [f"`cg.{module}.{name}`" for name in sorted(getattr(cg, module).__all__)]
    return ["| Family | Ops |", "|---|---|"] + [
        f"| {file} | {' '.join(ops)} |" for file, ops in sorted(by_file.items())
    ]


def differences():
    rows = [
        f"| {' '.join(f'`{name}`' for name in row.entries.split())} | {row.relaxed.value} | {row.reason} |"
        for row in DIFFERENCES
    ]
    return ["| Entries | What differs | Why |", "|---|---|---|", *rows]


def test_the_tables_in_the_docs_are_current():
    path = ROOT / "docs/ops.md"
    text = path.read_text(encoding="utf-8")
    for table in (supported_ops, differences):
        start, end = f"<!-- generated: {table.__name__} -->", "<!-- end -->"
        before, _ = text.split(start)
        after = re.split(end, text[len(before) :], maxsplit=1)[1]
        text = before + "\n".join([start, "", *table(), "", end]) + after
    require_current(path, text)
