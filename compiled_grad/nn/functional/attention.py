"""Attention."""

import math

from ...core.autocast import HALF, autocasting
from ...core.tensor import Tensor, read, wrap
from ...ir.context import context
from ...ir.eager.composite import composite
from ...ir.eager.value import Value, with_joint_derivative
from ...ir.errors import ProgramError
from ...ir.primitives import elementwise as prim
from ...ir.primitives.elementwise import eq, ne, where
from ...ir.primitives.memory import iota
from ...ir.primitives.reductions import amax, contract_cotangent
from ...ir.types import bool_
from ...ops.convert import to
from ...ops.factorizations import transposed
from ...ops.products import matrix_product, same_dtype
from ...ops.promotion import value_of, working
from ...ops.reductions import softmax_backward, softmax_of
from .dropping import dropout


def _is_past(scores: Value) -> Value:
    *_, queries, keys = scores.shape
    return iota(size=keys) <= iota(size=queries).reshape((queries, 1))


def _weights(q: Value, k: Value, scale: Value, mask: Value | None = None, *, is_causal: bool) -> Value:
    """How much each query takes from each key, in the dtype of `scale`."""
    scores = matrix_product(q.cast(scale.dtype), transposed(k.cast(scale.dtype))) * scale
    if is_causal:
        scores = where(_is_past(scores), scores, -math.inf)
    if mask is None:
        return softmax_of(scores, (len(scores.shape) - 1,))
    scores = where(mask, scores, -math.inf) if mask.dtype is bool_ else scores + mask
    last = (len(scores.shape) - 1,)
    blind = eq(amax(scores, axes=last), -math.inf)  # a query that may see no key gets zeros
    return where(blind, 0, softmax_of(where(blind, 0, scores), last))


@composite("attention")
def _attention(
    q: Value, k: Value, v: Value, scale: Value, *mask: Value, is_causal: bool
) -> tuple[Value, Value]:
    weights = _weights(q, k, scale, *mask, is_causal=is_causal)
    return matrix_product(weights, v.cast(scale.dtype)).cast(q.dtype), weights


@composite("attention_backward")
def _attention_backward(
    g: Value, weights: Value, q: Value, k: Value, v: Value, scale: Value, *mask: Value, is_causal: bool
) -> tuple[Value, Value, Value, Value]:
    """The cotangents of q, k and v, and of the scores."""
    rank, masks = len(g.shape), [_is_past(weights)] if is_causal else mask

    def lifted(x: Value, axis: int) -> Value:
        """With axes for the batch, the queries, the keys and the features, of which it lacks `axis`."""
        shape = [1] * (rank - len(x.shape)) + list(x.shape)
        return x.cast(scale.dtype).reshape([*shape[: rank + axis + 1], 1, *shape[rank + axis + 1 :]])

    def cotangent(x: Value, like: Value, g: Value, other: Value) -> Value:
        return contract_cotangent(g, other, like.shape).reshape(x.shape).cast(x.dtype)

    g, shares, queries, keys, values = map(lifted, (g, weights, q, k, v), (-2, -1, -2, -3, -3))
    of_weights, of_v = cotangent(weights, shares, g, values), cotangent(v, values, g, shares)
    of_scores = softmax_backward(of_weights, weights, axes=(len(weights.shape) - 1,))
    for seen in masks:
        of_scores = where(seen if seen.dtype is bool_ else ne(weights, 0), of_scores, 0)
    g = lifted(prim.scale(of_scores, scale), -1)
    return cotangent(q, queries, g, keys), cotangent(k, keys, g, queries), of_v, of_scores


def _attention_rule(
    g: Value, x: Value, y: Value, z: Value, weights: Value, scale: Value, mask: Value | None, is_causal: bool
) -> tuple[Value, ...]:
    if context.recording:  # for a second derivative, the weights too must depend on the operands
        weights = _weights(x, y, scale, mask, is_causal=is_causal)
    return _attention_backward(g, weights, x, y, z, scale, *filter(None, [mask]), is_causal=is_causal)


def _attended(
    q: Value, k: Value, v: Value, scale: Value, mask: Value | None = None, *, is_causal: bool
) -> Value:
    operands = [x for x in (q, k, v, scale, mask) if x]
    result, weights = _attention(*(x.with_step(None) for x in operands), is_causal=is_causal)
    named = {"weights": weights, "scale": scale, "mask": mask, "is_causal": is_causal}
    return with_joint_derivative("attention", result, operands[:3] + operands[4:], _attention_rule, **named)


def _scale_and_mask(query: Tensor, scale: float | None, mask: Tensor | None) -> list[Value]:
    """In float32 if the query is of a half type."""
    dtype = working(query.dtype)
    factor = value_of(1 / math.sqrt(query.shape[-1] or 1) if scale is None else scale, dtype)
    if mask is None:
        return [factor]
    if mask.dtype is not bool_ and not mask.dtype.is_floating_point:
        raise ProgramError(f"a mask must be boolean or floating-point, not {mask.dtype.name}")
    return [factor, read(mask) if mask.dtype is bool_ else value_of(mask, dtype)]


def attention_weights(query: Tensor, key: Tensor, mask: Tensor | None) -> Tensor:
    return wrap(_weights(read(query), read(key), *_scale_and_mask(query, None, mask), is_causal=False))


@autocasting(HALF)
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`softmax(query @ key.mT * scale) @ value`. A boolean mask is True where a key may be seen."""
    if is_causal and attn_mask is not None:
        raise ProgramError("attn_mask must be None when is_causal is True")
    same_dtype("attention", query, key, value)
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    q, k, v = map(read, (query, key, value))
    if min(len(x.shape) for x in (q, k, v)) < 2 or q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        raise ProgramError(f"a query, key and value of shapes {q.shape}, {k.shape} and {v.shape} do not fit")
    factor, *mask = _scale_and_mask(query, scale, attn_mask)
    if dropout_p != 0 or factor.step:  # the rule knows nothing of either
        dropped = dropout(wrap(_weights(q, k, factor, *mask, is_causal=is_causal)), dropout_p)
        return to(dropped @ to(value, dropped.dtype), query.dtype)
    return wrap(_attended(q, k, v, factor, *mask, is_causal=bool(is_causal)))
