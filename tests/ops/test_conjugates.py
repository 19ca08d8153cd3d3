"""`conj()`, `.H` and `.mH` are views in PyTorch. A program gives the same here, or is refused at its line."""

import inspect
import weakref

import numpy as np
import pytest
import torch
from interpreted import interpreted

import compiled_grad as cg

NUMBERS = np.complex64([[1 + 2j, 3 - 1j], [-2j, 4 + 5j]])


def writes_through(z):
    z.conj()[0] = 1j  # refused
    return z


def writes_through_a_part(z):
    z.mH.imag.mul_(2)  # refused
    return z


def writes_through_two(z):
    z.H.H.resolve_conj().add_(1)  # refused
    return z


def reads_after_a_write(z):
    h = z.mH
    z.real[0] = 7
    return h + 1  # refused


def reads_two_after_a_detached_write(z):
    row = z.conj().conj()[0]
    z.detach().mul_(2)
    return row.sum()  # refused


def reads_in_the_write(z):
    z += z.mH
    z[0] = z[1].conj()
    z[z.real > 3] = z[z.real > 3].conj()
    return z.conj_physical_()


def writes_elsewhere(z):
    h = z[0].conj()
    z[1] = 0
    return h * z


def writes_when_the_base_is_gone(z):
    h = (z + 1).mH
    h *= 2j
    return h


def writes_to_copies(z):
    copies = z.conj().resolve_conj(), z.conj_physical(), z.mH.clone()
    for copy in copies:
        copy += 1j
    z *= 2
    return sum(copies) + z


@pytest.fixture(params=[lambda f: f, cg.compile], ids=["uncompiled", "compiled"])
def mode(request):
    with interpreted(passes=False):
        yield request.param


@pytest.mark.parametrize(
    "program",
    [
        writes_through,
        writes_through_a_part,
        writes_through_two,
        reads_after_a_write,
        reads_two_after_a_detached_write,
    ],
)
def test_what_would_differ_is_refused(program, mode):
    with pytest.raises(cg.Error, match="conj_physical") as caught:
        mode(program)(cg.tensor(NUMBERS))
    lines, first = inspect.getsourcelines(program)
    assert lines[caught.value.places[0][0].line - first].endswith("# refused\n")


@pytest.mark.parametrize(
    "program", [reads_in_the_write, writes_elsewhere, writes_when_the_base_is_gone, writes_to_copies]
)
def test_the_rest_is_as_in_pytorch(program, mode):
    wanted = program(torch.tensor(NUMBERS)).numpy(force=True)
    np.testing.assert_array_equal(mode(program)(cg.tensor(NUMBERS)).numpy(), wanted)


def test_backward_keeps_what_it_read_before_the_write():
    w, x = cg.tensor(NUMBERS, requires_grad=True), cg.tensor(NUMBERS, requires_grad=True)
    h = w.conj()
    loss = (h * x).real.sum()
    w.grad = cg.ones_like(w)
    cg.optim.SGD([w], lr=1).step()
    loss.backward()
    np.testing.assert_array_equal(x.grad.numpy(), NUMBERS)
    with pytest.raises(cg.Error, match="out of date"):
        h.sum()


@interpreted(passes=False)
def test_compiled_calls_and_loops_see_it_too():
    z = cg.tensor(NUMBERS)
    double, total = cg.compile(lambda x: x.mul_(2)), cg.compile(lambda: h.sum())
    h = z.conj()
    assert [total().item() for _ in range(3)] == [8 - 4j] * 3
    with pytest.raises(cg.Error, match="would not reach"):
        double(h)
    double(z)
    with pytest.raises(cg.Error, match="out of date"):
        total()

    def in_a_loop(z):
        h = z.conj()
        return cg.fori_loop(0, 2, lambda i, total: total + z.add_(h).sum(), z.sum())

    with pytest.raises(cg.Error, match="out of date"):
        cg.compile(lambda z, h: z.mul_(2) + h)(z, z.conj())
    with pytest.raises(cg.Error, match="out of date"):
        cg.trace(in_a_loop, z)
    np.testing.assert_array_equal(z.numpy(), 2 * NUMBERS)


def test_the_results_of_factorizations_may_be_written():
    z = cg.tensor(NUMBERS, requires_grad=True)
    solution = cg.linalg.lu_solve(*cg.linalg.lu_factor(z), z, left=False)
    upper = cg.linalg.cholesky(z @ z.mH, upper=True)
    for result in (*cg.linalg.svd(z[:1]), *cg.svd(z), solution, upper):
        assert not result.mul_(0).any()


def test_no_memory_is_held():
    z = cg.tensor(NUMBERS)
    h = z.conj()
    base, copy = (weakref.ref(x._state.variable.storage) for x in (z, h))
    del z
    assert not base()
    del h
    assert not copy()
