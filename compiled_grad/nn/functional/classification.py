"""Losses over classes."""

from ...core.autocast import (
    SINGLE,
    autocasting,
)
from ...core.options import require_probability
from ...core.tensor import Tensor, read, state_of, wrap
from ...ir.eager.checks import checked
from ...ir.eager.value import Value, full
from ...ir.errors import ArgumentError, ProgramError
from ...ir.primitives.elementwise import eq, ne, where
from ...ir.primitives.memory import gather
from ...ir.types import int64
from ...ops.convert import to
from ...ops.promotion import value_of, working
from ...ops.reductions import log_softmax_of, positions_along
from .losses import loss, reduced


def _class_axis(input: Tensor) -> int:
    if not input.ndim:
        raise ArgumentError("the input needs a dimension of classes, and is 0-d")
    return min(input.ndim - 1, 1)


def _class_weights(weight: Tensor | None, scores: Value, axis: int) -> Value:
    shape = positions_along(scores, axis).shape
    if weight is not None and weight.shape != shape[:1]:
        raise ProgramError(f"weight has shape {tuple(weight.shape)}, and there are {shape[0]} classes")
    return full(1, scores.dtype, shape) if weight is None else value_of(weight, scores.dtype).reshape(shape)


def _negative_log_likelihood(
    scores: Value,
    axis: int,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    smoothing: float,
) -> Tensor:
    classes, shape = scores.shape[axis], scores.shape[:axis] + scores.shape[axis + 1 :]
    given = state_of(target).type
    if not shape and target.shape == (1,):
        target = target[0]
    if target.shape != shape or target.dtype.is_floating_point:
        raise ArgumentError(
            f"an input of shape {scores.shape} needs integer targets of shape {shape}, not {given}"
        )
    labels = read(target).cast(int64).reshape((*shape[:axis], 1, *shape[axis:]))
    counted = ne(labels, ignore_index)
    labels = checked(
        where(counted, labels, 0), classes, f"a target among {classes} classes", wrap_negative=False
    )
    weights = _class_weights(weight, scores, axis)
    each = where(counted, gather(weights.reshape((classes,)), labels), 0)
    # A select and a sum fuse with the softmax in both directions, as a gather and its scatter would not.
    losses = -where(eq(labels, positions_along(scores, axis)), scores, 0).sum([axis]) * each
    if smoothing:
        spread = -(scores * weights).sum([axis]) / classes
        losses = losses + (spread - losses) * value_of(smoothing, scores.dtype)
    result = wrap(where(counted, losses, 0).reshape(shape))
    return reduced(result, "sum") / wrap(each).sum() if reduction == "mean" else reduced(result, reduction)


@loss
@autocasting(SINGLE)
def nll_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Tensor:
    """Minus the log-probability that `input` gives to each class in `target`."""
    scores, axis = value_of(input, working(input.dtype)), _class_axis(input)
    return to(_negative_log_likelihood(scores, axis, target, weight, ignore_index, reduction, 0), input.dtype)


@loss
@autocasting(SINGLE)
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """The loss of logits, with classes in dimension 1, against indices or probabilities."""
    require_probability("label_smoothing", label_smoothing)
    axis = _class_axis(input)
    scores = log_softmax_of(value_of(input, working(input.dtype)), (axis,))
    if state_of(target).type.dtype.is_floating_point and target.shape == input.shape:
        if ignore_index >= 0:
            raise ProgramError("ignore_index needs targets that are classes, and these are probabilities")
        chances = target * (1 - label_smoothing) + label_smoothing / input.shape[axis]
        result = reduced(
            -(wrap(scores * _class_weights(weight, scores, axis)) * chances).sum(axis), reduction
        )
    else:
        result = _negative_log_likelihood(
            scores, axis, target, weight, ignore_index, reduction, label_smoothing
        )
    return to(result, input.dtype)
