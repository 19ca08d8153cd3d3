"""The processes of a job. MPI would hang if they did different things, so they first compare their plans."""

import atexit
import hashlib
import importlib
import importlib.util
import itertools
import sys
from typing import Any

import numpy as np

from ..ir.context import context
from ..ir.errors import ArgumentError, ProgramError, UnsupportedError

_LEAVING = "has ended"
_world: Any = None  # MPI's communicator


def mpi() -> Any:
    """Importing it starts MPI."""
    try:
        return importlib.import_module("mpi4py.MPI")
    except (ImportError, RuntimeError) as error:
        raise UnsupportedError(
            f"MPI cannot be loaded: {str(error).splitlines()[0]}",
            help="install Open MPI or MPICH, and this package with its `mpi` extra",
        ) from None


def is_available() -> bool:
    """Whether mpi4py is installed."""
    return importlib.util.find_spec("mpi4py") is not None


def is_initialized() -> bool:
    """Whether this process is in a group."""
    return _world is not None


def init_process_group(backend: str | None = None, *, world_size: int = -1, rank: int = -1) -> None:
    """Join the other processes of `mpirun`, or without it, form a group of one."""
    global _world
    if backend not in (None, "mpi"):
        raise UnsupportedError(f"there is no backend {backend!r}", help='use "mpi", and start with mpirun')
    if is_initialized():
        raise ArgumentError("the process group is already initialized")
    everyone = mpi().COMM_WORLD
    if world_size not in (-1, everyone.size) or rank not in (-1, everyone.rank):
        raise ArgumentError(
            f"this is rank {everyone.rank} of {everyone.size}, and not {rank=} of {world_size=}",
            help="start the processes with `mpirun -n N`, which numbers them",
        )
    _world = everyone.Dup()  # so that the program's own messages cannot meet ours
    atexit.register(_at_exit)


def destroy_process_group() -> None:
    """Leave the group, once the others do. A process that ends does this by itself."""
    _compare([_LEAVING])
    _leave()


def get_rank() -> int:
    """This process's number, from 0."""
    return int(_joined().rank)


def get_world_size() -> int:
    """The number of processes."""
    return int(_joined().size)


def meet(*plan: str, problem: str = "the ranks are out of step") -> Any:
    """The communicator, once every rank has come with this same plan. Otherwise they all raise."""
    if context.graph is not None:
        raise ProgramError("a compiled function cannot talk to other ranks", help="do that between the calls")
    if not (plans := _compare(list(plan))):
        return _world
    if [_LEAVING] in plans:
        _leave()
    other = next(rank for rank, theirs in enumerate(plans) if theirs != plans[0])
    pairs = itertools.zip_longest(plans[0], plans[other], fillvalue="has no more")
    first, second = next(pair for pair in pairs if pair[0] != pair[1])
    raise ProgramError(f"{problem}: rank 0 {first}, and rank {other} {second}")


def _compare(plan: list[str]) -> list[list[str]]:
    """Each rank's plan, if they differ."""
    world, ours = _joined(), np.frombuffer(hashlib.sha256(repr(plan).encode()).digest(), np.int64, 1)
    world.Allgather(ours, digests := np.empty(world.size, np.int64))
    return [] if (digests == ours).all() else world.allgather(plan)


def _joined() -> Any:
    if _world is None:
        raise ArgumentError("there is no process group", help="call distributed.init_process_group() first")
    return _world


def _leave() -> None:
    global _world
    _world.Free()
    _world = None
    atexit.unregister(_at_exit)


def _at_exit() -> None:
    if hasattr(sys, "last_value") and get_world_size() > 1:  # an exception is ending this rank
        importlib.import_module("mpi4py.run").set_abort_status(1)
    else:
        destroy_process_group()
