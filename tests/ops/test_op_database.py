"""Our ops against PyTorch's, on the samples of its operator database.

By default a seeded slice runs. COMPILED_GRAD_FULL=1 runs every sample uncompiled, and each entry compiled.
"""

import os
import random

import pytest
import torch

import compiled_grad as cg

from .database import (
    COMPLEX,
    DTYPES,
    ENTRIES,
    _map,
    cases,
    check,
    compare,
    invalid_cases,
    is_refused,
    run_compiled,
)
from .differences import DIFFERENCES, Relaxed, lacks_complex

FULL = os.environ.get("COMPILED_GRAD_FULL") == "1"
CASES_IN_A_MODULE = 12
NOT_COMPARED_COMPILED = {Relaxed.REFUSED, Relaxed.UNCOMPILED}
COMPILED_SLICE = """
addmm atan2 cumprod diag_embed erfinv index_put linalg.inv roll scatter_reduce.amax searchsorted
take_along_dim topk var_mean
"""


def some(items, count, name):
    return random.Random(name).sample(items, min(count, len(items)))


def selection(name):
    entry = ENTRIES[name]
    if FULL:
        return [case for dtype in DTYPES for case in cases(entry, dtype, edge_cases=True)]
    others = [dtype for dtype in DTYPES[1:] if dtype in entry.supported_dtypes("cpu")]
    dtypes = [torch.float32, *some(others, 1, name)]
    return [case for dtype in dtypes for case in some(cases(entry, dtype, limit=30), 4, name)]


def supporting(dtypes):
    return [name for name, entry in ENTRIES.items() if entry.supported_dtypes("cpu") & set(dtypes)]


@pytest.mark.parametrize("name", supporting(DTYPES))
def test_uncompiled(name):
    compared, refusal = 0, None
    for case in selection(name):
        try:
            compared += check(case)
        except Exception as error:
            error.add_note(f"in {case}")
            if not (isinstance(error, cg.Error) and Relaxed.REFUSED in case.relaxed):
                raise
            refusal = error.message
    if refusal:
        pytest.xfail(refusal)
    assert compared, "PyTorch refused every sample"


@pytest.mark.parametrize("name", supporting(COMPLEX))
def test_complex_numbers_give_pytorchs_answer_or_are_refused(name):
    entry = ENTRIES[name]
    if FULL:
        chosen = [case for dtype in COMPLEX for case in cases(entry, dtype, edge_cases=True)]
    else:
        chosen = some(cases(entry, *some(COMPLEX, 1, name), limit=12), 3, name)
    for case in chosen:
        try:
            check(case)
        except Exception as error:
            error.add_note(f"in {case}")
            is_known = Relaxed.REFUSED in case.relaxed or lacks_complex(entry)
            if not (isinstance(error, cg.Error) and is_known):
                raise
            assert Relaxed.REFUSED in case.relaxed or "complex" in error.message


def test_where_pytorch_refuses_complex_numbers_so_do_we():
    def as_complex(x):
        return x * (1 + 1j) if isinstance(x, torch.Tensor) and x.is_floating_point() else x

    accepted = set()
    for name in ENTRIES.keys() - supporting(COMPLEX):
        for case in cases(ENTRIES[name], torch.float32, limit=4 if FULL else 1)[:: 1 if FULL else 3]:
            case.arguments = _map(as_complex, case.arguments)
            has_complex = any(x.is_complex() for x in case.tensors)
            accepted |= {name} if has_complex and not is_refused(case) and not case.expected() else set()
    # These have an obvious answer. PyTorch computes `silu`, and refuses only its gradient.
    assert accepted <= {"nan_to_num", "select_scatter", "slice_scatter", "nn.functional.silu"}


@pytest.mark.parametrize(
    "name",
    [name for name, entry in ENTRIES.items() if entry.error_inputs_func and not name.startswith("nn.")],
)
def test_what_pytorch_refuses_is_refused(name):
    accepted = [str(case) for case in invalid_cases(ENTRIES[name]) if not is_refused(case)]
    assert not accepted


def spread(name):
    """A sample with gradients and, in the full run, one of another dtype."""
    entry, chosen = ENTRIES[name], []
    dtypes = [dtype for dtype in DTYPES if dtype in entry.supported_dtypes("cpu")]
    takes_complex = (FULL or not dtypes) and not lacks_complex(entry)
    for dtype in dtypes[:1] + some(dtypes[1:], FULL, name) + [*COMPLEX[:takes_complex]]:
        usable = [case for case in cases(entry, dtype) if not case.relaxed & NOT_COMPARED_COMPILED]
        large = [case for case in usable if all(x.numel() > 1 for x in case.tensors[:1])] or usable
        chosen += [case for case in some(large, 1, name) if case.expected()]
    return chosen


def modules():
    names = list(ENTRIES) if FULL else COMPILED_SLICE.split()
    step = CASES_IN_A_MODULE // (1 + FULL)
    return [names[start : start + step] for start in range(0, len(names), step)]


@pytest.mark.parametrize("names", modules(), ids="+".join)
def test_compiled(names):
    batch = [case for name in names for case in spread(name)]
    for case, ours in zip(batch, run_compiled(batch, "cpu"), strict=True):
        try:
            compare(case, ours, case.expected()[1:])
        except AssertionError as error:
            error.add_note(f"in {case}")
            raise


@pytest.mark.parametrize("name", ["bincount", "nonzero", "repeat_interleave", "unique"])
def test_a_shape_that_depends_on_values_is_refused_when_compiled(name):
    case = next(
        case
        for case in cases(ENTRIES[name], torch.int64)
        if name != "repeat_interleave" or len(case.tensors) > 1
    )
    with pytest.raises(cg.Error, match=r"needs a tensor's value|depend on values"):
        run_compiled([case], "cpu")


def test_every_difference_names_entries_that_exist():
    known = {name.replace("nn.functional.", "F.") for x in ENTRIES.values() for name in (x.name, x.full_name)}
    assert {name for row in DIFFERENCES for name in row.entries.split()} - known == set()


def test_no_op_has_dropped_out_of_the_comparison():
    """Only those count that may refuse none of their samples."""
    refusing = {name for row in DIFFERENCES if row.relaxed is Relaxed.REFUSED for name in row.entries.split()}
    names = ({x.replace("nn.functional.", "F.") for x in (y.name, y.full_name)} for y in ENTRIES.values())
    assert sum(map(refusing.isdisjoint, names)) >= 560
