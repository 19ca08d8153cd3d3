"""Attention. `passes/attention.py` describes its two calls."""

import math

from ...core.autocast import HALF, autocasting
from ...core.options import require_probability
from ...core.tensor import Tensor, read, wrap
from ...ir.eager.composite import composite
from ...ir.eager.value import Value, with_derivative, with_joint_derivative
from ...ir.errors import ProgramError
from ...ir.primitives import elementwise as prim
from ...ir.primitives.elementwise import eq, where
from ...ir.primitives.memory import iota
from ...ir.primitives.reductions import amax
from ...ir.sizes import Shape
from ...ir.types import bool_, broadcast_shapes, int32
from ...ops.factorizations import transposed
from ...ops.floats import finfo
from ...ops.products import matrix_product, same_dtype
from ...ops.promotion import value_of, working
from ...ops.random import bits
from ...passes.attention import DRAWS, Operands, draw, operands_of


def _scores(x: Operands[Value], is_causal: bool) -> Value:
    scores = matrix_product(x.q.cast(x.scale.dtype), transposed(x.k.cast(x.scale.dtype))) * x.scale
    if is_causal:
        *_, queries, keys = scores.shape
        scores = where(iota(size=keys) <= iota(size=queries).reshape((queries, 1)), scores, -math.inf)
    if x.mask is None:
        return scores
    return where(x.mask, scores, -math.inf) if x.mask.dtype is bool_ else scores + x.mask


def _of_scores(g: Value, out: Value) -> Value:
    """A key that has no weight gets nothing, whatever its value."""
    return prim.scale(out, g - (g * out).sum([len(g.shape) - 1]))


def _weights(scores: Value) -> tuple[Value, Value, Value]:
    """A softmax that gives zeros to a query that sees no key, with each row's peak and factor."""
    x, last = scores.with_step(None), (len(scores.shape) - 1,)
    peak = prim.maximum(amax(x, axes=last), finfo(x.dtype).min)
    grown = prim.exp(x - peak)
    total = grown.sum(last)
    factor = where(eq(total, 0), 0, 1 / total)
    return with_derivative("softmax", grown * factor, [scores], _of_scores), peak, factor


def _dropped(x: Operands[Value], *tensors: Value) -> tuple[Value, ...]:
    if x.seeds is None or x.rate is None:
        return tensors
    drawn = draw(x.seeds, iota(size=x.k.shape[-2]).cast(int32)).cast(x.rate.dtype)
    gain = where(drawn < x.rate * DRAWS, 0, 1 / (1 - x.rate))
    return tuple(tensor * gain for tensor in tensors)


def _step_by_step(x: Operands[Value], is_causal: bool) -> tuple[Value, Value, Value]:
    weights, peak, factor = _weights(_scores(x, is_causal))
    (kept,) = _dropped(x, weights)
    return matrix_product(kept, x.v.cast(kept.dtype)).cast(x.q.dtype), peak, factor


@composite("attention")
def _attention(*operands: Value, is_causal: bool) -> tuple[Value, Value, Value]:
    return _step_by_step(operands_of(operands), is_causal)


@composite("attention_backward")
def _attention_backward(
    g: Value, delta: Value, peak: Value, factor: Value, *operands: Value, is_causal: bool, of_scores: bool
) -> tuple[Value, ...]:
    """`delta`, `peak` and `factor` only spare a kernel work. Without them, this can be differentiated."""
    x = operands_of(operands)
    g, q, k, v = (tensor.cast(x.scale.dtype) for tensor in (g, x.q, x.k, x.v))
    weights = _weights(_scores(x, is_causal))[0]
    kept, of_weights = _dropped(x, weights, matrix_product(g, transposed(v)))
    unscaled = _of_scores(of_weights, weights)
    scaled = prim.scale(unscaled, x.scale)
    pairs = (scaled, k), (transposed(scaled), q), (transposed(kept), g)
    return *(matrix_product(*pair) for pair in pairs), *[unscaled] * of_scores


def _batch_of(*tensors: Value | None) -> Shape:
    return broadcast_shapes(*(x.shape[:-2] for x in tensors if x))


def _spread(x: Operands[Value]) -> list[Value]:
    """As the calls take them."""
    batch = _batch_of(*x)
    q, k, v = (tensor.expand(batch + tensor.shape[-2:]) for tensor in (x.q, x.k, x.v))
    mask = x.mask and x.mask.expand((*batch, q.shape[-2], k.shape[-2]))
    return [operand for operand in x._replace(q=q, k=k, v=v, mask=mask) if operand]


