"""Products of pairs of bfloat16. A CPU without AMX runs its instructions in the emulator `amx.c`."""

import ctypes
import functools
import itertools
import platform
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import compiled_grad as cg
from compiled_grad.exporting.variants import variants
from compiled_grad.passes.emit import kernel, square_products
from compiled_grad.passes.emit.cpu import with_kernels
from compiled_grad.passes.emit.squares import Unit
from compiled_grad.passes.functionalize import functionalize
from compiled_grad.passes.target import AVX512
from compiled_grad.runtime import amx, executable
from compiled_grad.runtime.building import build
from compiled_grad.runtime.cpus import find_cpu

pytestmark = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="AMX is used only on Linux"
)


class Emulator:
    """Reads and writes the variables of `amx.c`."""

    def __init__(self, folder):
        source, path = Path(__file__).with_name("amx.c"), folder / "amx.so"
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, "-o", path], check=True)
        self.library = ctypes.CDLL(path)
        self.fault = ctypes.c_char_p.in_dll(self.library, "fault")
        for name in ("products", "configured_threads"):
            setattr(self, name, ctypes.c_int.in_dll(self.library, name))
        for name in ("is_permitted", "is_broken"):
            setattr(self, name, ctypes.c_bool.in_dll(self.library, name))

    def permit(self):
        self.is_permitted.value = True
        return True


@pytest.fixture(scope="module")
def emulator(tmp_path_factory):
    """None on a CPU that has AMX."""
    host = find_cpu("host")
    if host.has("amx-tile") and not amx.ask_for_amx():
        pytest.skip("Linux does not let this process use AMX")
    if host.has("amx-tile"):
        yield None
        return
    emulator = Emulator(tmp_path_factory.mktemp("amx"))
    config = host._replace(features=host.features | {"amx-tile": True, "amx-bf16": True}).backend
    config = config._replace(machine=with_kernels(AVX512))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(executable, "backend", lambda name: config._replace(denormals="as set"))
        patch.setattr(executable, "ask_for_amx", emulator.permit)
        patch.setattr(executable, "_amx_works", functools.cache(executable._amx_works.__wrapped__))
        emulator.library.install()
        yield emulator
        emulator.library.uninstall()


@pytest.fixture(params=["amx", "dot_products"])
def in_squares(request, emulator, monkeypatch):
    """For each product that is compiled, whether it uses the unit."""
    if request.param == "amx":
        assert executable._amx_works()
    else:
        if not find_cpu("host").has("avx512bf16"):
            pytest.skip("this CPU has no dot products of bfloat16")
        config = find_cpu("host").backend._replace(machine=find_cpu("znver4", "x86_64").backend.machine)
        monkeypatch.setattr(executable, "backend", lambda name: config._replace(denormals="as set"))
        monkeypatch.setattr(executable, "_amx_works", lambda: False)
        monkeypatch.setattr(Unit, "traits", Unit.traits._replace(in_float32=4))  # for smaller products too
    chosen = []

    def choose(*arguments):
        chosen.append(bool(product := square_products.choose_square_product(*arguments)))
        return product

    monkeypatch.setattr(kernel, "choose_square_product", choose)
    before = emulator and emulator.products.value
    yield chosen
    cg.set_flush_denormal(True)
    if emulator:
        assert (emulator.fault.value, emulator.configured_threads.value) == (None, 0)
        assert (emulator.products.value > before) == (any(chosen) and request.param == "amx")


def whole_numbers(*shape, order="C", dtype=cg.bfloat16):
    """So small that every sum of their products is exact in float32. NaN lies all around them."""
    array = np.random.default_rng(sum(shape)).integers(-60, 60, shape)
    stored = array.swapaxes(-1, -2) if order == "F" else array
    padded = np.pad(
        stored.astype(np.float32), [(0, 0)] * (len(shape) - 2) + [(1, 1)] * 2, constant_values=np.nan
    )
    tensor = cg.tensor(padded).to(dtype)[..., 1:-1, 1:-1]
    return array.astype(np.float64), tensor.mT if order == "F" else tensor


