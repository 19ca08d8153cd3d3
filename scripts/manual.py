"""Hooks for MkDocs. They add the README as the first page, and a page of docstrings for each public module.

Ops are made and registered at import, so a tool that reads the source would miss most of them.
"""

import inspect
import re
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from mkdocs.structure.files import File

sys.path.insert(0, str(Path(__file__).parent))
import public_names

README = Path(__file__).parents[1] / "README.md"


def on_config(config: Any) -> None:
    pages = [{name: f"api/{name}.md"} for name in public_names.modules()]
    config.nav.append({"API reference": ["api.md", *pages]})


def on_files(files: Any, config: Any) -> None:
    readme = README.read_text(encoding="utf-8").replace("](", "](../").replace("](../docs/", "](")
    files.append(File.generated(config, "index.md", content=readme.replace("](../http", "](http")))
    for name, module in public_names.modules().items():
        files.append(File.generated(config, f"api/{name}.md", content=_page(module)))


def on_page_markdown(markdown: str, **context: Any) -> str:
    """A link to a source file works in a checkout, and here becomes its text."""
    return re.sub(r"\[([^\]]+)\]\(\.\./[^)]+\)", r"\1", markdown)


def _page(module: ModuleType) -> str:
    contents = public_names.contents(module)
    parts = [f"# {module.__name__}", inspect.getdoc(module) or ""]
    if constants := [f"`{name}`" for name, item in contents.items() if not callable(item)]:
        parts.append(f"Values: {', '.join(constants)}.")
    listed = {item for other in public_names.modules().values() for item in _classes(other)}
    for name, item in contents.items():
        if callable(item):
            parts += [f"## `{name}`", f"`{name}{_signature(item)}`", public_names.docstring(item)]
        for key, _ in public_names.members(item):
            member = getattr(item, key)
            if not any(getattr(base, key, None) is member for base in listed.intersection(item.__mro__[1:])):
                text = " ".join(public_names.docstring(member).split())
                parts.append(f"- `.{key}{_signature(member)}`: {text}")
    return "\n\n".join(parts)


def _classes(module: ModuleType) -> list[type]:
    return list(filter(inspect.isclass, public_names.contents(module).values()))


def _signature(item: Any) -> str:
    """Without annotations, which mostly say `Tensor` or `Any`."""
    if isinstance(item, property):
        return ""
    # A layer that was made from a function keeps that function's.
    signature = vars(item).get("_signature") or inspect.signature(item)
    parameters = [x.replace(annotation=x.empty) for x in signature.parameters.values() if x.name != "self"]
    text = str(signature.replace(parameters=parameters, return_annotation=signature.empty))
    return re.sub(r"<(?:function )?([\w.]+)(?: object)?(?: at 0x\w+|: \w+)>", r"\1", text)
