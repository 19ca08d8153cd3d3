"""Bounds on a text, so that reading it takes time in proportion to its length."""

import math
from collections.abc import Iterable

from ..errors import ProgramError
from ..layout import Layout
from ..sizes import Shape, Size, at_most, loop_indices, quotients, terms
from ..types import MAX_RANK, too_many_axes

MAX_LENGTH = 10_000_000  # characters of a text, or bytes of a file
MAX_NESTING = 32
MAX_VIEW_DEPTH = 200
MAX_ELEMENTS = 2**48
MAX_TERMS = 256
MAX_QUOTIENTS = 8
INTEGERS = range(-(2**63), 2**63)


def check_size(size: Size) -> Size:
    if any(factor not in INTEGERS for _, factor in terms(size)):
        raise ProgramError("this integer does not fit in 64 bits")
    if len(quotients([size])) > MAX_QUOTIENTS:
        raise ProgramError(f"a size has at most {MAX_QUOTIENTS} different quotients")
    if not isinstance(size, int):
        _check_terms([size])
    return size


def check_shape(shape: Shape) -> Shape:
    if len(shape) > MAX_RANK:
        raise too_many_axes(shape)
    _check_terms(shape)
    _check_fixed(shape)
    for size in shape:
        if at_most(size, -1):
            raise ProgramError(f"a size cannot be negative, and this one is {size}")
    if math.prod(size or 1 for size in shape if isinstance(size, int)) > MAX_ELEMENTS:
        raise ProgramError(f"a tensor has at most {MAX_ELEMENTS:,} elements")
    return shape


def check_layout(layout: Layout) -> Layout:
    check_shape(layout.shape)
    check_size(layout.offset)
    _check_fixed(layout.strides)
    for size, stride in zip(layout.shape, layout.strides):
        _check_terms([size, check_size(stride)])
    return layout


def _check_fixed(sizes: Shape) -> None:
    for index in loop_indices(sizes):
        raise ProgramError(
            f"a size cannot depend on the loop's index `{index}`: only an offset or a value can"
        )


def _check_terms(factors: Iterable[Size]) -> None:
    """`at_most` multiplies a product out with `s + 1` for each symbol `s`: exponential work."""
    if math.prod(sum(2 ** len(names) for names, _ in terms(size)) for size in factors) > MAX_TERMS:
        raise ProgramError(
            f"these symbolic sizes multiply out to over {MAX_TERMS} terms", help="use fewer symbols"
        )
