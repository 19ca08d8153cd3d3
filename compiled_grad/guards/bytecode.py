"""What a piece of code does with each of its variables.

Only a few plain forms, such as `config.optimizer.rate`, are understood. In any other a value *escapes*.
"""

import dis
import enum
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from itertools import accumulate, takewhile
from types import CodeType
from typing import Any, NamedTuple

from ..ir.context import Location


class How(enum.Enum):
    """What code does with a value."""

    ESCAPES = enum.auto()  # anything may be done with it
    CALLED = enum.auto()
    ASSIGNED = enum.auto()
    FILLED = enum.auto()  # as in `x[key] = value`


class Use(NamedTuple):
    """One use of a variable: a chain of attributes, and what is done with the last."""

    path: tuple[str, ...] = ()
    how: How = How.ESCAPES


ESCAPE = Use()
BY_KEY = "[]"  # follows the name `globals` or `vars` where its result is only asked for a key
Lines = dict[Use, Location | None]


class Uses(NamedTuple):
    """The uses in some code and its nested functions, by name."""

    globals: dict[str, Lines]
    locals: dict[str, Lines]
    attributes: dict[str, Lines]
    imports: list[str]  # relative ones begin with dots
    strings: list[str]


class _Token(NamedTuple):
    """An instruction. Its kind is a letter, so that a regular expression can find the plain forms."""

    kind: str
    value: Any
    line: Location | None


_KINDS = {
    **dict.fromkeys(["LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS", "DELETE_GLOBAL"], "G"),
    **dict.fromkeys(["LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF", "DELETE_DEREF"], "L"),
    **dict.fromkeys(["LOAD_CONST", "LOAD_SMALL_INT"], "C"),
    **{"LOAD_ATTR": "A", "LOAD_METHOD": "M", "STORE_ATTR": "a", "STORE_GLOBAL": "g", "STORE_DEREF": "l"},
    **{"DELETE_ATTR": "A.", "IMPORT_FROM": ".A.", "LOAD_SUPER_ATTR": ".A."},
    **{"CALL": "(", "STORE_SUBSCR": "[", "IMPORT_NAME": "I"},
    **dict.fromkeys(["EXTENDED_ARG", "PRECALL", "PUSH_NULL", "NOP"], ""),
}
_CHAIN = re.compile(r"[Mgla]|[GLA]A*(?:[Ma]|(?P<filled>(?=[GLC]\[)))?")
_NAMED_ATTRIBUTE = re.compile(r"G([GL]A*)CC?\(")  # getattr(self.config, "name", None)
_BUILT_IN_CALLS = {
    **dict.fromkeys(["getattr", "hasattr"], _NAMED_ATTRIBUTE),
    "type": re.compile(r"G([GL]A*)\("),
    "isinstance": re.compile(r"G([GL]A*[GL]A*)\("),
}
_SEE_LOCALS = {"super", "locals", "vars", "eval", "exec"}


@lru_cache(maxsize=1 << 12)
def uses(code: CodeType, file: str | None) -> Uses:
    """Lines are given only with the code's file, which code objects leave out when they are compared."""
    found, stack = Uses(defaultdict(dict), defaultdict(dict), defaultdict(dict), [], []), [code]
    names = (*code.co_varnames, *code.co_freevars)
    while stack:
        code = stack.pop()
        stack += (constant for constant in code.co_consts if isinstance(constant, CodeType))
        found.strings.extend(constant for constant in code.co_consts if isinstance(constant, str))
        tokens = list(_spelled_as_attributes(list(_tokens(code, file))))
        kinds = "".join(token.kind for token in tokens)
        for position, (kind, name, line) in enumerate(tokens):
            if chain := _CHAIN.match(kinds, position):
                table = {"g": found.globals, "l": found.locals}.get(kind.lower(), found.attributes)
                table[name].setdefault(_use(chain, tokens), line)
            elif kind == "I":
                found.imports.append("." * tokens[position - 2].value + name)
    for builtin in _SEE_LOCALS.intersection(found.globals):
        for name in names[: 1 if builtin == "super" else None]:
            found.locals[name].setdefault(ESCAPE, next(iter(found.globals[builtin].values())))
    return Uses(*map(dict, found[:3]), *found[3:])  # type: ignore[arg-type,call-arg]


