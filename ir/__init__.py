"""The intermediate representation: graphs of tensor ops with views and writes."""

from . import primitives as primitives  # registers them
from .graph import Graph, Node
from .interpreter import interpret
from .parser import parse, parse_file
from .text.source import ParseError
from .verifier import verify

__all__ = ["Graph", "Node", "ParseError", "interpret", "parse", "parse_file", "verify"]
