"""Scripts import this name even when they run in one process. Using it is refused."""

from ...distributed import init_process_group as DistributedSampler

__all__ = ["DistributedSampler"]
