"""A text being parsed, and diagnostics that point at a column of it."""

from __future__ import annotations

import linecache
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from ..context import Location, printable
from ..errors import Error

_WIDTH = 160  # of a quoted line: one that holds a constant can be megabytes long


class ParseError(Error, ValueError):
    """A text is not a graph."""


class Span(NamedTuple):
    """Lines and columns count from 1."""

    line: int
    column: int
    length: int = 1


def end_of(text: str) -> Span:
    return Span(text.count("\n") + 1, len(text) - text.rfind("\n"))


class Fault(Exception):
    """A diagnostic on its way to `Source.error`, which knows the file."""

    def __init__(
        self, message: str, *places: tuple[Span, str], help: str = "", kind: type[Error] = ParseError
    ) -> None:
        self.message, self.places, self.help, self.kind = message, places, help, kind


@contextmanager
def blaming(span: Span) -> Iterator[None]:
    """Point the errors of code that knows nothing of the text, such as a type rule, at `span`."""
    try:
        yield
    except Error as error:
        raise Fault(error.message, (span, ""), help=error.help, kind=type(error)) from None


def abridged(text: str, width: int = 40) -> str:
    return printable(text[:width]) + "..." * (len(text) > width)


class Source:
    """A graph's text, whose lines its errors quote."""

    def __init__(self, text: str, path: str) -> None:
        self.path = path
        self.text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
        self._lines = self.text.split("\n")

    def publish(self) -> None:
        """Let the errors of later passes quote this text, whether or not `path` is a file."""
        lines = [line[:_WIDTH] + "\n" for line in self._lines]
        linecache.cache[self.path] = (len(self.text), None, lines, self.path)

    def error(self, fault: Fault) -> Error:
        """The layout is that of `errors.render`, narrowed from whole lines to columns."""
        margin = " " * max(len(str(span.line)) for span, _ in fault.places)
        lines = [fault.message]
        for span, label in fault.places:
            quote, marks = self._excerpt(span)
            lines += [
                f"{margin}--> {printable(self.path)}:{span.line}:{span.column}",
                f"{span.line:>{len(margin)}} | {quote}".rstrip(),
                f"{margin} | {marks} {label}".rstrip(),
            ]
        places = ((Location(self.path, span.line), label) for span, label in fault.places)
        error = fault.kind(fault.message, *places, help=fault.help)
        error.args = ("\n".join(lines + [f"help: {fault.help}"] * bool(fault.help)),)
        return error

    def _excerpt(self, span: Span) -> tuple[str, str]:
        """The span's line, and the marks to go under it."""
        line, start = self._lines[span.line - 1], span.column - 1
        before = printable(line[max(0, start - _WIDTH // 2) : start]).lstrip()
        before = "..." * (start > _WIDTH // 2) + before
        rest = abridged(line[start:], _WIDTH // 2).rstrip()
        return before + rest, " " * len(before) + "^" * max(1, min(span.length, len(rest)))
