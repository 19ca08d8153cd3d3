"""`ir` imports only NumPy and lark, and `passes` only `ir` besides."""

import ast
import importlib.util
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
FOR_IR = ("compiled_grad.ir", "numpy", "ml_dtypes", "lark", *sys.stdlib_module_names)


def imported_names(path):
    package = ".".join(["compiled_grad", *path.relative_to(ROOT).parent.parts])
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("folder, allowed", [("ir", FOR_IR), ("passes", ("compiled_grad.passes", *FOR_IR))])
def test_imports_point_downwards(folder, allowed):
    imports = [(path.name, name) for path in (ROOT / folder).rglob("*.py") for name in imported_names(path)]
    assert imports
    prefixes = tuple(f"{name}." for name in allowed)
    assert [(file, name) for file, name in imports if not f"{name}.".startswith(prefixes)] == []
