"""Samples, gathered into batches."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ...ir.errors import ArgumentError, ArgumentTypeError, ProgramError
from ...ops.creation import as_tensor, tensor
from ...ops.joining import stack
from ...ops.random import Generator
from ...options import refuse
from ...tensors import Tensor
from .dataset import Subset, TensorDataset
from .sampler import BatchSampler, RandomSampler, SequentialSampler


def default_collate(batch: Sequence[Any]) -> Any:
    """Samples of one structure as that structure, with a tensor of them all in each place."""
    first = batch[0]
    if isinstance(first, str | bytes):
        return batch
    if isinstance(first, int | float | np.generic):
        return tensor(np.array(batch))
    if hasattr(first, "shape"):
        return stack([x if isinstance(x, Tensor) else tensor(x) for x in batch])
    if isinstance(first, Mapping):
        return {key: default_collate([sample[key] for sample in batch]) for key in first}
    if not isinstance(first, Sequence):
        raise ArgumentTypeError(f"a batch cannot be made of {type(first).__name__}", help="pass a collate_fn")
    if len(lengths := set(map(len, batch))) > 1:
        raise ProgramError(f"the samples of a batch have different lengths: {sorted(lengths)}")
    return getattr(first, "_make", list)(map(default_collate, zip(*batch)))


def default_convert(sample: Any) -> Any:
    """One sample, with tensors in place of its arrays."""
    if isinstance(sample, Mapping):
        return {key: default_convert(item) for key, item in sample.items()}
    if isinstance(sample, tuple | list):
        return getattr(sample, "_make", list)(map(default_convert, sample))
    return as_tensor(sample) if hasattr(sample, "shape") else sample


def get_worker_info() -> None:
    """Always None: samples are loaded in the calling process."""


def _holds_only_tensors(dataset: Any) -> bool:
    return _holds_only_tensors(dataset.dataset) if type(dataset) is Subset else type(dataset) is TensorDataset


def _is_stream(dataset: Any) -> bool:
    """By name, so that PyTorch's class counts too."""
    return any(base.__name__ == "IterableDataset" for base in type(dataset).__mro__)


class DataLoader:
    """Batches of a dataset. They are loaded in the calling process, whatever `num_workers` says."""

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Any = None,
        batch_sampler: Any = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
    ) -> None:
        refuse(timeout=timeout)
        if bool(shuffle) + (sampler is not None) + (batch_sampler is not None) + _is_stream(dataset) > 1:
            raise ArgumentError("shuffle, sampler, batch_sampler and an IterableDataset exclude each other")
        if batch_sampler is not None and (batch_size != 1 or drop_last):
            raise ArgumentError("a batch_sampler leaves no use for batch_size and drop_last")
        if sampler is None and not _is_stream(dataset):
            sampler = RandomSampler(dataset, generator=generator) if shuffle else SequentialSampler(dataset)
        self.dataset, self.sampler = dataset, dataset if sampler is None else sampler
        self.batch_size, self.drop_last = batch_size if batch_sampler is None else None, drop_last
        if self.batch_size is not None:
            batch_sampler = BatchSampler(self.sampler, self.batch_size, drop_last)
        self.batch_sampler, self.num_workers, self.generator = batch_sampler, num_workers, generator
        self.collate_fn = collate_fn or (default_convert if batch_sampler is None else default_collate)

    def __len__(self) -> int:
        return len(self.sampler if self.batch_sampler is None else self.batch_sampler)

    def __iter__(self) -> Iterator[Any]:
        fetch = (lambda sample: sample) if _is_stream(self.dataset) else self.dataset.__getitem__
        if self.batch_sampler is None:
            return (self.collate_fn(fetch(index)) for index in self.sampler)
        if self.collate_fn is default_collate and _holds_only_tensors(self.dataset):
            # One gather for all rows.
            return (default_convert(fetch(list(map(int, batch)))) for batch in self.batch_sampler)
        return (self.collate_fn(list(map(fetch, batch))) for batch in self.batch_sampler)
