"""The rules by which `autocast` casts an op's operands. Each op names its own, which are PyTorch's."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar, cast

from ..ir.context import context, setting
from ..ir.placement import HOST, common_device
from ..ir.types import DType, float32, float64
from .quantized import as_operand
from .tensor import Tensor, any_state

F = TypeVar("F", bound=Callable[..., Any])
Rule = Callable[[DType, set[DType]], DType | None]  # given the half type and the operands', what to cast to


class Autocast(NamedTuple):
    """An op's rule for each kind of device. Without one, the ops that it is made of follow theirs."""

    cpu: Rule | None = None
    gpu: Rule | None = None


def to_half(half: DType, found: set[DType]) -> DType:
    return half


def to_single(half: DType, found: set[DType]) -> DType:
    return float32


def to_widest(half: DType, found: set[DType]) -> DType | None:
    return float32 if len(found) > 1 else None


def untouched(half: DType, found: set[DType]) -> None:
    return None


HALF, SINGLE = Autocast(to_half, to_half), Autocast(to_single, to_single)
SINGLE_ON_CPU, SINGLE_ON_GPU = Autocast(cpu=to_single), Autocast(gpu=to_single)
WIDEST_ON_GPU = Autocast(gpu=to_widest)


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
    return as_operand(item, dtype) if dtype and _is_eligible(item) else item


def autocasting(rules: Autocast) -> Callable[[F], F]:
    """Casts the operands by the rule for their device."""

    def decorate(compute: F) -> F:
        @functools.wraps(compute)
        def call(*args: Any, **keywords: Any) -> Any:
            if not context.autocast:
                return compute(*args, **keywords)
            operands = list(_tensors([*args, *keywords.values()]))
            device = common_device(any_state(x).variable.storage.device for x in operands)
            half, rule = dict(context.autocast).get(device), rules.cpu if device == HOST else rules.gpu
            if not half or not rule:
                return compute(*args, **keywords)
            dtype = rule(half, {x.dtype for x in operands if _is_eligible(x)})
            with setting(autocast=()):  # the ops that this one is made of must not cast again
                keywords = {name: _converted(value, dtype) for name, value in keywords.items()}
                return compute(*_converted(args, dtype), **keywords)

        return cast(F, call)

    return decorate


def without_autocast(compute: F) -> F:
    @functools.wraps(compute)
    def call(*args: Any, **keywords: Any) -> Any:
        if not context.autocast:
            return compute(*args, **keywords)
        with setting(autocast=()):
            return compute(*args, **keywords)

    return cast(F, call)


@autocasting(HALF)
def halved(*tensors: Tensor) -> list[Tensor]:
    """For an op that is cast only when it comes down to a product of matrices."""
    return list(tensors)


@autocasting(SINGLE_ON_CPU)
def widened_on_cpu(tensor: Tensor) -> Tensor:
    """For an op that is cast only in some of its modes."""
    return tensor


@autocasting(SINGLE_ON_GPU)
def widened_on_gpu(tensor: Tensor) -> Tensor:
    return tensor
