"""Each rank's share of a dataset."""

import itertools
from collections.abc import Iterator, Sized

from ...distributed import get_rank, get_world_size
from ...ir.errors import ArgumentError
from ...ops.random import Generator, randperm
from .sampler import Sampler

__all__ = ["DistributedSampler"]


class DistributedSampler(Sampler[int]):
    """Every `num_replicas`-th index. A few are repeated, or dropped, to make the shares equal."""

    def __init__(
        self,
        dataset: Sized,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
    ) -> None:
        self.num_replicas = get_world_size() if num_replicas is None else num_replicas
        self.rank = get_rank() if rank is None else rank
        if self.rank not in range(self.num_replicas):
            raise ArgumentError(f"there is no rank {self.rank} among {self.num_replicas}")
        self.dataset, self.shuffle, self.drop_last = dataset, shuffle, drop_last
        self.seed, self.epoch = seed, 0

    def set_epoch(self, epoch: int) -> None:
        """Call it before each pass: the order depends only on the seed and the epoch."""
        self.epoch = epoch

    def __iter__(self) -> Iterator[int]:
        size, generator = len(self.dataset), Generator().manual_seed(self.seed + self.epoch)
        order = randperm(size, generator=generator).tolist() if self.shuffle else range(size)
        return itertools.islice(
            itertools.cycle(order), self.rank, len(self) * self.num_replicas, self.num_replicas
        )

    def __len__(self) -> int:
        return (len(self.dataset) + (0 if self.drop_last else self.num_replicas - 1)) // self.num_replicas
