"""Products of complex matrices. Each is four real ones."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

from ...core.tensor import Tensor, read
from ...ir.errors import ProgramError
from ..gate import on_reals
from ..pairs import joined
from ..products import same_dtype, subscripts, sum_of_products
from ..promotion import promote_types
from .rules import as_they_are, named, rule

as_they_are("mm bmm mv dot vdot outer inner kron")


def expanded(product: Callable[[Tensor, Tensor], Tensor], x: Tensor, y: Tensor) -> Tensor:
    """A product that is linear in each operand."""
    if not x.is_complex():
        return joined(product(x, y.real), product(x, y.imag)) if y.is_complex() else product(x, y)
    a, b = x.real, x.imag
    if not y.is_complex():
        return joined(product(a, y), product(b, y))
    c, d = y.real, y.imag
    return joined(product(a, c) - product(b, d), product(a, d) + product(b, c))


def _bilinear(name: str, x: Tensor, y: Tensor, *options: Any) -> Tensor:
    same_dtype(name, x, y)
    return expanded(lambda a, b: on_reals(named(name))(a, b, *options), x, y)


rule("matmul")(lambda input, other: _bilinear("matmul", input, other))
rule("cross")(lambda input, other, dim=None: _bilinear("cross", input, other, dim))
rule("tensordot")(lambda a, b, dims=2: _bilinear("tensordot", a, b, dims))


@rule("einsum")
def _einsum(equation: str, *operands: Any) -> Tensor:
    if not isinstance(equation, str):
        raise ProgramError('einsum needs its equation first, as a string such as "ij,jk->ik"')
    tensors: list[Tensor] = list(
        operands[0] if len(operands) == 1 and not isinstance(operands[0], Tensor) else operands
    )
    (labels, *later), output = subscripts(equation, [x.ndim for x in tensors])
    dtype = reduce(promote_types, (x.dtype for x in tensors))
    result, *others = (x.to(dtype if x.is_complex() else dtype.part) for x in tensors)
    if not others:
        return joined(*(_summed([labels], output, x) for x in (result.real, result.imag)))
    for x in others:
        own, *later = later
        needed = {*output, *(label for each in later for label in each)}
        kept = [label for label in dict.fromkeys(labels + own) if label in needed] if later else output
        result, labels = expanded(partial(_summed, [labels, own], kept), result, x), kept
    return result


def _summed(inputs: list[list[Any]], output: list[Any], *operands: Tensor) -> Tensor:
    return sum_of_products(list(map(read, operands)), inputs, output)


def _adding(name: str, multiply: Callable[..., Tensor]) -> None:
    @rule(name)
    def add(input: Tensor, *factors: Tensor, beta: Any = 1, alpha: Any = 1) -> Tensor:
        same_dtype(name, input, *factors)
        product: Tensor = multiply(*factors) if alpha == 1 else multiply(*factors) * alpha
        start = input.expand(product.shape)
        return product.add(start, alpha=beta) if beta != 0 else product  # with beta 0, a NaN is ignored


for _name, _product in {"addmm": "mm", "addmv": "mv", "addr": "outer", "baddbmm": "bmm"}.items():
    _adding(_name, named(_product))
_adding("addbmm", lambda x, y: x.bmm(y).sum(0))
