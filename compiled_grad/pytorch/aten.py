"""ATen's ops in terms of ours: by name, from a table, or through PyTorch's own decompositions."""

import functools
import math
from collections.abc import Callable, Sequence
from types import BuiltinFunctionType, MethodDescriptorType
from typing import Any

import torch

from .. import fft, func
from ..core.tensor import Tensor
from ..ir.context import context
from ..ir.errors import UnsupportedError
from ..ir.layout import inverse_order
from ..ir.types import float32
from ..nn import functional as F
from ..ops import FUNCTIONS
from ..ops.creation import arange, zeros
from . import namesakes

Function = Callable[..., Any]
_OPS: dict[str, Function] = {}
# These take the arguments that their namesakes in `nn.functional` do.
_FUNCTIONAL = """
adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d gelu hardtanh leaky_relu linear silu softplus
scaled_dot_product_attention
"""
_NAMESPACES = torch, torch.Tensor, torch.fft, torch.linalg, torch.special
_ALIASES = {"_unsafe_view": "view", "_local_scalar_dense": "item", "sym_numel": "numel", "sym_size": "size"}
_ALIASES |= {"sym_stride": "stride", "sym_storage_offset": "storage_offset"}
_ALIASES |= {"_conj": "conj", "_conj_physical": "conj_physical", "_neg_view": "neg"}
_ALIASES |= {"sym_is_contiguous": "is_contiguous"}


