"""Each op rounds by itself, so equal expressions are equal, wherever and however they are computed."""

import operator
import random
import re
from functools import partial

import numpy as np
import pytest
import torch

import compiled_grad as cg
from compiled_grad.exporting.pieces import adapt
from compiled_grad.ir.errors import CompilerError
from compiled_grad.passes.emit.module import emit
from compiled_grad.passes.pipeline import lower
from compiled_grad.runtime import compiler, denormals, team
from compiled_grad.runtime.denormals import keep_denormals
from compiled_grad.runtime.rounding import round_each_op
from compiled_grad.runtime.targets import backend

DRAW = np.random.default_rng(0)


def cancelling(a, b, mask):
    """`b` equals `a`, and `mask` is the lowest float. A fused multiply-add spoils each of these."""
    y = a * 0.37
    return [
        (a * a - b * b).sqrt(),
        a * 1e10 * b + -b * 1e10 * a,
        (y - y.amin(1, keepdim=True)).sqrt().amin(1),
        ((a + mask) * 48**-0.5).softmax(-1) - 1 / 32,
        (a.exp() @ cg.zeros(32, 32) + a * a) - b * b,  # in a product's epilogue
        cg.stack([a * a, -b * b]).sum(0),
    ]


def operands():
    a = DRAW.standard_normal((9, 32)).astype(np.float32)
    return a, a.copy(), np.full_like(a, np.finfo(np.float32).min)


def test_equal_expressions_cancel(target):
    results = cg.compile(cancelling, target=target)(*map(cg.tensor, operands()))
    assert [x.abs().max().item() for x in results] == [0] * 6


