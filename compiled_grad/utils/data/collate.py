"""Samples, gathered into batches."""

import copy
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np

from ...core.tensor import Tensor
from ...ir.errors import ArgumentTypeError, ProgramError
from ...ops.creation import as_tensor, tensor
from ...ops.joining import stack


def default_collate(batch: Sequence[Any]) -> Any:
    """Samples of one structure as that structure, with a tensor of them all in each place."""
    first = batch[0]
    if isinstance(first, str | bytes):
        return batch
    if isinstance(first, int | float | np.generic):
        return tensor(list(batch) if isinstance(first, int) else np.array(batch))
    if isinstance(first, Mapping):
        return _like(first, {key: default_collate([sample[key] for sample in batch]) for key in first})
    if set(map(type, batch)) == {np.ndarray} and len({(x.shape, x.dtype) for x in batch}) == 1:
        return tensor(np.array(batch))
    if hasattr(first, "shape"):
        return stack([x if isinstance(x, Tensor) else tensor(x) for x in batch])
    if not isinstance(first, Sequence):
        raise ArgumentTypeError(f"a batch cannot be made of {type(first).__name__}", help="pass a collate_fn")
    if len(lengths := set(map(len, batch))) > 1:
        raise ProgramError(f"the samples of a batch have different lengths: {sorted(lengths)}")
    return getattr(first, "_make", list)(map(default_collate, zip(*batch)))


def default_convert(sample: Any) -> Any:
    """One sample, with tensors in place of its arrays of numbers."""
    if isinstance(sample, Mapping):
        return _like(sample, {key: default_convert(item) for key, item in sample.items()})
    if isinstance(sample, tuple | list):
        return getattr(sample, "_make", list)(map(default_convert, sample))
    is_text = isinstance(sample, np.ndarray | np.generic) and sample.dtype.kind in "OSU"
    return as_tensor(sample) if hasattr(sample, "shape") and not is_text else sample


def _like(mapping: Mapping[Any, Any], entries: dict[Any, Any]) -> Any:
    if not isinstance(mapping, MutableMapping):
        return entries
    result = copy.copy(mapping)
    result.update(entries)
    return result
