"""Code in which `float` and `math` take run-time numbers, so that a schedule needs no trace for each step.

Only names change: `float` becomes `<float>`, a built-in that no source can spell. The new code does just what
the old does, so it is harmless if another thread runs it, or a closure keeps it.
"""

import dis
import math
from itertools import pairwise
from types import CodeType
from typing import Any

from ..core.number import MATH, as_float

_SUBSTITUTES: dict[int, Any] = {id(getattr(math, name)): lifted for name, lifted in MATH.items()}
_SUBSTITUTES[id(float)] = as_float


def with_substitutes(function: Any, code: CodeType) -> CodeType:
    """`code` is the function's, or nested in that. It is returned itself if there is nothing to change."""
    built_in, names = function.__builtins__, list(code.co_names)
    for position, name in enumerate(names):
        item: Any = function.__globals__.get(name, built_in.get(name))
        if (item is math or id(item) in _SUBSTITUTES) and _is_only_used(code, name, item is math):
            names[position] = f"<{item.__name__}>"
            built_in.setdefault(names[position], _Math() if item is math else _SUBSTITUTES[id(item)])
    constants = [with_substitutes(function, x) if isinstance(x, CodeType) else x for x in code.co_consts]
    if names == list(code.co_names) and all(new is old for new, old in zip(constants, code.co_consts)):
        return code
    return code.replace(co_names=tuple(names), co_consts=tuple(constants))


def _is_only_used(code: CodeType, name: str, is_module: bool) -> bool:
    """Whether it is always a global that is called, or if a module, one whose attribute is taken."""
    instructions = list(dis.get_instructions(code))
    calls = {_start(x) for x in instructions if x.opname == "CALL" and None not in _start(x)}
    for this, following in pairwise(instructions):
        if this.opcode in dis.hasname and this.argval == name:
            takes_attribute = following.opname in ("LOAD_ATTR", "LOAD_METHOD")
            is_used = takes_attribute if is_module else _start(this) in calls and not takes_attribute
            if this.opname != "LOAD_GLOBAL" or not is_used:
                return False
    return True


def _start(instruction: Any) -> tuple[int | None, int | None]:
    return instruction.positions.lineno, instruction.positions.col_offset


class _Math:
    """The module `math`, with functions that take run-time numbers."""

    def __getattr__(self, name: str) -> Any:
        return _SUBSTITUTES.get(id(item := getattr(math, name)), item)
