"""The primitives, a file to a family. Each is one record, with its rules beside it."""

from . import callbacks, control, elementwise, memory, reductions

__all__ = ["callbacks", "control", "elementwise", "memory", "reductions"]
