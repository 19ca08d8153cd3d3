"""The ops' rules for complex numbers, written with real ops on their parts. An op without one refuses."""

from . import decompositions, elementwise, linalg, making, moving, products, reductions  # noqa: F401
