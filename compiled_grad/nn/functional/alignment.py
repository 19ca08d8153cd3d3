"""The loss of connectionist temporal classification."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from ...core.autocast import SINGLE, autocasting
from ...core.tensor import Tensor, read, wrap
from ...ir.eager.checks import require_none
from ...ir.eager.value import Value
from ...ir.errors import ArgumentError, ProgramError
from ...ir.primitives.elementwise import eq, exp, log, maximum, ne, where
from ...ir.sizes import Size
from ...ops.creation import arange, as_tensor
from ...ops.iteration import for_each
from ...ops.joining import padded


@autocasting(SINGLE)
def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Tensor | Sequence[int],
    target_lengths: Tensor | Sequence[int],
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    """The negated log-probability of all paths through `[time, batch, classes]` that spell the targets."""
    if reduction not in ("none", "mean", "sum"):
        raise ArgumentError(f'the reduction must be "none", "mean" or "sum", not {reduction!r}')
    is_batched = log_probs.ndim == 3
    log_probs, targets = (log_probs, targets) if is_batched else (log_probs[:, None], targets.reshape(1, -1))
    frames, lengths = (as_tensor(x).reshape(-1) for x in (input_lengths, target_lengths))
    times, batch, classes = log_probs.shape
    are_whole = not (frames.is_floating_point() or lengths.is_floating_point())
    if not (are_whole and frames.shape == lengths.shape == (batch,) and 0 <= blank < classes):
        raise ProgramError(
            f"ctc_loss needs {batch} integer lengths of each kind, and a blank below {classes}"
        )
    require_none(read((frames < 0) | (frames > times)), "ctc_loss got an input length beyond its input")
    labels = _labels(targets.long(), lengths.long(), times, blank)
    emitted = log_probs.gather(2, labels.expand(times, *labels.shape))
    # A path stays, or moves on by one label. It may skip a blank between two labels that differ.
    may_skip = ne(read(labels), _shifted(read(labels), 2, blank))
    start = read(log_probs.new_zeros(labels.shape).masked_fill(arange(labels.shape[1]) > 0, -math.inf))
    (paths,) = for_each(times, _advance, start, given=[read(emitted), may_skip, read(frames[:, None].long())])
    ends = wrap(_log_sum([paths, _shifted(paths, 1, -math.inf)]))
    losses = -ends.gather(1, 2 * lengths.long()[:, None].clamp(max=labels.shape[1] // 2))[:, 0]
    losses = losses.masked_fill(lengths > frames, math.inf)
    losses = losses.masked_fill(losses == math.inf, 0) if zero_infinity else losses
    if reduction == "none":
        return losses if is_batched else losses[0]
    return losses.sum() if reduction == "sum" else (losses / lengths.clamp(min=1)).mean()


def _labels(targets: Tensor, lengths: Tensor, times: int, blank: int) -> Tensor:
    """A row for each example, with blanks around each label and beyond the last."""
    if targets.ndim == 1:  # all in one row. Of a target that is longer than the input, the start will do.
        require_none(
            read((lengths < 0) | (lengths.sum() != len(targets))), "the target lengths do not add up"
        )
        places = (lengths.cumsum(0) - lengths)[:, None] + arange(min(times, targets.shape[0]))
        targets = targets[places.clamp(max=targets.shape[0] - 1)]
    elif targets.ndim == 2 and targets.shape[0] == lengths.shape[0]:
        require_none(read((lengths < 0) | (lengths > targets.shape[1])), "a target length exceeds its row")
    else:
        raise ProgramError(f"targets of shape {tuple(targets.shape)} do not fit a batch of {len(lengths)}")
    labels = targets.new_full((targets.shape[0], 2 * targets.shape[1] + 1), blank)
    labels[:, 1::2] = targets.where(arange(targets.shape[1]) < lengths[:, None], blank)
    return labels


def _advance(t: Size, paths: Value, emitted: Value, may_skip: Value, frames: Value) -> list[Value]:
    skipping = where(may_skip, _shifted(paths, 2, -math.inf), -math.inf)
    arriving = _log_sum([paths, _shifted(paths, 1, -math.inf), skipping])
    return [where(frames > t, arriving + emitted.slice(0, t, 1).reshape(paths.shape), paths)]


def _shifted(x: Value, count: int, fill: Any) -> Value:
    return padded(x, [(0, 0), (count, 0)], fill).slice(1, 0, x.shape[1])


def _log_sum(terms: Sequence[Value]) -> Value:
    """Where all are minus infinity, none gets a gradient."""
    largest = functools.reduce(maximum, terms).with_step(None)
    is_empty = eq(largest, -math.inf)
    total = sum((exp(x - where(is_empty, 0, largest)) for x in terms), is_empty.cast(largest.dtype))
    return log(total) + largest
