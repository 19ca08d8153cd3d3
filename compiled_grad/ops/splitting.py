"""Ops that cut a tensor into views."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

from ..core.dimensions import refuse
from ..core.tensor import Tensor
from ..ir.errors import ProgramError
from ..ir.sizes import Symbolic, at_most
from .arguments import axis_of, integer, integers
from .registry import op
from .views import narrow, select

Parts = tuple[Tensor, ...]
_MOST_DYNAMIC_PARTS = 1024


@op(yields=True)
def split_with_sizes(input: Tensor, split_sizes: Sequence[int], dim: int = 0) -> Parts:
    """Views of the given sizes, one after another along `dim`."""
    sizes = integers([split_sizes])
    if sum(sizes) != input.size(dim):
        raise ProgramError(
            f"the sizes {list(sizes)} do not add up to dimension {dim} of {tuple(input.shape)}"
        )
    return tuple(narrow(input, dim, end - size, size) for size, end in zip(sizes, accumulate(sizes)))


@op(yields=True)
def split(
    tensor: Tensor, split_size_or_sections: Any = None, dim: int = 0, *, split_size: Any = None
) -> Parts:
    """Views along `dim`, of one size or of several. The method calls its argument `split_size`."""
    size, total = split_size_or_sections if split_size is None else split_size, tensor.size(dim)
    if isinstance(size, Sequence):
        return split_with_sizes(tensor, size, dim)
    size = integer(size)
    if size < (1 if total else 0):
        raise ProgramError(f"a dimension of size {total} cannot be split into parts of {size}")
    if isinstance(total, Symbolic) and not at_most(total, _MOST_DYNAMIC_PARTS * size):
        refuse(f"how many parts of {size} there are in {total}")
    sizes = []
    while total > size:
        sizes.append(size)
        total -= size
    return split_with_sizes(tensor, [*sizes, total], dim)


@op(yields=True)
def chunk(input: Tensor, chunks: int, dim: int = 0) -> Parts:
    """Up to `chunks` views along `dim`, of one size but for the last."""
    if chunks < 1:
        raise ProgramError(f"chunk needs a positive number of chunks, and got {chunks}")
    return split(input, -(-input.size(dim) // chunks) or [0] * chunks, dim)


@op(yields=True)
def unbind(input: Tensor, dim: int = 0) -> Parts:
    """A view of each slice along `dim`, without that dimension."""
    return tuple(select(input, dim, i) for i in range(input.size(dim)))


@op(yields=True)
def tensor_split(input: Tensor, indices_or_sections: Any, dim: int = 0) -> Parts:
    """Into a number of parts that are as equal as they can be, or at the given positions."""
    cuts = indices_or_sections.tolist() if isinstance(indices_or_sections, Tensor) else indices_or_sections
    if not isinstance(cuts, Sequence):
        if integer(cuts) < 1:
            raise ProgramError(f"tensor_split needs a positive number of parts, and got {cuts}")
        cuts = list(accumulate((input.size(dim) + i) // cuts for i in reversed(range(1, cuts))))
    before = (slice(None),) * axis_of(dim, input.ndim)
    return tuple(input[(*before, slice(start, stop))] for start, stop in pairwise([None, *cuts, None]))


def _split_evenly(input: Tensor, cuts: Any, dim: int, least_rank: int) -> Parts:
    if input.ndim < least_rank or (isinstance(cuts, int) and cuts and input.shape[dim] % cuts):
        raise ProgramError(f"dimension {dim} of shape {tuple(input.shape)} cannot be split evenly by {cuts}")
    return tensor_split(input, cuts, dim)


@op(yields=True)
def vsplit(input: Tensor, indices_or_sections: Any) -> Parts:
    """`tensor_split` along dimension 0."""
    return _split_evenly(input, indices_or_sections, 0, least_rank=2)


@op(yields=True)
def hsplit(input: Tensor, indices_or_sections: Any) -> Parts:
    """`tensor_split` along dimension 1, or along a vector's only one."""
    return _split_evenly(input, indices_or_sections, int(input.ndim > 1), least_rank=1)


@op(yields=True)
def dsplit(input: Tensor, indices_or_sections: Any) -> Parts:
    """`tensor_split` along dimension 2."""
    return _split_evenly(input, indices_or_sections, 2, least_rank=3)
