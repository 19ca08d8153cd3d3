"""From text to a syntax tree."""

from __future__ import annotations

import sys
import unicodedata
from collections.abc import Iterator
from functools import cache
from importlib.resources import files
from typing import Any, TypeAlias

from lark import Lark, Token, Tree, UnexpectedCharacters, UnexpectedToken
from lark.lark import PostLex

from ..printer import VERSION
from .limits import MAX_NESTING
from .source import Fault, Span, abridged, end_of

# A tree or a token. The grammar fixes each tree's children, which no static type can follow.
Syntax: TypeAlias = Any

_DESCRIPTIONS = {
    "VALUE": "a value such as `%x`",
    "NAME": "a name",
    "NUMBER": "a number",
    "STRING": "a string",
    "_NEWLINE": "the end of the line",
    "$END": "the end of the file",
}


def parse_tree(text: str) -> Syntax:
    text = text.rstrip(" \t\n")
    try:
        return _parser().parse(text + "\n")
    except UnexpectedCharacters as error:
        raise _unexpected_character(error) from None
    except UnexpectedToken as error:
        raise _unexpected_token(error, text) from None


def rule(syntax: Syntax) -> str:
    """The name, in the grammar, of the rule or the terminal."""
    return syntax.data if isinstance(syntax, Tree) else syntax.type


def span(syntax: Syntax) -> Span:
    where = syntax.meta if isinstance(syntax, Tree) else syntax
    length = where.end_column - where.column if where.end_line == where.line else sys.maxsize
    return Span(where.line, where.column, length)


@cache
def _parser() -> Lark:
    grammar = files("compiled_grad.ir").joinpath("grammar.lark").read_text(encoding="utf-8")
    return Lark(grammar, parser="lalr", postlex=_Lines(), propagate_positions=True)


class _Lines(PostLex):
    """Drops the line ends that end no statement, and refuses a text before the rest of it is read."""

    always_accept = ("_NEWLINE",)

    def process(self, stream: Iterator[Token]) -> Iterator[Token]:
        brackets: list[Token] = []
        previous = "_NEWLINE"
        for token in stream:
            if token.type == "_NEWLINE" and (previous == "_NEWLINE" or (brackets and brackets[-1] != "{")):
                continue
            if previous == "VERSION":
                _check_version(token)
            elif token in ("(", "[", "{"):
                brackets.append(token)
                if len(brackets) > MAX_NESTING:
                    raise Fault(f"brackets nest at most {MAX_NESTING} deep", (span(token), ""))
            elif token in (")", "]", "}") and brackets:
                brackets.pop()
            previous = token.type
            yield token


def _check_version(token: Token) -> None:
    if token.type == "NUMBER" and token not in map(str, range(1, VERSION + 1)):
        newer = float(token) > VERSION
        raise Fault(
            f"this file is in format version {abridged(token)}, and this library reads 1 to {VERSION}",
            (span(token), ""),
            help="upgrade compiled-grad" if newer else f"write `version {VERSION}`",
        )


def _unexpected_character(error: UnexpectedCharacters) -> Fault:
    where = Span(error.line, error.column)
    if error.char == '"':
        return Fault("this string has no closing quote", (where, ""), help="write a line break as \\n")
    code = f"U+{ord(error.char):04X} {unicodedata.name(error.char, '')}".rstrip()
    found = f"`{error.char}`" if "!" <= error.char <= "~" else code
    return Fault(f"unexpected character {found}", (where, _expectation(error)))


def _unexpected_token(error: UnexpectedToken, text: str) -> Fault:
    token, expected = error.token, _expectation(error)
    where = end_of(text) if token.type == "$END" else span(token)
    found = _DESCRIPTIONS[token.type] if token.type in ("_NEWLINE", "$END") else f"`{abridged(token)}`"
    places = [(where, expected)]
    if (bracket := _open_bracket(error.state.value_stack)) and bracket.line != where.line:
        places.append((span(bracket), "this is still open"))
    help = f"a file starts with the line `version {VERSION}`" * (not error.state.value_stack)
    return Fault(f"{expected}, and found {found}", *places, help=help)


def _expectation(error: UnexpectedCharacters | UnexpectedToken) -> str:
    *others, last = sorted(
        _DESCRIPTIONS.get(name) or f"`{_parser().get_terminal(name).pattern.value}`"
        for name in error.interactive_parser.accepts()  # type: ignore[no-untyped-call]
    )
    return f"expected {', '.join(others)} or {last}" if others else f"expected {last}"


def _open_bracket(stack: list[Syntax]) -> Token | None:
    """The innermost `(` or `[` that the parser has read without its partner."""
    brackets = []
    for item in stack:
        if item in ("(", "["):
            brackets.append(item)
        elif item in (")", "]"):
            brackets.pop()
    return brackets[-1] if brackets else None
