import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch
from typer.testing import CliRunner

import compiled_grad as cg
from compiled_grad import ir
from compiled_grad.cli import app
from compiled_grad.cli.values import format_literal, read_inputs

GRAPH = """version 1
graph(%x: float32[n, 4],  # not %this
      %w: float32[2]) {
  %y = mul %x[:, :2], %w
  %z = exp %y
  write %z[:, 0], 0.0
  write %x[:, 3], 1.0
  %total = sum %z, axes=[0, 1]
  return %total[0, 0]
}
"""
PYTHON = """import compiled_grad as cg
print("loading")
weight = cg.tensor([2.0, 3.0], requires_grad=True)
optimizer = cg.optim.SGD([weight], lr=0.5)

def loss(x, power):
    y = (x * weight).exp()
    y[0] = 0
    return (y**power).sum()

def step(x):
    optimizer.zero_grad()
    (x * weight).sum().backward()
    optimizer.step()

def broken(x):
    return missing

@cg.compile(dynamic={"x": {0: "n"}})
def total(x):
    return x.sum() + cg.compiler.is_exporting()
"""
X, W = np.arange(12, dtype=np.float32).reshape(3, 4) / 10, np.float32([0.5, -1])


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("g.cg").write_text(GRAPH)
    Path("m.py").write_text(PYTHON)
    np.save("x.npy", X)
    safetensors.numpy.save_file({"w": W}, "w.safetensors")


def cli(*args, stdin=None, status=0):
    done = CliRunner().invoke(app, args, input=stdin, catch_exceptions=False)
    assert done.exit_code == status, done.stderr
    assert not (status and done.stdout)
    return done.stderr if status else done.stdout


def reference():
    x, w = (torch.tensor(value, requires_grad=True) for value in (X, W))
    total = (x[:, :2] * w).exp()[:, 1].sum()
    return total.item(), *(gradient.numpy() for gradient in torch.autograd.grad(2 * total, [x, w]))


def test_check():
    assert cli("check", "-", stdin=GRAPH) == "main(x: float32[n, 4], w: float32[2]) -> (float32[])\n"
    assert cli("check", "m.py:loss", "-i", "2xf32", "-i", "3") == "loss(x: float32[2]) -> (float32[])\n"


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_the_inputs_keep_their_names_on_a_long_line(line_end):
    names = [f"argument_{number}" for number in range(12)]
    inputs = ", ".join(f"%{name}: float32[2]" for name in names)
    lines = ["\ufeffversion 2  # not %this", f"graph({inputs}) {{", "%y = neg %argument_11", "return %y", "}"]
    Path("long.cg").write_bytes(data := line_end.join(lines).encode())
    expected = f"main({inputs.replace('%', '')}) -> (float32[2])\n"
    assert cli("check", "long.cg") == cli("check", "-", stdin=data) == expected


def test_a_saved_list_gives_its_tensors_and_no_more():
    cg.save([cg.zeros(()), cg.ones(())], "list.safetensors")
    assert read_inputs(["list.safetensors"], ["0", "1"]) == [0, 1]


def test_a_complex_literal_must_fit():
    assert "out of the range of complex128" in cli("run", "g.cg", "-i", "c128=1e400j", status=2)


def test_grad_prints_two_graphs_that_give_the_gradients():
    text = cli("grad", "g.cg")
    assert "# backward(saved0, x, w, grad_result) -> (grad_x, grad_w)" in text
    assert "# guard: [:, :2] of x is as the forward saw it, for g.cg:4" in text
    forward, backward = map(ir.parse, text.split("\n\n"))
    total, saved = ir.interpret(forward, x := X.copy(), W)
    for ours, theirs in zip(
        [total, *ir.interpret(backward, saved, x, W, np.float32(2))], reference(), strict=True
    ):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5)
    assert "-> (grad_weight)" in cli("grad", "m.py:loss", "-i", "2xf32", "-i", "2")
    assert "-> (grad_x, grad_weight)" in cli("grad", "m.py:loss", "-i", "2xf32", "-i", "2", "--wrt", "x")


