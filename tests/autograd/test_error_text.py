"""The full text of errors, from a script, a notebook cell and `exec`."""

import linecache
import subprocess
import sys
import textwrap

import pytest

import compiled_grad as cg

CASES = {
    """
    x = cg.ones(3, requires_grad=True)
    y = x.exp()
    y[1:] = 0
    y.sum().backward()
    """: """
    a value that backward needs was overwritten by an inplace operation
     --> cell:2
    2 | y = x.exp()
      | ^^^^^^^^^^^ saved here
     --> cell:3
    3 | y[1:] = 0
      | ^^^^^^^^^ overwritten here
     --> cell:4
    4 | y.sum().backward()
      | ^^^^^^^^^^^^^^^^^^ needed here
    help: write to a clone(), or let it be kept: on_overwrite="preserve" is the default
    """,
    """
    w = cg.ones(3, requires_grad=True)
    w -= 1
    """: """
    a leaf that requires grad is being used in an in-place operation
     --> cell:1
    1 | w = cg.ones(3, requires_grad=True)
      | ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^ the leaf was made here
     --> cell:2
    2 | w -= 1
      | ^^^^^^ written here
    help: update a parameter inside `with no_grad():`; to differentiate the write, clone() first
    """,
    """
    scores = cg.ones(2, 3, requires_grad=True)
    best = scores.argmax(1)
    best.float().backward()
    """: """
    this tensor does not require grad: nothing that it was computed from has a history
     --> cell:2
    2 | best = scores.argmax(1)
      | ^^^^^^^^^^^^^^^^^^^^^^^ `argmax` has no gradient
     --> cell:3
    3 | best.float().backward()
      | ^^^^^^^^^^^^^^^^^^^^^^^ a gradient is asked for here
    help: a gradient cannot pass the lines that cut it; compute the result without them
    """,
    """
    x = cg.ones(3, requires_grad=True)
    loss = x.exp().sum()
    loss.backward()
    loss.backward()
    """: """
    trying to backward through the graph a second time, but its saved values were released
     --> cell:2
    2 | loss = x.exp().sum()
      | ^^^^^^^^^^^^^^^^^^^^ saved here
     --> cell:3
    3 | loss.backward()
      | ^^^^^^^^^^^^^^^ released by this backward
     --> cell:4
    4 | loss.backward()
      | ^^^^^^^^^^^^^^^ needed again here
    help: pass retain_graph=True to the first backward, or detach() what is carried between steps
    """,
    """
    cg.ones(2, 3) + cg.ones(4)
    """: """
    shapes (2, 3) and (4,) do not broadcast: 3 meets 4 at dimension 1
     --> cell:1
    1 | cg.ones(2, 3) + cg.ones(4)
      | ^^^^^^^^^^^^^^^^^^^^^^^^^^
    """,
    """
    cg.ones(2, 2) @ cg.ones(2, 2).double()
    """: """
    matmul needs operands of one dtype, and got float32 and float64
     --> cell:1
    1 | cg.ones(2, 2) @ cg.ones(2, 2).double()
      | ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^
    help: use .to()
    """,
}
CASES = {textwrap.dedent(source).strip(): textwrap.dedent(text).strip() for source, text in CASES.items()}
SOURCE, TEXT = next(iter(CASES.items()))


def run_cell(source, monkeypatch, compiled=False):
    """A notebook gives each cell a made-up file name, and its source to `linecache`."""
    monkeypatch.setitem(linecache.cache, "cell", (len(source), None, source.splitlines(True), "cell"))
    code, scope = compile(source, "cell", "exec"), {"cg": cg}
    with cg.on_overwrite("error"):
        cg.compile(lambda: exec(code, scope), disable=not compiled)()
    return scope


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("source", CASES, ids=range(len(CASES)))
def test_in_a_notebook_cell(source, compiled, monkeypatch):
    with pytest.raises(cg.Error) as caught:
        run_cell(source, monkeypatch, compiled)
    assert str(caught.value) == CASES[source]


def test_in_a_script(tmp_path):
    (script := tmp_path / "train.py").write_text(SOURCE)
    start = "import runpy, sys, compiled_grad as cg\n"
    start += "with cg.on_overwrite('error'): runpy.run_path(sys.argv[1], {'cg': cg})"
    done = subprocess.run([sys.executable, "-c", start, script], capture_output=True, text=True)
    assert done.stderr.endswith(TEXT.replace("cell:", f"{script}:") + "\n")


def test_in_executed_text_whose_source_python_does_not_keep():
    with pytest.raises(cg.Error) as caught, cg.on_overwrite("error"):
        exec(SOURCE)
    assert str(caught.value).splitlines()[1:7] == [
        " --> <string>:2",
        "  | saved here",
        " --> <string>:3",
        "  | overwritten here",
        " --> <string>:4",
        "  | needed here",
    ]


def test_why_no_grad(monkeypatch):
    source = (
        "a, b = (cg.ones(2, requires_grad=True) for _ in 'ab')\nh = (a * 2).detach()\nloss = (h * b).sum()"
    )
    scope = run_cell(source, monkeypatch)
    assert cg.why_no_grad(scope["loss"], scope["b"]) == "a gradient does reach the tensor from the output"
    assert cg.why_no_grad(scope["loss"], scope["a"]).splitlines()[4:] == [
        " --> cell:2",
        "2 | h = (a * 2).detach()",
        "  | ^^^^^^^^^^^^^^^^^^^^ detached",
        "help: a gradient cannot pass these lines",
    ]


def test_an_op_that_does_not_exist():
    with pytest.raises(AttributeError, match=r"'sigmod'(.|\n)*test_error_text.py:\d+(.|\n)*help: .*sigmoid"):
        cg.ones(1).sigmod()
