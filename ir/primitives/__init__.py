"""The primitives, a file to a family. Each has its type rule, NumPy evaluation and derivative together."""

from . import control, elementwise, memory, reductions

__all__ = ["control", "elementwise", "memory", "reductions"]
