"""Printing from a compiled function."""

import builtins
from typing import Any

from ..core import tree
from ..core.tensor import Tensor
from ..ir.context import context


def print(*values: Any, **keywords: Any) -> None:
    """Like Python's `print`, but in a compiled function it prints on every call, once the call has run."""
    if context.tracer is None:
        return builtins.print(*values, **keywords)
    leaves, structure = tree.flatten(values)
    copies = [leaf.detach().clone() if isinstance(leaf, Tensor) else leaf for leaf in leaves]
    context.tracer.prints.append((tree.unflatten(structure, copies), keywords))
