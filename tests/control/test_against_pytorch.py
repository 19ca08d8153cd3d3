"""Loops and branches give the values and gradients of the same program with Python's own, in PyTorch."""

import pytest
import torch
from interpreted import interpreted
from loop_programs import PROGRAMS, REFERENCE, leaves
from mirror import assert_same
from modes import every_mode, run

import compiled_grad as cg

every_program = pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)


def expected(program):
    x, w = leaves(torch)
    loss = program(REFERENCE, x, w)
    loss.backward()
    return loss, x.grad, w.grad


@every_mode
@every_program
@interpreted()
def test_values_and_gradients(program, mode):
    x, w = leaves(cg)
    loss = run(mode, lambda x, w: program(cg, x, w), x, w)
    assert_same((loss, x.grad, w.grad), expected(program))


@every_program
@interpreted()
def test_second_derivatives(program):
    def penalty(T, x, w):
        gradients = T.autograd.grad(program(T, x, w), (x, w), create_graph=True)
        return T.autograd.grad(sum((g * g).sum() for g in gradients), (x, w))

    got = cg.compile(lambda x, w: penalty(cg, x, w))(*leaves(cg))
    assert_same(got, penalty(REFERENCE, *leaves(torch)), 1e-8)


@pytest.mark.parametrize("name", sorted(set(PROGRAMS) - {"hooks"}))  # forward mode runs no hooks
@interpreted()
def test_transforms(name):
    program = PROGRAMS[name]

    def derivatives(T, x, w):
        batch = T.stack([x, -x.flip(0) / 4, x * x])
        gradient = T.func.grad(lambda x, w: program(T, x, w), (0, 1))
        if T is cg:
            checkpointed = cg.func.grad(lambda x: cg.utils.checkpoint.checkpoint(program, cg, x, w))(x)
            tangent = cg.func.jvp(lambda x: program(cg, x, w), (x,), (x * x,))[1]
            return cg.vmap(gradient, (0, None))(batch, w), checkpointed, tangent
        each = [torch.autograd.grad(program(T, y, w), (y, w)) for y in batch]
        return tuple(map(torch.stack, zip(*each))), each[0][0], (each[0][0] * x * x).sum()

    got = cg.compile(lambda x, w: derivatives(cg, x, w))(*leaves(cg))
    assert_same(got, derivatives(REFERENCE, *leaves(torch)), 1e-8)
    assert_same(derivatives(cg, *leaves(cg)), got)


# Between them these have every kind of loop, index and check. A GPU's kernels take long to compile.
ON_A_GPU = ["run_time_indices", "halving", "guarded_logarithm"]


def gradients(names):
    """One function for all the programs, since a compile costs more than a program does."""

    def each(x, w):
        losses = [PROGRAMS[name](cg, x, w) for name in names]
        return [(loss, *cg.autograd.grad(loss, (x, w))) for loss in losses]

    return each


def test_machine_code(target):
    names = PROGRAMS if target == "cpu" else ON_A_GPU
    got = cg.compile(gradients(names), target=target)(*leaves(cg))
    assert_same(got, [expected(PROGRAMS[name]) for name in names])
