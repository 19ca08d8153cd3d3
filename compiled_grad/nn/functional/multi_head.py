"""Attention with several heads."""

import math
from typing import Any

from ...core.autocast import widened_on_gpu
from ...core.options import refuse
from ...core.tensor import Tensor
from ...ir.errors import ProgramError
from ...ir.types import bool_
from ...ops.joining import cat
from .attention import attention_weights, scaled_dot_product_attention
from .dense import linear
from .dropping import dropout
from .padding import pad


def multi_head_attention_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim_to_check: int,
    num_heads: int,
    in_proj_weight: Tensor | None,
    in_proj_bias: Tensor | None,
    bias_k: Tensor | None,
    bias_v: Tensor | None,
    add_zero_attn: bool,
    dropout_p: float,
    out_proj_weight: Tensor,
    out_proj_bias: Tensor | None,
    training: bool = True,
    key_padding_mask: Tensor | None = None,
    need_weights: bool = True,
    attn_mask: Tensor | None = None,
    use_separate_proj_weight: bool = False,
    q_proj_weight: Tensor | None = None,
    k_proj_weight: Tensor | None = None,
    v_proj_weight: Tensor | None = None,
    static_k: Tensor | None = None,
    static_v: Tensor | None = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
    *,
    batch_first: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """What `MultiheadAttention` computes.

    True in a mask hides a key. `is_causal` only describes `attn_mask`, which must be given too.
    """
    refuse(static_k=static_k is not None, static_v=static_v is not None)
    if is_causal and attn_mask is None:
        raise ProgramError(
            "is_causal needs attn_mask too", help="use nn.Transformer.generate_square_subsequent_mask(length)"
        )
    batched = query.ndim == 3
    batch_axis = 1 if batched and not batch_first else 0
    fits = (
        query.ndim in (2, 3)
        and key.ndim == query.ndim
        and key.shape[:-1] == value.shape[:-1]
        and (not batched or query.shape[batch_axis] == key.shape[batch_axis])
        and query.shape[-1] == embed_dim_to_check
    )
    if not fits:
        shapes = ", ".join(str(tuple(x.shape)) for x in (query, key, value))
        raise ProgramError(
            f"the query, key and value do not fit each other and a width of {embed_dim_to_check}: {shapes}"
        )
    matrices = [q_proj_weight, k_proj_weight, v_proj_weight] if use_separate_proj_weight else [in_proj_weight]
    projected = _project(query, key, value, matrices, in_proj_bias)
    q, k, v = (x.transpose(0, batch_axis) if batched else x[None] for x in projected)
    mask = _mask(attn_mask, key_padding_mask, q, k, num_heads, batched)
    k, v = _with_extra_keys(k, bias_k, add_zero_attn), _with_extra_keys(v, bias_v, add_zero_attn)
    if mask is not None and mask.shape[-1] < k.shape[1]:
        mask = pad(mask, (0, k.shape[1] - mask.shape[-1]))
    q, k, v = (x.unflatten(-1, (num_heads, x.shape[-1] // num_heads)).transpose(1, 2) for x in (q, k, v))
    if need_weights:
        weights = dropout(attention_weights(q, k, mask), dropout_p, training).to(q.dtype)
        mixed = weights @ v
    else:
        mixed = scaled_dot_product_attention(q, k, v, mask, dropout_p if training else 0.0)
    mixed = mixed.transpose(1, 2).transpose(0, batch_axis)
    result = linear(mixed.reshape(query.shape), out_proj_weight, out_proj_bias)
    if not need_weights:
        return result, None
    weights = widened_on_gpu(weights.mean(1) if average_attn_weights else weights)
    return result, weights if batched else weights[0]


def _project(query: Tensor, key: Tensor, value: Tensor, matrices: list[Any], bias: Tensor | None) -> Any:
    """`matrices` holds one for each input, or a single one with those three stacked."""
    if any(matrix is None for matrix in matrices):
        raise ProgramError("give in_proj_weight, or use_separate_proj_weight=True and all three weights")
    if len(matrices) == 1:
        if query is key is value:
            return linear(query, matrices[0], bias).chunk(3, -1)
        matrices = matrices[0].chunk(3)
    return map(linear, (query, key, value), matrices, [None] * 3 if bias is None else bias.chunk(3))


def _with_extra_keys(x: Tensor, learned: Tensor | None, add_zero: bool) -> Tensor:
    x = x if learned is None else cat([x, learned.expand(x.shape[0], 1, -1)], 1)
    return pad(x, (0, 0, 0, 1)) if add_zero else x


def _mask(
    pairs: Tensor | None, padding: Tensor | None, q: Tensor, k: Tensor, heads: int, batched: bool
) -> Any:
    """Both masks as one term for the scores, [batch, heads, queries, keys]."""
    (batch, queries, _), keys, terms = q.shape, k.shape[1], []
    if pairs is not None:
        term = _additive("attn_mask", pairs, q, (queries, keys), (batch * heads, queries, keys))
        terms.append(term.unflatten(0, (batch, heads)) if term.ndim == 3 else term)
    if padding is not None:
        term = _additive("key_padding_mask", padding, q, (batch, keys) if batched else (keys,))
        terms.append(term.reshape(batch, 1, 1, keys))
    return sum(terms[1:], terms[0]) if terms else None


def _additive(name: str, mask: Tensor, like: Tensor, *shapes: tuple[int, ...]) -> Any:
    if mask.shape not in shapes:
        raise ProgramError(f"{name} has shape {tuple(mask.shape)}, and needs {' or '.join(map(str, shapes))}")
    return like.new_zeros(mask.shape).masked_fill(mask, -math.inf) if mask.dtype is bool_ else mask