def check_products(cases):
    pairs = [
        (whole_numbers(*batch, rows, depth, order=a), whole_numbers(*batch, depth, columns, order=b))
        for (*batch, rows, depth, columns), (a, b) in cases
    ]
    totals = [cg.ones(*a.shape[:-1], b.shape[-1]) for (a, _), (b, _) in pairs]
    add = cg.compile(lambda operands: [total.add_(a.float() @ b.float()) for total, (a, b) in operands])
    add([(total, (a[1], b[1])) for total, (a, b) in zip(totals, pairs)])
    for total, ((a, _), (b, _)) in zip(totals, pairs):
        np.testing.assert_array_equal(total.numpy(), 1 + a @ b)


SHAPES = [
    (64, 96, 128),
    (301, 77, 290),
    (3, 45, 1101, 50),
    (13, 130, 601),
    (161, 1056, 288),
    (2, 2, 70, 17, 99),
]
ORDERS = ["CC", "CF", "FC", "FF"]


def test_products_of_any_size_and_order_added_in_place(in_squares):
    check_products(zip(SHAPES, itertools.cycle(ORDERS[::-1])))
    assert in_squares == [True] * len(SHAPES)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_random_products(in_squares, seed):
    draw = np.random.default_rng(seed).integers
    shapes = [
        (*draw(1, 4, seed % 2).tolist(), *(draw(8, 90, 3) * draw(1, [7, 24, 7])).tolist()) for _ in range(12)
    ]
    check_products(zip(shapes, itertools.cycle(ORDERS)))
    assert sum(in_squares) > 8


def test_dynamic_sizes_end_anywhere(in_squares):
    sizes = {"a": {0: "rows", 1: "depth"}, "b": {0: "depth", 1: "columns"}}
    multiply = cg.compile(lambda a, b: (a.float() @ b.float(), b.float().T @ b.float()), dynamic=sizes)
    for rows, depth, columns in [(75, 601, 131), (4, 5, 3), (300, 32, 64)]:
        (a, x), (b, y) = whole_numbers(rows, depth), whole_numbers(depth, columns)
        for found, wanted in zip(multiply(x.contiguous(), y.contiguous()), (a @ b, b.T @ b)):
            np.testing.assert_array_equal(found.numpy(), wanted)
    assert in_squares == [True, True]


@pytest.mark.parametrize(
    ("layer", "shapes"),
    [
        ("linear", [(150, 90), (70, 90)]),
        pytest.param("conv2d", [(2, 64, 19, 31), (96, 64, 3, 3)], marks=pytest.mark.slow),
        pytest.param("conv2d", [(2, 90, 9, 30), (61, 90, 3, 2)], marks=pytest.mark.slow),
    ],
)
def test_a_layer_and_its_gradients_are_rounded_once(in_squares, layer, shapes):
    def program(T, x, w):
        y = getattr(T.nn.functional, layer)(x, w)
        return y, *T.autograd.grad(y, (x, w), y.detach().sign())

    arrays, tensors = zip(*(whole_numbers(*shape) for shape in shapes))
    expected = program(torch, *(torch.tensor(a, requires_grad=True) for a in arrays))
    channels_last = (x.movedim(1, -1).contiguous().movedim(-1, 1) for x in tensors)
    results = cg.compile(program)(cg, *(x.requires_grad_() for x in channels_last))
    for found, wanted in zip(results, expected):
        np.testing.assert_array_equal(found.detach().float().numpy(), wanted.detach().bfloat16().float())
    assert in_squares == [True] * 3


