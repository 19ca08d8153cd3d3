"""What `autocast` does to an op. Each op that it affects carries one of these decorators."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from .ir.context import context, setting
from .ir.types import DType, float32, float64
from .tensors import Tensor

F = TypeVar("F", bound=Callable[..., Any])


def _converted(item: Any, dtype: DType | None) -> Any:
    if type(item) in (list, tuple):
        return type(item)(_converted(part, dtype) for part in item)
    eligible = isinstance(item, Tensor) and item.dtype.is_floating_point and item.dtype is not float64
    return item.to(dtype) if eligible and dtype else item


def _rule(choose: Callable[[DType], DType | None]) -> Callable[[F], F]:
    def decorate(compute: F) -> F:
        @functools.wraps(compute)
        def call(*args: Any, **keywords: Any) -> Any:
            if context.autocast is None:
                return compute(*args, **keywords)
            dtype = choose(context.autocast)
            with setting(autocast=None):  # the ops that this one is made of must not cast again
                keywords = {name: _converted(value, dtype) for name, value in keywords.items()}
                return compute(*_converted(args, dtype), **keywords)

        return cast(F, call)

    return decorate


autocast_to_half = _rule(lambda half: half)
autocast_to_float32 = _rule(lambda half: float32)
without_autocast = _rule(lambda half: None)


@autocast_to_half
def halved(*tensors: Tensor) -> list[Tensor]:
    """For an op that is cast only when it comes down to a product of matrices."""
    return list(tensors)
