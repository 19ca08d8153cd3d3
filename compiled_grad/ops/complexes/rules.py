"""The kinds of rule that many ops share."""

import inspect
from collections.abc import Callable
from typing import Any

from ...core.tensor import Tensor
from .. import (  # noqa: F401 - they register the ops that are named here
    blas,
    comparison,
    counting,
    differences,
    lapack,
    legacy,
    linalg,
    math,
    properties,
    rearranging,
    sampling,
    scans,
    scattering,
    splitting,
    stacking,
    statistics,
)
from ..gate import F, Op, involves_complex, on_complex, on_reals, takes_complex
from ..pairs import joined
from ..registry import FUNCTIONS


def named(name: str) -> Op:
    return FUNCTIONS.get(name) or getattr(Tensor, name)


def rule(name: str) -> Callable[[F], F]:
    return on_complex(named(name))


def as_they_are(names: str) -> None:
    """For ops that look at no element, or that are made of others in a way that holds for complex numbers."""
    for name in names.split():
        takes_complex(named(name))


def parts(operand: Any) -> tuple[Any, Any]:
    """The real and the imaginary part of a tensor, a number, or each in a list."""
    if isinstance(operand, list | tuple):
        both = list(map(parts, operand))
        return [x for x, _ in both], [y for _, y in both]
    if involves_complex([operand]):
        return operand.real, operand.imag
    return operand, operand.new_zeros(()).expand(operand.shape) if isinstance(operand, Tensor) else 0


def partwise(names: str, *operands: str) -> None:
    """For ops that only move, choose or add the elements of these operands: each part goes by itself."""
    for name in names.split():
        rule(name)(on_each_part(on_reals(named(name)), operands, name.endswith("_")))


def on_each_part(compute: Op, operands: tuple[str, ...], writes: bool) -> Op:
    signature = inspect.signature(compute)

    def apply(*args: Any, **keywords: Any) -> Any:
        call = signature.bind(*args, **keywords)
        given = {name: call.arguments[name] for name in operands if call.arguments.get(name) is not None}
        first = given[operands[0]]
        if dtype := call.arguments.get("dtype"):
            given[operands[0]], call.arguments["dtype"] = first.to(dtype), dtype.part
            if not dtype.is_complex:
                return compute(given[operands[0]], *call.args[1:], **call.kwargs)
        if not involves_complex([first] if writes else given.values()):
            return compute(*args, **keywords)  # which refuses
        results = []
        for values in zip(*map(parts, given.values())):
            call.arguments.update(zip(given, values))
            results.append(compute(*call.args, **call.kwargs))
        return first if writes else joined(*results)

    return apply
