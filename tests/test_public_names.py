"""The public surface is PyTorch's but for a few names, and all of it is described."""

import importlib
import inspect

import public_names
import pytest

import compiled_grad as cg

OURS = {
    "compiled_grad": "Error ExportedModule explain load_module on_overwrite print profile why_no_grad "
    "fori_loop scan from_torch quantize",
    # PyTorch keeps these one module further down, or in another.
    "compiled_grad.autograd": "FunctionCtx GradcheckError RemovableHandle once_differentiable",
    "compiled_grad.nn": "ParameterList.insert ParameterList.pop",
}
MODULES = public_names.modules()
UNLIKE_PYTORCH = ("compiled_grad.ir", "compiled_grad.utils.tensorboard")  # PyTorch's needs another package


@pytest.mark.parametrize("path", [path for path in MODULES if path not in UNLIKE_PYTORCH])
def test_no_name_is_public_by_accident(path):
    theirs, extra = importlib.import_module(path.replace("compiled_grad", "torch")), set()
    for name, item in public_names.contents(MODULES[path]).items():
        if not hasattr(theirs, name):
            extra.add(name)
        elif inspect.isclass(other := getattr(theirs, name)):
            extra |= {f"{name}.{key}" for key, _ in public_names.members(item) if not hasattr(other, key)}
    assert extra == set(OURS.get(path, "").split())


def test_the_names_of_what_is_ours_alone():
    assert set(cg.ir.__all__) == {"Graph", "Node", "ParseError", "interpret", "parse", "parse_file", "verify"}
    module = public_names.contents(cg)["ExportedModule"]
    assert list(dict(public_names.members(module))) == [
        "load_state",
        "save_state",
        "set_learning_rate",
        "state",
    ]
    assert [name for name in dir(cg.compile(abs)) if not name.startswith("_")] == []


@pytest.mark.parametrize("path", MODULES)
def test_every_public_name_has_a_docstring(path):
    items = {name: item for name, item in public_names.contents(MODULES[path]).items() if callable(item)}
    for name, item in list(items.items()):
        items |= {f"{name}.{key}": getattr(item, key) for key, _ in public_names.members(item)}
    assert MODULES[path].__doc__
    assert [name for name, item in items.items() if not public_names.docstring(item)] == []