def _attention_rule(
    g: Value,
    out: Value,
    peak: Value,
    factor: Value,
    q: Value,
    k: Value,
    v: Value,
    scale: Value,
    mask: Value | None,
    seeds: Value | None,
    rate: Value | None,
    is_causal: bool,
    of_scores: bool,
) -> list[Value]:
    delta = (g.cast(scale.dtype) * out.cast(scale.dtype)).sum([len(g.shape) - 1])
    operands = _spread(Operands(q, k, v, scale, mask, seeds, rate))
    results = _attention_backward(g, delta, peak, factor, *operands, is_causal=is_causal, of_scores=of_scores)
    return [total.sum_to(x.shape).cast(x.dtype) for total, x in zip(results, filter(None, (q, k, v, mask)))]


def _attended(x: Operands[Value], is_causal: bool) -> Value:
    if x.scale.step or x.scale.shape:  # the calls take one number, and give it no gradient
        return _step_by_step(x, is_causal)[0]
    result, peak, factor = _attention(*(y.with_step(None) for y in _spread(x)), is_causal=is_causal)
    learned = [x.mask] if x.mask and x.mask.step else []
    named = {"peak": peak, "factor": factor, "is_causal": is_causal, "of_scores": bool(learned)}
    return with_joint_derivative(
        "attention", result, [*x[:3], *learned], _attention_rule, **named, **x._asdict()
    )


def _operands(
    query: Tensor, key: Tensor, value: Tensor, scale: float | None, mask: Tensor | None
) -> Operands[Value]:
    dtype = working(query.dtype)
    if scale is None:
        scale = 1 if query.shape[-1] == 0 else query.shape[-1] ** -0.5
    x = Operands(read(query), read(key), read(value), value_of(scale, dtype))
    if mask is None:
        return x
    if mask.dtype is not bool_ and not mask.dtype.is_floating_point:
        raise ProgramError(f"a mask must be boolean or floating-point, not {mask.dtype.name}")
    return x._replace(mask=read(mask) if mask.dtype is bool_ else value_of(mask, dtype))


def attention_weights(query: Tensor, key: Tensor, mask: Tensor | None) -> Tensor:
    return wrap(_weights(_scores(_operands(query, key, key, None, mask), is_causal=False))[0])


def _in_groups(x: Operands[Value]) -> Operands[Value]:
    """The axis of the heads becomes two: the groups that share a key and a value, and each group's heads."""
    if min(len(tensor.shape) for tensor in x[:3]) < 3:
        raise ProgramError("enable_gqa needs a dimension for the heads, before the last two")
    heads, of_k, of_v = (int(tensor.shape[-3]) for tensor in (x.q, x.k, x.v))
    if not of_k or not of_v or heads % of_k or heads % of_v:
        raise ProgramError(
            f"the {of_k} key heads and {of_v} value heads must each divide the {heads} query heads"
        )
    if x.mask and x.mask.shape[-3:-2] not in ((), (1,), (heads,)):
        raise ProgramError(f"a mask of shape {x.mask.shape} does not fit {heads} query heads")
    groups = math.lcm(of_k, of_v)

    def split(tensor: Value, repeats: int = 1) -> Value:
        if tensor.shape[-3:-2] in ((), (1,)):
            return tensor.reshape((*tensor.shape[:-2], 1, *tensor.shape[-2:]))
        outer, count, inner = tensor.shape[:-3], int(tensor.shape[-3]), tensor.shape[-2:]
        tensor = tensor.reshape((*outer, count, 1, *inner)).expand((*outer, count, repeats, *inner))
        return tensor.reshape((*outer, groups, count * repeats // groups, *inner))

    k, v = split(x.k, groups // of_k), split(x.v, groups // of_v)
    scale = split(x.scale) if x.scale.shape else x.scale
    return x._replace(q=split(x.q), k=k, v=v, scale=scale, mask=x.mask and split(x.mask))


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
    require_probability("the dropout probability", dropout_p)
    q, k, v = (read(tensor).shape for tensor in (query, key, value))
    if min(map(len, (q, k, v))) < 2 or q[-1] != k[-1] or k[-2] != v[-2]:
        raise ProgramError(f"a query, key and value of shapes {q}, {k} and {v} do not fit")
    x = _operands(query, key, value, scale, attn_mask)
    is_grouped = enable_gqa and not q[-3:-2] == k[-3:-2] == v[-3:-2]
    x = _in_groups(x) if is_grouped else x
    if dropout_p != 0:
        seeds = bits((*_batch_of(*x), q[-2], 1), None).cast(int32)
        x = x._replace(seeds=seeds, rate=value_of(dropout_p, x.scale.dtype))
    result = wrap(_attended(x, bool(is_causal)))
    return result.flatten(-4, -3) if is_grouped else result
