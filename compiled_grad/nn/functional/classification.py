"""Losses over classes."""

from typing import Any

from ...core.autocast import SINGLE, autocasting
from ...core.options import require_one_of, require_probability
from ...core.tensor import Tensor, read, state_of, wrap
from ...ir.eager.checks import checked
from ...ir.eager.value import Value, full, with_derivative
from ...ir.errors import ArgumentError, ProgramError
from ...ir.primitives.elementwise import eq, ne, where
from ...ir.primitives.memory import gather
from ...ir.sizes import at_most
from ...ir.types import int32, int64
from ...ops.convert import to
from ...ops.promotion import value_of, working
from ...ops.reductions import log_softmax_of, positions_along
from .activations import relu
from .dense import linear, one_hot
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


def _only_at(x: Value, labels: Value, axis: int) -> Value:
    index = int32 if at_most(x.shape[axis], 2**31) else int64  # as wide as the scores, in a vector
    return where(eq(labels.cast(index), positions_along(x, axis).cast(index)), x, 0)


def _picked(scores: Value, labels: Value, axis: int) -> Value:
    """A select and a sum fuse with the softmax in both directions, as a gather and its scatter would not."""

    def rule(g: Value, labels: Value, axis: int, types: Any) -> Value:
        """Saves the labels, and no mask as large as the scores."""
        return _only_at(g.expand(types[0].shape), labels, axis)

    picked = _only_at(scores.with_step(None), labels, axis).sum([axis])
    return with_derivative("nll_loss", picked, [scores], rule, labels=labels, axis=axis)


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
    if weight is None:
        each = counted.cast(scores.dtype)
    else:
        each = where(counted, gather(_class_weights(weight, scores, axis).reshape((classes,)), labels), 0)
    losses = -_picked(scores, labels, axis) * each
    if smoothing:
        spread = -(scores * _class_weights(weight, scores, axis)).sum([axis]) / classes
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


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    options: Any = None,
) -> Tensor:
    """The `cross_entropy` of a `linear` layer's logits. `options` changes nothing."""
    bias = None if linear_bias is None else linear_bias.flatten()
    logits = linear(input, linear_weight.flatten(0, -2), bias).unflatten(-1, linear_weight.shape[:-1])
    ignored = -100 if ignore_index is None else ignore_index
    return cross_entropy(
        logits, target, weight, ignore_index=ignored, reduction=reduction, label_smoothing=label_smoothing
    )


def _as_classes(labels: Tensor, input: Tensor) -> Tensor:
    if input.ndim > 2:
        raise ProgramError(f"a margin loss needs a vector or a matrix, and the shape is {tuple(input.shape)}")
    return one_hot(labels, input.shape[-1] if input.ndim else 1)


@loss
@autocasting(SINGLE)
def multi_margin_loss(
    input: Tensor,
    target: Tensor,
    p: int = 1,
    margin: float = 1.0,
    weight: Tensor | None = None,
    *,
    reduction: str = "mean",
) -> Tensor:
    """What the target's lead over each other class lacks of `margin`, to the power `p`, averaged."""
    require_one_of("p", p, (1, 2))
    is_target = _as_classes(target.reshape(input.shape[:-1]), input).bool()
    lacking = relu(margin + input - input.where(is_target, 0).sum(-1, True)).masked_fill(is_target, 0)
    losses = (lacking**p).mean(-1)
    return reduced(losses, reduction, None if weight is None else weight[target].view_as(losses))


@loss
@autocasting(SINGLE)
def multilabel_margin_loss(input: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    """`multi_margin_loss` for several targets: the classes in each row before its first -1."""
    if target.shape != input.shape:
        raise ProgramError(
            f"the target's shape {tuple(target.shape)} is not the input's, {tuple(input.shape)}"
        )
    x, labels = (input, target) if input.ndim else (input[None], target[None])
    is_listed = (labels == -1).cumsum(-1) == 0
    listings = (_as_classes(labels.where(is_listed, 0), x) * is_listed[..., None]).sum(-2)
    pairs = listings[..., :, None] * (listings == 0)[..., None, :]
    lacking = relu(1 - x[..., :, None] + x[..., None, :]).where(pairs > 0, 0)
    return reduced((lacking * pairs).sum((-2, -1)) / x.shape[-1], reduction)
