"""What is public: each public module's `__all__`, and the methods and properties of its classes."""

import importlib
import inspect
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import compiled_grad as cg
from compiled_grad.exporting.loader import ExportedModule

_IMPORTED_BY_NAME = ("ir", "onnx", "random", "utils.tensorboard")  # in no `__all__`
_BESIDE_ALL = {"print": cg.print, "ExportedModule": ExportedModule}
_OPAQUE = (cg.dtype, cg.ir.Graph, cg.ir.Node)  # their methods are the compiler's


def modules() -> dict[str, ModuleType]:
    found = [cg, *(importlib.import_module(f"compiled_grad.{name}") for name in _IMPORTED_BY_NAME)]
    for module in found:
        found += [
            item for item in (getattr(module, name) for name in module.__all__) if inspect.ismodule(item)
        ]
    return {module.__name__: module for module in sorted(found, key=lambda module: module.__name__)}


def contents(module: ModuleType) -> dict[str, Any]:
    items = {name: getattr(module, name) for name in module.__all__} | (_BESIDE_ALL if module is cg else {})
    return {name: items[name] for name in sorted(items, key=str.lower) if not inspect.ismodule(items[name])}


def members(item: Any) -> Iterator[tuple[str, type]]:
    """The name of each of a class's methods and properties, and the class of ours that defines it."""
    for name in dir(item) if inspect.isclass(item) and item not in _OPAQUE else ():
        owner = next((base for base in item.__mro__ if name in vars(base)), object)
        if owner.__module__.startswith("compiled_grad") and not name.startswith("_"):
            member = getattr(item, name)
            if callable(member) or isinstance(member, property):
                yield name, owner


def docstring(item: Any) -> str:
    """A method may inherit its own. A class may not, nor may any object take that of its type."""
    text = (item.__doc__ if inspect.isclass(item) else inspect.getdoc(item)) or ""
    is_generated = inspect.isclass(item) and text.startswith(f"{item.__name__}(")  # as by `dataclass`
    return "" if is_generated or item.__doc__ == type(item).__doc__ else inspect.cleandoc(text)