def test_explain():
    def found(*args):
        report = json.loads(cli("explain", *args, "--json", stdin=GRAPH.replace("[n,", "[3,")))
        return report, {key: [(x["line"], x["bytes"]) for x in report[key]] for key in report}

    report, places = found("-")
    assert [x["text"].split()[-1] for x in report["aliases"]] == ["overlapping", "disjoint"]
    assert (places["saved"], places["copies"], sorted(places["guards"])) == (
        [(5, 24)],
        [(6, 24)],
        [(4, 8), (4, 24)],
    )
    assert found("m.py:loss", "-i", "2xf32", "-i", "1")[1]["copies"] == [(8, 8)]
    assert "first copies all of the exp of line 5, 8*n bytes" in cli("explain", "g.cg")


def test_output_is_utf8_whatever_the_locale():
    shutil.copy("g.cg", "日本.cg")
    done = CliRunner(charset="cp1252").invoke(app, ["explain", "日本.cg"], catch_exceptions=False)
    assert "日本.cg".encode() in done.stdout_bytes


@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")
def test_a_file_name_stays_text_in_a_picture():
    shutil.copy("g.cg", name := 'a"]\\N&lt;.cg')
    cli("explain", name, "--picture", "g.svg")
    assert "a&quot;]\\N&amp;lt;.cg:5" in Path("g.svg").read_text()


def test_each_stage_of_opt_computes_the_same():
    stages = cli("opt", "g.cg", "--print-after-all").split("\n\n")
    assert stages[0].startswith("# after functionalize") and "kernel" in stages[-1]
    for text in [*stages, cli("opt", "g.cg", "-p", "simplify")]:
        (total,) = ir.interpret(ir.parse(text), x := X.copy(), W)
        assert total == pytest.approx(reference()[0]) and (x[:, 3] == 1).all()
    assert "vulkan-spirv" in cli("opt", "g.cg", "--mlir", "--target", "vulkan")


@pytest.mark.slow("cuda")
def test_compile_inspect_and_run_a_pair(target):
    cli("compile", "g.cg", "-o", "g.vmfb", "--grad", "--cpu", "host", "--target", f"{target},cpu")
    assert "main(x: float32[n, 4], w: float32[2]) -> (result: float32[]), writes x" in cli(
        "inspect", "g.vmfb"
    )
    assert next(iter(json.loads(cli("inspect", "g.vmfb", "--json"))["targets"])) == target
    inputs = "-i", "w.safetensors", "-i", "@x.npy"
    cli("run", "g.vmfb", "--function", "main_backward", *inputs, "-i", "2", "-o", "out.npz")
    with np.load("out.npz") as results:
        assert (results["x"][:, 3] == 1).all()
        for name, expected in zip(["result", "grad_x", "grad_w"], reference()):
            np.testing.assert_allclose(results[name], expected, rtol=1e-5)
    assert (
        cli("run", "g.vmfb", "-i", "1x4xf32=0 0 7 7", "-i", "2xf32")
        == "result: f32=1\nx: 1x4xf32=[0 0 7 1]\n"
    )
    assert cli("run", "g.vmfb", "-i", "0x4xf32", "-i", "2xf32").startswith("result: f32=0\n")
    assert json.loads(cli("bench", "g.vmfb", *inputs, "--runs", "3", "--json"))["runs"] == 3
    assert "(x: float32[n, 4], w: float32[2])" in cli("run", "g.vmfb", status=2)
    assert "a .npy file for each of: result, x" in cli("run", "g.vmfb", *inputs, "-o", "one.npy", status=2)


