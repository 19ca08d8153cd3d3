"""Losses that compare element by element, or pair by pair."""

import functools
import inspect
import math
import warnings
from collections.abc import Callable
from typing import Any, TypeVar, cast

from ...core.autocast import SINGLE, Autocast, autocasting, to_single, untouched
from ...core.options import require_one_of
from ...core.tensor import Tensor, read
from ...ir.eager.checks import require_none
from ...ir.eager.value import Value, with_derivative
from ...ir.errors import ArgumentError, ProgramError
from ...ir.primitives.elementwise import absolute, eq, exp, log, log1p, maximum, scale, where
from ...ir.types import DType
from ...ops import reductions
from ...ops.masked import Masked
from ...ops.pointwise import pointwise
from .activations import log1p_exp
from .distances import cosine_similarity, pairwise_distance

F = TypeVar("F", bound=Callable[..., Tensor])


def modern_arguments(
    signature: inspect.Signature, args: tuple[Any, ...], options: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Older scripts give two flags in place of `reduction`, and these have places among the arguments."""
    names = [name for name, x in signature.parameters.items() if x.kind is x.KEYWORD_ONLY]
    count = len(signature.parameters) - len(names)
    if len(args) > count and "reduction" in names:
        names.insert(names.index("reduction"), "reduce")
        args, options = args[:count], dict(zip(["size_average", *names], args[count:]), **options)
    size_average, reduce = options.pop("size_average", None), options.pop("reduce", None)
    if size_average is not None or reduce is not None:
        options["reduction"] = "none" if reduce is False else "sum" if size_average is False else "mean"
    return args, options


def loss(function: F) -> F:
    signature = inspect.signature(function)

    @functools.wraps(function)
    def call(*args: Any, **options: Any) -> Tensor:
        args, options = modern_arguments(signature, args, options)
        return function(*args, **options)

    return cast(F, call)


def reduced(losses: Tensor, reduction: str, weight: Tensor | None = None) -> Tensor:
    require_one_of("reduction", reduction, ("none", "mean", "sum"))
    losses = losses if weight is None else losses * weight.expand(losses.shape)
    if reduction == "none":
        return losses
    return reductions.mean(losses) if reduction == "mean" else reductions.sum(losses)


def _mismatch(input: Tensor, target: Tensor) -> str:
    return f"the target's shape {tuple(target.shape)} is not the input's, {tuple(input.shape)}"


def _have_same_shape(input: Tensor, target: Tensor) -> bool:
    """Selections by one mask have no shape, but that of what they select from tells as much."""
    if isinstance(input, Masked) and isinstance(target, Masked):
        input, target = input.whole, target.whole
    return input.shape == target.shape


def _difference(input: Tensor, target: Tensor) -> Tensor:
    if not _have_same_shape(input, target):
        warnings.warn(f"{_mismatch(input, target)}, so they are broadcast", stacklevel=4)
    return input - target


def _require_same_shape(input: Tensor, target: Tensor) -> None:
    if not _have_same_shape(input, target):
        raise ArgumentError(_mismatch(input, target))


def _weighted_mean(losses: Tensor, reduction: str, weight: Tensor | None) -> Tensor:
    if weight is not None and reduction == "mean":
        return reduced(losses, "sum", weight) / reductions.sum(weight.expand(losses.shape))
    return reduced(losses, reduction, weight)


def _positive_part(x: Value) -> Value:
    return where(x < 0, 0, x)


@loss
@autocasting(SINGLE)
def mse_loss(
    input: Tensor, target: Tensor, *, reduction: str = "mean", weight: Tensor | None = None
) -> Tensor:
    """The squared error."""
    return _weighted_mean(_difference(input, target) ** 2, reduction, weight)


@loss
@autocasting(SINGLE)
def l1_loss(
    input: Tensor, target: Tensor, *, reduction: str = "mean", weight: Tensor | None = None
) -> Tensor:
    """The absolute error."""
    return _weighted_mean(_difference(input, target).abs(), reduction, weight)


def _huber(gap: Value, delta: Value) -> Value:
    return where(absolute(gap) < delta, gap * gap * 0.5, delta * (absolute(gap) - delta * 0.5))


@autocasting(SINGLE)
def huber_loss(
    input: Tensor, target: Tensor, reduction: str = "mean", delta: float = 1.0, weight: Tensor | None = None
) -> Tensor:
    """Half the squared error up to `delta`, and linear beyond it."""
    if delta <= 0:
        raise ProgramError(f"delta must be positive, and is {delta}")
    return reduced(pointwise(_huber, _difference(input, target), delta), reduction, weight)


@loss
@autocasting(SINGLE)
def smooth_l1_loss(input: Tensor, target: Tensor, *, reduction: str = "mean", beta: float = 1.0) -> Tensor:
    """The absolute error, rounded off to a parabola within `beta` of zero."""
    if beta < 0:
        raise ProgramError(f"beta must not be negative, and is {beta}")
    gap = _difference(input, target)
    return reduced(pointwise(_huber, gap, beta) / beta if beta else gap.abs(), reduction)


def _binary_cross_entropy(p: Value, target: Value) -> Value:
    """The logarithms and the slope are bounded as PyTorch's are, so that p may be 0 or 1."""

    def logs(p: Value) -> tuple[Value, Value]:
        return maximum(log(p), -100), maximum(log1p(-p), -100)

    def input_rule(g: Value, x: Value, y: Value) -> Value:
        return scale(g, (x - y) / maximum(x * (1 - x), 1e-12))

    def target_rule(g: Value, x: Value) -> Value:
        hit, miss = logs(x)
        return scale(g, miss - hit)

    for x in (p, target):
        require_none(~((x >= 0) & (x <= 1)), "binary_cross_entropy needs inputs and targets between 0 and 1")
    (hit, miss), y = logs(p.with_step(None)), target.with_step(None)
    return with_derivative(
        "binary_cross_entropy", (y - 1) * miss - y * hit, [p, target], input_rule, target_rule
    )


def _unsafe(half: DType, found: set[DType]) -> None:
    raise ProgramError(
        "binary_cross_entropy is unsafe to autocast on a GPU, since its gradient can overflow",
        help="drop the sigmoid, and use binary_cross_entropy_with_logits or BCEWithLogitsLoss",
    )


@loss
@autocasting(Autocast(cpu=to_single, gpu=_unsafe))
def binary_cross_entropy(
    input: Tensor, target: Tensor, weight: Tensor | None = None, *, reduction: str = "mean"
) -> Tensor:
    """`-(y * log(x) + (1 - y) * log(1 - x))`, for probabilities x and targets y."""
    _require_same_shape(input, target)
    return reduced(pointwise(_binary_cross_entropy, input, target), reduction, weight)


@loss
@autocasting(SINGLE)
def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    """`binary_cross_entropy` of the sigmoid of `input`, without its overflow."""

    def compute(x: Value, y: Value, boost: Value) -> Value:
        return (1 - y) * x + (1 + (boost - 1) * y) * log1p_exp(-x)

    _require_same_shape(input, target)
    boost = 1 if pos_weight is None else pos_weight.expand(input.shape)
    return reduced(pointwise(compute, input, target, boost), reduction, weight)


@loss
@autocasting(Autocast(cpu=untouched, gpu=to_single))
def multilabel_soft_margin_loss(
    input: Tensor, target: Tensor, weight: Tensor | None = None, *, reduction: str = "mean"
) -> Tensor:
    """The binary cross entropy of logits, averaged over the classes."""
    return reduced(
        binary_cross_entropy_with_logits(input, target, weight, reduction="none").mean(-1), reduction
    )


@loss
@autocasting(SINGLE)
def soft_margin_loss(input: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    """`log(1 + exp(-target * input))`, for targets of 1 or -1."""
    return reduced(pointwise(lambda x, y: log1p_exp(-x * y), input, target), reduction)


@loss
@autocasting(SINGLE)
def kl_div(input: Tensor, target: Tensor, *, reduction: str = "mean", log_target: bool = False) -> Tensor:
    """`target * (log(target) - input)`, where `input` holds log-probabilities."""

    def compute(x: Value, y: Value) -> Value:
        return exp(y) * (y - x) if log_target else where(eq(y, 0), 0, y * log(y)) - y * x

    losses = pointwise(compute, input, target)
    if reduction == "batchmean":
        return reduced(losses, "sum") / (input.shape[0] if input.ndim else 1)
    return reduced(losses, reduction)


@loss
@autocasting(SINGLE)
def poisson_nll_loss(
    input: Tensor,
    target: Tensor,
    log_input: bool = True,
    full: bool = False,
    *,
    eps: float = 1e-8,
    reduction: str = "mean",
) -> Tensor:
    """Minus the log-likelihood of counts, under the rates or log-rates in `input`."""

    def compute(x: Value, y: Value, eps: Value) -> Value:
        result = exp(x) - y * x if log_input else x - y * log(x + eps)
        return result + where(y > 1, y * log(y) - y + log(y * math.tau) * 0.5, 0) if full else result

    return reduced(pointwise(compute, input, target, eps, to_float=True), reduction)


def gaussian_nll_loss(
    input: Tensor, target: Tensor, var: Any, *, full: bool = False, eps: float = 1e-6, reduction: str = "mean"
) -> Tensor:
    """Minus the log-likelihood of `target` under the mean `input` and the variance `var`."""
    var = var if isinstance(var, Tensor) else input.new_full(input.shape, var)
    var = var[..., None] if var.shape == input.shape[:-1] != input.shape else var
    if var.ndim != input.ndim:
        raise ArgumentError(f"var has shape {tuple(var.shape)}, and the input {tuple(input.shape)}")
    require_none(read(var) < 0, "gaussian_nll_loss needs a variance that is not negative")
    var = var.detach().clamp_min(eps) + (var - var.detach())  # the bound does not stop the gradient
    return reduced(((input - target) ** 2 / var + var.log() + full * math.log(math.tau)) * 0.5, reduction)


@loss
@autocasting(SINGLE)
def hinge_embedding_loss(
    input: Tensor, target: Tensor, margin: float = 1.0, *, reduction: str = "mean"
) -> Tensor:
    """x for the target 1, and `max(0, margin - x)` for the target -1."""

    def compute(x: Value, y: Value, margin: Value) -> Value:
        return where(eq(y, 1), 0, _positive_part(margin - x)) + where(eq(y, -1), 0, x)

    return reduced(pointwise(compute, input, target, margin), reduction)


@loss
@autocasting(SINGLE)
def margin_ranking_loss(
    input1: Tensor, input2: Tensor, target: Tensor, margin: float = 0, *, reduction: str = "mean"
) -> Tensor:
    """`max(0, margin - target * (input1 - input2))`, for targets of 1 or -1."""
    if not input1.ndim == input2.ndim == target.ndim:
        shapes = ", ".join(str(tuple(x.shape)) for x in (input1, input2, target))
        raise ProgramError(f"the inputs and the target must have the same number of dimensions: {shapes}")
    return reduced((-target * (input1 - input2) + margin * 1.0).clamp_min(0), reduction)


@loss
@autocasting(SINGLE)
def cosine_embedding_loss(
    input1: Tensor, input2: Tensor, target: Tensor, margin: float = 0, *, reduction: str = "mean"
) -> Tensor:
    """1 - cos for the target 1, and `max(0, cos - margin)` for the target -1."""

    def compute(cosine: Value, y: Value, margin: Value) -> Value:
        return where(eq(y, 1), 1 - cosine, where(eq(y, -1), _positive_part(cosine - margin), 0))

    if not input1.ndim == input2.ndim == target.ndim + 1:
        shapes = ", ".join(str(tuple(x.shape)) for x in (input1, input2, target))
        raise ProgramError(f"there must be one target for each pair of vectors: {shapes}")
    return reduced(pointwise(compute, cosine_similarity(input1, input2, -1, 1e-6), target, margin), reduction)


@loss
@autocasting(SINGLE)
def triplet_margin_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    margin: float = 1.0,
    p: float = 2,
    eps: float = 1e-6,
    swap: bool = False,
    *,
    reduction: str = "mean",
) -> Tensor:
    """How far `negative` falls short of being `margin` further from `anchor` than `positive`."""
    distance = functools.partial(pairwise_distance, p=p, eps=eps)
    return triplet_margin_with_distance_loss(
        anchor, positive, negative, distance_function=distance, margin=margin, swap=swap, reduction=reduction
    )


def triplet_margin_with_distance_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    *,
    distance_function: Callable[[Tensor, Tensor], Tensor] | None = None,
    margin: float = 1.0,
    swap: bool = False,
    reduction: str = "mean",
) -> Tensor:
    """`triplet_margin_loss` with any distance."""
    if margin <= 0:
        raise ArgumentError(f"margin must be positive, and is {margin}")
    distance = pairwise_distance if distance_function is None else distance_function
    near, far = distance(anchor, positive), distance(anchor, negative)
    far = far.minimum(distance(positive, negative)) if swap else far
    return reduced((margin + near - far).clamp_min(0), reduction)
