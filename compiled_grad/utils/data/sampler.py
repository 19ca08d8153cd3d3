"""The orders in which samples are taken."""

import itertools
from collections.abc import Iterator, Sequence, Sized
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

from ...ir.errors import ArgumentError, UnsupportedError
from ...ir.types import float64
from ...ops.creation import tensor
from ...ops.random import Generator, multinomial, randint, randperm

T = TypeVar("T", covariant=True)


class Sampler(Generic[T]):
    """A subclass defines `__iter__`, which gives indices, and usually `__len__`."""

    def __iter__(self) -> Iterator[T]:
        raise UnsupportedError(f"{type(self).__name__} has no __iter__ method")


@dataclass(eq=False)
class SequentialSampler(Sampler[int]):
    """Every index, in order."""

    data_source: Sized

    def __iter__(self) -> Iterator[int]:
        return iter(range(len(self)))

    def __len__(self) -> int:
        return len(self.data_source)


@dataclass(eq=False)
class RandomSampler(Sampler[int]):
    """Indices in an order that is new on each pass."""

    data_source: Sized
    replacement: bool = False
    num_samples: int | None = None
    generator: Generator | None = None

    def __iter__(self) -> Iterator[int]:
        if not (size := len(self.data_source)):
            raise ArgumentError("an empty dataset has no samples to draw")
        # Drawn a dataset's worth at a time, because `num_samples` often stands for "without end".
        draw = partial(randint, size, (size,)) if self.replacement else partial(randperm, size)
        rounds = (draw(generator=self.generator).tolist() for _ in itertools.count())
        return itertools.islice(itertools.chain.from_iterable(rounds), len(self))

    def __len__(self) -> int:
        return len(self.data_source) if self.num_samples is None else self.num_samples


@dataclass(eq=False)
class SubsetRandomSampler(Sampler[int]):
    """The given indices, in an order that is new on each pass."""

    indices: Sequence[int]
    generator: Generator | None = None

    def __iter__(self) -> Iterator[int]:
        return (self.indices[i] for i in randperm(len(self), generator=self.generator).tolist())

    def __len__(self) -> int:
        return len(self.indices)


@dataclass(eq=False)
class WeightedRandomSampler(Sampler[int]):
    """Indices drawn in proportion to their weights."""

    weights: Any
    num_samples: int
    replacement: bool = True
    generator: Generator | None = None

    def __iter__(self) -> Iterator[int]:
        weights = tensor(self.weights, float64)
        if weights.ndim != 1:
            raise ArgumentError(f"the weights must be a vector, and have shape {tuple(weights.shape)}")
        return map(int, multinomial(weights, len(self), self.replacement, generator=self.generator).tolist())

    def __len__(self) -> int:
        return self.num_samples


@dataclass(eq=False)
class BatchSampler(Sampler[list[Any]]):
    """Lists of `batch_size` items from another sampler."""

    sampler: Any
    batch_size: int
    drop_last: bool

    def __post_init__(self) -> None:
        if not isinstance(self.batch_size, int) or self.batch_size < 1:
            raise ArgumentError(f"batch_size must be a positive integer, not {self.batch_size!r}")

    def __iter__(self) -> Iterator[list[Any]]:
        items = iter(self.sampler)
        while batch := list(itertools.islice(items, self.batch_size)):
            if len(batch) == self.batch_size or not self.drop_last:
                yield batch

    def __len__(self) -> int:
        return (len(self.sampler) + (0 if self.drop_last else self.batch_size - 1)) // self.batch_size