def test_sizes_that_must_agree_or_that_only_the_forward_sees():
    graph = """version 1
    graph(%a: float32[n], %b: float32[n]) {
      %c = sub %a, %b
      %d = sum %c, axes=[0]
      return %d
    }"""
    cli("compile", "-", "-o", "s.vmfb", "--grad", "--wrt", "b", "--cpu", "host", stdin=graph)
    module = cg.load_module("s.vmfb")
    module.main([1, 2, 3], [0, 0, 1])
    np.testing.assert_equal(module.main_backward([2]), {"b": [-2, -2, -2]})
    error = cli("run", "s.vmfb", "-i", "3xf32", "-i", "2xf32", status=1)
    assert error.startswith("error: `main`: b shape dimension 0 mismatch; expected 3 but have 2")


def test_run_a_python_function_with_state():
    cli("run", "m.py:step", "-i", "2xf32=1 2", "--save-state", "s.safetensors")
    cli("run", "m.py:step", "-i", "2xf32=1 2", "--state", "s.safetensors", "--save-state", "s.safetensors")
    assert safetensors.numpy.load_file("s.safetensors")["weight"].tolist() == [1, 1]


def test_special_sizes_of_a_function_that_knows_it_is_exported():
    cli("compile", "m.py:total", "-i", "3xf32", "--special-sizes", "n=0", "--cpu", "host", "-o", "m.vmfb")
    assert [cg.load_module("m.vmfb").total(np.ones(n, np.float32)) for n in (0, 5)] == [1, 6]


@pytest.mark.slow("cuda")
def test_devices(target):
    done = subprocess.run([sys.executable, "-m", "compiled_grad", "devices"], capture_output=True, text=True)
    assert f"{target}: runs" in done.stdout.splitlines()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("2x2xi8=[1 -2][3 4]", np.int8([[1, -2], [3, 4]])),
        ("3xi1=1 0 1", np.array([True, False, True])),
        ("3xf32=0.1 -inf 1e+20", np.float32([0.1, -np.inf, 1e20])),
        ("i64=9007199254740993", np.array(2**53 + 1)),
    ],
)
def test_literals(text, expected):
    np.testing.assert_array_equal(read_inputs([text], [])[0], expected, strict=True)
    assert format_literal(expected) == text


@pytest.mark.parametrize(
    "text", ["[[1, 2, 3],\n [4, 5, 6]]", "[1 2 3 4 5 6]", "1,2,3\r\n\r\n4,5,6\r\n", "1\n2\n3\n4\n5\n6"]
)
def test_rows_as_people_type_them(text):
    assert read_inputs([f"2x3xi8={text}"], [])[0].tolist() == [[1, 2, 3], [4, 5, 6]]


def test_a_table_of_another_shape_is_refused():
    assert "the row of 2" in cli("check", "m.py:loss", "-i", "2x3xf32=1 2\n3 4\n5 6", status=2)


def test_tied_tensors_reach_each_of_their_arguments():
    cg.save({"b": (tied := cg.ones(1)), "c": tied, "a": cg.zeros(1)}, "t.safetensors")
    values = read_inputs(["t.safetensors", "t.safetensors:c"], ["a", "b", "c", "d"])
    assert [value.item() for value in values] == [0, 1, 1, 1]


def test_weights_of_other_dtypes_or_sizes_are_refused():
    cli(
        "compile",
        "m.py:loss",
        "-i",
        "2xf32",
        "-i",
        "1",
        "-o",
        "m.vmfb",
        "--cpu",
        "host",
        "--weights",
        "w.safetensors",
    )
    for wrong in (W.view(np.int32), W.astype(np.float64), W.reshape(1, 2), W[:1], np.tile(W, 2)):
        safetensors.numpy.save_file({"weight": wrong}, "w.safetensors")
        for command in ("run", "bench"):
            assert "must be float32[2]" in cli(command, "m.vmfb", "-i", "2xf32", status=1)
        assert "no `weight` that fits" in cli("compile", "m.vmfb", "-o", "new.vmfb", status=1)
    run = "run", "m.py:loss", "-i", "2xf32", "-i", "1"
    assert "must be float32[2]" in cli(*run, "--state", "w.safetensors", status=1)


