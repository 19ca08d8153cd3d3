"""Whole Jacobians: a linear map, applied under `vmap` to each vector of a basis."""

import functools
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

from ..core import tree
from ..core.tensor import Tensor, read, wrap
from ..ir.context import setting
from ..ir.eager.value import Value
from ..ir.errors import UnsupportedError
from ..ir.primitives.elementwise import eq
from ..ir.primitives.memory import iota
from ..ir.types import Type
from .batching import require_randomness, vmap
from .derivatives import Argnums, Linearized, LinearMap, linearize, of_arguments


def jacrev(
    func: Callable[..., Any], argnums: Argnums = 0, *, has_aux: bool = False, chunk_size: int | None = None
) -> Callable[..., Any]:
    """A function that returns the Jacobian of `func`, a row for each element of the result."""

    @functools.wraps(func, updated=())
    def jacobian(*args: Any, **keywords: Any) -> Any:
        call = linearize("jacrev", *of_arguments(func, args, keywords, argnums), has_aux)
        call.require_real()
        blocks = _images_of_basis(call.pullback, call.outputs.types, chunk_size)
        return _nested(call, lambda output, input: blocks[output][input], has_aux)

    return jacobian


def jacfwd(
    func: Callable[..., Any], argnums: Argnums = 0, has_aux: bool = False, *, randomness: str = "error"
) -> Callable[..., Any]:
    """A function that returns the Jacobian of `func`, a column for each element of the arguments."""
    require_randomness(randomness)
    if randomness == "different":
        raise UnsupportedError("jacfwd calls its function once, so all columns see the same random numbers")

    @functools.wraps(func, updated=())
    def jacobian(*args: Any, **keywords: Any) -> Any:
        with setting(forward_mode=True):
            call = linearize("jacfwd", *of_arguments(func, args, keywords, argnums), has_aux)
        call.require_real()
        blocks = _images_of_basis(call.pushforward(), call.inputs.types)

        def block(output: int, input: int) -> Value:
            columns = blocks[input][output]
            return columns.permute([*range(1, len(columns.shape)), 0])

        return _nested(call, block, has_aux)

    return jacobian


def hessian(func: Callable[..., Any], argnums: Argnums = 0) -> Callable[..., Any]:
    """A function that returns the second derivatives of `func`."""
    return jacrev(jacrev(func, argnums), argnums)


def _images_of_basis(
    linear: LinearMap, types: Sequence[Type], chunk_size: int | None = None
) -> list[list[Value]]:
    """For each operand and each result of the map: that result's images of the operand's unit vectors."""
    starts = [0, *accumulate(type.size for type in types)]

    def image(number: Tensor) -> list[Tensor]:
        unit = [
            eq(iota(size=type.size) + start, read(number)).cast(type.dtype).reshape(type.shape)
            for type, start in zip(types, starts)
        ]
        return [wrap(value) for value in linear(unit)]

    images = vmap(image, chunk_size=chunk_size)(wrap(iota(size=starts[-1])))
    return [[read(x).slice(0, start, type.size) for x in images] for type, start in zip(types, starts)]


def _nested(call: Linearized, block: Callable[[int, int], Value], has_aux: bool) -> Any:
    """The Jacobian's blocks, nested like the results, and within each of those like the arguments."""
    rows = (
        call.inputs.tensors(
            [block(i, j).reshape(output.shape + input.shape) for j, input in enumerate(call.inputs.types)]
        )
        for i, output in enumerate(call.outputs.types)
    )
    jacobian = tree.unflatten(call.outputs.structure, rows)
    return (jacobian, call.aux) if has_aux else jacobian
