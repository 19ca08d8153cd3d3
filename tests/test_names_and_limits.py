"""Whatever users call things stays text, and input past a limit is refused before it is worked on."""

import difflib
import json
import pickle
import resource
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import compiled_grad as cg
from compiled_grad import ir
from compiled_grad.cli import app
from compiled_grad.exporting import build

NAME = "a\"b'\\ }\nreturn %0 @main # {detail} $(x) größe 名前\x1b[0m\r\u2028\udcff"
SHOWN = "a\"b'\\ }?return %0 @main # {detail} $(x) größe 名前?[0m???"
SOURCE = "def größe(名前, i):\n    return (名前[i] * 2).sum()\n\n_private = größe\n"
INPUTS = "-i", "3xf32=1 2 3", "-i", "1xi64=2"


@pytest.fixture(autouse=True)
def function(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path(f"{NAME}.py").write_text(SOURCE, encoding="utf-8")
    exec(compile(SOURCE, str(tmp_path / f"{NAME}.py"), "exec"), scope := {})
    scope["größe"].__name__ = NAME
    return scope["größe"]


def cli(*args):
    done = CliRunner().invoke(app, args, catch_exceptions=False)
    assert done.exit_code == 0, done.stderr
    return done.stdout


def test_in_mlir_and_the_text_form(function):
    x, i = cg.tensor([1.0, 2, 3]), cg.tensor([2])
    assert cg.compile(function)(x, i) == 6
    with pytest.raises(IndexError) as error:
        cg.compile(function)(x, i + 1)
    assert f"{SHOWN}.py:2\n" in str(error.value)
    Path(f"{NAME}.cg").write_text(str(cg.trace(function, x, i)), encoding="utf-8")
    assert ir.interpret(ir.parse_file(f"{NAME}.cg"), x.numpy(), i.numpy())[0] == 6


@pytest.mark.parametrize("weights", [None, "größe 'a\"\n.safetensors"])
def test_in_a_module_and_a_checkpoint(function, weights):
    model = cg.nn.ParameterDict({NAME: cg.nn.Parameter(cg.full((3,), 5.0))})
    entry = lambda d, i: {NAME: function(d[NAME] * model[NAME], i)}, ({NAME: cg.ones(3)}, cg.tensor([0]))
    cg.export(f"{NAME}.vmfb", {"größe": entry}, cpu="host", grad=["größe"], weights=weights)
    cli("compile", f"{NAME}.vmfb", "-o", "again.vmfb", "--cpu", "host")
    for module in map(cg.load_module, (f"{NAME}.vmfb", "again.vmfb")):
        module.load_state(module.state())
        assert module.größe({NAME: [1, 2, 3]}, [2]) == {NAME: 30}
        assert [x.tolist() for x in module.größe_backward(1).values()] == [[0, 0, 6]]
        with pytest.raises(IndexError) as error:
            module.größe({NAME: [1, 2, 3]}, [7])
        assert str(error.value).startswith("index 7") and f"--> {SHOWN}.py:2\n" in str(error.value)
    assert cli("run", f"{NAME}.vmfb", *INPUTS) == f"{SHOWN}: f32=30\n"
    assert f"größe(d.{SHOWN}: float32[3]" in cli("inspect", f"{NAME}.vmfb")
    cg.save(model.state_dict(), NAME)
    assert list(cg.load(NAME)) == [NAME]


def test_in_commands_and_pictures():
    for name in ("größe", "_private"):
        assert cli("run", f"{NAME}.py:{name}", *INPUTS) == "result: f32=6\n"
    source = f"{NAME}.py:größe"
    assert len(list(map(ir.parse, cli("grad", source, *INPUTS).split("\n\n")))) == 2
    assert f"{SHOWN}.py:2\n" in cli("explain", source, *INPUTS, "--picture", "graph.dot")
    assert json.loads(cli("explain", source, *INPUTS, "--json"))["saved"][0]["file"].endswith(f"{NAME}.py")
    assert "\\na\\\"b'\\\\ }?return %0" in Path("graph.dot").read_text(encoding="utf-8")


@pytest.mark.parametrize("name", [NAME, "inf", "a·b"], ids=["anything", "a word", "an identifier"])
def test_an_axis_needs_a_name_that_the_text_form_can_hold(name):
    with pytest.raises(ValueError, match="is not an axis and a name"):
        cg.compile(lambda x: x, dynamic={"x": {0: name}})


def test_rank():
    widest = cg.compile(lambda x: x.view(2, *[1] * 63).exp())(cg.zeros(2))
    assert widest.flatten().tolist() == [1, 1]
    for make in (lambda: widest[None], lambda: cg.ones([1] * 65), lambda: cg.trace(lambda: widest[None])):
        with pytest.raises(RuntimeError, match="at most 64 axes"):
            make()


def test_the_trace_of_an_endless_loop_ends(monkeypatch):
    def endless(x):
        while True:
            x = x + 1

    monkeypatch.setattr(ir.eager.storage, "MAX_NODES", 1000)
    with pytest.raises(RuntimeError, match=r"(?s)at most 1,000 nodes.*x = x \+ 1"):
        cg.compile(endless)(cg.ones(1))


def test_too_much_state_needs_a_file_of_its_own(monkeypatch):
    monkeypatch.setattr(build, "MAX_EMBEDDED", 15)
    functions = {"f": (cg.nn.Linear(3, 1), (np.ones(3, np.float32),))}
    with pytest.raises(ValueError, match="at most 15 bytes of state, and this has 16"):
        cg.export("model.vmfb", functions, cpu="host")
    cg.export("model.vmfb", functions, cpu="host", weights="model.safetensors")


@pytest.mark.parametrize(
    "command, says",
    [
        (["-m", "compiled_grad", "check", "huge"], "at most 10,000,000 bytes"),
        (["-m", "compiled_grad", "inspect", "huge"], "is not a whole module"),
        (["-c", "import compiled_grad; compiled_grad.load('huge')"], "is no safetensors file"),
    ],
)
def test_a_huge_file_is_refused_unread(command, says):
    with open("huge", "wb") as file:
        file.write(b"\xff" * 8 + b"{")
        file.truncate(1 << 36)  # a hole, which takes no room

    def limit_memory():
        resource.setrlimit(resource.RLIMIT_DATA, (4 << 30, 4 << 30))

    done = subprocess.run([sys.executable, *command], capture_output=True, text=True, preexec_fn=limit_memory)
    assert says in done.stderr


def test_asking_for_an_attribute_searches_for_no_spelling(monkeypatch):
    with pytest.raises(AttributeError) as caught:
        cg.ones(1).reshap()
    assert "reshape" in str(pickle.loads(pickle.dumps(caught.value)))
    monkeypatch.setattr(difflib, "get_close_matches", None)
    assert not any(hasattr(x, "flat") for x in (cg.ones(1), cg.nn.Identity(), cg.nn))