def _use(chain: re.Match[str], tokens: list[_Token]) -> Use:
    path = tuple(token.value for token in tokens[chain.start() + 1 : chain.end()])
    if chain["filled"] is not None:
        return Use(path, How.FILLED)
    last = chain[0][-1]
    return Use(path, How.CALLED if last == "M" else How.ASSIGNED if last.islower() else How.ESCAPES)


def _tokens(code: CodeType, file: str | None) -> Iterator[_Token]:
    every = list(dis.get_instructions(code))
    instructions = [x for x in every if _KINDS.get(x.opname) != ""]
    for position, this in enumerate(instructions):
        number = (this.positions and this.positions.lineno) or code.co_firstlineno
        line = Location(file, number) if file else None
        if "LOAD_FAST" in this.opname:  # from Python 3.13 on, it may do two things, or load a closure's cell
            names = this.argval if isinstance(this.argval, tuple) else (this.argval,)
            for verb, name in zip(re.findall("LOAD|STORE", this.opname), names):
                is_value = verb == "LOAD" and name not in (*code.co_cellvars, *code.co_freevars)
                yield _Token("L" if is_value else ".", name, line)
        elif this.opname == "LOAD_GLOBAL" and _is_asked_for_a_key(this, every):
            yield _Token("G", this.argval + BY_KEY, line)
        elif this.opname == "MATCH_CLASS":  # keywords are the constant before it; positions may be any
            for name in (*instructions[position - 1].argval, *["__dict__"] * bool(this.arg)):
                yield from (_Token(kind, name, line) for kind in ".A.")
        elif this.opname == "LOAD_ATTR" and sys.version_info >= (3, 12) and "NULL" in this.argrepr:
            yield _Token("M", this.argval, line)
        elif this.opname == "COPY" and this.arg == 1 and instructions[position + 1].opname == "LOAD_ATTR":
            continue  # `x.count += 1` does nothing else with `x`
        else:
            yield from (_Token(kind, this.argval, line) for kind in _KINDS.get(this.opname, "."))


def _is_asked_for_a_key(load: dis.Instruction, every: list[dis.Instruction]) -> bool:
    """As in `globals()[name]`, `vars(x).get(name)` and `name in vars(x)`."""
    if load.argval not in ("globals", "vars"):
        return False
    code = list(takewhile(lambda x: x.opcode not in dis.hasjrel, every[every.index(load) :]))
    depths = list(accumulate(dis.stack_effect(x.opcode, x.arg) for x in code))
    ends = [position for position, depth in enumerate(depths) if depth <= 1]  # each leaves one value, or none
    if len(ends) < 2 or (call := code[ends[0]]).opname != "CALL" or call.arg != (load.argval == "vars"):
        return False
    after, last = code[ends[0] + 1], code[ends[1]]
    is_subscript = depths[ends[1]] == 1 and (last.opname == "BINARY_SUBSCR" or last.argrepr == "[]")
    takes_get = after.opname in ("LOAD_ATTR", "LOAD_METHOD") and after.argval == "get"
    return is_subscript or takes_get or after.opname == "CONTAINS_OP"


def _spelled_as_attributes(tokens: list[_Token]) -> Iterator[_Token]:
    """`getattr(x, "name")` is `x.name`, `type(x)` is `x.__class__`, and `isinstance` constructs nothing."""
    kinds, position = "".join(token.kind for token in tokens), 0
    while position < len(tokens):
        token = tokens[position]
        form = _BUILT_IN_CALLS.get(token.value) if token.kind == "G" else None
        call = form and form.match(kinds, position)
        if not call or tokens[call.end() - 1].value != len(re.findall("[GLC]", call[0])) - 1:
            yield token
            position += 1
            continue
        name = {"type": "__class__", "isinstance": "__mro__"}.get(token.value, tokens[call.end(1)].value)
        yield from tokens[call.start(1) : call.end(1)]
        yield token._replace(kind="A", value=str(name))
        if token.value != "type":  # what follows may be done to a default
            yield token._replace(kind=".")
        position = call.end()
