"""Programs from public bug reports. `expected.json` holds PyTorch's answers, or those of a reference twin."""

import inspect
import json
import runpy
from pathlib import Path

import pytest
from modes import assert_close

import compiled_grad as cg

CASES = runpy.run_path(str(Path(__file__).with_name("cases.py")))
EXPECTED = json.loads(Path(__file__).with_name("expected.json").read_text())
ANSWERED = {name: entry["values"] for name, entry in EXPECTED.items() if not entry.get("refuse")}


def require_answers(results):
    for name, values in ANSWERED.items():
        for key, expected in values.items():
            print(name, key)
            assert_close(results[name][key], expected, 1e-4)


def all_cases():
    return {name: CASES[name](cg) for name in ANSWERED}


def test_uncompiled():
    require_answers(all_cases())


def test_compiled(target):
    compiled = cg.compile(all_cases, target=target)
    compiled()  # nothing of this call may leak into the next
    require_answers(compiled())


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("name", sorted(EXPECTED.keys() - ANSWERED.keys()))
def test_refusals_name_the_line(name, compiled):
    lines, first = inspect.getsourcelines(CASES[name])
    blamed = first + next(i for i, line in enumerate(lines) if "# blame" in line)
    with pytest.raises(cg.Error, match=rf"cases\.py:{blamed}\b"):
        cg.compile(CASES[name], disable=not compiled)(cg)
