"""Each part of the source imports only those before it, inside functions too."""

import ast
import importlib.util
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
LAYERS = """
    companions moved ir passes files runtime core ops guards autograd control distributed nn optim func
    compiling exporting
    amp backends cuda accelerator compiler jit linalg onnx random serialization sparse special fft signal
    distributions utils pytorch importing api cli __init__ __main__
""".split()  # noqa: SIM905
FOR_THE_COMPILER = {"compiled_grad", "numpy", "ml_dtypes", "lark", *sys.stdlib_module_names}


def sources():
    """Each file's path below the package."""
    inside = (path.relative_to(ROOT / "compiled_grad") for path in (ROOT / "compiled_grad").rglob("*.py"))
    yield from ((ROOT / "compiled_grad" / x, x) for x in inside if x.parts[0] not in ("ir", "passes"))
    yield from ((x, x.relative_to(ROOT)) for top in ("ir", "passes") for x in (ROOT / top).rglob("*.py"))


def imports():
    for path, place in sources():
        package, layer = ".".join(["compiled_grad", *place.parent.parts]), place.parts[0].removesuffix(".py")
        layer = "func" if place == Path("autograd/functional.py") else layer  # PyTorch has it there
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                yield from ((place, layer, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                yield from ((place, layer, f"{module}.{alias.name}") for alias in node.names)


def test_imports_point_downwards():
    ours = [
        (place, layer, name.split(".")[1]) for place, layer, name in imports() if "compiled_grad." in name
    ]
    assert {place.parts[0].removesuffix(".py") for _, place in sources()} == set(LAYERS)
    ours = [(place, layer, used) for place, layer, used in ours if used != "stubs"]  # only checkers read them
    assert [(place, used) for place, layer, used in ours if LAYERS.index(used) > LAYERS.index(layer)] == []


def test_the_compiler_needs_only_numpy_and_lark():
    assert {
        name.split(".")[0] for _, layer, name in imports() if layer in ("ir", "passes")
    } <= FOR_THE_COMPILER


def test_a_pickle_of_the_first_release_opens_in_a_new_process():
    code = """if True:
        import pickle, sys
        model, compiled, shape, device, qr = pickle.load(sys.stdin.buffer)
        model(model.bias).sum().backward()
        print(model.weight.grad.tolist(), compiled(model.bias).tolist(), shape, device, qr.R.det().item())"""
    with (ROOT / "tests/data/objects1.pickle").open("rb") as file:
        done = subprocess.run([sys.executable, "-c", code], stdin=file, capture_output=True, text=True)
    assert done.stdout == "[[3.0]] [9.0] compiled_grad.Size([1, 1]) cpu 2.0\n", done.stderr


def test_every_class_says_what_it_is():
    trees = ((place, ast.parse(path.read_text(encoding="utf-8"))) for path, place in sources())
    classes = ((place, x) for place, tree in trees for x in ast.walk(tree) if isinstance(x, ast.ClassDef))
    assert [(place, x.name) for place, x in classes if not ast.get_docstring(x)] == []


def test_the_architecture_page_names_files_that_exist():
    named = re.findall(r"`([\w/]+\.py)`", (ROOT / "docs/architecture.md").read_text(encoding="utf-8"))
    files = [path for path, _ in sources()] + list((ROOT / "tests").rglob("*.py"))
    assert [name for name in named if not any(path.match(name) for path in files)] == []
    assert len(named) > 40