def _op(*names: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        _OPS.update(dict.fromkeys(names, function))
        return function

    return register


@functools.cache
def find(op: Any) -> Function | None:
    namespace, _, name = op._schema.name.partition("::")
    if namespace != "aten":
        return _OPS.get(op._schema.name)
    if any(argument.is_out for argument in op._schema.arguments):
        return None
    if ours := _OPS.get(f"{name}.{op._overloadname}") or _OPS.get(name):
        return ours
    if name in _FUNCTIONAL.split():
        return getattr(F, name)  # type: ignore[no-any-return]
    name, (prefix, _, rest) = _ALIASES.get(name, name), name.partition("_")
    # What PyTorch has written in Python may take other arguments than the op of that name.
    for owner, key in ((torch, name), (torch.Tensor, name), (getattr(torch, prefix, None), rest)):
        theirs = getattr(owner, key, None) if owner in _NAMESPACES else None
        if type(theirs) in (BuiltinFunctionType, MethodDescriptorType) and (ours := namesakes.find(theirs)):
            return ours
    return None


def decomposition(op: Any) -> Function | None:
    import torch._refs  # noqa: F401
    from torch._decomp import decomposition_table

    return getattr(op, "impl_aten", None) or decomposition_table.get(op)  # type: ignore[no-any-return]


def overload_for(packet: Any, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
    """Which of its overloads a call of `aten.name` means."""
    if len(names := packet.overloads()) > 1:
        args, keywords = torch.utils._pytree.tree_map_only(torch.SymInt, lambda _: 1, (args, keywords))
        with torch._C.DisableTorchFunction():
            names = [torch._C._jit_resolve_packet(packet._qualified_op_name, *args, **keywords)]
    return getattr(packet, names[0])


# Memory and indices

_OPS["alias"] = lambda x: x[...]
_OPS["lift_fresh"] = lambda x: x.clone() if context.trace else x  # `from_numpy` shares its memory
_OPS["lift_fresh_copy"] = lambda x: x.clone()
_OPS["_to_copy"] = lambda x, dtype=None, non_blocking=False, **format: x.to(
    dtype or x.dtype, copy=True, **format
)
_OPS["copy"] = lambda x, source, non_blocking=False: x.clone().copy_(source)
_OPS["expand"] = lambda x, size, implicit=False: x.expand(size)
_OPS["split"] = _OPS["split_with_sizes"] = lambda x, sizes, dim=0: x.split(sizes, dim)
_OPS["_assert_tensor_metadata"] = lambda *args, **keywords: None


@_op("slice")
def _slice(x: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Tensor:
    end = None if type(end) is int and end >= 2**62 else end
    return x[(*[slice(None)] * (dim % x.ndim), slice(start, end, step))]


def _key(indices: Sequence[Tensor | None]) -> tuple[Any, ...]:
    return tuple(slice(None) if index is None else index for index in indices)


_OPS["index"] = _OPS["_unsafe_index"] = lambda x, indices: x[_key(indices)]


@_op("index_put_", "_index_put_impl_")
def _index_put_(
    x: Tensor, indices: Any, values: Tensor, accumulate: bool = False, unsafe: bool = False
) -> Any:
    if accumulate and any(index is None for index in indices):
        flat = arange(x.numel()).view(x.shape)[_key(indices)]
        return x.add_(x.new_zeros(x.numel()).index_put((flat,), values, True).view(x.shape))
    if accumulate:
        return x.index_put_(tuple(indices), values, True)
    x[_key(indices)] = values
    return x


_OPS["index_put"] = _OPS["_unsafe_index_put"] = lambda x, *args, **options: _index_put_(
    x.clone(), *args, **options
)


@_op("empty_strided")
def _empty_strided(size: Any, stride: Any, dtype: Any = None) -> Any:
    span = 1 + sum((length - 1) * step for length, step in zip(size, stride))
    return zeros(span if all(size) else 0, dtype=dtype).as_strided(size, stride)


@_op("empty_permuted")
def _empty_permuted(size: Any, order: Any, dtype: Any = None) -> Any:
    return zeros([size[axis] for axis in order], dtype=dtype).permute(inverse_order(order))


@_op("resize_")
def _resize_(x: Tensor, size: Any, memory_format: Any = None) -> Tensor:
    flat, count = x.reshape(-1), math.prod(size)
    x.data = (flat[:count] if count <= len(flat) else F.pad(flat, (0, count - len(flat)))).view(size)
    return x


@_op("as_strided_scatter")
def _as_strided_scatter(x: Tensor, source: Tensor, *layout: Any) -> Tensor:
    result = x.clone()
    result.as_strided(*layout).copy_(source)
    return result


# Fourier transforms. ATen numbers what it divides by: nothing, the root of the length, or the length.

_FORWARD_NORMS = "backward", "ortho", "forward"


@_op("_fft_c2c")
def _fft_c2c(x: Tensor, dim: Sequence[int], normalization: int, forward: bool) -> Tensor:
    if forward:
        return fft.fftn(x, None, dim, _FORWARD_NORMS[normalization])
    return fft.ifftn(x, None, dim, _FORWARD_NORMS[2 - normalization])


@_op("_fft_r2c")
def _fft_r2c(x: Tensor, dim: Sequence[int], normalization: int, onesided: bool) -> Tensor:
    return (fft.rfftn if onesided else fft.fftn)(x, None, dim, _FORWARD_NORMS[normalization])


@_op("_fft_c2r")
def _fft_c2r(x: Tensor, dim: Sequence[int], normalization: int, last_dim_size: int) -> Tensor:
    return fft.irfftn(x, [*[-1] * (len(dim) - 1), last_dim_size], dim, _FORWARD_NORMS[2 - normalization])


# Layers

_OPS["_softmax"] = lambda x, dim, widen: x.softmax(dim, float32 if widen else None)
_OPS["_log_softmax"] = lambda x, dim, widen: x.log_softmax(dim, float32 if widen else None)
_OPS["_cdist_forward"] = lambda x, y, p, mode: FUNCTIONS["cdist"](x, y, p)
_OPS["_pdist_forward"] = lambda x, p=2.0: F.pdist(x, p)
_OPS["constant_pad_nd"] = lambda x, pad, value=0: F.pad(x, pad, value=value)


@_op("_grouped_mm", "transformers::grouped_mm_fallback")
def _grouped_mm(x: Tensor, weights: Tensor, offs: Tensor | None = None, bias: Any = None) -> Tensor:
    """The rows up to each offset go to one expert. Traced, every expert computes every row."""
    if x.ndim != 2 or weights.ndim != 3 or offs is None or bias is not None:
        raise UnsupportedError("grouped_mm takes only rows, a stack of weights, and offsets")
    result, rows = x.new_zeros(x.shape[0], weights.shape[2]), arange(x.shape[0])[:, None]
    for weight, start, stop in zip(weights, F.pad(offs, (1, 0)), offs):
        if context.trace:
            result = (x @ weight).where((start <= rows) & (rows < stop), result)
        else:
            result[start:stop] = x[start:stop] @ weight
    return result


@_op("embedding")
def _embedding(weight: Tensor, indices: Tensor, padding_idx: int = -1, *options: Any, **keywords: Any) -> Any:
    return F.embedding(
        indices, weight, None if padding_idx < 0 else padding_idx, None, 2.0, *options, **keywords
    )


@_op("convolution", "_convolution")
def _convolution(x: Tensor, weight: Tensor, bias: Any, *options: Any) -> Any:
    stride, padding, dilation, transposed, extra = (
        y[0] if type(y) is list and len(y) == 1 else y for y in options[:5]
    )
    if transposed:
        return getattr(F, f"conv_transpose{x.ndim - 2}d")(
            x, weight, bias, stride, padding, extra, options[5], dilation
        )
    return getattr(F, f"conv{x.ndim - 2}d")(x, weight, bias, stride, padding, dilation, options[5])


def _pool(name: str, **fixed: Any) -> Function:
    def pool(x: Tensor, kernel_size: Any, stride: Any = (), *args: Any, **keywords: Any) -> Any:
        sizes = (y[0] if type(y) is list and len(y) == 1 else y for y in (kernel_size, stride or None, *args))
        return getattr(F, name)(x, *sizes, **keywords, **fixed)

    return pool


for _rank in ("1d", "2d", "3d"):
    _OPS[f"_adaptive_avg_pool{_rank}"] = getattr(F, f"adaptive_avg_pool{_rank}")
    _OPS[f"adaptive_max_pool{_rank}"] = functools.partial(
        getattr(F, f"adaptive_max_pool{_rank}"), return_indices=True
    )
    _OPS[f"avg_pool{_rank}"] = _pool(f"avg_pool{_rank}")
    _OPS[f"max_pool{_rank}_with_indices"] = _pool(f"max_pool{_rank}", return_indices=True)
    _OPS[f"reflection_pad{_rank}"] = functools.partial(F.pad, mode="reflect")
    _OPS[f"replication_pad{_rank}"] = functools.partial(F.pad, mode="replicate")


@_op("_embedding_bag", "_embedding_bag_forward_only")
def _embedding_bag(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> Any:
    """Its other results serve only PyTorch's backward."""
    options = (
        scale_grad_by_freq,
        ("sum", "mean", "max")[mode],
        sparse,
        per_sample_weights,
        include_last_offset,
    )
    padding = None if padding_idx < 0 else padding_idx
    return F.embedding_bag(indices, weight, offsets, None, 2.0, *options, padding), None, None, None


# Backward ops, of linear forwards


def _transposed(forward: Function, like: Tensor, gradient: Tensor) -> Any:
    return func.vjp(forward, like.detach())[1](gradient)[0]


@_op("avg_pool2d_backward")
def _avg_pool2d_backward(gradient: Tensor, x: Tensor, *options: Any) -> Any:
    return _transposed(lambda x: _OPS["avg_pool2d"](x, *options), x, gradient)


@_op("_adaptive_avg_pool2d_backward")
def _adaptive_avg_pool2d_backward(gradient: Tensor, x: Tensor) -> Any:
    return _transposed(lambda x: F.adaptive_avg_pool2d(x, gradient.shape[-2:]), x, gradient)


@_op("convolution_backward")
def _convolution_backward(gradient: Tensor, x: Tensor, weight: Tensor, bias_sizes: Any, *options: Any) -> Any:
    wanted = options[-1]
    return (
        _transposed(lambda x: _convolution(x, weight, None, *options), x, gradient) if wanted[0] else None,
        _transposed(lambda w: _convolution(x, w, None, *options), weight, gradient) if wanted[1] else None,
        gradient.sum([0, *range(2, gradient.ndim)]) if wanted[2] else None,
    )
