"""Collections of samples."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Generic, TypeVar

from ...ir.errors import ArgumentError, RangeError, UnsupportedError
from ...ops.random import Generator, randperm

T = TypeVar("T", covariant=True)


class Dataset(Generic[T]):
    """Samples by index. A subclass defines `__getitem__`, and usually `__len__`."""

    def __getitem__(self, index: Any) -> T:
        raise UnsupportedError(f"{type(self).__name__} has no __getitem__ method")

    def __add__(self, other: Dataset[T]) -> ConcatDataset:
        return ConcatDataset([self, other])


class IterableDataset(Dataset[T]):
    """A stream of samples. A subclass defines `__iter__`."""

    def __iter__(self) -> Iterator[T]:
        raise UnsupportedError(f"{type(self).__name__} has no __iter__ method")


class TensorDataset(Dataset[tuple[Any, ...]]):
    """Each sample is one row from each tensor."""

    def __init__(self, *tensors: Any) -> None:
        if len(set(map(len, tensors))) != 1:
            shapes = ", ".join(str(tuple(x.shape)) for x in tensors)
            raise ArgumentError(f"the tensors must have the same number of rows, and have shapes {shapes}")
        self.tensors = tensors

    def __getitem__(self, index: Any) -> tuple[Any, ...]:
        return tuple(x[index] for x in self.tensors)

    def __len__(self) -> int:
        return len(self.tensors[0])


def plain_index(index: Any) -> Any:
    """A number in place of a 0-d tensor, since a short list of tensors indexes as a tuple does."""
    return index.item() if getattr(index, "ndim", None) == 0 else index


def samples(dataset: Any, indices: Any) -> Any:
    """All at once, if the dataset has a method for that."""
    several = getattr(dataset, "__getitems__", None)
    return several(indices) if several else [dataset[index] for index in indices]


class Subset(Dataset[Any]):
    """The samples of a dataset at the given indices."""

    def __init__(self, dataset: Any, indices: Sequence[int]) -> None:
        self.dataset, self.indices = dataset, indices

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, list):
            return self.dataset[[plain_index(self.indices[i]) for i in index]]
        return self.dataset[self.indices[index]]

    def __getitems__(self, indices: list[int]) -> Any:
        if type(self).__getitem__ is not Subset.__getitem__:
            return [self[index] for index in indices]
        return samples(self.dataset, [self.indices[index] for index in indices])

    def __len__(self) -> int:
        return len(self.indices)


class ConcatDataset(Dataset[Any]):
    """Several datasets, one after another."""

    def __init__(self, datasets: Iterable[Any]) -> None:
        self.datasets = list(datasets)
        self.cumulative_sizes = list(itertools.accumulate(map(len, self.datasets)))

    def __getitem__(self, index: int) -> Any:
        if not -len(self) <= index < len(self):
            raise RangeError(f"index {index} is out of range for a dataset of {len(self)}")
        index = plain_index(index) % len(self)
        part = bisect.bisect_right(self.cumulative_sizes, index)
        return self.datasets[part][index - (self.cumulative_sizes[part - 1] if part else 0)]

    def __len__(self) -> int:
        return self.cumulative_sizes[-1] if self.datasets else 0


def random_split(dataset: Any, lengths: Sequence[float], generator: Generator | None = None) -> list[Subset]:
    """`lengths` are counts, or fractions that add up to 1."""
    total, counts = len(dataset), list(map(int, lengths))
    if math.isclose(sum(lengths), 1):
        counts = [math.floor(total * share) for share in lengths]
        for leftover in range(total - sum(counts)):
            counts[leftover % len(counts)] += 1
    elif counts != list(lengths):
        raise ArgumentError(f"the lengths {list(lengths)} are no counts, and do not add up to 1")
    if sum(counts) != total or min(counts) < 0:
        raise ArgumentError(f"a dataset of {total} cannot be split into {list(lengths)}")
    return [Subset(dataset, part.tolist()) for part in randperm(total, generator=generator).split(counts)]
