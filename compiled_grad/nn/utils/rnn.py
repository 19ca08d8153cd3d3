"""Batches of sequences whose lengths differ."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from ...core.options import require_one_of
from ...core.tensor import Tensor
from ...ir.errors import ArgumentError, ProgramError
from ...ir.types import Array
from ...ops.creation import tensor
from ...ops.exchange import values_of
from ...ops.joining import stack
from ..functional import pad

__all__ = [
    "PackedSequence",
    "pack_padded_sequence",
    "pack_sequence",
    "pad_packed_sequence",
    "pad_sequence",
    "unpack_sequence",
    "unpad_sequence",
]


class _Packed(NamedTuple):
    """The fields of a `PackedSequence`."""

    data: Tensor
    batch_sizes: Tensor
    sorted_indices: Tensor | None
    unsorted_indices: Tensor | None


class PackedSequence(_Packed):
    """The first steps of all sequences, longest first, then the second steps, and so on."""

    __slots__ = ()

    def __new__(
        cls,
        data: Tensor,
        batch_sizes: Tensor,
        sorted_indices: Tensor | None = None,
        unsorted_indices: Tensor | None = None,
    ) -> Self:
        if unsorted_indices is None and sorted_indices is not None:
            unsorted_indices = sorted_indices.argsort()
        return super().__new__(cls, data, batch_sizes, sorted_indices, unsorted_indices)


def step_sizes(sequence: PackedSequence) -> Array:
    return values_of(
        sequence.batch_sizes, "a packed sequence", "pad the batch to one length, and mask the loss"
    )


def pad_sequence(
    sequences: Sequence[Tensor],
    batch_first: bool = False,
    padding_value: float = 0.0,
    padding_side: str = "right",
) -> Tensor:
    """Stack sequences, padded to the length of the longest."""
    require_one_of("padding_side", padding_side, ("left", "right"))
    longest, order = max(map(len, sequences), default=0), 1 if padding_side == "right" else -1
    widths = [(0, 0) * (x.ndim - 1) + (0, longest - len(x))[::order] for x in sequences]
    return stack(
        [pad(x, width, value=padding_value) for x, width in zip(sequences, widths)], 0 if batch_first else 1
    )


def pack_padded_sequence(
    input: Tensor, lengths: Any, batch_first: bool = False, enforce_sorted: bool = True
) -> PackedSequence:
    """Leave out the padding, so that a recurrent layer stops at each sequence's end."""
    if isinstance(lengths, Tensor):
        lengths = values_of(
            lengths, "packing", "pass the lengths as a list, or do not pack and mask the loss"
        )
    x, lengths = input.transpose(0, int(batch_first)), np.array(lengths).astype(np.int64)
    if lengths.shape != x.shape[1:2] or not 0 < lengths.min() <= lengths.max() <= len(x):
        raise ProgramError(
            f"the lengths {lengths.tolist()} do not fit an input of shape {tuple(input.shape)}"
        )
    order = np.argsort(-lengths, kind="stable")
    if enforce_sorted and (np.diff(lengths) > 0).any():
        raise ProgramError("the lengths must not increase", help="pass enforce_sorted=False")
    running = np.arange(lengths.max())[:, None] < lengths[order]
    times, ranks = running.nonzero()
    return PackedSequence(
        x[times, order[ranks]], tensor(running.sum(1)), None if enforce_sorted else tensor(order)
    )


def pack_sequence(sequences: Sequence[Tensor], enforce_sorted: bool = True) -> PackedSequence:
    """Pack a list of sequences whose lengths differ."""
    return pack_padded_sequence(pad_sequence(sequences), list(map(len, sequences)), False, enforce_sorted)


def pad_packed_sequence(
    sequence: PackedSequence,
    batch_first: bool = False,
    padding_value: float = 0.0,
    total_length: int | None = None,
) -> tuple[Tensor, Tensor]:
    """The padded batch, and each sequence's length."""
    data, sizes = sequence.data, step_sizes(sequence)
    if total_length is not None and total_length < len(sizes):
        raise ArgumentError(
            f"total_length is {total_length}, and the longest sequence has {len(sizes)} steps"
        )
    running = np.arange(sizes[0]) < sizes[:, None]
    padded = data.new_full((total_length or len(sizes), int(sizes[0]), *data.shape[1:]), padding_value)
    padded[running.nonzero()] = data
    order = slice(None) if sequence.unsorted_indices is None else sequence.unsorted_indices
    return padded[:, order].transpose(0, int(batch_first)), tensor(running.sum(0))[order]


def unpad_sequence(padded_sequences: Tensor, lengths: Any, batch_first: bool = False) -> list[Tensor]:
    """Each sequence without its padding."""
    return [
        x[: int(n)] for x, n in zip(padded_sequences.unbind(0 if batch_first else 1), lengths, strict=True)
    ]


def unpack_sequence(packed_sequences: PackedSequence) -> list[Tensor]:
    """The list that `pack_sequence` was given."""
    return unpad_sequence(*pad_packed_sequence(packed_sequences))
