"""Every primitive, and whole models, give the right numbers in a library."""

import numpy as np
import pytest
import torch
from build_kit import export_workload
from libraries import Call, build, c_program, outcomes, run, run_in_node
from mirror import ours
from primitive_table import ALL, TABLE, describe, graph_of, samples
from workloads import ODD_WORKLOADS

import compiled_grad as cg
from compiled_grad.exporting import nesting
from compiled_grad.exporting.bundle import Bundle, ModuleFunction
from compiled_grad.exporting.capture import capture
from compiled_grad.exporting.output import Output
from compiled_grad.exporting.source import read_source
from compiled_grad.ir import interpret

each_kind = pytest.mark.parametrize("emit", ["c", "wasm"])


def results_of(bundle, emit, folder, arguments, expected):
    Output(folder / "net", emit, ["cpu"], "host" if emit == "c" else "portable", None, None, None).write(
        bundle
    )
    calls = [Call("main", (), tuple(arguments), list(expected), len(expected))]
    if emit == "c":
        build(folder, c_program(folder, calls))
    (results,) = outcomes(run(folder, "./main") if emit == "c" else run_in_node(folder, calls), calls)
    assert not isinstance(results, str), results
    return results


@pytest.mark.slow
@each_kind
@pytest.mark.parametrize("dtype", ALL, ids=lambda dtype: dtype.name)
def test_primitives(emit, dtype, tmp_path):
    """The answers are the interpreter's, which the suite holds to PyTorch's."""
    cases = [(op, sample) for op in TABLE for sample in samples(op, [dtype])]
    graph, arguments = graph_of(cases)
    expected = interpret(graph, *(x.copy() for x in arguments))
    names = [f"x{position}" for position in range(len(arguments))]
    takes, returns = dict.fromkeys(names, nesting.TENSOR), ["list", [nesting.TENSOR] * len(cases)]
    bundle = Bundle([ModuleFunction.of("main", graph, names, takes, returns)], [])
    for (op, sample), x, y in zip(cases, results_of(bundle, emit, tmp_path, arguments, expected), expected):
        if TABLE[op].rounds and dtype.is_floating_point and y.dtype == dtype.numpy:
            limits = 4 * cg.finfo(dtype).eps, cg.finfo(dtype).tiny
            np.testing.assert_allclose(
                x.astype(float), y.astype(float), *limits, err_msg=describe(op, sample)
            )
        else:
            x, y = (z.astype(float) if z.dtype.itemsize == 2 else z for z in (x, y))
            np.testing.assert_array_equal(x, y, err_msg=describe(op, sample))


@pytest.mark.slow
@each_kind
@pytest.mark.parametrize("name", ODD_WORKLOADS)
def test_workloads(emit, name, tmp_path):
    arguments, expected, limits = export_workload(tmp_path / "net.vmfb", name, ["cpu"])
    results = results_of(read_source(tmp_path / "net.vmfb"), emit, tmp_path, arguments, expected)
    for x, y, limit in zip(results, expected, limits):
        np.testing.assert_allclose(x, y, limit["rtol"], limit["atol"], err_msg=limit["label"])


@pytest.mark.slow
@each_kind
def test_large_ops(emit, tmp_path):
    layer = cg.quantize(cg.nn.Linear(96, 300), bits=4)

    def function(library, q, x):
        y = library.nn.functional.scaled_dot_product_attention(q, q, q, is_causal=True)
        weight, bias = layer.weight, layer.bias
        if library is torch:
            weight, bias = (torch.tensor(z.detach().numpy()) for z in (weight, bias))
        products = (library.nn.functional.linear(rows, weight, bias) for rows in (x, x[:1]))
        solved = library.linalg.solve(x[:20, :20] + 9 * library.eye(20), x[:20])
        return *library.autograd.grad(y.square().sum(), q), *products, solved, library.fft.rfft(x).abs()

    q, x = torch.randn(1, 2, 300, 32, requires_grad=True), torch.randn(70, 96)
    expected = [y.detach().numpy() for y in function(torch, q, x)]
    bundle = capture({"main": (lambda q, x: function(cg, q, x), ours((q, x)))})
    for got, wanted in zip(
        results_of(bundle, emit, tmp_path, [q.detach().numpy(), x.numpy()], expected), expected
    ):
        np.testing.assert_allclose(got, wanted, atol=1e-4, rtol=1e-4)


def test_every_half_float_converts_without_the_instruction(tmp_path):
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    with np.errstate(all="ignore"):  # each half, each tie between two, and that tie's neighbours
        bits = halves.astype(np.float32).view(np.uint32)[:, None] + np.uint32([0, 0xFFF, 0x1000, 0x1001])
        floats = np.concatenate([bits.view(np.float32).ravel(), np.float32([1e38, -7e4, 2**-25, 3 * 2**-25])])
        expected = halves.astype(np.float32), floats.astype(np.float16)
    cg.export(tmp_path / "net", {"main": (lambda x, y: (x.float(), y.half()), (halves, floats))}, emit="wasm")
    calls = [Call("main", (), (halves, floats), list(expected), 2)]
    for x, y in zip(next(outcomes(run_in_node(tmp_path, calls), calls)), expected, strict=True):
        np.testing.assert_array_equal(x, y)
        assert (np.signbit(x) == np.signbit(y))[~np.isnan(y)].all()
