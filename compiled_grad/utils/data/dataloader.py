"""A dataset's batches, pass after pass."""

import itertools
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from ...ir.errors import ArgumentError
from ...ops.random import Generator, generator_or_default, randint
from .collate import default_collate, default_convert
from .dataset import Subset, TensorDataset, plain_index, samples
from .sampler import BatchSampler, RandomSampler, SequentialSampler
from .workers import Job, Workers

_FIXED = ("dataset", "sampler", "batch_size", "drop_last")  # the order of the batches is built from these


def _fetch_one(dataset: Any, collate: Callable[[Any], Any], index: Any) -> Any:
    return collate(dataset[index])


def _fetch_batch(dataset: Any, collate: Callable[[Any], Any], indices: Any) -> Any:
    while type(dataset) is Subset:
        dataset, indices = dataset.dataset, [dataset.indices[index] for index in indices]
    if collate is default_collate and type(dataset) is TensorDataset:
        rows = list(map(plain_index, indices))
        if all(type(row) is int for row in rows):
            return default_convert(dataset[rows])  # one gather for all of them
    return collate(samples(dataset, indices))


def _is_stream(dataset: Any) -> bool:
    """By name, so that PyTorch's class counts too."""
    return any(base.__name__ == "IterableDataset" for base in type(dataset).__mro__)


class DataLoader:
    """Batches of a dataset. With `num_workers`, that many processes load them ahead."""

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
        in_order: bool = True,
    ) -> None:
        if (
            num_workers < 0
            or timeout < 0
            or (num_workers and prefetch_factor is not None and prefetch_factor < 1)
        ):
            raise ArgumentError(
                "num_workers and timeout must not be negative, and prefetch_factor must be positive"
            )
        if timeout and not num_workers:
            raise ArgumentError("only a worker can time out", help="pass num_workers, or leave out timeout")
        if bool(shuffle) + (sampler is not None) + (batch_sampler is not None) + _is_stream(dataset) > 1:
            raise ArgumentError("shuffle, sampler, batch_sampler and an IterableDataset exclude each other")
        if batch_sampler is not None and (batch_size != 1 or drop_last):
            raise ArgumentError("a batch_sampler leaves no use for batch_size and drop_last")
        # PyTorch refuses these two, but programs for our first release may pass them.
        if drop_last and batch_size is None:
            warnings.warn("drop_last has no effect without a batch_size", stacklevel=2)
        if prefetch_factor is not None and not num_workers:
            warnings.warn("prefetch_factor has no effect without num_workers", stacklevel=2)
        if sampler is None and not _is_stream(dataset):
            sampler = RandomSampler(dataset, generator=generator) if shuffle else SequentialSampler(dataset)
        self.dataset, self.sampler = dataset, dataset if sampler is None else sampler
        self.batch_size, self.drop_last = batch_size if batch_sampler is None else None, drop_last
        if self.batch_size is not None:
            batch_sampler = BatchSampler(self.sampler, self.batch_size, drop_last)
        self.batch_sampler, self.num_workers, self.generator = batch_sampler, num_workers, generator
        self.collate_fn = collate_fn or (default_convert if batch_sampler is None else default_collate)
        self.timeout, self.worker_init_fn = timeout, worker_init_fn
        self.multiprocessing_context, self.prefetch_factor = multiprocessing_context, prefetch_factor
        self.persistent_workers = persistent_workers
        self._workers: Workers | None = None

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _FIXED and "_workers" in vars(self) and value is not getattr(self, name):
            raise ArgumentError(f"a DataLoader's {name} cannot be changed", help="make a new DataLoader")
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_workers": None}

    @property
    def _order(self) -> Any:
        """Indices or, of an IterableDataset, samples: in lists, if there are batches."""
        return self.sampler if self.batch_sampler is None else self.batch_sampler

    def __len__(self) -> int:
        return len(self._order)

    def __iter__(self) -> Iterator[Any]:
        if _is_stream(self.dataset):
            fetch, stream = self.collate_fn, self._order
        else:
            fetcher = _fetch_one if self.batch_sampler is None else _fetch_batch
            fetch, stream = partial(fetcher, self.dataset, self.collate_fn), None
        if not self.num_workers:
            return map(fetch, self._order)
        return self._in_workers(Job(self.dataset, fetch, stream, self.worker_init_fn))

    def _in_workers(self, job: Job) -> Workers:
        generator = generator_or_default(self.generator)
        before, workers = generator.get_state(), self._workers
        if workers is None or not workers.close.alive:
            # Drawn from a copy, so that a shuffled order is the same for any number of workers.
            seed = _draw_seed(Generator().set_state(before))
            workers = Workers(
                job,
                self.num_workers,
                seed,
                self.multiprocessing_context,
                self.timeout,
                self.persistent_workers,
            )
        self._workers = workers if self.persistent_workers else None
        workers.start(
            self._order if job.stream is None else itertools.repeat(None), self.prefetch_factor or 2
        )
        if generator.get_state().equal(before):  # the sampler drew nothing, and the next seed must differ
            _draw_seed(generator)
        return workers


def _draw_seed(generator: Generator) -> int:
    return int(randint(2**62, (), generator=generator))