@pytest.mark.parametrize(
    ("command", "status", "message"),
    [
        ("check none.cg", 1, "error: none.cg: No such file or directory\n"),
        ("check x.npy", 1, "not UTF-8"),
        ("check m.py:broken -i 1", 1, "17 | return missing"),
        ("check m.py:absent", 1, "error: m.py has no function or module instance named 'absent'\n"),
        ("check g.cg -i x.npy", 2, "only run and bench"),
        ("check m.py", 2, "name a function"),
        ("check m.py:loss -i 1", 2, "missing a required argument: 'power'"),
        ("check m.py:loss -i 2xf32=1,2,3", 2, "it needs 2 elements, and has 3"),
        ("check m.py:loss -i 2xi8=300", 2, "out of the range of int8"),
        ("check m.py:loss -i 2xf16=1e10", 2, "out of the range of float16"),
        ("check m.py:loss -i 2xf64=1e999", 2, "out of the range of float64"),
        ("check m.py:loss -i 1e999", 2, "out of the range of float64"),
        ("check m.py:loss -i 2xf32=", 2, "it needs 2 elements, and has 0"),
        ("check m.py:loss -i 3xf32=,1,", 2, "it needs 3 elements, and has 1"),
        ("check m.py:loss -i 2x3xf32=[1,2][3,4][5,6]", 2, "the row of 2 from element 1"),
        ("check m.py:loss -i 2x2xf32=1[2,3]4", 2, "the row of 2 from element 2"),
        ("check m.py:loss -i 2xf32=[1,2", 2, "a [ has no ]"),
        ("check m.py:loss -i 2xf32=1,2]", 2, "a ] has no ["),
        ("check m.py:loss -i 2xq8", 2, "the element types are"),
        ("check m.py:loss -i w.safetensors:v", 1, "has no tensor 'v'"),
        ("grad g.cg --wrt y", 2, "no floating-point argument (x, w)"),
        ("grad m.py:step -i 2xf32", 1, "returns nothing that requires grad"),
        ("opt g.cg -p faster", 2, "is not one of functionalize"),
        ("opt g.cg -o no/such/folder", 1, "no/such/folder: No such file"),
        ("compile g.cg -o g.vmfb --target tpu", 2, "'tpu' is not one of"),
        ("compile g.cg -o g.vmfb --special-sizes n=0", 2, "a graph is not traced"),
        ("compile g.vmfb -o h.vmfb --special-sizes n=0", 2, "a module keeps those"),
        ("compile m.py:total -i 3xf32 -o m.vmfb --special-sizes n=-1", 2, "as in batch=0,1"),
        ("compile m.py:total -i 3xf32 -o m.vmfb --special-sizes m=0", 1, "dynamic sizes are ['n']"),
        ("inspect g.cg", 1, "is not a whole module"),
    ],
)
def test_mistakes(command, status, message):
    error = cli(*command.split(), status=status)
    assert message in error and "\x1b" not in error and "typer" not in error


def test_the_commands_import_nothing_heavy_for_help():
    # The package's own __init__ is left out here: this holds the command's share.
    script = f"""
import sys, types
sys.modules["compiled_grad"] = package = types.ModuleType("compiled_grad")
package.__path__ = {list(cg.__path__)!r}
from compiled_grad.cli import app
app(["run", "--help"], standalone_mode=False)
print("heavy:", sorted({{"numpy", "rich", "iree", "lark"}} & set(sys.modules)))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "Example:" in done.stdout and done.stdout.endswith("heavy: []\n"), done.stderr


def test_a_profile_shows_the_lines_of_a_graph_and_of_python():
    assert "g.cg:" in cli("bench", "g.cg", "-i", "x.npy", "-i", "w.safetensors", "--profile")
    assert "optimizer.step()" in cli("bench", "m.py:step", "-i", "2xf32=1", "--profile")
    assert "got 1" in cli("bench", "g.cg", "-i", "x.npy", "--profile", status=2)
