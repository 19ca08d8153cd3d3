"""The ops on tensors. Importing a file registers its functions and methods."""

from . import (  # noqa: F401
    arithmetic,
    blas,
    comparison,
    convert,
    counting,
    creation,
    diagonals,
    exchange,
    extremes,
    floats,
    gathering,
    indexing,
    joining,
    legacy,
    math,
    pickling,
    printing,
    products,
    random,
    rearranging,
    reductions,
    sampling,
    scans,
    scattering,
    sorting,
    special,
    splitting,
    stacking,
    statistics,
    trigonometry,
    views,
    writes,
)
from .registry import FUNCTIONS

__all__ = ["FUNCTIONS"]
