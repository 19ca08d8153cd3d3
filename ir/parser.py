"""Read the text form of a graph, which docs/text-form.md describes."""

import os
from typing import IO

from .errors import Error
from .graph import Graph
from .text.limits import MAX_LENGTH
from .text.source import Fault, Source, Span, end_of


def parse(text: str, path: str = "<text>") -> Graph:
    """The graph that `text` describes, checked. Its nodes are located at their lines of `path`."""
    # These import lark, which a program that parses nothing should not wait for.
    from .text.builder import build
    from .text.syntax import parse_tree

    if len(text) > MAX_LENGTH:
        raise _too_long(path, "characters")
    source = Source(text, path)
    try:
        graph = build(parse_tree(source.text), path)
    except Fault as fault:
        raise source.error(fault) from None
    source.publish()
    return graph


def parse_file(path: str | os.PathLike[str]) -> Graph:
    """Parse a UTF-8 file. One that cannot be read raises `OSError`."""
    name = os.fspath(path)
    with open(name, "rb") as file:
        return parse(read_text(file, name), name)


def read_text(file: IO[bytes], path: str) -> str:
    """A graph's text, refused if it is too long or not UTF-8."""
    data = file.read(MAX_LENGTH + 1)
    if len(data) > MAX_LENGTH:
        raise _too_long(path, "bytes")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise _not_utf8(path, error) from None


def _too_long(path: str, unit: str) -> Error:
    source = Source("", path)
    source.publish()  # or the error would read the whole file to quote it
    return source.error(Fault(f"a graph's text has at most {MAX_LENGTH:,} {unit}", (Span(1, 1), "")))


def _not_utf8(path: str, error: UnicodeDecodeError) -> Error:
    source = Source(error.object[: error.start].decode(), path)
    place = end_of(source.text), f"the byte 0x{error.object[error.start]:02x} cannot stand here"
    return source.error(Fault("this file is not UTF-8 text", place, help="save it with the encoding UTF-8"))
