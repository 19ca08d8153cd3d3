"""Which globals and attributes a piece of code may read."""

import dis
import re
import sys
from functools import lru_cache
from types import CodeType
from typing import NamedTuple

from ..ir.context import Location

_GLOBAL_READS = ("LOAD_GLOBAL", "LOAD_NAME")
_ATTRIBUTE_READS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM")
_PLAIN_LOADS = ("LOAD_CONST", "LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL")
_GROWERS = ("append", "appendleft", "extend")


class Uses(NamedTuple):
    globals: dict[str, None]  # these are ordered sets
    cells: dict[str, None]
    imports: dict[str, None]
    attributes: dict[str, bool]  # True if it is only ever called
    lines: dict[str, Location]  # where a name is assigned, or else first mentioned


@lru_cache(maxsize=1 << 12)
def uses(code: CodeType, file: str) -> Uses:
    """Code objects that differ only in their file compare equal, hence `file`."""
    found, stack = Uses({}, {}, {}, {}, {}), [code]
    while stack:
        code = stack.pop()
        stack += (constant for constant in code.co_consts if isinstance(constant, CodeType))
        instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
        for position, this in enumerate(instructions[:-1]):
            if this.opname == "MATCH_CLASS":  # the attributes of the pattern are the constant before it
                names = ("__match_args__", *instructions[position - 1].argval)
                found.attributes.update(dict.fromkeys(names, False))
            if isinstance(name := this.argval, str):
                line = Location(file, (this.positions and this.positions.lineno) or code.co_firstlineno)
                if this.opname.startswith("STORE") or name not in found.lines:
                    found.lines[name] = line
                if name == "getattr" and _names_its_attribute(instructions[position + 1 : position + 12]):
                    continue
                if not _only_fills(instructions[position + 1 : position + 3]):
                    _note(found, this, name)
    return found


def _only_fills(following: list[dis.Instruction]) -> bool:
    """`log.append(x)` and `log[key] = x` do not read `log`, so it may change without a new trace."""
    first, *rest = following
    is_stored_to = first.opname in _PLAIN_LOADS and [each.opname for each in rest] == ["STORE_SUBSCR"]
    return is_stored_to or (first.opname in _ATTRIBUTE_READS and first.argval in _GROWERS)


def _names_its_attribute(arguments: list[dis.Instruction]) -> bool:
    """Whether a call of `getattr` goes on as in `(self.config, "name", None)`, and so reads only that."""
    kinds = " ".join(each.opname for each in arguments if each.opname != "PUSH_NULL")
    return bool(re.match(r"LOAD_\w+( LOAD_ATTR)*( LOAD_CONST){1,2} (PRECALL|CALL)", kinds))


def _note(found: Uses, instruction: dis.Instruction, name: str) -> None:
    kind = instruction.opname
    if kind in _GLOBAL_READS:
        found.globals[name] = None
    elif kind.startswith("LOAD") and kind.endswith("DEREF"):
        found.cells[name] = None
    elif kind == "LOAD_CONST":  # perhaps for `getattr` or `hasattr`
        found.attributes[name] = False
    elif kind == "IMPORT_NAME":
        found.imports[name] = None
    elif kind in _ATTRIBUTE_READS:
        called = kind == "LOAD_METHOD" or (sys.version_info >= (3, 12) and "NULL|self" in instruction.argrepr)
        found.attributes[name] = called and found.attributes.get(name, True)
