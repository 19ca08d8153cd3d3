"""What `autocast` does to each op. These are PyTorch's lists, which differ between the CPU and GPUs."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar, cast

from ..ir.context import context, setting
from ..ir.errors import ProgramError
from ..ir.placement import HOST, common_device
from ..ir.types import DType, float32, float64
from .tensor import Tensor, state_of

F = TypeVar("F", bound=Callable[..., Any])
Rule = Callable[[DType, set[DType]], DType | None]  # given the half type and the operands', what to cast to


def _unsafe(half: DType, found: set[DType]) -> None:
    raise ProgramError(
        "binary_cross_entropy is unsafe to autocast on a GPU, since its gradient can overflow",
        help="drop the sigmoid, and use binary_cross_entropy_with_logits or BCEWithLogitsLoss",
    )


def _rules(half: str, single: str, widest: str, untouched: str) -> dict[str, Rule]:
    return {
        **dict.fromkeys(half.split(), lambda half, found: half),
        **dict.fromkeys(single.split(), lambda half, found: float32),
        **dict.fromkeys(widest.split(), lambda half, found: float32 if len(found) > 1 else None),
        **dict.fromkeys(untouched.split(), lambda half, found: None),
    }


_PRODUCTS = """
addbmm addmm baddbmm conv conv_transpose halved linear matmul prelu scaled_dot_product_attention vecdot
"""
_LOSSES = """
binary_cross_entropy_with_logits cosine_embedding_loss cross_entropy hinge_embedding_loss huber_loss kl_div
l1_loss margin_ranking_loss mse_loss nll_loss poisson_nll_loss smooth_l1_loss soft_margin_loss
multi_margin_loss multilabel_margin_loss triplet_margin_loss
"""
_ON_CPU = _rules(
    half=_PRODUCTS,
    single=f"""{_LOSSES} adaptive_avg_pool3d adaptive_max_pool3d avg_pool3d binary_cross_entropy cdist
    cholesky inv max_pool3d nanquantile prod qr quantile solve trace widened_on_cpu""",
    widest="index_copy",
    untouched="addmv cov dot multilabel_soft_margin_loss mv",
)
_ON_GPU = _rules(
    half=f"{_PRODUCTS} addmv addr einsum mv",
    single=f"""{_LOSSES} acos asin cdist cosh cosine_similarity cumprod cumsum dist erfinv exp expm1
    group_norm layer_norm log log10 log1p log2 log_softmax logsumexp multilabel_soft_margin_loss norm
    pow prod reciprocal renorm rms_norm rsqrt sinh softmax softplus sum sum_to_size tan widened_on_gpu""",
    widest="addcdiv addcmul atan2 bilinear cross dot index_put scatter_add tensordot",
    untouched="nansum trace",
) | {"binary_cross_entropy": _unsafe}


def _tensors(items: Iterable[Any]) -> Iterator[Tensor]:
    for item in items:
        if type(item) in (list, tuple):
            yield from _tensors(item)
        elif isinstance(item, Tensor):
            yield item


def _is_eligible(item: Any) -> bool:
    return isinstance(item, Tensor) and item.dtype.is_floating_point and item.dtype is not float64


def _converted(item: Any, dtype: DType | None) -> Any:
    if type(item) in (list, tuple):
        return type(item)(_converted(part, dtype) for part in item)
    return item.to(dtype) if dtype and _is_eligible(item) else item


def autocasting(compute: F) -> F:
    """Casts the operands as the lists say for this function's name and the operands' device."""
    name = compute.__name__
    if name not in _ON_CPU and name not in _ON_GPU:
        return compute

    @functools.wraps(compute)
    def call(*args: Any, **keywords: Any) -> Any:
        if not context.autocast:
            return compute(*args, **keywords)
        operands = list(_tensors([*args, *keywords.values()]))
        device = common_device(state_of(x).variable.storage.device for x in operands)
        half, rule = dict(context.autocast).get(device), (_ON_CPU if device == HOST else _ON_GPU).get(name)
        if not half or not rule:
            return compute(*args, **keywords)
        dtype = rule(half, {x.dtype for x in operands if _is_eligible(x)})
        with setting(autocast=()):  # the ops that this one is made of must not cast again
            keywords = {name: _converted(value, dtype) for name, value in keywords.items()}
            return compute(*_converted(args, dtype), **keywords)

    return cast(F, call)


def without_autocast(compute: F) -> F:
    @functools.wraps(compute)
    def call(*args: Any, **keywords: Any) -> Any:
        if not context.autocast:
            return compute(*args, **keywords)
        with setting(autocast=()):
            return compute(*args, **keywords)

    return cast(F, call)


@autocasting
def halved(*tensors: Tensor) -> list[Tensor]:
    """For an op that is cast only when it comes down to a product of matrices."""
    return list(tensors)


@autocasting
def widened_on_cpu(tensor: Tensor) -> Tensor:
    """For an op that is cast only in some of its modes."""
    return tensor


@autocasting
def widened_on_gpu(tensor: Tensor) -> Tensor:
    return tensor