@pytest.mark.parametrize("cpu", ["host", "x86-64-v2"])
def test_they_cancel_in_an_export_too(cpu, tmp_path):
    if cpu != "host" and backend("cpu").architecture != "x86_64":
        pytest.skip("needs x86-64")
    halves = np.arange(0x7C01, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = (halves[:-2] + halves[1:-1]) / 2
    floats = np.concatenate([halves, -ties, np.nextafter(ties, 0), np.nextafter(ties, 1)])
    functions = {"cancel": (cancelling, operands()), "narrow": (cg.Tensor.half, (floats,))}
    cg.export(tmp_path / "model.vmfb", functions, cpu=cpu)
    module = cg.load_module(tmp_path / "model.vmfb")
    assert [abs(x).max() for x in module.cancel(*operands())] == [0] * 6
    assert module.narrow(floats).tobytes() == floats.astype(np.float16).tobytes()


def chains(*values):
    choose = random.Random(0).choice
    values = list(values)
    for _ in range(8):
        product = choose(values) * choose([*values, 0.3, 3.0])
        values.append(choose([operator.add, operator.sub])(product, choose(values)))
    return values


def test_arithmetic_has_the_bits_of_pytorchs(target):
    """37 elements end in a part of a vector."""
    names, data = ["float32", "float64", "float16", "bfloat16"], DRAW.uniform(0.5, 1.5, (3, 37))

    def program(T, x):
        return [T.stack(chains(*x.to(getattr(T, name)))).double() for name in names]

    found = cg.compile(program, target=target)(cg, cg.tensor(data))
    for ours, theirs in zip(found, program(torch, torch.tensor(data)), strict=True):
        np.testing.assert_array_equal(ours.numpy(), theirs.numpy())


def test_a_function_of_a_constant_equals_that_of_a_variable(target):
    numbers = [0.11, 0.59, 0.77, 2.9]
    functions = [cg.exp, cg.log, cg.tanh, cg.erf, cg.sin, cg.atan, lambda x: x**0.7]

    def differences(x):
        return [cg.stack([f(cg.full((), n)) for n in numbers]) - f(x) for f in functions]

    found = cg.compile(differences, target=target)(cg.tensor(numbers))
    assert [x.tolist() for x in found] == [[0] * len(numbers)] * len(functions)


def test_a_double_reaches_float16_in_one_way():
    number = 1 + 2**-11 + 1e-12  # above a tie, until it is a float32

    def narrowed(x):
        return [x.half(), cg.full_like(x, number).half(), cg.full_like(x, number, dtype=cg.float16)]

    expected = torch.tensor(number, dtype=torch.float64).half().item()
    for run in (narrowed, cg.compile(narrowed)):
        assert [x.item() for x in run(cg.tensor(number, dtype=cg.float64))] == [expected] * 3


def mlir_for(config):
    """The user's multiply and add, and a product's."""
    graph = cg.trace(lambda a, b: ((a * a - b).sqrt(), a @ b), cg.ones(8, 8), cg.ones(8, 8))
    return emit(lower(graph, config.machine), config.machine, config.device).text


def binaries(name, folder, suffix):
    config = backend(name)
    flags = (*config.flags, f"--iree-hal-dump-executable-binaries-to={folder}")
    compiler.compile_mlir(mlir_for(config), config._replace(flags=flags))
    return [path.read_bytes() for path in folder.glob(f"*.{suffix}")]


def test_ptx_names_the_rounding_of_each_op(tmp_path):
    """`ptxas` fuses a multiply and an add that do not."""
    text = b"".join(binaries("cuda", tmp_path, "ptx")).decode()
    assert set(re.findall(r"(\S+)\.f32\s+%\w+,", text)) - {"selp"} == {
        "fma.rn",
        "mul.rn",
        "sub.rn",
        "sqrt.rn",
    }


def test_spirv_forbids_the_contraction_of_each_op(tmp_path):
    decorate, no_contraction, extended, fma, subtract, multiply = 71, 42, 12, 50, 131, 133
    marks = []
    for binary in binaries("vulkan", tmp_path, "spv"):
        words, marked = np.frombuffer(binary, np.uint32)[5:].tolist(), set()
        while words:
            op, operands, words = words[0] & 0xFFFF, words[1 : words[0] >> 16], words[words[0] >> 16 :]
            if op == decorate and operands[1] == no_contraction:
                marked.add(operands[0])
            elif op in (subtract, multiply) or (op == extended and operands[3] == fma):
                marks.append((op, operands[1] in marked))
    assert set(marks) == {(extended, True), (subtract, True), (multiply, True)}


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("cpu", "fastmath<contract>", "{fastmathFlags = #llvm.fastmath<contract>}"),
        ("cpu", "fastmath<contract>", "flags<contract>"),
        ("cpu", "llvm.fsub", "llvm.subtract"),
        ("cpu", "llvm.func @k", "llvm.func external @k"),
        ("cpu", "builtin.module", "module"),
        ("cpu", "export public", "export"),
        ("vulkan", "spirv.FMul %", "spirv.FMul(%"),
        ("vulkan", "spirv.FMul", "spirv.Times"),
        ("vulkan", "spirv.", "llvm."),
        ("cuda", "__nv_sqrtf", "__nv_fast_sqrtf"),
        ("cuda", "llvm.func @k", "gpu.func @k"),
        ("cuda", "llvm.call @", "llvm.call tail @"),
        ("cuda", " : f32", " fastmath<contract> : f32"),
    ],
)
def test_an_edit_that_misses_is_an_error(name, old, new):
    def edited(mlir):
        mlir = round_each_op(mlir, name)
        return (
            team.share_kernels(keep_denormals(mlir, "x86_64", "kept"), {"k0"}, "x86_64")
            if name == "cpu"
            else mlir
        )

    config = backend(name)
    flags = (*config.flags, "--compile-from=stream", "--compile-to=executable-targets")
    mlir = compiler.run_compiler(mlir_for(config), flags).data.decode()
    assert edited(mlir) != mlir  # or IREE no longer has the fault
    with pytest.raises(CompilerError, match="IREE's output"):
        edited(mlir.replace(old, new))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("module {", "builtin.module {"),
        ("util.initializer {", "util.init {"),
        ("util.func public", "func.func public"),
        ("util.global private", "util.global"),
        ("util.global private", "util.variable private"),
        ("load immutable", "load {immutable}"),
        ("hal.executable private @", "hal.executable @"),
    ],
)
def test_an_edit_for_an_export_that_misses_is_an_error(old, new):
    mlir = compiler.compile_mlir(mlir_for(backend("cpu")), backend("cpu"), until="hal").data.decode()
    assert adapt(mlir, "prefix.")[1]
    with pytest.raises(CompilerError, match="IREE's output"):
        adapt(mlir.replace(old, new), "prefix.")


def test_code_that_has_no_room_for_an_address_is_an_error():
    for link in (
        partial(team.link, kernels={"k0"}),
        partial(denormals.link, architecture="x86_64", mode="as set"),
    ):
        with pytest.raises(CompilerError, match="IREE's output lacks"):
            link(b"other code")
