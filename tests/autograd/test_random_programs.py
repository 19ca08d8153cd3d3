"""Values and gradients of random programs against an independent oracle.

For a long run, set PROGRAMS to the numbers of uncompiled and of compiled programs, as in `100000,2000`.
Vulkan and CUDA get 8 in 100 of the compiled ones and at least 8, since their kernels take longer to compile.
"""

import os

import numpy as np
import pytest
from hypothesis import HealthCheck, given, note, settings
from hypothesis import strategies as st
from modes import assert_close, run
from programs import DIRECTIONS, Program

import compiled_grad as cg

UNCOMPILED, COMPILED = map(int, os.environ.get("PROGRAMS", "500,60").split(","))
BATCH = 10  # programs to a module, since a compile costs more than a program does

seeds = st.lists(st.integers(0, 2**32), min_size=6, max_size=20)


def examples(count):
    return settings(
        max_examples=count,
        deadline=None,
        derandomize=True,
        database=None,
        suppress_health_check=list(HealthCheck),
    )


def check(programs, mode, target=None):
    scopes = [
        {"tensor": cg.tensor, "cat": cg.cat, "no_grad": cg.no_grad, "constants": p.constants}
        for p in programs
    ]
    for program, scope in zip(programs, scopes):
        note(program)
        exec(repr(program), scope)
    bodies = [scope["body"] for scope in scopes]
    arguments = [[scope[name] for name in program.arguments] for program, scope in zip(programs, scopes)]

    def everything(arguments):
        results = [body(*given) for body, given in zip(bodies, arguments)]
        return sum(loss for loss, _ in results), results

    if mode == "inside":
        _, results = run(mode, everything, arguments, target=target)
    else:
        total, results = (cg.compile(everything, target=target) if mode == "outside" else everything)(
            arguments
        )
    for program, scope, (loss, tensors) in zip(programs, scopes, results):
        scope.update(zip(program.results, tensors))
        assert_close(loss, program.inner_loss[0], 1e-8)
        for name in [*program.outer, *program.results]:
            assert_close(scope[name], program.tensors[name].read()[0], 1e-8)
    if mode != "inside":  # the history that the call leaves on its arguments and results counts too
        (total + sum(eval(program.later, scope) for program, scope in zip(programs, scopes))).backward()
    for program, scope in zip(programs, scopes):
        found = np.zeros(DIRECTIONS)
        for name, directions in program.directions.items():
            if scope[name].grad is not None:
                found += (scope[name].grad.numpy()[..., None] * directions).reshape(-1, DIRECTIONS).sum(0)
        expected = program.inner_loss[1] + (program.later_loss[1] if mode != "inside" else 0)
        np.testing.assert_allclose(found, expected, rtol=1e-7, atol=1e-7)


@examples(UNCOMPILED)
@given(seeds)
def test_uncompiled(seeds):
    check([Program(seeds)], "uncompiled")


@pytest.mark.parametrize("mode", ["inside", "outside"])
def test_compiled(mode, target):
    """One program in each batch is large enough to be split across threads, where a misplaced write races."""
    count, size, large = (COMPILED // 2, BATCH, 128) if target == "cpu" else (max(COMPILED // 25, 4), 2, 127)

    @examples(max(count // size, 1))
    @given(st.lists(seeds, min_size=size, max_size=size))
    def check_batch(batch):
        check([Program(batch[0], sizes=(large,)), *map(Program, batch[1:])], mode, target)

    check_batch()
