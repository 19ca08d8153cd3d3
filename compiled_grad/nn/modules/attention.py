"""Attention with several heads."""

import math
from typing import Any

from ...ir.errors import ArgumentError, ProgramError
from ...ir.types import DType, bool_
from ...ops.joining import cat
from ...tensors import Tensor
from .. import functional as F
from .. import init
from ..functional.attention import attention_weights
from .layer import Layer, new_parameter
from .linear import Linear


class MultiheadAttention(Layer):
    """Projects queries, keys and values, lets each head attend on its own, and projects the result."""

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: Any = None,
        dtype: DType | None = None,
    ) -> None:
        def parameter(wanted: bool, *shape: int) -> Any:
            return new_parameter(shape, device, dtype) if wanted else None

        if min(embed_dim, num_heads) < 1 or embed_dim % num_heads:
            raise ArgumentError(f"embed_dim {embed_dim} does not divide into {num_heads} heads")
        self.embed_dim, self.kdim, self.vdim = embed_dim, kdim or embed_dim, vdim or embed_dim
        self.num_heads, self.head_dim = num_heads, embed_dim // num_heads
        self.dropout, self.add_zero_attn, self.batch_first = dropout, add_zero_attn, batch_first
        packed = self.kdim == self.vdim == embed_dim
        self.in_proj_weight = parameter(packed, 3 * embed_dim, embed_dim)
        self.q_proj_weight, self.k_proj_weight, self.v_proj_weight = (
            parameter(not packed, embed_dim, width) for width in (embed_dim, self.kdim, self.vdim)
        )
        self.in_proj_bias = parameter(bias, 3 * embed_dim)
        self.bias_k, self.bias_v = (parameter(add_bias_kv, 1, 1, embed_dim) for _ in "kv")
        self.out_proj = Linear(embed_dim, embed_dim, bias, device, dtype)
        self._reset_parameters()

    def _reset_parameters(self) -> None:
        for name, parameter in self.named_parameters():
            if name.endswith("_weight"):
                init.xavier_uniform_(parameter)
            elif name.startswith("bias_"):
                init.xavier_normal_(parameter)
            elif name.endswith("bias"):
                init.zeros_(parameter)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """True in a mask hides a key. `is_causal` only describes `attn_mask`, which must be given too."""
        if is_causal and attn_mask is None:
            raise ProgramError(
                "is_causal needs attn_mask too",
                help="use nn.Transformer.generate_square_subsequent_mask(length)",
            )
        batched = query.ndim == 3
        batch_axis = 1 if batched and not self.batch_first else 0
        batches = query.shape[batch_axis : batch_axis + batched], key.shape[batch_axis : batch_axis + batched]
        fits = query.ndim == key.ndim in (2, 3) and key.shape[:-1] == value.shape[:-1]
        if not fits or batches[0] != batches[1]:
            shapes = ", ".join(str(tuple(x.shape)) for x in (query, key, value))
            raise ProgramError(f"the query, key and value do not fit each other: {shapes}")
        q, k, v = (
            x.transpose(0, batch_axis) if batched else x[None] for x in self._project(query, key, value)
        )
        mask = self._mask(attn_mask, key_padding_mask, q, k, batched)
        k, v = self._with_extra_keys(k, self.bias_k), self._with_extra_keys(v, self.bias_v)
        if mask is not None and mask.shape[-1] < k.shape[1]:
            mask = F.pad(mask, (0, k.shape[1] - mask.shape[-1]))
        q, k, v = (x.unflatten(-1, (self.num_heads, self.head_dim)).transpose(1, 2) for x in (q, k, v))
        weights = F.dropout(attention_weights(q, k, mask), self.dropout, self.training).to(v.dtype)
        mixed = (weights @ v).transpose(1, 2).transpose(0, batch_axis)
        result = self.out_proj(mixed.reshape(query.shape))
        if not need_weights:
            return result, None
        weights = weights.mean(1) if average_attn_weights else weights
        return result, weights if batched else weights[0]

    def _project(self, query: Tensor, key: Tensor, value: Tensor) -> Any:
        packed = self.in_proj_weight
        if packed is not None and query is key is value:
            return F.linear(query, packed, self.in_proj_bias).chunk(3, -1)
        weights = (
            (self.q_proj_weight, self.k_proj_weight, self.v_proj_weight)
            if packed is None
            else packed.chunk(3)
        )
        biases = [None] * 3 if self.in_proj_bias is None else self.in_proj_bias.chunk(3)
        return map(F.linear, (query, key, value), weights, biases)

    def _with_extra_keys(self, x: Tensor, learned: Tensor | None) -> Tensor:
        x = x if learned is None else cat([x, learned.expand(len(x), 1, -1)], 1)
        return F.pad(x, (0, 0, 0, 1)) if self.add_zero_attn else x

    def _mask(self, pairs: Tensor | None, padding: Tensor | None, q: Tensor, k: Tensor, batched: bool) -> Any:
        """Both masks as one term for the scores, [batch, heads, queries, keys]."""
        (batch, queries, _), keys, terms = q.shape, k.shape[1], []
        if pairs is not None:
            term = _additive("attn_mask", pairs, q, (queries, keys), (batch * self.num_heads, queries, keys))
            terms.append(term.unflatten(0, (batch, self.num_heads)) if term.ndim == 3 else term)
        if padding is not None:
            term = _additive("key_padding_mask", padding, q, (batch, keys) if batched else (keys,))
            terms.append(term.reshape(batch, 1, 1, keys))
        return sum(terms[1:], terms[0]) if terms else None


def _additive(name: str, mask: Tensor, like: Tensor, *shapes: tuple[int, ...]) -> Any:
    if mask.shape not in shapes:
        raise ProgramError(f"{name} has shape {tuple(mask.shape)}, and needs {' or '.join(map(str, shapes))}")
    return like.new_zeros(mask.shape).masked_fill(mask, -math.inf) if mask.dtype is bool_ else mask
