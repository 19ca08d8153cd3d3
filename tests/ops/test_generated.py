"""Files that are made from code are current. COMPILED_GRAD_REGENERATE=1 rewrites them."""

import inspect
import os
import pkgutil
import re
import textwrap
from functools import reduce
from pathlib import Path

import stubs
import torch

import compiled_grad as cg
from compiled_grad.ops import FUNCTIONS

from .differences import DIFFERENCES, WITHOUT_COMPLEX

ROOT = Path(__file__).parents[2]
SUBMODULES = """
amp autograd cuda distributions fft linalg nn nn.functional nn.init nn.utils optim optim.lr_scheduler
sparse special utils utils.data
"""
SUBJECTS = {
    "Creation": "creation compiled_grad legacy",
    "Random numbers": "random sampling rejection",
    "Elementwise": "arithmetic floats neighbours math pointwise transcendental",
    "Comparison and logic": "comparison",
    "Reductions": "reductions extremes statistics scans differences",
    "Sorting and counting": "sorting counting",
    "Products and matrices": "products blas diagonals linalg decompositions lapack",
    "Complex numbers and signals": "pairs spectrograms windows",
    "Sparse tensors": "sparse",
    "Views": "views splitting copies",
    "Properties": "properties",
    "Joining and rearranging": "joining stacking rearranging",
    "Indexing and writes": "indexing gathering scattering writes",
    "Dtypes and exchange": "convert promotion exchange printing",
}


def require_current(path, text):
    if os.environ.get("COMPILED_GRAD_REGENERATE"):
        path.write_text(text, encoding="utf-8")
    assert path.read_text(encoding="utf-8") == text, f"run `COMPILED_GRAD_REGENERATE=1 pytest {__file__}`"


def public(names):
    return sorted(name for name in names if not name.startswith("_"))


def names_of(owner):
    """The submodules in a package's `dir` depend on what has been imported, so its files list them."""
    if hasattr(owner, "__all__"):
        return set(owner.__all__)
    own = {name for name in dir(owner) if not inspect.ismodule(inspect.getattr_static(owner, name, None))}
    return own | {module.name for module in pkgutil.iter_modules(getattr(owner, "__path__", []))}


def test_the_list_of_pytorchs_names_is_current():
    owners = {"compiled_grad": torch, "a tensor": torch.Tensor, "a module": torch.nn.Module}
    owners |= {
        f"compiled_grad.{path}": reduce(getattr, path.split("."), torch) for path in SUBMODULES.split()
    }
    names = {owner: names_of(x) for owner, x in owners.items()}
    names["a module"].discard("smart_apply")  # `transformers` adds it, if an earlier test has built a model
    names["compiled_grad"] = {name for name in names["compiled_grad"] if name.islower()}  # not its internals
    for owner in ("compiled_grad", "compiled_grad.autograd", "compiled_grad.distributions"):
        names[owner] |= {module.name for module in pkgutil.iter_modules(owners[owner].__path__)}
    paragraphs = [f"{owner}:\n{textwrap.fill(' '.join(public(own)), 110)}" for owner, own in names.items()]
    require_current(ROOT / "compiled_grad/core/pytorch_names.txt", "\n\n".join(paragraphs) + "\n")


def supported_ops():
    methods = {name: x for name, x in vars(cg.Tensor).items() if callable(x) or hasattr(x, "__get__")}
    ops = methods | FUNCTIONS
    subjects = {file: subject for subject, files in SUBJECTS.items() for file in files.split()}
    rows = {subject: [] for subject in (*SUBJECTS, "Other")}
    for name in public(ops):
        if not (name.endswith("_") and name[:-1] in ops):
            op = getattr(ops[name], "fget", None) or getattr(ops[name], "func", ops[name])
            only = "cg." if name not in methods else "x." if name not in FUNCTIONS else ""
            subject = subjects.get(op.__module__.rpartition(".")[2], "Other")
            rows[subject].append(f"{only}{name}{'(_)' * (name + '_' in methods)}")
    modules = {"fft": cg.fft, "linalg": cg.linalg, "signal.windows": cg.signal.windows, "sparse": cg.sparse}
    modules["special"] = cg.special
    rows |= {f"`cg.{name}`": sorted(module.__all__) for name, module in modules.items()}
    lines = [f"| {subject} | {' '.join(f'`{name}`' for name in names)} |" for subject, names in rows.items()]
    return ["| Subject | Ops |", "|---|---|", *lines]


def differences():
    rows = [
        f"| {' '.join(f'`{name}`' for name in row.entries.split())} | {row.relaxed.value} | {row.reason} |"
        for row in DIFFERENCES
    ]
    return ["| Entries | What differs | Why |", "|---|---|---|", *rows]


def without_complex():
    return textwrap.wrap(" ".join(f"`{name}`" for name in WITHOUT_COMPLEX.split()), 120)


def test_the_tables_in_the_docs_are_current():
    path = ROOT / "docs/ops.md"
    text = path.read_text(encoding="utf-8")
    for table in (supported_ops, without_complex, differences):
        start, end = f"<!-- generated: {table.__name__} -->", "<!-- end -->"
        before, _ = text.split(start)
        after = re.split(end, text[len(before) :], maxsplit=1)[1]
        text = before + "\n".join([start, "", *table(), "", end]) + after
    require_current(path, text)


def test_the_stubs_are_current():
    for name, text in stubs.files().items():
        require_current(ROOT / "compiled_grad/stubs" / name, text)
