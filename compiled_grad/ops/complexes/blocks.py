"""A complex matrix as a real one of twice the size, with a 2 x 2 block for each number."""

from collections.abc import Callable

from ...core.tensor import Tensor, any_state, paired, wrap
from ...ir.eager.value import Value, with_derivative
from .. import linalg
from ..gate import on_complex
from ..joining import stack
from ..pairs import joined, pair_up
from ..products import same_dtype


def as_columns(x: Tensor) -> Tensor:
    """Each row as two: its real parts, and its imaginary ones."""
    return stack([x.real, x.imag], -2).flatten(-3, -2)


def as_blocks(a: Tensor, name: str, square: bool = True) -> Tensor:
    linalg.matrices(a.real, name, square)
    return stack([as_columns(a), as_columns(joined(-a.imag, a.real))], -1).flatten(-2)


def hermitian_blocks(a: Tensor, name: str) -> Tensor:
    """For what reads only the lower triangle, and of the diagonal only the real parts."""
    linalg.matrices(a.real, name)
    return as_blocks(joined(a.real, a.imag - a.imag.diagonal(0, -2, -1).diag_embed()), name)


def from_columns(x: Tensor) -> Tensor:
    return joined(x[..., ::2, :], x[..., 1::2, :])


def from_blocks(a: Tensor) -> Tensor:
    return from_columns(a[..., ::2])


def side_by_side(real: Value, imag: Value) -> Value:
    """A matrix whose rows hold the parts of each number as neighbours, as kernels take it."""
    return pair_up(real, imag).reshape((*real.shape[:-1], 2 * real.shape[-1]))


def planes_of(x: Value) -> list[Value]:
    """The other way."""
    return [x.slice(len(x.shape) - 1, part, int(x.shape[-1]) // 2, 2) for part in (0, 1)]


def halved(info: Tensor) -> Tensor:
    return (info + 1) // 2


def as_system(a: Tensor, b: Tensor, left: bool) -> tuple[Tensor, Tensor]:
    """As `a @ x = b`."""
    linalg.as_system(linalg.matrices(a.real, "solve"), linalg.matrices(b.real, "solve", False), left)
    return (a, b) if left else (a.mT, b.mT)


@on_complex(linalg.solve_triangular)
def solve_triangular(
    A: Tensor, B: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    """The blocks make a triangle only if the diagonal is real, so each row is divided by its pivot."""
    same_dtype("solve_triangular", A, B)
    (a, b), is_upper = as_system(A, B, left), upper == left
    rest, pivots = a.triu(1) if is_upper else a.tril(-1), a.diagonal(0, -2, -1)[..., None]
    rest, b = (rest, b) if unitriangular else (rest / pivots, b / pivots)
    x = linalg.solve_triangular(as_blocks(rest, "solve"), as_columns(b), upper=is_upper, unitriangular=True)
    return from_columns(x) if left else from_columns(x).mT


def with_rule(name: str, result: Tensor, operand: Tensor, rule: Callable[..., Tensor]) -> Tensor:
    """`with_derivative` for complex tensors. The rule gets the cotangent, the operand and the result."""

    def backward(g: Value, x: Value, out: Value) -> Value:
        return any_state(rule(*(paired(wrap(pairs)) for pairs in (g, x, out)))).read()

    return paired(
        wrap(with_derivative(name, any_state(result).read(), [any_state(operand).read()], backward))
    )
