"""New complex tensors, and their dtypes."""

import math
from collections.abc import Callable
from typing import Any

from ...core.tensor import Tensor, paired
from ...ir.eager.value import Value
from ...ir.layout import contiguous
from ...ir.types import DType, complex128
from .. import promotion
from ..arguments import shape_of
from ..creation import linspace, new
from ..formats import PRESERVE, order_for
from ..gate import involves_complex, on_reals
from ..pairs import pair_up, stored_value, view_as_real
from ..random import gaussian, uniform
from .rules import as_they_are, named, parts, rule

as_they_are("""
    tensor as_tensor scalar_tensor zeros ones empty zeros_like ones_like empty_like full_like rand_like
    randn_like new new_tensor new_zeros new_ones new_empty new_full can_cast promote_types set_default_dtype
""")


def _new(pairs: Value, order: Any = None, *, memory_format: Any = None, **options: Any) -> Tensor:
    shape = pairs.shape[:-1]
    if memory_format not in (None, PRESERVE):
        order = order_for(memory_format, contiguous(shape))
    return paired(new(pairs, None if order is None else (*order, len(shape)), **options))


@rule("result_type")
def result_type(*operands: Any) -> DType:
    """PyTorch promotes complex numbers as it does their parts."""
    return promotion.result_type(*(x.real if involves_complex([x]) else x for x in operands)).to_complex()


@rule("full")
def _full(size: Any, fill_value: Any, *, dtype: DType | None = None, **options: Any) -> Tensor:
    dtype, shape = dtype or result_type(fill_value), (*shape_of([size]), 2)
    if not dtype.is_complex:
        return on_reals(named("full"))(size, fill_value, dtype=dtype)  # type: ignore[no-any-return]
    is_zero = type(fill_value) is int and fill_value == 0
    pair = promotion.value_of(0, dtype.part) if is_zero else stored_value(fill_value, dtype)
    return _new(pair.expand(shape), **options)


@rule("eye")
def _eye(n: int, m: int | None = None, *, dtype: DType, **options: Any) -> Tensor:
    return _new(stored_value(named("eye")(n, m, dtype=dtype.part), dtype), **options)


@rule("linspace")
def _linspace(start: Any, end: Any, steps: int, *, dtype: DType | None = None, **options: Any) -> Tensor:
    dtype = dtype or promotion.default.dtype.to_complex()
    if not dtype.is_complex:
        return on_reals(linspace)(start, end, steps, dtype=dtype)  # type: ignore[no-any-return]
    lines = (linspace(*ends, steps, dtype=dtype.part) for ends in zip(parts(start), parts(end)))
    return _new(pair_up(*(stored_value(x, dtype.part) for x in lines)), **options)


@rule("logspace")
def _logspace(
    start: Any, end: Any, steps: int, base: float = 10.0, *, dtype: DType | None = None, **options: Any
) -> Tensor:
    dtype = dtype or promotion.default.dtype.to_complex()
    if not dtype.is_complex:
        return on_reals(named("logspace"))(start, end, steps, base, dtype=dtype)  # type: ignore[no-any-return]
    return _new(stored_value(base ** _linspace(start, end, steps, dtype=complex128), dtype), **options)


def _sampler(name: str, draw: Callable[..., Value]) -> None:
    @rule(name)
    def make(*sizes: Any, size: Any = None, generator: Any = None, dtype: DType, **options: Any) -> Tensor:
        return _new(draw((*shape_of(sizes or [size]), 2), dtype.part, generator), **options)


_sampler("rand", uniform)
_sampler("randn", lambda *how: gaussian(*how) * math.sqrt(0.5))  # the two parts share a variance of 1


@rule("uniform_")
def _uniform_(self: Tensor, *args: Any, **keywords: Any) -> Tensor:
    view_as_real(self).uniform_(*args, **keywords)
    return self


@rule("normal_")
def _normal_(self: Tensor, mean: float = 0, std: float = 1, *, generator: Any = None) -> Tensor:
    view_as_real(self).normal_(mean, std * math.sqrt(0.5), generator=generator)
    return self
