"""Whose code something is."""

import enum
import functools
import re
import sys
import sysconfig
from pathlib import Path
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from ..ir.context import is_library_file

_PACKAGE = __name__.partition(".")[0]
_BINDERS = ("_cython", "nanobind", "pybind11")  # what extensions give as the module of their functions' class
_FOLDERS = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_SITES = {"site-packages", "dist-packages"}


class Origin(enum.Enum):
    """The user's, this library's, or another package's."""

    USER = enum.auto()  # which includes an installed package that uses this library
    LIBRARY = enum.auto()
    FOREIGN = enum.auto()


def module_of(item: Any) -> str:
    """The name of the module that defines a function or a class, or else the item's class."""
    kind = type(item)
    if kind is FunctionType:
        return str(item.__globals__.get("__name__"))
    if issubclass(kind, ModuleType):
        return str(vars(item).get("__name__"))
    if issubclass(kind, type):
        return _module_of_class(item)
    return str((is_built_in_function(item) and getattr(item, "__module__", None)) or _module_of_class(kind))


def _module_of_class(kind: type) -> str:
    """In some versions of Cython, the class of its functions has their `__module__` in place of its own."""
    module: object = kind.__module__
    return "_cython" if type(module) is not str and "cython_function" in kind.__name__ else str(module)


def is_built_in_function(item: Any) -> bool:
    return type(item) is BuiltinFunctionType or _module_of_class(type(item)).startswith(_BINDERS)


def package_of(item: Any) -> str:
    return module_of(item).partition(".")[0]


def origin_of(item: Any) -> Origin:
    if type(item) is FunctionType:
        return _origin_of_function(item.__code__.co_filename, str(item.__globals__.get("__name__")))
    return origin_of_module(module_of(item))


@functools.lru_cache(maxsize=1 << 12)
def _origin_of_function(file: str, module: str) -> Origin:
    if is_library_file(file):
        return Origin.LIBRARY if module.partition(".")[0] == _PACKAGE else Origin.FOREIGN
    return origin_of_module(module)


@functools.cache
def origin_of_module(name: str) -> Origin:
    package, module = name.partition(".")[0], sys.modules.get(name)
    if package == _PACKAGE:
        return Origin.LIBRARY
    is_built_in = package in sys.stdlib_module_names or package.startswith(_BINDERS)
    if is_built_in and not _path(module):
        return Origin.FOREIGN
    home = sys.modules.get(package)  # an extension's module may have no file, or not be imported
    if package == "__main__" or not _is_installed(package, _path(module) or _path(home)):
        return Origin.USER
    uses_library = module and any(package_of(x) == _PACKAGE for x in list(vars(module).values()))
    return Origin.USER if uses_library else Origin.FOREIGN


def _is_installed(package: str, path: str) -> bool:
    if path.startswith(_FOLDERS) or not _SITES.isdisjoint(Path(path).parts):
        return True
    tops = (x for x in (Path(path), *Path(path).parents) if x.name.partition(".")[0] == package)
    return any(top.name in _recorded(str(top.parent)) for top in tops)


@functools.cache
def _recorded(folder: str) -> set[str]:
    """What an installer has put there, as `pip install --target` does. An editable package is not listed."""
    records = (x.read_text("utf-8") for x in Path(folder).glob("*.dist-info/RECORD"))
    return {re.split("[/,]", line)[0] for record in records for line in record.splitlines()}


def _path(module: ModuleType | None) -> str:
    variables = vars(module) if module else {}
    return str(variables.get("__file__") or next(iter(variables.get("__path__", ())), ""))
