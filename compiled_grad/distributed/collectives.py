"""Operations in which every rank takes part. Tensors travel together, in flat buffers."""

import enum
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ..autograd.modes import no_grad
from ..core.tensor import Tensor, any_state, read, state_of
from ..ir.errors import ArgumentError, ArgumentTypeError
from ..ir.layout import contiguous
from ..ir.types import Array, DType, bool_, float32, int32
from ..ops.exchange import array_of, from_numpy
from ..ops.pairs import as_real
from .group import get_world_size, meet, mpi

BUCKET_BYTES = 25 << 20


class ReduceOp(enum.Enum):
    """How `all_reduce` combines the ranks' values: `SUM`, `AVG`, `PRODUCT`, `MIN` or `MAX`."""

    SUM, AVG, PRODUCT, MIN, MAX = range(5)


def barrier() -> None:
    """Wait until every rank is here."""
    meet("is at a barrier")


def all_reduce(tensor: Tensor, op: ReduceOp = ReduceOp.SUM) -> None:
    """Replace the tensor's values with their reduction over all ranks. No gradient flows through this."""
    if not isinstance(op, ReduceOp):
        raise ArgumentTypeError(f"op must be a ReduceOp, not {op!r}")
    type = any_state(tensor).tensor_type
    if tensor.dtype.is_complex and op not in (ReduceOp.SUM, ReduceOp.AVG):
        raise ArgumentTypeError(f"complex tensors can be summed or averaged, and not reduced by {op.name}")
    if op is ReduceOp.AVG and not tensor.dtype.part.is_floating_point:
        raise ArgumentTypeError(f"only floating-point tensors can be averaged, and this is {type}")
    reduce_each(meet(f"takes the {op.name} of {type}"), [tensor], op)


def broadcast(tensor: Tensor, src: int) -> None:
    """Give the tensor the values that it has on the rank `src`."""
    if src not in range(get_world_size()):
        raise ArgumentError(f"there is no rank {src!r} among {get_world_size()}")
    broadcast_each(meet(f"broadcasts {any_state(tensor).tensor_type} from rank {src}"), [tensor], src)


def reduce_each(world: Any, tensors: Sequence[Tensor], op: ReduceOp) -> None:
    name = {ReduceOp.AVG: "SUM", ReduceOp.PRODUCT: "PROD"}.get(op, op.name)
    for bucket in _buckets(tensors):
        flat = _pack(bucket)
        world.Allreduce(mpi().IN_PLACE, flat, getattr(mpi(), name))
        if op is ReduceOp.AVG:
            flat /= world.size
        _unpack(flat, bucket)


def broadcast_each(world: Any, tensors: Sequence[Tensor], source: int) -> None:
    for bucket in _buckets(tensors):
        world.Bcast(flat := _pack(bucket), source)
        if world.rank != source:
            _unpack(flat, bucket)


def _buckets(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Tensors of one dtype, and just over `BUCKET_BYTES` of them while they last."""
    filling: dict[DType, list[Tensor]] = defaultdict(list)
    sizes: dict[DType, int] = defaultdict(int)
    for tensor in (as_real(x.detach()) if x.dtype.is_complex else x for x in tensors):
        filling[tensor.dtype].append(tensor)
        sizes[tensor.dtype] += tensor.numel() * tensor.dtype.itemsize
        if sizes[tensor.dtype] >= BUCKET_BYTES:
            del sizes[tensor.dtype]
            yield filling.pop(tensor.dtype)
    yield from filling.values()


def _pack(bucket: Sequence[Tensor]) -> Array:
    """MPI has no arithmetic on halves or booleans, so those are widened."""
    dtype = bucket[0].dtype
    wide = float32 if dtype.is_half else int32 if dtype is bool_ else dtype
    return np.concatenate([array_of(tensor) for tensor in bucket], axis=None, dtype=wide.numpy)


def _unpack(flat: Array, bucket: Sequence[Tensor]) -> None:
    whole, start = read(from_numpy(flat)).cast(bucket[0].dtype), 0
    with no_grad():
        for state in map(state_of, bucket):
            state.write(whole.view(contiguous(state.layout.shape).shift(start)))
            start += int(state.layout.size)
