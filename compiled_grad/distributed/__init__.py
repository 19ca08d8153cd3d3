"""Several processes that `mpirun` has started, as in `torch.distributed`."""

from typing import TYPE_CHECKING, Any

from ..core.names import unknown_name
from .collectives import ReduceOp, all_reduce, barrier, broadcast
from .group import (
    destroy_process_group,
    get_rank,
    get_world_size,
    init_process_group,
    is_available,
    is_initialized,
)

__all__ = [
    "ReduceOp",
    "all_reduce",
    "barrier",
    "broadcast",
    "destroy_process_group",
    "get_rank",
    "get_world_size",
    "init_process_group",
    "is_available",
    "is_initialized",
]


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        raise unknown_name(__name__, name, __all__)
