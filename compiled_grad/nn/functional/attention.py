"""Attention."""

import math

from ...core.autocast import autocasting, without_autocast
from ...core.tensor import Tensor, read, wrap
from ...ir.errors import ProgramError
from ...ir.primitives.elementwise import eq, where
from ...ir.primitives.memory import iota
from ...ir.primitives.reductions import amax
from ...ir.types import bool_
from ...ops.convert import to
from ...ops.products import same_dtype
from ...ops.promotion import value_of, working
from ...ops.reductions import softmax_of
from .dropping import dropout


@without_autocast
def attention_weights(
    query: Tensor, key: Tensor, mask: Tensor | None, is_causal: bool = False, scale: float | None = None
) -> Tensor:
    """How much each query takes from each key, in float32 if they are of a half type."""
    dtype = working(query.dtype)
    scores = read(query.to(dtype) @ key.to(dtype).mT)
    scores = scores * value_of(1 / math.sqrt(query.shape[-1] or 1) if scale is None else scale, dtype)
    *_, queries, keys = scores.shape
    last = (len(scores.shape) - 1,)
    if is_causal:
        scores = where(iota(size=keys) <= iota(size=queries).reshape((queries, 1)), scores, -math.inf)
    if mask is None:
        return wrap(softmax_of(scores, last))
    if mask.dtype is not bool_ and not mask.dtype.is_floating_point:
        raise ProgramError(f"a mask must be boolean or floating-point, not {mask.dtype.name}")
    scores = where(read(mask), scores, -math.inf) if mask.dtype is bool_ else scores + value_of(mask, dtype)
    blind = eq(amax(scores, axes=last), -math.inf)  # a query that may see no key gets zeros
    return wrap(where(blind, 0, softmax_of(where(blind, 0, scores), last)))


@autocasting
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
    weights = dropout(attention_weights(query, key, attn_mask, is_causal, scale), dropout_p)
    return to(weights @ to(value, weights.dtype), query.dtype)
