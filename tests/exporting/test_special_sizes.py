"""Sizes at which the general trace does not hold get cases of their own, in modules and in libraries."""

import numpy as np
import pytest
import torch
from libraries import SANITIZED, Call, assert_same, build, c_program, run, run_in_node
from typer.testing import CliRunner

import compiled_grad as cg
from compiled_grad.cli import app
from compiled_grad.exporting.capture import capture


def attend(T, past, new):
    rows = T.cat([past, new])
    return rows, (rows * new.diff(dim=0).sum() * rows).sum(0)


def in_libraries(path, calls):
    for options in (["--emit", "c", "--cpu", "host"], ["--emit", "wasm"]):
        done = CliRunner().invoke(app, ["compile", str(path), "-o", str(path.parent / "net"), *options])
        assert done.exit_code == 0, done.output
    build(path.parent, c_program(path.parent, calls), *SANITIZED)
    assert_same(run(path.parent, "./main"), calls)
    assert_same(run_in_node(path.parent, calls), calls)


def test_each_combination_of_special_sizes_has_its_forward_and_backward(tmp_path):
    total = cg.ones(2)

    def absorb(past):
        total.add_(past.mul_(2).sum(0))
        return total

    examples = tuple(cg.ones(n, 2, requires_grad=True) for n in (3, 4))
    cg.export(
        path := tmp_path / "net.vmfb",
        {"f": (lambda past, new: attend(cg, past, new), examples), "absorb": (absorb, (cg.ones(3, 2),))},
        cpu="host",
        grad=["f"],
        dynamic={"past": {0: "p"}, "new": {0: "n"}},
        special_sizes={"p": [0], "n": [1]},
    )
    module, calls, sums = cg.load_module(path), [], np.ones(2, "f4")

    def call(name, sizes, arguments, outcome, written=()):
        given = [x.copy() for x in arguments]
        got = getattr(module, name)(*given)
        got = [*got.values()] if isinstance(got, dict) else [*got] if isinstance(got, tuple) else [got]
        for x, y in zip(got + [given[n] for n in written], outcome, strict=True):
            np.testing.assert_allclose(x, y, 1e-4, 1e-5, strict=True)
        calls.append(Call(name, sizes, arguments, outcome, len(got), written))

    def arrays(tensors):
        return [x.detach().numpy() for x in tensors]

    torch.manual_seed(0)
    for sizes in ((0, 1), (5, 3), (0, 2), (2, 1)):
        inputs = [torch.randn(n, 2, requires_grad=True) for n in sizes]
        seeds = [torch.randn_like(x) for x in attend(torch, *inputs)]
        call("f", sizes, arrays(inputs), arrays(attend(torch, *inputs)))
        past = arrays(inputs)[0]
        call("absorb", sizes[:1], [past], [sums := sums + 2 * past.sum(0), 2 * past], written=(0,))
        gradients = torch.autograd.grad(attend(torch, *inputs), inputs, seeds)
        call("f_backward", sizes, arrays(seeds), arrays(gradients))
    with pytest.raises(ValueError, match=r"(?s)`n` to be at least 2.*special_sizes"):
        module.f(past, past[:0])
    calls.append(Call("f", (2, 0), (past, past[:0]), "`n` to be at least 2", 2))
    calls.append(Call("f_backward", (0, 1), arrays(seeds), "the `p` of the last call", 2))
    in_libraries(path, calls)


def test_a_graph_takes_a_size_of_0(tmp_path):
    graph = cg.trace(cg.compile(lambda x: (x.exp(), x.sum(0)), dynamic={"x": {0: "n"}}), cg.ones(3, 2))
    (path := tmp_path / "net.cg").write_text(str(graph))
    x = np.ones((0, 2), "f4")
    in_libraries(path, [Call("main", (0,), (x,), [x, x.sum(0)], 2)])


def test_a_quantized_layer_takes_one_row():
    layer = cg.quantize(cg.nn.Linear(64, 8), bits=4)
    (function,) = capture({"f": (layer, (cg.ones(3, 64),))}, dynamic={"input": {0: "n"}}).functions
    assert [x.message for x in function.limits if x.predicate == "eq"] == []


@pytest.mark.parametrize(
    ("function", "special", "message"),
    [
        (lambda x: x, {"n": 0}, "lists of sizes"),
        (lambda x: x, {"n": [-1]}, "lists of sizes"),
        (lambda x: x, {"m": [0]}, r"names 'm', and the functions' dynamic sizes are \['n'\]"),
        (lambda x: x.amax(0), {"n": [0]}, "being traced at the special sizes {'n': 0}"),
        (lambda x: x[:1], {"n": [0]}, "other tensors at the sizes {'n': 0}"),
    ],
)
def test_what_is_refused(function, special, message):
    with pytest.raises(cg.Error, match=message):
        capture({"f": (function, (cg.ones(3),))}, dynamic={"x": {0: "n"}}, special=special)