def test_infinities_and_denormals_stay_in_their_own_sums(in_squares):
    (a, _), (b, _) = whole_numbers(40, 1101), whole_numbers(1101, 50)
    a[0, -1], b[-1, -1], a[2, 0], a[3] = np.inf, -np.inf, np.nan, a[3] * 2.0**-133
    x, y = (cg.tensor(z).bfloat16() for z in (a, b))
    multiply = cg.compile(lambda x, y: x.float() @ y.float())
    with np.errstate(invalid="ignore"):
        for flushes in (False, True):
            cg.set_flush_denormal(flushes)
            a[3] *= not flushes
            np.testing.assert_array_equal(multiply(x, y).numpy(), (a[..., None] * b).sum(1))
    assert in_squares == [True]


def test_float32_is_rounded_only_at_medium_precision(in_squares):
    x, multiply = torch.randn(50, 70, generator=torch.manual_seed(0)), cg.compile(lambda x: x @ x.T)
    for precision, operand in [("high", x), ("medium", x.bfloat16()), ("highest", x)]:
        cg.set_float32_matmul_precision(precision)
        expected = operand.double() @ operand.double().T
        np.testing.assert_allclose(multiply(cg.tensor(x.numpy())).numpy(), expected, atol=1e-4)
    assert in_squares.count(True) == 1


def test_medium_precision_spares_linear_algebra_and_convolutions(in_squares):
    cg.set_float32_matmul_precision("medium")
    cg.compile(cg.linalg.matrix_exp)(cg.eye(64))
    cg.compile(cg.nn.functional.conv2d)(cg.ones(2, 64, 9, 9), cg.ones(64, 64, 3, 3))
    assert in_squares and not any(in_squares)


def test_bytes_go_with_bfloat16_but_float16_and_small_products_stay_in_vectors(in_squares):
    def products(a, codes):
        return a.float() @ codes.float(), a[:2].float() @ codes.float(), a.half().float() @ codes.float()

    (a, x), b = whole_numbers(40, 70), whole_numbers(70, 50)[0]
    for found in cg.compile(products)(x, cg.tensor(b).to(cg.int8)):
        np.testing.assert_array_equal(found.numpy(), (a @ b)[: len(found)])
    assert sorted(in_squares) == [False, False, True]


def test_units_that_fail_their_test_are_not_used(emulator):
    if not emulator:
        pytest.skip("only the emulator can be broken")
    emulator.is_broken.value = True
    with pytest.warns(UserWarning, match="does not use this CPU's AMX"):
        works = executable._amx_works.__wrapped__()
    emulator.is_broken.value = False
    assert not works


def test_units_that_linux_refuses_are_not_used(emulator, monkeypatch):
    if not emulator:
        pytest.skip("Linux grants them here")
    monkeypatch.setattr(amx, "find_cpu", lambda name: find_cpu("sapphirerapids", "x86_64"))
    monkeypatch.setattr(executable, "ask_for_amx", amx.ask_for_amx)
    assert not executable._amx_works.__wrapped__()


def test_the_largest_blocks_take_the_stack_that_the_manual_says():
    a, b = (cg.empty(2048, depth, dtype=cg.bfloat16) for depth in (1024, 4096))
    graph = functionalize(cg.trace(lambda a, b: (a @ a.T, b @ b.T), a, b))
    config = amx.with_amx(find_cpu("sapphirerapids", "x86_64").backend)
    assert 500 << 10 < build(graph, config, (), False).stack_bytes < 620 << 10


@pytest.mark.parametrize("cpu", ["sapphirerapids", "znver4"])
def test_an_export_has_no_tiles_and_fits_the_stack_of_irees_threads(cpu):
    a, b = (cg.empty(2048, depth, dtype=cg.bfloat16) for depth in (384, 4096))
    graph = functionalize(cg.trace(lambda a, b: (a @ a.T, b @ b.T), a, b))
    (variant,) = variants(["cpu"], f"x86_64:{cpu}", False)
    assert not variant.backend.machine.has_amx
    assert bool(variant.backend.machine.tensor_cores) == (cpu == "znver4")
    assert build(graph, variant.backend, (), False).stack_bytes < 112 << 10
