"""Random Python programs give the same compiled as uncompiled, call after call.

For a long run, set PYTHON_PROGRAMS to the numbers of programs to run without the passes, through them, and
through IREE, as in `50000,2000,200`. `python tests/python_oracle.py SEED --reduce` shortens a failure.
"""

import copy
import functools
import os

import pytest
from python_oracle import MODES, check, reduced, uncompiled, variables_of
from python_programs import UNREPEATABLE, program

import compiled_grad as cg

COUNTS = dict(zip(MODES, map(int, os.environ.get("PYTHON_PROGRAMS", "50,15,2").split(","))))


@pytest.mark.parametrize("mode", MODES)
def test_compiled_is_as_uncompiled(mode):
    start = sum(list(COUNTS.values())[: list(MODES).index(mode)])  # each mode has programs of its own
    with MODES[mode]():
        failures = {seed: check(program(seed)) for seed in range(start, start + COUNTS[mode])}
    failures = {seed: failure for seed, failure in failures.items() if failure}
    if failures:
        seed, first = next(iter(failures.items()))
        pytest.fail(f"seeds {list(failures)} fail\n# seed {seed}: {first.cause}\n{first.script}", False)


def test_uncompiled_is_as_uncompiled():
    assert not [seed for seed in range(30) if check(program(seed), uncompiled)]


def stale(function):
    results = []

    def call(*arguments):
        results[:] = results or [function(*arguments)]
        return results[0]

    return call


def copying(function):
    return lambda *arguments: tuple(copy.copy(x) if type(x) is list else x for x in function(*arguments))


def refusing(function, runs=False):
    def call(*arguments):
        if runs:
            function(*arguments)
        raise cg.Error("refused")

    return call


COUNTING = f"""\
import compiled_grad as cg
counts, x = [0], cg.ones(1)
def count():
    counts[0] += 1{UNREPEATABLE}
    return x * counts[0], counts
unneeded = 1
compiled_count = cg.compile(count)
result1 = compiled_count()
result2 = compiled_count()
"""


@pytest.mark.parametrize("compiler", [stale, copying, functools.partial(refusing, runs=True)])
def test_a_fault_is_reduced_to_a_script_that_shows_it(compiler):
    script = reduced(COUNTING, compiler).script
    with variables_of(script, compiler) as variables, pytest.raises(AssertionError):
        exec(script, variables)
    right = refusing if "except" in script else uncompiled
    with variables_of(script, right) as variables:
        exec(script, variables)
    assert "unneeded" not in script


def test_only_a_marked_program_may_be_refused():
    assert check(COUNTING, refusing) is None
    assert check(COUNTING.replace(UNREPEATABLE, ""), refusing).cause == "refused: refused"
    assert 0 < sum(UNREPEATABLE in program(seed) for seed in range(100)) < 20
