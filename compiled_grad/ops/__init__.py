"""The ops on tensors. Importing a file registers its functions and methods."""

from . import (  # noqa: F401
    arithmetic,
    convert,
    creation,
    exchange,
    indexing,
    joining,
    math,
    products,
    random,
    reductions,
    views,
    writes,
)
from .registry import FUNCTIONS

__all__ = ["FUNCTIONS"]
