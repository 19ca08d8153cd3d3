"""The primitives, a file to a family. Each is one record, with its rules beside it."""

from . import control, elementwise, memory, reductions

__all__ = ["control", "elementwise", "memory", "reductions"]
