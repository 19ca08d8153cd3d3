"""The intermediate representation: graphs of tensor ops with views and writes."""

from . import primitives
from .graph import Graph, Node
from .interpreter import interpret
from .verifier import verify

__all__ = ["Graph", "Node", "interpret", "primitives", "verify"]
